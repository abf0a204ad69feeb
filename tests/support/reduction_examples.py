"""Functions with reductions, and what NumPy makes of the same work."""

import itertools

import numpy as np

import tilewise as tw
from tests.support.reference import random_image

_BITWISE = {"or": np.bitwise_or, "and": np.bitwise_and, "xor": np.bitwise_xor}


def last_nonzero(a, b):
    """It does not commute."""
    return tw.where(b != 0, b, a)


def brightest(a, b):
    return b if sum(b) > sum(a) else a


@tw.stencil
def edges(img):
    gx = img[0, 1] - img[0, -1]
    gy = img[1, 0] - img[-1, 0]
    return tw.sqrt(gx * gx + gy * gy)


@tw.fuse
def busy_tiles(img, level):
    busy = edges(tw.gaussian(img, 1.0)) > level
    return busy, tw.tile_reduce(busy, (32, 32), "or")


@tw.fuse
def with_tiles(img, tile: tw.Const, op: tw.Const):
    grown = tw.dilate(img, 3)
    return grown, tw.tile_reduce(grown, tile, op)


def sparse_image(rng, shape, dtype):
    """Mostly zeros, so that a pixel which is missed or out of order changes the result."""
    return random_image(rng, shape, dtype) * (rng.random(shape) < 0.1)


def numpy_reduce(x, op, axis=None, keepdims=False):
    if op is not last_nonzero:
        wide = x.astype("f8") if x.dtype.kind == "f" else x
        function = _BITWISE[op].reduce if op in _BITWISE else getattr(np, op)
        return np.asarray(function(wide, axis=axis, keepdims=keepdims))
    for each in sorted(axis, reverse=True):
        backwards = np.flip(x, each)
        x = np.take_along_axis(backwards, np.argmax(backwards != 0, each, keepdims=True), each)
    return x if keepdims else x.squeeze(axis)


def numpy_tiles(img, tile, op, axes=(0, 1)):
    """One tile at a time."""
    counts = {axis: -(-img.shape[axis] // size) for axis, size in zip(axes, tile, strict=True)}
    shape = [counts.get(axis, extent) for axis, extent in enumerate(img.shape)]
    result = np.empty(shape, numpy_reduce(img, op, tuple(axes)).dtype)
    for place in itertools.product(*map(range, counts.values())):
        source, target = [slice(None)] * img.ndim, [slice(None)] * img.ndim
        for axis, at, size in zip(axes, place, tile, strict=True):
            source[axis], target[axis] = slice(at * size, (at + 1) * size), slice(at, at + 1)
        result[tuple(target)] = numpy_reduce(img[tuple(source)], op, tuple(axes), keepdims=True)
    return result


def assert_same(result, expected):
    """Floats are rounded from the exact value a few times at most."""
    assert result.shape == expected.shape
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(result, expected, strict=True)
        return
    slack = 4 * np.finfo(result.dtype).eps
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(result, expected, rtol=0, atol=slack * scale)
