"""Each public function of one image, with what does the same in OpenCV, and in NumPy or CuPy."""

import functools
import sys
from typing import NamedTuple

import common
import numpy as np

import tilewise as tw

WEIGHTS = common.RNG.random((5, 5), np.float32)
TAPS = common.RNG.random(9, np.float32)
CURVE = common.RNG.random(256, np.float32)
TILE = 4
TURN = np.array([[0.9563, -0.2924, 0], [0.2924, 0.9563, 0]], np.float32)


class Arrays:
    """NumPy and SciPy, or CuPy, over the spatial axes of one layout."""

    def __init__(self, xp, ndimage, layout, mode):
        self.xp, self.ndimage, self.mode = xp, ndimage, mode
        self.axes = [axis for axis, letter in enumerate(layout) if letter in "HW"]
        self.weights, self.taps, self.curve = map(xp.asarray, (WEIGHTS, TAPS, CURVE))

    def filter(self, name, img, *args):
        wide = img.astype("f4") if img.dtype == "f2" else img
        return getattr(self.ndimage, name)(wide, *args, mode=self.mode, axes=self.axes)

    def separable(self, img, *both):
        img = img.astype(self.xp.result_type(img.dtype, "f4"), copy=False)
        for axis, taps in zip(self.axes, both, strict=True):
            img = self.ndimage.correlate1d(img, self.xp.asarray(taps, "f4"), axis, mode=self.mode)
        return img

    def gradient(self, img):
        both = [1, 2, 1], [-1, 0, 1]
        return self.separable(img, *both), self.separable(img, *both[::-1])

    def harris(self, img):
        gx, gy = self.gradient(img)
        xx, xy, yy = (
            self.filter("uniform_filter", each, 3) for each in (gx * gx, gx * gy, gy * gy)
        )
        return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2

    def tile_max(self, img):
        """The ragged edge is left out."""
        for axis in self.axes:
            whole = img.shape[axis] // TILE * TILE
            parts = (img[(slice(None),) * axis + (slice(n, whole, TILE),)] for n in range(TILE))
            img = functools.reduce(self.xp.maximum, parts)
        return img

    def halve(self, img):
        blurred = self.separable(img, *[np.array([1, 4, 6, 4, 1]) / 16] * 2)
        return blurred[tuple(slice(None, None, 1 + (a in self.axes)) for a in range(img.ndim))]

    def zoom(self, img, factor):
        wide = img.astype("f4") if img.dtype == "f2" else img
        factors = [factor if axis in self.axes else 1 for axis in range(img.ndim)]
        return self.ndimage.zoom(wide, factors, order=1, mode="nearest", grid_mode=True)

    def turn(self, img):
        wide, matrix = img.astype("f4") if img.dtype == "f2" else img, np.eye(img.ndim)
        matrix[np.ix_(self.axes, self.axes)] = TURN[:, :2]
        return self.ndimage.affine_transform(wide, self.xp.asarray(matrix), order=1, mode=self.mode)

    def remap(self, img):
        wide = img.astype("f4") if img.dtype == "f2" else img
        where = _every_coordinate(img.shape, tuple(self.axes), self.xp)
        return self.ndimage.map_coordinates(wide, where, order=1, mode=self.mode)

    def diffuse(self, img):
        for _ in range(8):
            img = self.filter("correlate", img, self.xp.asarray(_CROSS))
        return img


class OpenCV:
    """For one image at a time. What it cannot do raises `cv2.error`."""

    def __init__(self, mode):
        import cv2

        self.cv2 = cv2
        self.border = {
            "reflect": cv2.BORDER_REFLECT,
            "mirror": cv2.BORDER_REFLECT_101,
            "nearest": cv2.BORDER_REPLICATE,
            "constant": cv2.BORDER_CONSTANT,
        }[mode]

    def __getattr__(self, name):
        self.__dict__[name] = functools.partial(getattr(self.cv2, name), borderType=self.border)
        return self.__dict__[name]

    def depth(self, img):
        return self.cv2.CV_64F if img.dtype == "f8" else self.cv2.CV_32F

    def sobel(self, img):
        return self.cv2.magnitude(*(self.Sobel(img, self.depth(img), x, 1 - x) for x in (0, 1)))

    def harris(self, img):
        planes = self.cv2.split(img) if img.ndim == 3 else [img]
        return [self.cornerHarris(each, 3, 3, 0.04) for each in planes]

    def turn(self, img):
        flags, matrix = self.cv2.INTER_LINEAR | self.cv2.WARP_INVERSE_MAP, TURN[::-1, [1, 0, 2]]
        return self.cv2.warpAffine(img, matrix, img.shape[1::-1], None, flags, self.border)

    def remap(self, img):
        where = _ripple(img.shape[:2], np, (1, 0))
        return self.cv2.remap(img, where, None, self.cv2.INTER_LINEAR, None, self.border)

    def diffuse(self, img):
        for _ in range(8):
            img = self.filter2D(img, -1, _CROSS)
        return img


_CROSS = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]], np.float32) / 4
_SQUARE = np.ones((5, 5), np.uint8)


@tw.stencil
def _diffuse(img):
    return 0.25 * (img[-1, 0] + img[0, -1] + img[0, 1] + img[1, 0])


@functools.lru_cache(maxsize=2)
def _ripple(size, xp, order=(0, 1)):
    y, x = np.indices(size, np.float32)
    moved = y + 3 * np.sin(x / 20), x + 3 * np.sin(y / 20)
    return xp.asarray(np.stack([moved[axis] for axis in order], -1))


@functools.lru_cache(maxsize=1)
def _every_coordinate(shape, axes, xp):
    """The ripple as SciPy takes it: a position on every axis, for every element."""
    where, ripple = xp.indices(shape, "f4"), _ripple(tuple(shape[axis] for axis in axes), xp)
    for index, axis in enumerate(axes):
        where[axis] = ripple[..., index].reshape(
            [n if a in axes else 1 for a, n in enumerate(shape)]
        )
    return where


def _size(img, layout):
    return tuple(n for n, letter in zip(img.shape, layout, strict=True) if letter in "HW")


def _enlarge(img, layout, mode):
    return tw.resize(img, tuple(n * 5 // 4 for n in _size(img, layout)), layout=layout)


def _remap(img, layout, mode):
    xp = sys.modules[type(img).__module__]
    return tw.remap(img, _ripple(_size(img, layout), xp), layout=layout, mode=mode)


class Work(NamedTuple):
    """Each takes the image last. Ours also takes the keywords `layout` and `mode`."""

    ours: object
    by_arrays: object = None
    by_opencv: object = None


def _with(function, *args):
    return lambda img, **keywords: function(img, *args, **keywords)


def _along(function, op, letter):
    return lambda img, layout, mode: function(img, op, layout.index(letter))


CATALOGUE = {
    "gaussian": Work(
        _with(tw.gaussian, 1.5),
        lambda on, img: on.filter("gaussian_filter", img, 1.5),
        lambda on, img: on.GaussianBlur(img, (13, 13), 1.5),
    ),
    "correlate": Work(
        _with(tw.correlate, WEIGHTS),
        lambda on, img: on.filter("correlate", img, on.weights),
        lambda on, img: on.filter2D(img, on.depth(img), WEIGHTS),
    ),
    "separable": Work(
        _with(tw.separable, TAPS, TAPS),
        lambda on, img: on.separable(img, on.taps, on.taps),
        lambda on, img: on.sepFilter2D(img, on.depth(img), TAPS, TAPS),
    ),
    "box": Work(
        _with(tw.box, 7),
        lambda on, img: on.filter("uniform_filter", img, 7),
        lambda on, img: on.blur(img, (7, 7)),
    ),
    "erode": Work(
        _with(tw.erode, 5),
        lambda on, img: on.filter("grey_erosion", img, 5),
        lambda on, img: on.erode(img, _SQUARE),
    ),
    "median": Work(
        _with(tw.median, 3),
        lambda on, img: on.filter("median_filter", img, 3),
        lambda on, img: on.cv2.medianBlur(img, 3),
    ),
    "bilateral": Work(
        _with(tw.bilateral, 2, 30, 2), by_opencv=lambda on, img: on.bilateralFilter(img, 5, 30, 2)
    ),
    "laplace": Work(
        tw.laplace,
        lambda on, img: on.filter("laplace", img),
        lambda on, img: on.Laplacian(img, on.depth(img)),
    ),
    "sobel": Work(tw.sobel, lambda on, img: on.xp.hypot(*on.gradient(img)), OpenCV.sobel),
    "unsharp": Work(
        _with(tw.unsharp, 1.5),
        lambda on, img: 2 * img - on.filter("gaussian_filter", img, 1.5),
        lambda on, img: on.cv2.addWeighted(img, 2, on.GaussianBlur(img, (13, 13), 1.5), -1, 0),
    ),
    "harris": Work(tw.harris, Arrays.harris, OpenCV.harris),
    "resize": Work(
        _enlarge,
        lambda on, img: on.zoom(img, 1.25),
        lambda on, img: on.cv2.resize(img, [n * 5 // 4 for n in img.shape[1::-1]]),
    ),
    "warp": Work(_with(tw.warp, TURN), Arrays.turn, OpenCV.turn),
    "remap": Work(_remap, Arrays.remap, OpenCV.remap),
    "pyr_down": Work(tw.pyr_down, Arrays.halve, lambda on, img: on.pyrDown(img)),
    "pyr_up": Work(tw.pyr_up, by_opencv=lambda on, img: on.cv2.pyrUp(img)),
    "iterate": Work(functools.partial(tw.iterate, _diffuse, 8), Arrays.diffuse, OpenCV.diffuse),
    "tile_reduce": Work(_with(tw.tile_reduce, TILE, "max"), Arrays.tile_max),
    "reduce": Work(_along(tw.reduce, "max", "W"), lambda on, img: img.max(on.axes[1])),
    "scan": Work(_along(tw.scan, "sum", "W"), lambda on, img: img.cumsum(on.axes[1])),
    "integral": Work(
        lambda img, layout, mode: tw.integral(img, layout=layout),
        lambda on, img: img.cumsum(on.axes[0]).cumsum(on.axes[1]),
        lambda on, img: on.cv2.integral(img, sdepth=on.cv2.CV_64F),
    ),
    "lookup": Work(
        lambda img, layout, mode: tw.lookup(CURVE, img, layout=layout),
        lambda on, img: (
            on.xp.interp(on.xp.ascontiguousarray(img), on.xp.arange(256), on.curve)
            if img.dtype.kind == "f"
            else on.curve[on.xp.minimum(img, 255)]
        ),
        lambda on, img: on.cv2.LUT(img, CURVE),
    ),
}
