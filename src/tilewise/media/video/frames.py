"""Converting decoded frames to the pixel arrays that a step takes, and its results back."""

import threading
from typing import Any, Literal, NamedTuple

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

import tilewise as tw
from tilewise.files import FileError, errors_about
from tilewise.media import alpha
from tilewise.media.output import Losses
from tilewise.media.picture import Pixels, implies_alpha, oriented
from tilewise.media.video import side_data, yuv
from tilewise.media.video.codecs import EncoderChoice, Fidelity, VideoSpec
from tilewise.media.video.reader import DAMAGED, VideoReader
from tilewise.media.video.yuv import PixelLayout, layout_of

Purpose = Literal["any", "linear", "masks"]
"""What the pixels are for. A linear filter gets Y, U and V, in which nothing is clipped.

Masks describe the video and are no version of it. They are made from whole frames without alpha.
"""
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}


class FramePart(NamedTuple):
    """A frame, or one field of an interlaced frame."""

    pixels: Pixels
    parity: int | None = None


class FrameUnpacker:
    """Converts decoded frames to pixel arrays. Any thread may call the methods."""

    def __init__(
        self, reader: VideoReader, purpose: Purpose, depth: int | None, losses: Losses
    ) -> None:
        self.reader, self.for_masks, self._losses = reader, purpose == "masks", losses
        self._reformatter, self._reformatting = VideoReformatter(), threading.Lock()
        first = reader.first
        self.layout = layout_of(first.format)
        if first.format.has_palette and not alpha.is_opaque(first.to_ndarray(format="rgba")):
            self.layout = self.layout._replace(has_alpha=True)
        self.dtype = np.dtype(np.uint8 if self.layout.bits == 8 else np.uint16)
        self.coding = yuv.coding_of(first)
        self.has_alpha = self.layout.has_alpha and not self.for_masks
        is_plain_yuv = self.layout.family != "gbr" and not self.has_alpha and not depth
        self.pixel_coding = self.coding if purpose == "linear" and is_plain_yuv else None
        """The colour coding of the arrays, if it is not RGB."""

    def planar(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Converts a frame to the first frame's size and layout, flagged if it is interlaced."""
        reader, first = self.reader, self.reader.first
        is_resized = (frame.width, frame.height) != (first.width, first.height)
        with errors_about(reader.path, DAMAGED):
            if is_resized or frame.format.name.replace("yuvj", "yuv") != self.layout.name:
                if is_resized and not self.for_masks:
                    self._losses.add("the sizes of frames that were scaled to that of the first")
                if layout_of(frame.format) != layout_of(first.format) and not self.for_masks:
                    self._losses.add("the pixel formats of frames that differ from the first")
                with self._reformatting:
                    frame = self._reformatter.reformat(
                        frame, first.width, first.height, self.layout.name
                    )
            if reader.has_unflagged_fields and not frame.interlaced_frame:
                frame = side_data.flagged(frame, reader.is_top_first)
        return frame

    def parts_of(self, frame: av.VideoFrame) -> list[FramePart]:
        """Splits a frame from `planar` into upright parts, in order of time."""
        samples, orientation = yuv.samples_of(frame), self.reader.orientation
        with errors_about(self.reader.path):
            if self.for_masks or not has_fields(frame):
                samples = samples.without_alpha() if self.for_masks else samples
                return [
                    FramePart(
                        oriented(yuv.to_pixels(samples, self.dtype, self.pixel_coding), orientation)
                    )
                ]
            parts = []
            for parity in (0, 1) if self.reader.is_top_first else (1, 0):
                field = yuv.to_pixels(samples.field(parity), self.dtype, self.pixel_coding)
                whole = at_full_height(field, parity, frame.height)
                parts.append(FramePart(oriented(whole, orientation), parity))
            return parts


def has_fields(frame: av.VideoFrame) -> bool:
    """Whether a frame is interlaced, with a row of chroma for each field."""
    return frame.interlaced_frame and min(each.height for each in frame.planes) > 1


@tw.stencil(layout="HWC", mode="nearest")
def _between(field: Any, step: tw.Const) -> Any:
    return (field[0, 0] + field[step, 0]) * 0.5


def at_full_height(field: Pixels, parity: int, height: int) -> Pixels:
    """Interpolates the other field's rows from this field's, so that a window keeps its shape."""
    whole = np.empty((2 * len(field) + 1, *field.shape[1:]), field.dtype)
    whole[parity:-1:2] = field
    _between(field, 1 - 2 * parity, out=whole[1 - parity : -1 : 2])
    whole[-1] = field[-1]
    return whole[:height]


class FramePacker:
    def __init__(self, unpacker: FrameUnpacker, holds_rotation: bool, losses: Losses) -> None:
        self._unpacker, self._source, self._losses = unpacker, unpacker.reader, losses
        self._orientation = self._source.orientation if holds_rotation else 1
        self._is_rotated = self._orientation != self._source.orientation
        if self._is_rotated and self._source.is_interlaced and not unpacker.for_masks:
            raise FileError("this format cannot hold the video's rotation; write .mp4 or .mkv")

    def as_stored(self, part: FramePart) -> FramePart:
        """Checks a result, and undoes its orientation if the file will store the rotation."""
        pixels = part.pixels[..., 0] if part.pixels.shape[2:] == (1,) else part.pixels
        is_picture = pixels.ndim > 1 and pixels.size and pixels.shape[2:] in ((), (2,), (3,), (4,))
        if not is_picture or pixels.dtype not in (np.uint8, np.uint16):
            raise FileError(
                "a video holds grey or RGB frames of 8 or 16 bits, with or without alpha; "
                f"not {pixels.dtype} of shape {pixels.shape}"
            )
        return FramePart(
            oriented(pixels, _INVERSE_ORIENTATIONS.get(self._orientation, self._orientation)),
            part.parity,
        )

    def wanted(self, first: Pixels, depth: int | None) -> VideoSpec:
        source, layout, (height, width) = self._source, self._unpacker.layout, first.shape[:2]
        plain = PixelLayout("yuv", block=(2, 2))
        if self._unpacker.for_masks:
            return VideoSpec(plain, height, width)
        has_alpha, bits = implies_alpha(first) or layout.has_alpha, depth or layout.bits
        if layout.family == "gray" and (has_alpha or not self._is_grey(first)):
            layout = PixelLayout("gbr") if source.fidelity == Fidelity.LOSSLESS else plain
        return VideoSpec(
            layout._replace(bits=bits, has_alpha=has_alpha),
            height,
            width,
            source.is_interlaced,
            self._unpacker.coding,
            source.codec,
            source.fidelity,
            source.first.format.name,
            source.stream.codec_context.profile,
        )

    def frame_of(
        self, parts: list[FramePart], original: av.VideoFrame, choice: EncoderChoice
    ) -> av.VideoFrame:
        """Packs the parts into a frame. It may overwrite `original`, which they came from."""
        source, frame = yuv.samples_of(original), self._blank(original, choice)
        if frame is original:
            source = source.copy()
            frame.make_writable()
        frame.colorspace, frame.color_range = choice.coding.tags
        target = yuv.samples_of(frame)
        for pixels, parity in parts:
            self._check(pixels, choice)
            was_clipped = self._may_be_clipped(pixels, source, target)
            views = target, source
            if parity is not None:
                pixels, views = pixels[parity::2], (target.field(parity), source.field(parity))
            yuv.fill(
                views[0], pixels, self._unpacker.pixel_coding, views[1] if was_clipped else None
            )
        frame.pts, frame.time_base = original.pts, original.time_base
        frame.duration, frame.pict_type = original.duration, PictureType.NONE
        return frame

    def _may_be_clipped(self, pixels: Pixels, source: yuv.Samples, target: yuv.Samples) -> bool:
        """Whether the pixels are RGB that lines up with the YUV that it came from."""
        return (
            not (self._unpacker.pixel_coding or self._is_rotated or source.layout.family == "gbr")
            and pixels.shape in ((*source.planes[0].shape, 3), (*source.planes[0].shape, 4))
            and source.layout.block == target.layout.block
        )

    def _check(self, pixels: Pixels, choice: EncoderChoice) -> None:
        if pixels.shape[:2] != (choice.wanted.height, choice.wanted.width):
            raise FileError("the results differ in size, and a video's frames cannot")
        if implies_alpha(pixels) and not choice.layout.has_alpha and not alpha.is_opaque(pixels):
            self._losses.add(f"the transparency, which is black in {choice.codec}")
        if choice.layout.family == "gray" and not self._is_grey(pixels):
            self._losses.add("the colours that appear after the first frame")

    def _is_grey(self, pixels: Pixels) -> bool:
        if self._unpacker.pixel_coding or pixels.shape[2:] in ((), (2,)):
            return True
        return all(np.array_equal(pixels[..., 0], pixels[..., other]) for other in (1, 2))

    def _blank(self, original: av.VideoFrame, choice: EncoderChoice) -> av.VideoFrame:
        """A frame to fill. PyAV cannot set field flags or side data; conversion keeps them."""
        size_and_format = choice.wanted.width, choice.wanted.height, choice.layout.name
        has_side_data = side_data.OF_EACH_FRAME & side_data.names_in(original)
        if self._unpacker.for_masks or not (original.interlaced_frame or has_side_data):
            return av.VideoFrame(*size_and_format)
        if original.interlaced_frame and not choice.wanted.is_interlaced:
            self._losses.add("the interlacing flag of frames after the first")
        return original.reformat(*size_and_format, interpolation="POINT", threads=1)
