"""Planar YUV to RGB and back, as stencils on the frame's own planes.

FFmpeg's converter either darkens the picture by a level or two or takes longer than decoding it.
A chroma sample covers its whole block both ways, so pixels that a filter leaves alone stay as
they were.
"""

import re
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange

import tilewise as tw
from tilewise.media.picture import Pixels, full_scale

UNSPECIFIED, BT601 = 2, 6
_RED_AND_BLUE = {
    1: (0.2126, 0.0722), UNSPECIFIED: (0.299, 0.114), 4: (0.30, 0.11), 5: (0.299, 0.114),
    BT601: (0.299, 0.114), 7: (0.212, 0.087), 9: (0.2627, 0.0593),
}  # fmt: skip
"""Their shares of luma, by FFmpeg's number for the colour space."""


class Coding(NamedTuple):
    red: float
    blue: float
    black: int
    grey: int
    """The chroma of no colour."""
    luma_step: float
    """For one level of RGB."""
    chroma_step: float


def is_known(colorspace: int) -> bool:
    return colorspace in _RED_AND_BLUE


def is_planar(frame: av.VideoFrame) -> bool:
    """Whether `to_rgb` takes it."""
    if not re.fullmatch(r"yuvj?4(20|22|44)p(1[026]le)?", frame.format.name):
        return False
    rows, columns = _block(frame)
    return is_known(frame.colorspace) and frame.height % rows == frame.width % columns == 0


def _block(frame: av.VideoFrame) -> tuple[int, int]:
    return 2 // frame.format.chroma_height(2), 2 // frame.format.chroma_width(2)


def _coding(frame: av.VideoFrame, white: int) -> Coding:
    scale = 1 << (frame.format.components[0].bits - 8)
    is_full = frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")
    black, luma, chroma = (
        (0, *[256 * scale - 1] * 2) if is_full else (n * scale for n in (16, 219, 224))
    )
    return Coding(
        *_RED_AND_BLUE[frame.colorspace], black, 128 * scale, luma / white, chroma / white
    )


def _planes(frame: av.VideoFrame) -> list[Pixels]:
    dtype = np.uint8 if frame.format.components[0].bits == 8 else np.uint16
    return [
        np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]


@tw.stencil(layout="HNWC")
def _rgb(luma: Any, u: Any, v: Any, coding: tw.Const) -> Any:
    """`luma` has the rows of a block as its batch and the columns as its channels."""
    blue = (u[0, 0] - coding.grey) * (2 * (1 - coding.blue) / coding.chroma_step)
    red = (v[0, 0] - coding.grey) * (2 * (1 - coding.red) / coding.chroma_step)
    share = 1 - coding.red - coding.blue
    green = red * (-coding.red / share) + blue * (-coding.blue / share)
    levels = [(each - coding.black) * (1 / coding.luma_step) for each in luma[0, 0]]
    return [level + tint for level in levels for tint in (red, green, blue)]


def to_rgb(frame: av.VideoFrame) -> Pixels:
    luma, u, v = _planes(frame)
    rows, columns = _block(frame)
    blocks = luma.reshape(-1, rows, u.shape[1], columns)
    rgb = _rgb(blocks, u, v, _coding(frame, full_scale(luma.dtype)), dtype=luma.dtype)
    return np.asarray(rgb).reshape(frame.height, frame.width, 3)


def _brightness(colour: Any, coding: Coding) -> Any:
    red, green, blue = colour
    return coding.red * red + (1 - coding.red - coding.blue) * green + coding.blue * blue


@tw.stencil
def _luma(img: Any, coding: tw.Const, is_grey: tw.Const) -> Any:
    level = img[0, 0] if is_grey else _brightness(img[0, 0], coding)
    return coding.black + coding.luma_step * level


@tw.stencil(layout="HWC")
def _chroma(coding: tw.Const, *rows: Any) -> Any:
    """Each of `rows` has one row of a block as its channels."""
    values = [value for row in rows for value in row[0, 0]]
    red, green, blue = (sum(values[channel::3]) * 1.0 for channel in range(3))
    level, step = _brightness((red, green, blue), coding), coding.chroma_step * 3 / len(values)
    return tuple(
        tw.minimum(coding.grey + (colour - level) * (step / 2 / (1 - share)), 2 * coding.grey - 1)
        for colour, share in ((blue, coding.blue), (red, coding.red))
    )


def fill(frame: av.VideoFrame, pixels: Pixels) -> None:
    """Sets a planar frame's contents from contiguous grey or RGB pixels."""
    luma, u, v = _planes(frame)
    coding = _coding(frame, full_scale(pixels.dtype))
    _luma(pixels, coding, pixels.ndim == 2, out=luma)
    if pixels.ndim == 2:
        u[:] = v[:] = coding.grey
    else:
        blocks = pixels.reshape(u.shape[0], _block(frame)[0], u.shape[1], -1)
        _chroma(coding, *blocks.swapaxes(0, 1), out=(u, v))
