"""Encoding frames into a video that is otherwise like the one they came from."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange

from tilewise.media.failures import FileError
from tilewise.media.picture import Pixels, turned
from tilewise.media.video import yuv
from tilewise.media.video.reader import Reader, is_rgb, open_container

DEEPEST_BITS = 10
_UNDOING = {6: 8, 8: 6}
_QUALITY = 65
_ENCODERS: dict[bool, tuple[str, int, dict[str, str]]] = {
    False: ("libx264", 51, {"preset": "veryfast"}),
    True: ("libvpx-vp9", 63, {"b": "0", "cpu-used": "5", "row-mt": "1"}),
}
"""By whether the container is WebM: the encoder, its worst rate factor, and its options."""


def _add_video(
    container: Any, muxer: str, frame: av.VideoFrame, rate: Any, quality: int | None
) -> Any:
    """A stream for frames like `frame`."""
    name, worst, options = _ENCODERS[muxer == "webm"]
    options = {**options, "crf": str(round(worst * (100 - (quality or _QUALITY)) / 100))}
    stream: Any = container.add_stream(name, rate, options)
    stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, frame.format.name
    stream.colorspace, stream.color_range = frame.colorspace, frame.color_range
    stream.thread_type = "AUTO"
    return stream


def _open(path: Any, muxer: str) -> Any:
    options = {"movflags": "+faststart"} if muxer in ("mp4", "mov") else {}
    return open_container(path, "w", muxer, options)


def write_frames(
    path: Any, muxer: str, frames: Iterable[Pixels], rate: int, quality: int | None
) -> None:
    """A new video of 8-bit RGB frames, in constant memory."""
    with _open(path, muxer) as container:
        stream = None
        for number, pixels in enumerate(frames):
            height, width = pixels.shape[:2]
            frame = av.VideoFrame(
                width, height, "yuv444p" if width % 2 or height % 2 else "yuv420p"
            )
            frame.colorspace, frame.color_range = yuv.BT601, ColorRange.MPEG
            frame.pts, frame.time_base = number, Fraction(1, rate)
            yuv.fill(frame, pixels)
            stream = stream or _add_video(container, muxer, frame, rate, quality)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None) if stream else [])


class Writer:
    def __init__(self, path: Any, muxer: str, source: Reader, quality: int | None) -> None:
        self._source, self._muxer, self._quality = source, muxer, quality
        self.container = _open(path, muxer)
        self._stream: Any = None
        self._copies: dict[int, Any] = {}
        self._durations: dict[int, int] = {}
        first = source.first
        is_yuv = yuv.is_known(first.colorspace) and not is_rgb(first)
        self._colorspace = first.colorspace if is_yuv else yuv.BT601
        is_full = first.color_range == ColorRange.JPEG and is_yuv
        self._range = ColorRange.JPEG if is_full else ColorRange.MPEG
        self._time_base = 1 / source.rate if muxer == "avi" else source.stream.time_base

    def frame_of(self, pixels: Pixels, original: av.VideoFrame) -> av.VideoFrame:
        """Grey or RGB `pixels` as the encoder wants them, at the time of `original`."""
        pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
        if pixels.shape[2:] not in ((), (3,)) or pixels.dtype not in (np.uint8, np.uint16):
            raise FileError(
                f"a video holds grey or RGB frames of 8 or 16 bits, not {pixels.dtype} of shape "
                f"{pixels.shape}"
            )
        orientation = self._source.orientation
        pixels = turned(pixels, _UNDOING.get(orientation, orientation))
        height, width = pixels.shape[:2]
        frame = av.VideoFrame(width, height, self._pixel_format(width, height))
        frame.colorspace, frame.color_range = self._colorspace, self._range
        yuv.fill(frame, pixels)
        frame.pts, frame.time_base = original.pts, original.time_base
        frame.duration = original.duration
        return frame

    def _pixel_format(self, width: int, height: int) -> str:
        """As much colour detail as the source has. Halving it takes even sizes."""
        like = self._source.first.format
        is_grey = len(like.components) == 1 and not like.has_palette
        if width % 2 or (like.chroma_width(2) == 2 and not is_grey):
            chroma = "444"
        elif height % 2 or (like.chroma_height(2) == 2 and not is_grey):
            chroma = "444" if self._muxer == "webm" else "422"
        else:
            chroma = "420"
        return f"yuv{chroma}p" + f"{DEEPEST_BITS}le" * self._source.is_deep

    def write(self, item: Any) -> None:
        """Takes a frame from `frame_of`, or a packet of one of the source's other tracks."""
        if isinstance(item, av.Packet):
            item.stream = self._copies[item.stream.index]
            self.container.mux(item)
            return
        if self._stream is None:
            self._add_streams(item)
        if item.time_base == self._time_base:
            self._durations[item.pts] = item.duration
        self._encode(item)

    def finish(self) -> None:
        self._encode(None)
        self.container.close()

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            # Encoders forget it, and the last frame's sets the video's length.
            packet.duration = self._durations.pop(packet.pts, packet.duration)
            self.container.mux(packet)

    def _add_streams(self, frame: av.VideoFrame) -> None:
        source = self._source
        stream = _add_video(self.container, self._muxer, frame, source.rate, self._quality)
        stream.time_base = stream.codec_context.time_base = self._time_base
        stream.color_primaries, stream.color_trc = (
            source.first.color_primaries,
            source.first.color_trc,
        )
        stream.codec_context.sample_aspect_ratio = source.stream.sample_aspect_ratio or Fraction(1)
        if source.orientation != 1 and self._muxer not in ("mp4", "mov", "matroska", "webm"):
            raise FileError("this format cannot hold the video's rotation; write .mp4 or .mkv")
        stream.set_display_matrix(source.matrix)
        self._stream = stream
        for each in source.carried:
            self._copies[each.index] = self._copy_of(each)
        for each in (source.stream, *source.carried):
            self._describe(self._copies.get(each.index, stream), each)
        self.container.metadata.update(source.container.metadata)
        self.container.set_chapters(source.container.chapters())
        try:
            self.container.start_encoding()
        except ValueError:
            if not source.carried:
                raise
            raise self._cannot_hold(source.carried) from None

    def _copy_of(self, stream: Any) -> Any:
        try:
            return self.container.add_stream_from_template(stream, opaque=True)
        except ValueError:
            raise self._cannot_hold([stream]) from None

    def _describe(self, stream: Any, like: Any) -> None:
        stale = ("encoder", "duration", "bps", "number_of_", "_statistics_")
        stream.metadata.update(
            {key: text for key, text in like.metadata.items() if not key.lower().startswith(stale)}
        )
        stream.disposition = like.disposition

    def _cannot_hold(self, streams: list[Any]) -> FileError:
        tracks = " and ".join(
            f"{getattr(each, 'name', None) or ''} {each.type}" for each in streams
        )
        return FileError(
            f"this format cannot hold the source's {tracks.strip()}; "
            f"write {self._source.path.suffix.lower()}"
        )
