"""Carrying sound, subtitles, cover art and data into a new container, converted if need be."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import av
from av.stream import Discard

from tilewise.media.video.containers import CONTAINERS, QUICKTIME, create
from tilewise.media.video.readback import tags_of, track_name
from tilewise.media.video.reader import VideoReader, codec_of, is_cover

Carrier = Callable[[Any], Iterable[Any]]
"""Maps a packet of the source, or None at its end, to the packets to write."""

_MILLISECOND = Fraction(1, 1000)
_BITS_A_CHANNEL, _MOST_BITS = 96_000, 448_000
_USUAL_RATE = 48_000
_OPUS_LAYOUTS = {3: "3.0", 4: "quad"}


def is_remade(stream: Any) -> bool:
    """Whether a track is QuickTime's timecode or chapters, which a muxer makes from the tags."""
    is_timecode = "timecode" in stream.metadata and stream.frames <= 1
    return bool(stream.type == "data" and (is_timecode or stream.discard == Discard.all))


class Tracks:
    def __init__(
        self, container: Any, suffix: str, source: VideoReader, wanted: Iterable[Any]
    ) -> None:
        self._container, self._suffix, self._source = container, suffix, source
        self._muxer = container.format.name
        self._traits = CONTAINERS[self._muxer]
        self._carriers: dict[int, Carrier] = {}
        self._latest: dict[int, int] = {}
        self.lost: list[str] = []
        self.carried: list[Any] = []
        """The source's tracks that the output has."""
        for each in wanted:
            if self._add(each):
                self.carried.append(each)
            else:
                self.lost.append(track_name(each))

    def _add(self, old: Any) -> bool:
        if old.type == "attachment" or is_cover(old):
            if self._muxer == "matroska":
                return self._attach(old)
            if not is_cover(old) or self._muxer not in QUICKTIME:
                return False
        elif old.type == "video":  # a copy would show what the filter was to hide
            return False
        if self._can_copy(old):
            new = self._container.add_stream_from_template(old, opaque=True)
            if old.type == "audio" and self._muxer == "mp4":
                _name_channels(new.codec_context)
            carrier: Carrier = lambda packet: [packet] if packet else []  # noqa: E731
        elif old.type == "audio" and old.codec_context and self._traits.sound:
            carrier = sound = _SoundConverter(
                self._container, self._traits.sound, self._source, old
            )
            new = sound.stream
            self.lost += sound.lost
        elif old.type == "subtitle" and self._traits.subtitles and _is_text(old):
            new, carrier = self._convert_subtitles(old, self._traits.subtitles)
        else:
            return False
        new.metadata.clear()
        new.metadata.update(tags_of(old))
        new.disposition = old.disposition

        def carry(packet: Any) -> Iterable[Any]:
            for each in carrier(packet):
                each.stream = new
                yield each

        self._carriers[old.index] = carry
        return True

    def _attach(self, old: Any) -> bool:
        """Adds an attachment. Matroska would otherwise make a video track of a cover."""
        if not is_cover(old):
            self._container.add_stream_from_template(old)
            return True
        kind = {"mjpeg": "jpeg"}.get(codec := str(codec_of(old)), codec)
        name = old.metadata.get("filename", f"cover.{kind}")
        pictures = [bytes(each) for each in self._source.early if each.stream is old]
        for picture in pictures:
            self._container.add_attachment(name, f"image/{kind}", picture).metadata.update(
                old.metadata
            )
        return bool(pictures)

    def _can_copy(self, old: Any) -> bool:
        codec = codec_of(old)
        if not codec or (old.type == "audio" and not old.codec_context.sample_rate):
            return False
        if self._traits.copies is not None:
            return codec in self._traits.copies
        try:
            with create(io.BytesIO(), self._muxer, self._suffix) as trial:
                trial.add_stream_from_template(old, opaque=True).disposition = old.disposition
                trial.start_encoding()
                return True
        except (ValueError, av.FFmpegError):
            return False

    def _convert_subtitles(self, old: Any, library: str) -> tuple[Any, Carrier]:
        old.codec_context.open(strict=False)
        new = self._container.add_stream(library, time_base=_MILLISECOND)
        new.codec_context.subtitle_header = old.codec_context.subtitle_header
        if codec_of(old) == "ass":
            self.lost.append("the subtitles' styles")

        def carry(packet: Any) -> Iterable[Any]:
            if packet and (cue := old.codec_context.decode2(packet)):
                encoded = new.codec_context.encode_subtitle(cue)
                encoded.pts = encoded.dts = packet.pts
                encoded.time_base, encoded.duration = packet.time_base, packet.duration
                yield encoded

        return new, carry

    def write(self, packet: Any, origin: float) -> None:
        """Carries one packet over. `origin` is the source's time at which the output starts."""
        if carry := self._carriers.get(packet.stream.index):
            if origin and packet.pts is not None and packet.dts is not None:
                ticks = round(origin / packet.time_base)
                packet.pts, packet.dts = packet.pts - ticks, packet.dts - ticks
            self._mux(carry(packet))

    def finish(self) -> None:
        for carry in self._carriers.values():
            self._mux(carry(None))

    def _mux(self, packets: Iterable[Any]) -> None:
        for packet in packets:
            if packet.dts is not None and not is_cover(packet.stream):
                # A muxer refuses times that go back, as they may around damage.
                tick = max(round(float(packet.stream.time_base / packet.time_base)), 1)
                least = self._latest.get(packet.stream.index, packet.dts - tick) + tick
                if packet.dts < least and packet.stream.type == "audio":
                    packet.pts = packet.dts = least
                self._latest[packet.stream.index] = packet.dts
            try:
                self._container.mux(packet)
            except av.InvalidDataError:  # from a muxer that looks inside
                self._source.note_damage()


def _name_channels(sound: Any) -> None:
    """Names a channel layout: MP4 refuses PCM with only a count, and only when it is closed."""
    count = sound.layout.nb_channels
    if sound.layout.name == f"{count} channels":
        with contextlib.suppress(ValueError):  # there is no usual layout for some counts
            sound.layout = f"{count}c"


def _is_text(stream: Any) -> bool:
    return bool(stream.codec_context and stream.codec_context.codec.text_sub)


def _set_up(encoder: Any, rate: int, layout: str, is_deep: bool) -> None:
    formats = encoder.codec.audio_formats
    encoder.rate, encoder.layout = rate, layout
    encoder.format = max(formats, key=lambda each: each.bits) if is_deep else formats[0]
    encoder.bit_rate = min(_BITS_A_CHANNEL * encoder.layout.nb_channels, _MOST_BITS)


def _takes(library: str, rate: int, layout: str) -> bool:
    trial = av.CodecContext.create(library, "w")
    try:
        _set_up(trial, rate, layout, False)
        trial.open()
    except (ValueError, av.FFmpegError):
        return False
    return True


class _SoundConverter:
    def __init__(self, container: Any, library: str, source: VideoReader, old: Any) -> None:
        self._source, self._decoder = source, old.codec_context
        self._signature: Any = None
        self._resampler: Any = None
        decoder, count = self._decoder, self._decoder.layout.nb_channels
        rates = av.Codec(library, "w").audio_rates or ()  # PCM's containers want the usual one
        rate = decoder.rate if decoder.rate in rates or library == "flac" else _USUAL_RATE
        layouts = decoder.layout.name, _OPUS_LAYOUTS.get(count, f"{count}c")
        layout = next((each for each in layouts if _takes(library, rate, each)), "stereo")
        self.stream = container.add_stream(library, rate)
        encoder = self.stream.codec_context
        _set_up(encoder, rate, layout, bool(decoder.format) and decoder.format.bits > 16)
        self.lost = []
        if not encoder.codec.lossless or rate != decoder.rate:
            self.lost.append(
                f"the original {codec_of(old)} sound, which is encoded again as "
                f"{codec_of(self.stream)}"
            )
        if encoder.layout.nb_channels < count:
            self.lost.append(f"the sound's {count} channels, which are mixed down to 2")

    def __call__(self, packet: Any) -> Iterator[Any]:
        """Encodes again one of the source's packets, or flushes at None."""
        encoder, frames = self.stream.codec_context, []
        for frame in self._source.decoded(self._decoder, packet):
            signature = frame.format.name, frame.layout.name, frame.rate
            if signature != self._signature:  # broadcasts change between stereo and surround
                self._signature = signature
                self._resampler = av.AudioResampler(encoder.format, encoder.layout, encoder.rate)
            frames += self._resampler.resample(frame)
        if packet is None:
            frames += [*(self._resampler.resample(None) if self._resampler else ()), None]
        for frame in frames:
            yield from self.stream.encode(frame)
