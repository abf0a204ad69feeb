"""The video track of a file that is being written."""

from fractions import Fraction
from typing import Any

import av
from av.codec.context import Flags

from tilewise.media.video import readback, side_data
from tilewise.media.video.codecs import EncoderChoice
from tilewise.media.video.containers import CONTAINERS, QUICKTIME
from tilewise.media.video.reader import VideoReader
from tilewise.media.video.tracks import is_remade
from tilewise.media.video.yuv import layout_of

_ANY_LEVEL = -99
_FINEST_MPEG4_TIME = Fraction(1, 60000)
_MOST_JITTER_SECONDS = 0.002


class Encoder:
    """Encodes the video track. With a `source`, it copies that video's tags and timing."""

    def __init__(
        self,
        container: Any,
        choice: EncoderChoice,
        rate: Fraction,
        source: VideoReader | None = None,
    ) -> None:
        self._container, self._choice, self._muxer = container, choice, container.format.name
        self._durations: dict[int, int] = {}
        self._count, self._previous, self._phase = 0, 0, 0.0
        self.has_moved_frames = False
        if source and _is_alike(choice, source):
            self._stream = self._copy_of(source.stream)
        else:
            self._stream = container.add_stream(choice.library)
        context, wanted = self._stream.codec_context, choice.wanted
        context.width, context.height, context.framerate = wanted.width, wanted.height, rate
        context.pix_fmt, context.thread_type = choice.pixel_format, "AUTO"
        context.colorspace, context.color_range = choice.coding.tags
        context.options.update(choice.options)
        if choice.codec == "hevc" and self._muxer in QUICKTIME:
            context.codec_tag = "hvc1"  # the only one that Apple's players take
        self._time_base = self._stream.time_base = context.time_base = self._unit(rate, source)
        if source:
            self._describe(source)
        context.open()

    def _copy_of(self, template: Any) -> Any:
        """Copies a stream, the only way to keep its projection, cropping and colour data."""
        stream = self._container.add_stream_from_template(template, opaque=False)
        context = stream.codec_context
        context.extradata, context.bit_rate, context.level = None, 0, _ANY_LEVEL
        context.flags = av.CodecContext.create(self._choice.library, "w").flags
        if self._container.format.flags & av.format.Flags.global_header.value:
            context.flags |= Flags.global_header
        return stream

    def _unit(self, rate: Fraction, source: VideoReader | None) -> Any:
        codec = self._choice.codec
        if (
            not source
            or not CONTAINERS[self._muxer].has_times
            or codec.startswith(("mpeg1", "mpeg2"))
        ):
            return 1 / rate
        time_base = source.stream.time_base
        return (
            _FINEST_MPEG4_TIME if codec == "mpeg4" and time_base.denominator > 0xFFFF else time_base
        )

    def _describe(self, source: VideoReader) -> None:
        stream, context, choice = self._stream, self._stream.codec_context, self._choice
        if choice.wanted.coding:
            first = source.first
            context.color_primaries, context.color_trc = first.color_primaries, first.color_trc
            context.options.update(side_data.hdr_options(first, choice.codec, choice.options))
        aspect = source.aspect
        if CONTAINERS[self._muxer].holds_rotation:
            stream.set_display_matrix(source.matrix)
        elif source.is_sideways:
            aspect = 1 / aspect
        context.sample_aspect_ratio, context.field_order = aspect, side_data.PROGRESSIVE
        if choice.wanted.is_interlaced:
            _, context.field_order = (
                side_data.TOP_FIRST if source.is_top_first else side_data.BOTTOM_FIRST
            )
            if choice.codec not in ("mjpeg", "wmv2", "mpeg1video"):  # which have no such mode
                context.flags |= Flags.interlaced_dct | Flags.interlaced_me
        for each in (*filter(is_remade, source.others), source.stream):
            stream.metadata.update(readback.tags_of(each))
        stream.disposition = source.stream.disposition

    def write(self, frame: Any, origin: float = 0.0) -> None:
        """Encodes one frame. `origin` is the source's time at which the output starts."""
        ticks = frame.pts
        if frame.time_base != self._time_base or origin:
            ticks = (frame.time - origin) / self._time_base
            frame.duration = round(float(frame.duration * frame.time_base / self._time_base))
        if not self._count:
            self._previous, self._phase = round(ticks) - 1, ticks - round(ticks)
        pts = self._previous + 1
        if CONTAINERS[self._muxer].has_times or self._muxer == "avi":  # which can skip a frame
            pts = max(pts, round(ticks - self._phase))
        jitter = abs(pts + self._phase - ticks) * self._time_base
        self.has_moved_frames |= jitter > _MOST_JITTER_SECONDS
        frame.pts, frame.time_base = pts, self._time_base
        self._durations[pts], self._previous, self._count = frame.duration, pts, self._count + 1
        self._mux(self._stream.encode(frame))

    def finish(self) -> None:
        packets = self._stream.encode(None)
        for packet in packets if self._count < 3 else ():
            packet.dts = packet.pts  # x265 leaves it uninitialized for so few
        self._mux(packets)

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            # Encoders forget it, and the last frame's sets the video's length.
            packet.duration = self._durations.pop(packet.pts, 0) or packet.duration
            self._container.mux(packet)


def _is_alike(choice: EncoderChoice, source: VideoReader) -> bool:
    first, wanted = source.first, choice.wanted
    return (
        choice.codec == wanted.codec == source.stream.codec_context.name
        and choice.library == av.Codec(choice.codec, "w").name
        and choice.layout == layout_of(first.format)
        and (wanted.width, wanted.height) == (first.width, first.height)
        and side_data.DOLBY_VISION not in source.side_data  # the copy would promise it
    )
