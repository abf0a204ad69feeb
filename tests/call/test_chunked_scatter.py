"""Scatters of Dask arrays, and what the library makes of them, equal those of the whole."""

import dask.array as da
import numpy as np
import pytest

import tilewise as tw

RNG = np.random.default_rng(0)
GREY = RNG.integers(0, 200, (30, 41), np.uint8)
BATCH = RNG.integers(0, 200, (2, 30, 41, 3), np.uint8)
FLOATS = np.float32(RNG.integers(-999, 999, (90, 100)) / 8)

CASES = {
    "own range": (lambda x: tw.histogram(x, 17, weights=x), FLOATS),
    "kept axes": (lambda x: tw.histogram(x, 5, (3, 99), axis=(1, 2)), BATCH),
    "tiles": (lambda x: tw.histogram(x, 40, (3, 99), tile=(8, 16)), BATCH),
    "empty bins": (lambda x: tw.scatter(x // 2, (x, x % 3), (220, 4), "min"), GREY),
    "no pixels": (lambda x: tw.histogram(x[:0], 5), FLOATS),
    "quantiles": (lambda x: tw.quantile(x, [0.3, 0.9]), np.int16(FLOATS * 8)),
    "otsu": (tw.otsu, GREY),
    "equalize": (tw.equalize, BATCH),
    "clahe": (tw.clahe, GREY),
}


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_lazy_and_the_whole_arrays(name):
    function, whole = CASES[name]
    reads = []

    def noted(block):
        reads.append(block.shape)
        return block

    chunks = tuple(-(-size * 3 // 5) if size > 2 else 1 for size in whole.shape)
    lazy = function(da.from_array(whole, chunks).map_blocks(noted, meta=whole[:0]))
    expected = function(whole)
    assert not reads and (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(lazy.compute(), expected, strict=True)


@pytest.mark.parametrize(
    "call", [lambda x: tw.scatter(x, x, 9, "union"), lambda x: tw.scan(x, axis=0)]
)
def test_what_needs_all_the_pixels_at_once_is_refused(call):
    with pytest.raises(tw.ArgumentError, match="cannot be run in chunks"):
        call(da.from_array(GREY, 20))
