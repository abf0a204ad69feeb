"""Decoding a video's pictures, and passing its other tracks along undecoded."""

import contextlib
import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.stream import Disposition

from tilewise.files import FileError, errors_about
from tilewise.media.picture import check_size
from tilewise.media.video import side_data
from tilewise.media.video.codecs import Fidelity, fidelity_of
from tilewise.media.video.containers import open_container

DAMAGED = "the video is truncated or damaged"
_MOST_MISSING_SECONDS = 0.25
_LEAST_RESTART_SECONDS = 0.5
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""Decoders that read alpha, which FFmpeg's built-in ones skip."""


def is_cover(stream: Any) -> bool:
    return bool(stream.disposition & Disposition.attached_pic)


def codec_of(stream: Any) -> str | None:
    if stream.codec_context:
        return str(stream.codec_context.codec.canonical_name)
    return stream.name if stream.type == "data" else None


def _area(stream: Any) -> int:
    return int(stream.codec_context.width * stream.codec_context.height)


class _Clock:
    """Keeps timestamps rising where they restart, as in recordings that were joined end to end."""

    def __init__(self) -> None:
        self._shift = self._latest = 0.0
        self._shifts: dict[int, float] = {}
        self._ends: dict[int, float] = {}

    def mend(self, packet: Any) -> None:
        if packet.dts is None:
            return
        track, unit = packet.stream.index, float(packet.time_base)
        time = packet.dts * unit
        least = self._ends.get(track, time) - _LEAST_RESTART_SECONDS
        if time + self._shifts.setdefault(track, self._shift) < least:
            if time + self._shift < least:  # the first track to restart, whose shift all take
                self._shift = self._latest - time
            self._shifts[track] = self._shift
        ticks = round(self._shifts[track] / unit)
        packet.dts += ticks
        packet.pts = None if packet.pts is None else packet.pts + ticks
        self._ends[track] = (packet.dts + (packet.duration or 0)) * unit
        self._latest = max(self._latest, self._ends[track])


class VideoReader:
    def __init__(
        self, path: Path, max_pixels: int, demuxer: str | None = None, is_check: bool = False
    ) -> None:
        """Opens a video. `is_check` is for metadata alone, and decodes as cheaply as it can."""
        self.path = path
        self.damaged_at: float | None = None
        """About how many seconds in the first damage is."""
        self._reached = 0.0
        self.side_data: dict[str, int] = {}
        """The number of the first frame with each kind of side data."""
        with contextlib.ExitStack() as stack, errors_about(path, DAMAGED):
            file = stack.enter_context(open(path, "rb"))
            if not file.peek(1):
                raise FileError("the file is empty")
            try:
                # Some formats, such as playlists, name further files and hosts.
                alone = {"protocol_whitelist": "none", "export_xmp": "1"}
                probing = {"skip_frame": "all"} if is_check else {}
                opened = open_container(file, "r", demuxer, alone, options=probing)
                self.container = stack.enter_context(opened)
            except av.FFmpegError:
                raise FileError("it is not a video, or is truncated or damaged") from None
            self._choose_stream(max_pixels, is_check)
            self._start()
            self.close = stack.pop_all().close

    def _choose_stream(self, max_pixels: int, is_check: bool) -> None:
        moving = [each for each in self.container.streams.video if not is_cover(each)]
        if not moving or self.container.format.name == "tty":  # which draws any text file
            raise FileError("it has no video track")
        if not (known := [each for each in moving if each.codec_context]):
            raise FileError("PyAV has no decoder for its video")
        self.stream = stream = max(
            known, key=lambda s: (s.disposition & Disposition.default, _area(s))
        )
        self.others = [each for each in self.container.streams if each is not stream]
        check_size(_area(stream), max_pixels)
        self.codec, self._decoder = str(codec_of(stream)), stream.codec_context
        self._field_order = self._decoder.field_order
        tags = {key.lower(): text for key, text in stream.metadata.items()}
        if tags.get("alpha_mode") == "1" and self.codec in _WITH_ALPHA:
            self._decoder = av.CodecContext.create(_WITH_ALPHA[self.codec], "r")
            for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
                setattr(self._decoder, tag, getattr(stream.codec_context, tag))
        if self.codec == "h264" and "4:4:4" in (self._decoder.profile or ""):  # maybe lossless
            self._decoder.options["export_side_data"] = "venc_params"
        self._decoder.thread_type = "SLICE" if is_check else "AUTO"
        self._decoder.options.update({"skip_loop_filter": "all"} if is_check else {})

    def _start(self) -> None:
        rate = self.stream.guessed_rate or self.stream.average_rate or Fraction(25)
        self.rate = Fraction(rate.numerator, rate.denominator)
        self.start = (self.container.start_time or 0) / av.time_base
        self.has_clock = bool(self.container.format.flags & av.format.Flags.ts_discont.value)
        """Whether the times are a broadcast's, which start anywhere and may start again."""
        self.seconds = (self.container.duration or 0) / av.time_base
        rest = self._decode()
        self.early: list[Any] = []
        """Other tracks' packets from before the first frame."""
        for item in rest:
            if isinstance(item, av.VideoFrame):
                break
            self.early.append(item)
        else:
            raise FileError(DAMAGED if self.damaged_at is not None else "it has no frames")
        self.first = item
        self.rest = itertools.chain(self.early, rest)
        """The later frames, and other tracks' packets."""
        aspect = self.stream.sample_aspect_ratio or self._decoder.sample_aspect_ratio or 1
        self.aspect = Fraction(aspect.numerator, aspect.denominator)
        self.matrix = side_data.display_matrix(item)
        self.orientation = side_data.orientation_of(self.matrix)
        self.is_sideways = self.orientation > 4
        quantizer = side_data.side_data(item).get("VIDEO_ENC_PARAMS")
        self.fidelity = (
            Fidelity.LOSSLESS if quantizer and not quantizer.qp else fidelity_of(self.codec)
        )
        # Some codecs have no flag for it, and leave that to the container.
        self.has_unflagged_fields = (
            self._field_order > side_data.PROGRESSIVE and not item.interlaced_frame
        )
        self.is_interlaced = item.interlaced_frame or self.has_unflagged_fields
        self.is_top_first = (
            side_data.is_top_first(item)
            if item.interlaced_frame
            else self._field_order not in side_data.BOTTOM_FIRST
        )

    def note_damage(self) -> None:
        if self.damaged_at is None:
            self.damaged_at = self._reached

    def decoded(self, decoder: Any, packet: Any) -> list[Any]:
        """Decodes a packet, and goes on past damage as a player would."""
        try:
            frames: list[Any] = decoder.decode(packet)
        except MemoryError:
            raise
        except av.FFmpegError:  # of whatever number, as decoders do not agree on one
            self.note_damage()
            return []
        if any(each.is_corrupt for each in frames):
            self.note_damage()
        return frames

    def _decode(self) -> Iterator[Any]:
        time_base, following, end = self.stream.time_base, 0, 0.0
        previous, step, packets = None, max(round(1 / (self.rate * time_base)), 1), 0
        # AVI holds no presentation times, and FFmpeg's guesses at them come out of order.
        is_untimed = self.container.format.name == "avi"
        clock, numbers = _Clock(), itertools.count()

        with errors_about(self.path, DAMAGED):
            for packet in self.container.demux():
                if packet.is_corrupt:
                    self.note_damage()
                if self.has_clock:
                    clock.mend(packet)
                if packet.pts is not None:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream is not self.stream:
                    yield from [packet] if packet.size else ()
                    continue
                if not packet.size and packet.dts is not None:  # the frame before it stays
                    continue
                packets += bool(packet.size)
                for frame in self.decoded(self._decoder, packet):
                    pts = frame.dts if is_untimed else frame.pts
                    if pts is None or (previous is not None and pts <= previous):
                        pts = following
                    frame.pts, frame.time_base = pts, time_base
                    previous, following, number = pts, pts + step, next(numbers)
                    self._reached = float(following * time_base) - self.start
                    for name in side_data.names_in(frame):
                        self.side_data.setdefault(name, number)
                    yield frame
            self._check_whole(max(end, float(following * time_base)), packets)

    def _check_whole(self, end: float, packets: int) -> None:
        """Compares the length with the header's, since a file cut between packets just ends."""
        demuxer = self.container.format.name.partition(",")[0]
        if demuxer == "mov":
            is_cut = packets < len(self.stream.index_entries)
        elif demuxer == "avi":
            is_cut = end < self.stream.frames * self.stream.time_base - _MOST_MISSING_SECONDS
        else:  # the lengths of the rest are estimates
            is_promised = demuxer in ("matroska", "flv", "mxf")
            is_cut = is_promised and end < self.seconds - _MOST_MISSING_SECONDS
        if is_cut:
            raise EOFError(f"it ends early, at {end:.1f} s")
