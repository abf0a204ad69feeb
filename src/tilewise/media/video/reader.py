"""Decoding a video's pictures, and passing its sound and subtitles along undecoded."""

import itertools
import threading
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from tilewise.media import alpha
from tilewise.media.failures import FileError, naming
from tilewise.media.picture import Pixels, check_size, turned
from tilewise.media.video import MUXERS, yuv

_DAMAGED = "the video is truncated or damaged"
_MOST_MISSING_SECONDS = 0.25
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8,
}  # fmt: skip
"""EXIF's number for the signs of a display matrix."""


def open_container(path: Any, mode: Any, muxer: str | None, options: dict[str, str]) -> Any:
    # Tags that are not UTF-8 pass through. PyAV 19, which needs Python 3.12, always does so.
    tags: Any = {"metadata_errors": "surrogateescape"} if av.__version__.startswith("18.") else {}
    # Without the prefix, FFmpeg would take a name with a colon for a protocol.
    return av.open(f"file:{Path(path).absolute()}", mode, muxer, container_options=options, **tags)


def is_rgb(frame: av.VideoFrame) -> bool:
    return frame.format.is_rgb or frame.format.has_palette


class Reader:
    def __init__(self, path: Path, max_pixels: int) -> None:
        self.path = path
        with naming(path):
            with open(path, "rb") as file:
                if not file.read(1):
                    raise FileError("the file is empty")
            try:
                # Other formats, such as playlists, can name further files and hosts.
                known = {"format_whitelist": ",".join(MUXERS.values())}
                self.container = open_container(path, "r", None, known)
            except av.FFmpegError:
                raise FileError("it is not a video, or is truncated or damaged") from None
        try:
            with naming(path, _DAMAGED):
                self._start(max_pixels)
        except BaseException:
            self.close()
            raise

    def _start(self, max_pixels: int) -> None:
        streams = self.container.streams
        moving = [each for each in streams.video if not each.disposition & Disposition.attached_pic]
        if len(moving) != 1:
            raise FileError(f"it has {len(moving) or 'no'} video tracks, and should have one")
        (self.stream,) = moving
        if not self.stream.codec_context:
            raise FileError("PyAV has no decoder for its video")
        check_size(self.stream.width * self.stream.height, max_pixels)
        self.stream.thread_type = "AUTO"
        known = (each for each in streams if each.codec_context or each.type == "attachment")
        self.carried = [each for each in known if each is not self.stream and each.type != "data"]
        self.left_out = len(streams) - len(self.carried) - 1
        self.rate = self.stream.guessed_rate or self.stream.average_rate or Fraction(25)
        self.start = (self.container.start_time or 0) / av.time_base
        self.seconds = (self.container.duration or 0) / av.time_base
        rest, early = self._decode(), []
        for item in rest:
            if isinstance(item, av.VideoFrame):
                break
            early.append(item)
        else:
            raise FileError("it has no frames")
        self.first = item
        self.items = itertools.chain([item], early, rest)
        """Frames, and other tracks' packets. A frame comes first."""
        sides: Any = item.side_data
        matrix = sides.get("DISPLAYMATRIX")
        self.matrix = None if matrix is None else np.frombuffer(matrix, np.int32).tolist()
        signs = np.sign(self.matrix)[[0, 1, 3, 4]].tolist() if self.matrix else ()
        self.orientation = _ORIENTATIONS.get(tuple(signs), 1)
        self.bits = max(each.bits for each in item.format.components)
        self.is_deep, self.was_resized = self.bits > 8, False
        self._has_alpha = any(each.is_alpha for each in item.format.components[1:])
        self._reformatter, self._reformatting = VideoReformatter(), threading.Lock()

    def close(self) -> None:
        self.container.close()

    def _decode(self) -> Iterator[Any]:
        time_base, following, end = self.stream.time_base, 0, 0.0
        assert time_base
        previous, step, packets = None, max(round(1 / (self.rate * time_base)), 1), 0
        # AVI holds no presentation times, and FFmpeg's guesses at them come out of order.
        is_untimed = self.container.format.name == "avi"
        with naming(self.path, _DAMAGED):
            for packet in self.container.demux(self.stream, *self.carried):
                if packet.is_corrupt:
                    raise EOFError("part of it is missing")
                if packet.pts is not None:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream is not self.stream:
                    yield from [packet] if packet.size else ()
                    continue
                packets += bool(packet.size)
                for frame in self.stream.decode(packet):
                    if frame.is_corrupt:
                        raise EOFError("a frame cannot be decoded")
                    pts = frame.dts if is_untimed else frame.pts
                    if pts is None or (previous is not None and pts <= previous):
                        pts = following
                    frame.pts, frame.time_base = pts, time_base
                    previous, following = pts, pts + step
                    yield frame
            self._check_whole(max(end, float(following * time_base)), packets)

    def _check_whole(self, end: float, packets: int) -> None:
        """A file cut between two packets just ends, so compare with what its header promises."""
        if "mov" in self.container.format.name:
            is_cut = packets < len(self.stream.index_entries)
        elif self.container.format.name == "avi":
            is_cut = end < self.stream.frames * (self.stream.time_base or 0) - _MOST_MISSING_SECONDS
        else:
            is_cut = end < self.seconds - _MOST_MISSING_SECONDS
        if is_cut:
            raise EOFError(f"it ends early, at {end:.1f} s")

    def pixels_of(self, frame: av.VideoFrame) -> Pixels:
        """Upright RGB, at the first frame's size; 16-bit if the video has more than 8."""
        with naming(self.path, _DAMAGED):
            if self._has_alpha and not alpha.is_opaque(frame.to_ndarray(format="rgba")):
                raise FileError("video with transparency is not supported")
            width, height = self.first.width, self.first.height
            differs = (frame.width, frame.height) != (width, height)
            if differs:
                self.was_resized = True
            if differs or not yuv.is_planar(frame):
                is_yuv = yuv.is_known(frame.colorspace) and not is_rgb(frame)
                shallow, deep = ("yuv444p", "yuv444p16le") if is_yuv else ("rgb24", "rgb48le")
                layout = deep if self.is_deep else shallow
                with self._reformatting:
                    frame = self._reformatter.reformat(frame, width, height, layout)
        pixels = frame.to_ndarray() if frame.format.is_rgb else yuv.to_rgb(frame)
        return turned(pixels, self.orientation)
