"""Pixel formats, and stencils that convert a frame's planes to interleaved pixels and back.

FFmpeg's converter either darkens the picture by a level or two or takes longer than decoding it. A
chroma sample covers its whole block both ways, so pixels that a filter leaves alone stay as they
were.
"""

import functools
from typing import Any, Literal, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange

import tilewise as tw
from tilewise.files import FileError
from tilewise.media.picture import Pixels, full_scale

_PLANAR_BITS = (8, 9, 10, 12, 14, 16)
_SAMPLINGS = {
    (1, 1): "444", (1, 2): "422", (2, 2): "420", (2, 1): "440", (1, 4): "411", (4, 4): "410",
}  # fmt: skip
IDENTITY, UNSPECIFIED, BT601, _YCGCO = 0, 2, 6, 8
_RED_AND_BLUE = {
    1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593),
    **dict.fromkeys((IDENTITY, UNSPECIFIED, 3, 5, BT601), (0.299, 0.114)),
}  # fmt: skip
"""The shares of red and blue in luma, by FFmpeg's number for the colour space."""
Affine = tuple[tuple[float, ...], ...]
"""For each of three channels, the weights of three others and a constant."""


class PixelLayout(NamedTuple):
    family: Literal["yuv", "gbr", "gray"]
    bits: int = 8
    block: tuple[int, int] = (1, 1)
    """The rows and columns that share one sample of chroma."""
    has_alpha: bool = False

    @property
    def name(self) -> str:
        """FFmpeg's name for the planar format with this layout."""
        alpha, depth = "a" * self.has_alpha, f"{self.bits}le" * (self.bits > 8)
        if self.family == "gray":
            return f"gray{depth}"
        return f"{self.family}{alpha}{_SAMPLINGS[self.block] * (self.family == 'yuv')}p{depth}"

    @property
    def sampling(self) -> str:
        return ":".join(_SAMPLINGS[self.block])


def bits_of(fmt: av.VideoFormat) -> int:
    return max(each.bits for each in fmt.components)


def is_float(fmt: av.VideoFormat) -> bool:
    return "f16" in fmt.name or "f32" in fmt.name


def layout_of(fmt: av.VideoFormat) -> PixelLayout:
    """The smallest planar layout that holds a pixel format, up to 16 bits."""
    count, bits = len(fmt.components), bits_of(fmt)
    bits = next((each for each in _PLANAR_BITS if each >= bits), 16)
    if fmt.is_rgb or fmt.has_palette or count == 2 or fmt.name.startswith("xyz"):
        return PixelLayout("gbr", bits, has_alpha=count in (2, 4))
    if count == 1:
        return PixelLayout("gray", bits)
    return PixelLayout(
        "yuv", bits, (4 // fmt.chroma_height(4), 4 // fmt.chroma_width(4)), count == 4
    )


class Coding(NamedTuple):
    """How three numbers stand for a colour."""

    family: str
    bits: int
    colorspace: int = IDENTITY
    is_full: bool = True

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def tags(self) -> tuple[int, int]:
        """A frame's colour space and range."""
        return self.colorspace, ColorRange.JPEG if self.is_full else ColorRange.MPEG

    def from_rgb(self) -> Pixels:
        """The 4x4 matrix, for RGB from 0 to 1."""
        matrix, step = np.eye(4), 1 << (self.bits - 8)
        if self.family in ("rgb", "gbr"):
            matrix[:3] = self.top * matrix[["rgb".index(each) for each in self.family]]
            return matrix
        ranges = (self.top,) * 3 if self.is_full else (219 * step, 224 * step, 224 * step)
        matrix[:3, :3] = _luma_and_chroma(self.colorspace) * np.array(ranges)[:, None]
        matrix[0, 3] = 0 if self.is_full else 16 * step
        matrix[1:3, 3] = 0 if self.family == "gray" else 128 * step
        return matrix


def _luma_and_chroma(colorspace: int) -> Pixels:
    if colorspace == _YCGCO:
        return np.array([[0.25, 0.5, 0.25], [-0.25, 0.5, -0.25], [0.5, 0, -0.5]])
    if colorspace not in _RED_AND_BLUE:
        raise FileError(f"its colour space, number {colorspace} of H.273, is not supported")
    red, blue = _RED_AND_BLUE[colorspace]
    luma, (pure_red, _, pure_blue) = np.array([red, 1 - red - blue, blue]), np.eye(3)
    return np.array([luma, (pure_blue - luma) / (2 - 2 * blue), (pure_red - luma) / (2 - 2 * red)])


@functools.cache
def _conversion(source: Coding, target: Coding, is_grey: bool = False) -> Affine:
    matrix = target.from_rgb() @ np.linalg.inv(source.from_rgb())
    if is_grey:
        matrix[:, 0], matrix[:, 1:3] = matrix[:, :3].sum(1), 0
    # Weights that should be equal, or zero, become so, and the stencils then skip their work.
    return tuple(map(tuple, matrix[:3].round(9).astype(np.float32).tolist()))


class Samples(NamedTuple):
    """Views of a planar frame's contents."""

    planes: list[Pixels]
    layout: PixelLayout
    coding: Coding

    def field(self, parity: int) -> "Samples":
        return self._replace(planes=[each[parity::2] for each in self.planes])

    def copy(self) -> "Samples":
        return self._replace(planes=[each.copy() for each in self.planes])

    def without_alpha(self) -> "Samples":
        return Samples(self.planes[:3], self.layout._replace(has_alpha=False), self.coding)


def coding_of(frame: av.VideoFrame) -> Coding:
    family, bits, *_ = layout_of(frame.format)
    is_full = frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")
    is_full |= family == "gray" and frame.color_range != ColorRange.MPEG
    return Coding(family, bits, frame.colorspace, is_full)


def samples_of(frame: av.VideoFrame) -> Samples:
    layout = layout_of(frame.format)
    dtype = np.uint8 if layout.bits == 8 else np.uint16
    planes = [
        np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]
    return Samples(planes, layout, coding_of(frame))


def _pixel_coding(dtype: np.dtype[Any], like: Coding | None) -> Coding:
    bits = 8 * dtype.itemsize
    return like._replace(bits=bits) if like else Coding("rgb", bits)


def _weighted(weights: tuple[float, ...], values: Any) -> Any:
    """A weighted sum that adds the first value last, since a block's pixels share the others."""
    total: Any = weights[3]
    for weight, value in reversed(list(zip(weights, values, strict=False))):
        if weight:
            total = total + value * weight
    return total


def _padded(image: Pixels, height: int, width: int) -> Pixels:
    if image.shape[:2] == (height, width):
        return image
    missing = [(0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0)]
    return np.pad(image, missing[: image.ndim], "edge")


def _in_whole_blocks(samples: Samples) -> list[Pixels]:
    """The planes themselves, or larger copies where the picture ends within a block."""
    (height, width), (rows, columns) = samples.planes[0].shape, samples.layout.block
    down, across = -(-height // rows), -(-width // columns)
    return [
        _padded(plane, down, across)
        if index in (1, 2)
        else _padded(plane, down * rows, across * columns)
        for index, plane in enumerate(samples.planes)
    ]


def _in_blocks(image: Pixels, block: tuple[int, int]) -> Pixels:
    """Views the rows of a block as a batch, and the values along each row as channels."""
    rows, columns = block
    return image.reshape(len(image) // rows, rows, image.shape[1] // columns, -1)


@tw.stencil(layout="HNWC")
def _interleaved(conversion: tw.Const, opacity: tw.Const, luma: Any, *others: Any) -> Any:
    chroma = [each[0, 0] for each in others[:2]]
    values = []
    for column, level in enumerate(luma[0, 0]):
        values += [_weighted(weights, (level, *chroma)) for weights in conversion]
        values += [alpha[0, 0][column] * opacity for alpha in others[2:]]
    return values


def to_pixels(samples: Samples, dtype: np.dtype[Any], like: Coding | None = None) -> Pixels:
    """Interleaves planes as RGB or RGBA; or else in the colour space of `like`."""
    luma, *others = _in_whole_blocks(samples)
    block, (height, width) = samples.layout.block, samples.planes[0].shape
    pixels = _interleaved(
        _conversion(samples.coding, _pixel_coding(dtype, like)),
        full_scale(dtype) / samples.coding.top,
        _in_blocks(luma, block),
        *others[:2],
        *(_in_blocks(alpha, block) for alpha in others[2:]),
        dtype=dtype,
    )
    return np.asarray(pixels).reshape(*luma.shape, -1)[:height, :width]


class _Packing(NamedTuple):
    conversion: Affine
    white: int
    top: int
    channels: int
    layout: PixelLayout
    decoding: Affine | None
    """The conversion from the original planes, if those are passed too."""


def _with_excess(colour: list[Any], original: list[Any], white: int) -> list[Any]:
    """Restores the YUV levels past black and white that RGB clipped.

    They go back where a channel is still at its limit, and fade as the other channels change.
    """
    seen = [tw.clip(each, 0, white) for each in original]
    changes = [abs(now - before) for now, before in zip(colour, seen, strict=True)]
    share = tw.clip(2 - functools.reduce(tw.maximum, changes) * (16 / white), 0, 1)
    return [
        tw.where(change == 0, now + (whole - now) * share, now)
        for now, whole, change in zip(colour, original, changes, strict=True)
    ]


def _encoded(colour: list[Any], plane: int, packing: _Packing) -> Any:
    level = _weighted(packing.conversion[plane], colour)
    return level if packing.layout.bits in (8, 16) else tw.minimum(level, packing.top)


def _mean(colours: list[list[Any]], shares: list[Any]) -> list[Any]:
    return [
        sum(value * share for value, share in zip(channel, shares, strict=True)) * (1 / sum(shares))
        for channel in zip(*colours, strict=True)
    ]


@tw.stencil(layout="HWC")
def _planar(packing: tw.Const, *inputs: Any) -> Any:
    """Converts a block of pixels to its rows of luma, its chroma, and its rows of alpha.

    The inputs are the block's rows, then any original rows of luma and chroma.
    """
    layout, channels = packing.layout, packing.channels
    (rows, columns), has_alpha = layout.block, channels in (2, 4)
    colours, alphas = [], []
    for row in range(rows):
        for column in range(columns):
            pixel = list(inputs[row][0, 0])[column * channels :][:channels]
            colour = pixel[: channels - has_alpha]
            if packing.decoding:
                chroma = [each[0, 0] for each in inputs[2 * rows :]]
                stored = inputs[rows + row][0, 0][column], *chroma
                original = [_weighted(weights, stored) for weights in packing.decoding]
                colour = _with_excess(colour, original, packing.white)
            alpha = pixel[-1] * (1 / packing.white) if has_alpha else 1
            colours.append(colour if layout.has_alpha else [each * alpha for each in colour])
            alphas.append(alpha)
    luma = [_encoded(each, 0, packing) for each in colours]
    results = [luma[row * columns :][:columns] for row in range(rows)]
    if layout.family != "gray":
        # Unseen colours must not tint their block.
        shares = [each + 1e-9 if has_alpha and layout.has_alpha else 1 for each in alphas]
        results += [_encoded(_mean(colours, shares), plane, packing) for plane in (1, 2)]
    if layout.has_alpha:
        opacity = [each * packing.top for each in alphas]
        results += [opacity[row * columns :][:columns] for row in range(rows)]
    return tuple(results)


def fill(
    samples: Samples, pixels: Pixels, like: Coding | None = None, original: Samples | None = None
) -> None:
    """Undoes `to_pixels`, for grey pixels too. Without a plane for it, alpha fades to black.

    `original` is what RGB pixels were made from, with the same size and blocks.
    """
    if pixels.ndim == 2 and samples.layout.family == "yuv" and not samples.layout.has_alpha:
        luma, u, v = samples.planes  # the blocks would only slow it
        u[:] = v[:] = (samples.coding.top + 1) // 2
        samples = Samples([luma], PixelLayout("gray", samples.layout.bits), samples.coding)
    planes, block = _in_whole_blocks(samples), samples.layout.block

    def split(images: list[Pixels]) -> list[Pixels]:
        return [row for each in images for row in _in_blocks(each, block).swapaxes(0, 1)]

    coding = _pixel_coding(pixels.dtype, like)
    packing = _Packing(
        _conversion(coding, samples.coding, pixels[0, 0].size < 3),
        coding.top,
        samples.coding.top,
        pixels[0, 0].size,
        samples.layout,
        original and _conversion(original.coding, coding),
    )
    stored = _in_whole_blocks(original) if original else []
    _planar(
        packing,
        *split([_padded(pixels, *planes[0].shape), *stored[:1]]),
        *stored[1:3],
        out=(*split(planes[:1]), *planes[1:3], *split(planes[3:])),
    )
    for plane, whole in zip(samples.planes, planes, strict=True):
        if whole is not plane:
            plane[:] = whole[: plane.shape[0], : plane.shape[1]]
