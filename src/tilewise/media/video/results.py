"""A step's results as the frames that an encoder takes."""

import av
import numpy as np
from av.video.frame import PictureType

from tilewise.media import alpha
from tilewise.media.failures import FileError
from tilewise.media.output import Losses
from tilewise.media.picture import Pixels, implies_alpha, turned
from tilewise.media.video import side_data, yuv
from tilewise.media.video.codecs import Choice, Kind, Wanted
from tilewise.media.video.layouts import Layout
from tilewise.media.video.pictures import Part, Pictures

_UNDOING = {6: 8, 8: 6}


class Results:
    def __init__(self, pictures: Pictures, holds_rotation: bool, losses: Losses) -> None:
        self._pictures, self._source, self._losses = pictures, pictures.reader, losses
        self._orientation = self._source.orientation if holds_rotation else 1
        self._is_turned = self._orientation != self._source.orientation
        if self._is_turned and self._source.is_interlaced and not pictures.for_masks:
            raise FileError("this format cannot hold the video's rotation; write .mp4 or .mkv")

    def as_stored(self, part: Part) -> Part:
        """Checked, and no longer upright if the file will say how to turn it."""
        pixels = part.pixels[..., 0] if part.pixels.shape[2:] == (1,) else part.pixels
        is_picture = pixels.ndim > 1 and pixels.size and pixels.shape[2:] in ((), (2,), (3,), (4,))
        if not is_picture or pixels.dtype not in (np.uint8, np.uint16):
            raise FileError(
                "a video holds grey or RGB frames of 8 or 16 bits, with or without alpha; "
                f"not {pixels.dtype} of shape {pixels.shape}"
            )
        return Part(turned(pixels, _UNDOING.get(self._orientation, self._orientation)), part.parity)

    def wanted(self, first: Pixels, depth: int | None) -> Wanted:
        source, layout, (height, width) = self._source, self._pictures.layout, first.shape[:2]
        plain = Layout("yuv", block=(2, 2))
        if self._pictures.for_masks:
            return Wanted(plain, height, width)
        has_alpha, bits = implies_alpha(first) or layout.has_alpha, depth or layout.bits
        if layout.family == "gray" and (has_alpha or not self._is_grey(first)):
            layout = Layout("gbr") if source.kind == Kind.LOSSLESS else plain
        return Wanted(
            layout._replace(bits=bits, has_alpha=has_alpha),
            height,
            width,
            source.is_interlaced,
            self._pictures.coding,
            source.codec,
            source.kind,
            source.first.format.name,
            source.stream.codec_context.profile,
        )

    def frame_of(self, parts: list[Part], original: av.VideoFrame, choice: Choice) -> av.VideoFrame:
        """`original`, the frame that they were made from, may be written over."""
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
            yuv.fill(views[0], pixels, self._pictures.like, views[1] if was_clipped else None)
        frame.pts, frame.time_base = original.pts, original.time_base
        frame.duration, frame.pict_type = original.duration, PictureType.NONE
        return frame

    def _may_be_clipped(self, pixels: Pixels, source: yuv.Samples, target: yuv.Samples) -> bool:
        """Whether they are RGB that can be laid over the YUV that it came from."""
        return (
            not (self._pictures.like or self._is_turned or source.layout.family == "gbr")
            and pixels.shape in ((*source.planes[0].shape, 3), (*source.planes[0].shape, 4))
            and source.layout.block == target.layout.block
        )

    def _check(self, pixels: Pixels, choice: Choice) -> None:
        if pixels.shape[:2] != (choice.wanted.height, choice.wanted.width):
            raise FileError("the results differ in size, and a video's frames cannot")
        if implies_alpha(pixels) and not choice.layout.has_alpha and not alpha.is_opaque(pixels):
            self._losses.add(f"the transparency, which is black in {choice.codec}")
        if choice.layout.family == "gray" and not self._is_grey(pixels):
            self._losses.add("the colours that appear after the first frame")

    def _is_grey(self, pixels: Pixels) -> bool:
        if self._pictures.like or pixels.shape[2:] in ((), (2,)):
            return True
        return all(np.array_equal(pixels[..., 0], pixels[..., other]) for other in (1, 2))

    def _blank(self, original: av.VideoFrame, choice: Choice) -> av.VideoFrame:
        """PyAV cannot set a frame's field flags or side data, but a conversion keeps them."""
        form = choice.wanted.width, choice.wanted.height, choice.layout.name
        has_side_data = side_data.OF_EACH_FRAME & side_data.names_in(original)
        if self._pictures.for_masks or not (original.interlaced_frame or has_side_data):
            return av.VideoFrame(*form)
        if original.interlaced_frame and not choice.wanted.is_interlaced:
            self._losses.add("the interlacing flag of frames after the first")
        return original.reformat(*form, interpolation="POINT", threads=1)
