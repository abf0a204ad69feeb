"""`origin=` shifts a filter's window as it does `correlate`'s."""

import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw

MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]
PICKS = [
    (tw.median, ndimage.median_filter),
    (tw.erode, ndimage.grey_erosion),
    (tw.dilate, ndimage.grey_dilation),
]


def noise(*shape, dtype=np.uint8):
    return (np.random.default_rng(7).random(shape) * 255).astype(dtype)


@pytest.mark.parametrize("origin", [-1, 1])
def test_a_median_and_an_erosion_shift_as_correlate_does(device, origin):
    x = np.array([3, 1, 4, 1, 5, 9, 2, 6], np.float32)
    window = [np.asarray(tw.correlate(x, tap, origin, device=device)) for tap in np.eye(3)]
    np.testing.assert_array_equal(window[1][1:-1], np.roll(x, origin)[1:-1])
    np.testing.assert_array_equal(
        tw.median(x, 3, origin=origin, device=device), np.median(window, 0)
    )
    np.testing.assert_array_equal(tw.erode(x, 3, origin=origin, device=device), np.min(window, 0))


@pytest.mark.parametrize(("ours", "theirs"), PICKS)
@pytest.mark.parametrize(
    ("window", "origin", "mode"),
    [
        ({"size": (4, 3)}, (-2, 1), "reflect"),
        ({"size": (2, 4)}, (0, 1), "constant"),
        ({"footprint": [[1, 0, 0, 1], [1, 1, 0, 0], [0, 0, 1, 0]]}, (1, -2), "nearest"),
    ],
)
def test_small_windows_equal_scipys(device, ours, theirs, window, origin, mode):
    img, options = noise(13, 21), {"origin": origin, "mode": mode, "cval": 90, **window}
    np.testing.assert_array_equal(ours(img, device=device, **options), theirs(img, **options))


@pytest.mark.parametrize(("size", "origin"), [((12, 11), (-6, 5)), ((14, 15), (6, -7))])
def test_large_medians_equal_scipys(device, size, origin):
    img = noise(20, 37)
    np.testing.assert_array_equal(
        tw.median(img, size, origin=origin, device=device),
        ndimage.median_filter(img, size, origin=origin),
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("origin", [-70, 30, 69])
def test_long_windows_that_share_runs_equal_scipys(mode, origin):
    ramp, options = np.arange(200, dtype=np.float32), {"origin": origin, "mode": mode, "cval": 90}
    for ours, theirs in PICKS[1:]:
        for x in (ramp, -ramp):
            np.testing.assert_array_equal(ours(x, 140, **options), theirs(x, 140, **options))
    np.testing.assert_allclose(
        tw.box(ramp, 140, **options), ndimage.uniform_filter(ramp, 140, **options), 1e-5, 1e-5
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("origin", [(2, -15), (-1, 6)])
def test_footprints_that_are_covered_by_runs_equal_scipys(mode, origin):
    footprint = np.tri(5, 30, 25, dtype=bool)
    img, options = noise(9, 70), {"footprint": footprint, "origin": origin, "mode": mode}
    np.testing.assert_array_equal(
        tw.erode(img, cval=255, **options), ndimage.grey_erosion(img, cval=255, **options)
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_a_box_equals_scipys(device, dtype):
    img = noise(13, 21, 3, dtype=dtype)
    wanted = ndimage.uniform_filter(img.astype(float), (3, 4, 1), origin=(1, -2, 0))
    found = tw.box(img, (3, 4), (1, -2), device=device)
    np.testing.assert_allclose(found, wanted, atol=1e-3 if dtype is np.float32 else 0.5001)


@pytest.mark.parametrize(
    ("dtype", "mode", "padding"),
    [(np.uint8, "reflect", "symmetric"), (np.int32, "constant", "constant")],
)
def test_a_bilateral_moves_with_its_window(device, dtype, mode, padding):
    img = noise(13, 21, dtype=dtype)
    wanted = tw.bilateral(np.pad(img, 4, padding), 2, 40, 2, device=device)[2:-6, 5:-3]
    found = tw.bilateral(img, 2, 40, 2, (2, -1), mode=mode, device=device)
    np.testing.assert_array_equal(found, wanted)


def test_harris_sums_over_the_shifted_window(device):
    img = noise(13, 21, dtype=np.float32) / 255
    gy, gx = (ndimage.sobel(img.astype(float), axis) for axis in (0, 1))
    xx, xy, yy = (
        ndimage.correlate(each, np.ones((3, 4)), origin=(-1, 1))
        for each in (gx * gx, gx * gy, gy * gy)
    )
    found = tw.harris(img, 0.04, (3, 4), (-1, 1), device=device)
    np.testing.assert_allclose(found, xx * yy - xy * xy - 0.04 * (xx + yy) ** 2, 1e-4, 1e-2)


@pytest.mark.parametrize("function", [tw.median, tw.erode, tw.dilate, tw.box, tw.harris])
@pytest.mark.parametrize("origin", [2, -3, (0, 2)])
def test_an_origin_outside_the_window_is_refused(function, origin):
    with pytest.raises(tw.ArgumentError, match=r"outside a window of shape \(4, 4\).*-2 to 1"):
        function(noise(9, 9), size=4, origin=origin)


@pytest.mark.parametrize(
    ("origin", "message"), [(2, "outside"), (0.5, "whole number"), ((0, 0, 0), "one for each")]
)
def test_a_bad_origin_is_refused(origin, message):
    with pytest.raises(tw.ArgumentError, match=message):
        tw.bilateral(noise(9, 9), 1, 10, 1, origin)


@pytest.mark.parametrize("mode", [("wrap", "nearest"), ("constant", "mirror")])
def test_each_axis_has_its_own_mode_and_origin(mode):
    img, options = noise(9, 150, dtype=np.float32), {"origin": (1, -69), "mode": mode, "cval": 9}
    wanted = ndimage.minimum_filter(img, (3, 140), **options)
    np.testing.assert_array_equal(tw.erode(img, (3, 140), **options), wanted)
    wanted = ndimage.uniform_filter(img, (3, 140), **options)
    np.testing.assert_allclose(tw.box(img, (3, 140), **options), wanted, 1e-5)
