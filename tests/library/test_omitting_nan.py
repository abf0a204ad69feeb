"""`nan="omit"` on the filters, and NumPy's functions that omit NaN."""

import warnings

import dask.array as da
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

import tilewise as tw

NAN_BORDER = {"mode": "constant", "cval": np.nan}
RING = np.array([[1, 1, 0], [1, 0, 1], [0, 1, 1]], bool)
DISC = np.hypot(*np.ogrid[-7:8, -7:8]) <= 7


@pytest.fixture(autouse=True)
def _quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, of windows that are all NaN
        yield


def holed(rng, shape=(40, 45), infinities=True):
    """Noise with NaNs of both signs, scattered and in a block, and perhaps infinities."""
    img = rng.standard_normal(shape, np.float32)
    img[rng.random(shape) < 0.3] = np.nan
    img[:17, :17] = np.nan
    img = np.copysign(img, rng.standard_normal(shape, np.float32))
    if infinities:
        img[8, 17:19], img[17, 8], img[30, 30:32] = np.inf, -np.inf, [np.inf, -np.inf]
    return img


def windows(img, footprint, mode="reflect", cval=0):
    """Each pixel's window, on a last axis."""
    widths = [(n // 2, (n - 1) // 2) for n in footprint.shape]
    border = {"constant_values": cval} if mode == "constant" else {}
    padded = np.pad(img * 1.0, widths, {"reflect": "symmetric"}.get(mode, mode), **border)
    return sliding_window_view(padded, footprint.shape)[..., footprint != 0]


def weighted_mean(values, weights):
    return np.nansum(values * weights, -1) / (~np.isnan(values) * weights).sum(-1)


def upper_median(values, axis=-1):
    ranks = (~np.isnan(values)).sum(axis, keepdims=True) // 2
    return np.take_along_axis(np.sort(values), ranks, axis)[..., 0]


def assert_close(result, wanted, tolerance=1e-5):
    np.testing.assert_allclose(result, wanted, tolerance, tolerance)


def test_a_box_is_the_mean_of_the_other_values(device):
    signal = np.float32([1, np.nan, 3, 5])
    assert_close(tw.box(signal, 3, nan="omit", mode="nearest", device=device), [1, 2, 4, 13 / 3])


@pytest.mark.parametrize("border", [{}, NAN_BORDER])
def test_means(device, rng, border):
    img, bell = holed(rng), np.exp(-0.5 * (np.arange(-4, 5) / 1.1) ** 2)
    blurred = tw.gaussian(img, 1.1, nan="omit", **border, device=device)
    weights = np.outer(bell, bell)
    assert_close(blurred, weighted_mean(windows(img, weights, **border), weights.ravel()))
    boxed = tw.box(img, (3, 4), nan="omit", **border, device=device)
    assert_close(boxed, np.nanmean(windows(img, np.ones((3, 4)), **border), -1))


def test_a_box_in_stages(rng):
    img = holed(rng, (20, 150), infinities=False)
    for border in NAN_BORDER, {"mode": "constant", "cval": 2}:
        wanted = np.nanmean(windows(img, np.ones((1, 101)), **border), -1)
        assert_close(tw.box(img, (1, 101), nan="omit", **border), wanted)


def test_a_sigma_for_each_sample(rng):
    batch, sigmas = holed(rng, (18, 30), infinities=False)[-3:], np.float32([0, 0.7, 2])
    wanted = [
        tw.gaussian(row, s, radius=3, nan="omit")
        for row, s in zip(batch, map(float, sigmas), strict=True)
    ]
    assert_close(tw.gaussian(batch, sigmas, radius=3, nan="omit", layout="NW"), wanted)


def test_flat_areas_stay_flat(device, rng):
    holes = rng.random((40, 45)) < 0.3
    for function, size in (tw.gaussian, 1.1), (tw.box, (3, 4)):
        ones, other = (
            function(np.float32(np.where(holes, np.nan, level)), size, nan="omit", device=device)
            for level in (1, 0.7)
        )
        assert (ones == 1).all() and (other[~holes] == np.float32(0.7)).all()


@pytest.mark.parametrize(
    ("footprint", "border"),
    [
        (np.ones((3, 4)), {}),
        (RING, NAN_BORDER),
        (DISC, {"mode": "constant", "cval": -1}),
        (np.ones((12, 13)), NAN_BORDER),
    ],
)
def test_ranks(device, rng, footprint, border):
    img = holed(rng)
    values = windows(img, footprint, **border)
    options = {"footprint": footprint, "nan": "omit", "device": device, **border}
    np.testing.assert_array_equal(tw.median(img, **options), upper_median(values))
    np.testing.assert_array_equal(tw.erode(img, **options), np.nanmin(values, -1))
    mirrored = np.flip(windows(np.flip(img), footprint, **border), (0, 1))
    np.testing.assert_array_equal(tw.dilate(img, **options), np.nanmax(mirrored, -1))


def test_a_large_median_of_nothing_but_nan(device):
    for nan in np.nan, -np.nan:
        img = np.full((40, 45), nan, np.float32)
        assert np.isnan(tw.median(img, (12, 13), nan="omit", **NAN_BORDER, device=device)).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_integers_omit_a_border_of_nan(rng, dtype):
    img = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 150, dtype, endpoint=True)
    options = {"nan": "omit", **NAN_BORDER}
    for size in 5, 131:
        values = windows(img, np.ones(size), **NAN_BORDER)
        assert np.array_equal(tw.median(img, size, **options), upper_median(values))
    assert np.array_equal(tw.erode(img, size, **options), np.nanmin(values, -1))
    error = tw.box(img, size, **options) - np.nanmean(values, -1)
    assert abs(error).max() <= max(0.501, np.iinfo(dtype).max * 1e-6)
    flat = np.full(150, np.iinfo(dtype).max - 2, dtype)
    assert np.array_equal(tw.box(flat, size, **options), flat)


def test_integers_are_otherwise_as_they_were(rng):
    img = rng.integers(0, 256, 20, np.uint8)
    for function, size in (tw.gaussian, 1.0), (tw.median, 3), (tw.resize, (7,)):
        assert np.array_equal(function(img, size, nan="omit"), function(img, size))


@pytest.mark.parametrize("method", ["linear", "lanczos"])
def test_resize(device, rng, method):
    img, shape = holed(rng, infinities=False), (13, 70)
    down, across = (
        tw.resize(np.eye(n), (m, None), method) for n, m in zip(img.shape, shape, strict=True)
    )
    parts = np.nan_to_num(img), ~np.isnan(img)
    total, weight = (down @ each @ across.T for each in parts)
    unsigned = np.divide(*(abs(down) @ each @ abs(across.T) for each in parts))
    result = tw.resize(img, shape, method, nan="omit", device=device)
    is_clear = abs(weight - 0.5) > 1e-4
    assert_close(result[is_clear], np.where(weight >= 0.5, total / weight, unsigned)[is_clear])
    assert np.isnan(result).any() and np.nanmax(abs(result)) < 2 * np.nanmax(abs(img))


@tw.fuse
def _filled(img):
    blurred = tw.gaussian(tw.median(img, 3, nan="omit"), 1.0, nan="omit")
    return tw.where(tw.isnan(img), blurred, img)


def test_fused_chunked_and_checked(rng):
    img = holed(rng)
    whole, chunks = _filled(img), da.from_array(img, 20)
    blurred = tw.gaussian(tw.median(img, 3, nan="omit"), 1.0, nan="omit")
    np.testing.assert_array_equal(whole, np.where(np.isnan(img), blurred, img))
    np.testing.assert_array_equal(_filled(chunks).compute(), whole)
    smaller = tw.resize(chunks, (13, 20), nan="omit").compute()
    assert_close(smaller, tw.resize(img, (13, 20), nan="omit"))
    assert tw.check(_filled, img)


def test_without_nan_it_is_the_usual_filter(rng):
    img = rng.random((40, 45), np.float32)
    assert np.array_equal(tw.median(img, (3, 4), nan="omit"), ndimage.median_filter(img, (3, 4)))
    assert_close(tw.gaussian(img, 1.1, nan="omit"), ndimage.gaussian_filter(img, 1.1))


def test_refusals():
    img = np.ones(5, np.float32)
    for function in tw.gaussian, tw.box, tw.median, tw.erode, tw.dilate, tw.resize:
        with pytest.raises(tw.ArgumentError, match="'propagate' or 'omit'"):
            function(img, 3, nan=True)
    with pytest.raises(tw.ArgumentError, match="derivative"):
        tw.gaussian(img, 1.0, order=1, nan="omit")


def _statistics(x, **axis):
    return (
        np.nanmedian(x, **axis),
        np.nanstd(x, **axis),
        np.nanvar(x, ddof=1, **axis),
        np.nanpercentile(x, 30, **axis),
        np.nanquantile(x, 1, **axis),
        np.nanprod(x, **axis),
    )


def test_numpys_functions_on_a_window(device, rng):
    img = holed(rng, infinities=False)
    results = tw.stencil(lambda img: _statistics(img[-1:2, -1:1]))(img, device=device)
    wanted = _statistics(windows(img, np.ones((3, 2))), axis=-1)
    assert_close(results, wanted)


def test_numpys_functions_over_channels_and_lists(device, rng):
    def of_channels(img):
        running = np.nancumsum(img, -1)[..., 2], np.nancumprod(img, axis=-1)[..., 2]
        return *_statistics(img, axis=-1), *running

    def of_a_list(a, b, c):
        return _statistics([a, b, c], axis=0)

    img = holed(rng, (20, 21, 4), infinities=False)
    assert_close(tw.fuse(of_channels)(img, device=device), of_channels(img))
    planes = np.moveaxis(img, -1, 0)[:3].copy()
    assert_close(tw.fuse(of_a_list)(*planes, device=device), of_a_list(*planes))


def test_numpys_functions_on_infinities_and_integers(device):
    def picks(x):
        return np.nanargmin(x, -1), np.nanargmax(x, -1), np.nanmedian(x, -1), np.nanvar(x, -1)

    nan, inf = np.nan, np.inf
    floats = np.float32(
        [[[nan, 2, 1], [inf, nan, inf], [nan, -inf, 3], [nan, nan, inf], [4, 4, nan]]]
    )
    for img in floats, np.uint8([[[9, 200, 255], [3, 3, 1]]]):
        assert_close(tw.fuse(picks)(img, device=device), picks(img))
    results = tw.fuse(picks)(floats * nan, device=device)
    assert not np.any(results[:2]) and np.isnan(results[2:]).all()
