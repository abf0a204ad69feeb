"""What results are compared with: `numpy.pad` and float64 sums, or plain Python on each pixel."""

import numpy as np
import pytest

from tilewise.tools.reference import (  # noqa: F401
    along,
    correlate,
    gaussian,
    harris,
    layout_of,
    pad,
    sobel,
    spatial_axes,
    windows,
)

MODES = ("reflect", "mirror", "nearest", "wrap", "constant")
TYPES = tuple(map(np.dtype, "bool u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8".split()))
FLOATS = ("f4", pytest.param("f8", marks=pytest.mark.float64))


def random_image(rng, shape, dtype="f4"):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "f":
        return (rng.random(shape) * 2 - 0.5).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(max(limits.min, -70000), min(limits.max, 70000), shape, dtype, True)


def assert_close(result, exact, scale=None):
    """`result` is `exact` rounded once to its type, give or take the working float's error."""
    result, exact = np.asarray(result), np.asarray(exact, np.float64)
    assert result.shape == exact.shape
    finite = np.abs(exact[np.isfinite(exact)])
    scale = scale or max(finite.max(initial=0), 1)
    slack = scale * (1e-13 if result.dtype == np.float64 else 1e-5)
    if result.dtype.kind != "f":
        info = np.iinfo(result.dtype) if result.dtype != bool else None
        exact = np.clip(exact, info.min, info.max) if info else np.clip(exact, 0, 1)
        slack += 0.5
    relative = 1e-3 if result.dtype == np.float16 else 0
    np.testing.assert_allclose(result.astype(np.float64), exact, rtol=relative, atol=slack)


class _Neighbours:
    def __init__(self, img, here, mode, cval):
        self.img, self.here, self.mode, self.cval = img, here, mode, cval
        self.shape = img.shape[: len(here)]

    def at(self, *position):
        index = []
        for place, extent in zip(position, self.shape, strict=True):
            if not 0 <= place < extent:
                if self.mode == "constant":
                    return self.cval + 0 * self.at(*[0] * len(position))
                reach = abs(place) + 1
                place = pad(np.arange(extent), [(reach, reach)], self.mode)[place + reach]
            index.append(place)
        pixel = self.img[tuple(index)]
        return (
            pixel.astype(np.float64 if pixel.dtype.kind == "f" else np.int64)
            if pixel.ndim
            else pixel.item()
        )

    def __getitem__(self, offsets):
        offsets = offsets if isinstance(offsets, tuple) else (offsets,)
        for axis, each in enumerate(offsets):
            if isinstance(each, slice):
                span = range(each.start, each.stop, each.step or 1)
                return np.array([self[*offsets[:axis], at, *offsets[axis + 1 :]] for at in span])
        return self.at(*(a + b for a, b in zip(self.here, offsets, strict=True)))


def in_python(function, img, *args, mode="reflect", cval=0):
    """Runs a stencil's body on each pixel, with Python's own numbers and control flow."""
    shape = img.shape[:2]
    pixels = [function(_Neighbours(img, here, mode, cval), *args) for here in np.ndindex(shape)]
    return np.array(pixels).reshape(shape + np.shape(pixels[0]))
