"""The library's filters against float64 sums, over borders, types, layouts, strides and sizes."""

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

import tilewise as tw
from tests.support import reference
from tests.support.reference import MODES, TYPES, assert_close, random_image

LAYOUTS = (
    "HW",
    "HW",
    "HWC",
    "CHW",
    "NHW",
    "NHWC",
    "NCHW",
    "HCW",
    "NNHW",
    "W",
    "WC",
    "NW",
    "DHW",
    "DHWC",
)
EDGES = (0, 1, 2, 3, 5, 8, 9, 16, 17, 31, 33, 63, 64, 65, 127, 129, 257)


def _view_of(array, how):
    """An equal array whose memory is laid out differently."""
    if how == "fortran":
        return np.asfortranarray(array)
    if how == "reversed":
        return np.flip(np.flip(array).copy())
    if how == "swapped":
        return array.astype(array.dtype.newbyteorder())
    if how == "plain":
        return array
    step = 2 if how == "stepped" else 1
    larger = np.zeros([extent * step + 3 for extent in array.shape], array.dtype)
    view = larger[tuple(slice(1, 1 + extent * step, step) for extent in array.shape)]
    view[...] = array
    return view


@st.composite
def cases(draw, layouts=LAYOUTS, types=TYPES):
    layout = draw(st.sampled_from(layouts))
    small = st.integers(1, 5)
    extents = {"N": small, "C": small, "D": small, "H": st.sampled_from(EDGES[:13])}
    shape = [draw(extents.get(letter, st.sampled_from(EDGES))) for letter in layout]
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    img = random_image(rng, shape, draw(st.sampled_from(types)))
    how = draw(
        st.sampled_from(["plain", "plain", "cropped", "stepped", "fortran", "reversed", "swapped"])
    )
    options = {"layout": layout, "mode": draw(st.sampled_from(MODES))}
    if options["mode"] == "constant":
        options["cval"] = draw(st.sampled_from([0, 3, -1, 0.5]))
    return _view_of(img, how), options, rng


def _scale(img, gain=1):
    return gain * max(np.abs(np.asarray(img, float)).max(initial=0), 3)


@given(cases(), st.sampled_from([0, 0.5, 1, 2.5]), st.sampled_from([None, "direct", "staged"]))
def test_gaussian(target, case, sigma, schedule):
    img, options, _ = case
    result = tw.gaussian(img, sigma, device=target, schedule=schedule, **options)
    assert result.dtype == img.dtype.newbyteorder("=")
    assert_close(result, reference.gaussian(img, sigma, **options), _scale(img))


@given(cases(), st.data(), st.sampled_from([None, "direct", "staged"]))
def test_correlate(target, case, data, schedule):
    img, options, rng = case
    rank = len(reference.spatial_axes(img, options["layout"]))
    size = [data.draw(st.integers(1, 6 if rank < 3 else 3)) for _ in range(rank)]
    origin = tuple(data.draw(st.integers(-(each // 2), (each - 1) // 2)) for each in size)
    weights = rng.random(size) / np.prod(size) - 0.02
    result = tw.correlate(img, weights, origin, device=target, schedule=schedule, **options)
    assert result.dtype.kind == "f"
    assert_close(result, reference.correlate(img, weights, origin, **options), _scale(img))


@given(cases(layouts=LAYOUTS[:9]))
def test_separable_is_a_column_pass_then_a_row_pass(device, case):
    img, options, rng = case
    column, row = rng.random(4) / 2, rng.random(5) / 2
    exact = reference.along(reference.along(img, column, 0, **options), row, 1, **options)
    assert_close(tw.separable(img, column, row, device=device, **options), exact, _scale(img))


@given(cases(layouts=LAYOUTS[:9], types=("u1", "u2", "f4", "f8")), st.integers(1, 4))
def test_harris(target, case, size):
    img, options, _ = case
    result = tw.harris(img, 0.05, size, device=target, **options)
    assert_close(result, reference.harris(img, 0.05, size, **options), _scale(img, 3 * size) ** 4)


@given(cases())
def test_sobel_magnitude(device, case):
    img, options, _ = case
    rank = len(reference.spatial_axes(img, options["layout"]))
    exact = np.sqrt(sum(reference.sobel(img, axis, **options) ** 2 for axis in range(rank)))
    assert_close(tw.sobel(img, device=device, **options), exact, _scale(img, 8))


@given(cases(types=TYPES[1:]))
def test_unsharp(device, case):
    img, options, _ = case
    exact = img + 1.5 * (img - reference.gaussian(img, 1, **options))
    result = tw.unsharp(img, 1, 1.5, device=device, **options)
    assert result.dtype == img.dtype.newbyteorder("=")
    assert_close(result, exact, _scale(img, 3))


@pytest.mark.parametrize("mode", MODES)
def test_filters_equal_scipys(device, rng, mode):
    img, weights = rng.random((37, 70)), rng.random((4, 3))
    options = {"mode": mode, "cval": 0.25}
    pairs = [
        (tw.gaussian, scipy.ndimage.gaussian_filter, [(1.5, 0.7)]),
        (tw.correlate, scipy.ndimage.correlate, [weights]),
        (tw.convolve, scipy.ndimage.convolve, [weights]),
        (tw.laplace, scipy.ndimage.laplace, []),
    ]
    for ours, theirs, args in pairs:
        assert_close(ours(img, *args, device=device, **options), theirs(img, *args, **options))
    for axis in (0, -1):
        exact = scipy.ndimage.sobel(img, axis, **options)
        assert_close(tw.sobel(img, axis, device=device, **options), exact)


@pytest.mark.parametrize("origin", [(-2, 1), (1, -1)])
def test_convolve_with_an_origin_equals_scipys(device, rng, origin):
    img, weights = rng.random((9, 20)), rng.random((4, 3))
    exact = scipy.ndimage.convolve(img, weights, origin=origin)
    assert_close(tw.convolve(img, weights, origin, device=device), exact)


@pytest.mark.parametrize("size", [(15, 15), (13, 31), (40, 3), (1, 300)])
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_large_windows(target, rng, size, dtype):
    img, weights = random_image(rng, (70, 301), dtype), rng.random(size) / np.prod(size)
    assert_close(tw.correlate(img, weights, device=target), reference.correlate(img, weights))


@pytest.mark.parametrize("shape", [(300, 2200), (301, 2051), (150, 1400, 3), (141, 1401, 3)])
@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_many_tiles(device, rng, shape, mode):
    if device not in ("cpu", "cuda"):  # the others are emulated, and their tiles are short
        shape = shape[0] // 4, *shape[1:]
    img = random_image(rng, shape, "u1" if len(shape) == 3 else "f4")
    for sigma in (2, 5):
        exact = reference.gaussian(img, sigma, mode=mode)
        assert_close(tw.gaussian(img, sigma, mode=mode, device=device), exact)
    assert_close(tw.harris(img, mode=mode, device=device), reference.harris(img, mode=mode))


def test_sobel_counts_array_axes(device, rng):
    img = random_image(rng, (3, 9, 11))
    exact = reference.sobel(img, 0, layout="CHW")
    assert_close(tw.sobel(img, 1, layout="CHW", device=device), exact)
    with pytest.raises(tw.ArgumentError, match=r"spatial axes \[1, 2\]"):
        tw.sobel(img, 0, layout="CHW")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda img: tw.gaussian(img, -1), "negative"),
        (lambda img: tw.gaussian(img, float("nan")), "finite"),
        (lambda img: tw.gaussian(img, 1e9), "limit is 4,096"),
        (lambda img: tw.gaussian(img, "2"), "must be a number"),
        (lambda img: tw.gaussian(img, (1, 2, 3)), "one for each of the 2"),
        (lambda img: tw.gaussian(img), "missing a required argument"),
        (lambda img: tw.gaussian(3, 1), "needs an image"),
        (lambda img: tw.correlate(img, [1, 2]), "2 axes"),
        (lambda img: tw.correlate(img, np.ones((0, 3))), "empty"),
        (lambda img: tw.correlate(img, 3), "an array or a list"),
        (lambda img: tw.separable(img, [[1]], [1]), "1-D"),
        (lambda img: tw.harris(img, size=0), "at least 1"),
        (lambda img: tw.harris(img[0]), "two spatial axes"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(tw.Error, match=message):
        call(np.zeros((4, 4)))
