"""What results are compared with: `numpy.pad` and float64 sums, or plain Python on each pixel."""

import itertools

import numpy as np

MODES = ("reflect", "mirror", "nearest", "wrap", "constant")
TYPES = tuple(map(np.dtype, "bool u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8".split()))
_NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


def layout_of(img, layout=None):
    return layout or {1: "W", 2: "HW", 3: "HWC", 4: "NHWC"}[np.ndim(img)]


def spatial_axes(img, layout=None):
    return [axis for axis, letter in enumerate(layout_of(img, layout)) if letter in "DHW"]


def pad(img, widths, mode="reflect", cval=0):
    if mode == "constant":
        return np.pad(img, widths, constant_values=cval)
    # By index, since numpy.pad reflects wrongly when the two sides differ and exceed the axis.
    for axis, (before, after) in enumerate(widths):
        most = max(before, after)
        index = np.pad(np.arange(img.shape[axis]), most, _NUMPY_MODES[mode])
        img = np.take(img, index[most - before : len(index) - most + after], axis)
    return img


def windows(img, size, origin=0, mode="reflect", cval=0, layout=None):
    """For each place in a window of `size`, the image shifted by it."""
    img = np.asarray(img, np.float64)
    axes = spatial_axes(img, layout)
    widths = [(0, 0)] * img.ndim
    for axis, length, shift in zip(axes, size, np.broadcast_to(origin, len(axes)), strict=True):
        widths[axis] = length // 2 + shift, length - 1 - length // 2 - shift
    padded = pad(img, widths, mode, cval) if img.size else None
    for place in itertools.product(*map(range, size)):
        index = [slice(None)] * img.ndim
        for axis, start in zip(axes, place, strict=True):
            index[axis] = slice(start, start + img.shape[axis])
        yield place, padded[tuple(index)] if img.size else img


def correlate(img, weights, origin=0, **options):
    weights = np.asarray(weights, np.float64)
    shifted = windows(img, weights.shape, origin, **options)
    return sum(weights[place] * each for place, each in shifted)


def along(img, taps, axis, **options):
    shape = [1] * len(spatial_axes(img, options.get("layout")))
    shape[axis] = -1
    return correlate(img, np.reshape(taps, shape), **options)


def gaussian(img, sigma, **options):
    rank = len(spatial_axes(img, options.get("layout")))
    img = np.asarray(img, np.float64)
    for axis, each in enumerate(np.broadcast_to(sigma, rank)):
        if radius := int(4 * each + 0.5):
            taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / each) ** 2)
            img = along(img, taps / taps.sum(), axis, **options)
    return img


def sobel(img, axis, **options):
    rank = len(spatial_axes(img, options.get("layout")))
    img = along(img, [-1, 0, 1], axis, **options)
    for each in set(range(rank)) - {axis}:
        img = along(img, [1, 2, 1], each, **options)
    return img


def harris(img, k=0.04, size=3, **options):
    gy, gx = sobel(img, 0, **options), sobel(img, 1, **options)
    ones = np.ones((size, size))
    xx, xy, yy = (correlate(each, ones, **options) for each in (gx * gx, gx * gy, gy * gy))
    return xx * yy - xy * xy - k * (xx + yy) ** 2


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
                place = np.pad(np.arange(extent), reach, _NUMPY_MODES[self.mode])[place + reach]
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
