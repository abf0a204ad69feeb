"""The Gaussian's run-time sigma, derivatives, radius and origin, and a sigma for each sample."""

import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tests.language.test_precompute import slow_paths  # noqa: F401

SIGMAS = np.array([0.0, 0.6, 2.5, 40.0])


def noise(*shape, dtype=np.float32):
    return (np.random.default_rng(0).random(shape) * 255).astype(dtype)


def scipys(img, sigma, **options):
    return ndimage.gaussian_filter(img.astype(float), sigma, axes=(0, 1), **options)


def assert_close(result, expected):
    error = 0.501 if result.dtype.kind in "iu" else 2e-4
    np.testing.assert_allclose(result, expected, atol=error, rtol=0)


@tw.fuse
def detail(img, sigma):
    return img - tw.gaussian(img, sigma)


@tw.fuse
def band(img, sigma):
    return tw.gaussian(img, sigma) - tw.gaussian(img, (1.6 * sigma, sigma / 2))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32, np.float64])
@pytest.mark.parametrize("function", [tw.gaussian, tw.unsharp, detail])
def test_a_new_sigma_gives_the_bits_of_a_constant_one(function, dtype, slow_paths):  # noqa: F811
    img, sigmas = noise(9, 11, dtype=dtype), [1.0, 0.93, 1.07, 1.0]
    expected = [constant(img, function, sigma) for sigma in sigmas]
    function(img, 1.01)
    slow_paths.clear()
    for sigma, each in zip(sigmas, expected, strict=True):
        assert np.array_equal(function(img, sigma), each)
    assert not slow_paths


@tw.fuse
def constant(img, function: tw.Const, sigma: tw.Const):
    return function(img, sigma)


def test_sigmas_of_every_kind_in_turn(device):
    img = noise(9, 11)
    for sigma in 1.0, 0.0, 0.5, 1.1, 1, (1, 0.5), [0.5, 0], np.array([1.1, 0.5]), np.array(0.6):
        assert_close(tw.gaussian(img, sigma, device=device), scipys(img, sigma))


def test_arithmetic_on_sigma_gives_the_bits_of_a_constant_one(slow_paths):  # noqa: F811
    img = noise(9, 11)
    for sigma in 1.0, 0.97:
        expected = constant(img, band, sigma)
        slow_paths.clear()
        assert np.array_equal(band(img, sigma), expected)
    assert not slow_paths


def test_chunks_exports_and_checks_use_the_sigma_of_their_call():
    da = pytest.importorskip("dask.array")
    img = noise(16, 12)
    for sigma in 1.0, 1.05, (1, 0.5):
        expected = detail(img, sigma)
        assert np.array_equal(detail(da.from_array(img, 8), sigma).compute(), expected)
        assert_close(tw.gaussian(da.from_array(img, 8), sigma).compute(), scipys(img, sigma))
    one, other = (tw.export(detail, img, sigma, target="wgsl") for sigma in (1.0, 1.05))
    assert one.source != other.source
    assert np.allclose(tw.check(detail, img, 1.1).result, detail(img, 1.1), atol=1e-4)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
@pytest.mark.parametrize(
    ("sigma", "options"),
    [
        (1.0, {"order": 1}),
        ((1.5, 0.8), {"order": (0, 2), "mode": "constant", "cval": 7}),
        ((1.2, 0), {"order": 5, "radius": 4}),
        ((0.1, 1), {"order": (1, 0)}),
        (2.0, {"radius": (1, 3)}),
        (1.0, {"radius": (None, 0)}),
    ],
)
def test_order_and_radius_are_scipys(device, dtype, sigma, options):
    img = noise(9, 11, dtype=dtype)
    result = tw.gaussian(img, sigma, **options, device=device)
    assert result.dtype == (np.float32 if "order" in options else dtype)
    assert_close(result, scipys(img, sigma, **options))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_origin_shifts_the_window(device, dtype):
    img, origin = noise(9, 11, dtype=dtype), (-2, 1)
    options = {"origin": origin, "mode": "wrap", "device": device}
    blurred = np.roll(scipys(img, 0.6, mode="wrap"), origin, (0, 1))
    assert_close(tw.gaussian(img, 0.6, **options), blurred)
    assert_close(
        tw.unsharp(img, 0.6, 0.5, **options), np.clip(1.5 * img - blurred / 2, *limits(img))
    )
    assert np.array_equal(tw.gaussian(img, 0, radius=2, **options), np.roll(img, origin, (0, 1)))
    column, row = [1, 0, 2, 3], [3, 1, 2]
    expected = ndimage.correlate(img * 1.0, np.outer(column, row), origin=origin)
    result = tw.separable(img, column, row, origin=origin, device=device)
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def limits(img):
    return (0, 255) if img.dtype == np.uint8 else (-np.inf, np.inf)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda img: tw.gaussian(img, -1.0), "cannot be negative"),
        (lambda img: tw.gaussian(img, np.nan, radius=2), "must be finite"),
        (lambda img: detail(img, np.inf), "must be finite"),
        (lambda img: tw.gaussian(img, None), "must be a number"),
        (lambda img: tw.gaussian(img, 1.0, order=-1), "order must be a whole number"),
        (lambda img: tw.gaussian(img, 1.0, radius=1.5), "radius must be a whole number"),
        (lambda img: tw.gaussian(img, 1.0, radius=5000), "the limit is"),
        (lambda img: tw.gaussian(img, 1.0, origin=5), "lies outside"),
        (lambda img: tw.separable(img, [1], [1, 2], origin=(0, 1)), "lies outside"),
        (lambda img: tw.gaussian(img, SIGMAS), "spatial axes"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(tw.Error, match=message):
        call(noise(4, 5, 6, 1))


def each_blurred(batch, sigmas, **options):
    pairs = zip(batch, sigmas, strict=True)
    return np.stack([scipys(img, sigma, **options) for img, sigma in pairs])


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
@pytest.mark.parametrize(
    "options", [{"radius": 3}, {"radius": (0, 40)}, {"radius": 2, "order": (2, 1)}]
)
def test_a_sigma_for_each_sample(device, dtype, options):
    batch = noise(4, 7, 9, 2, dtype=dtype)
    for sigmas in SIGMAS, tw.asarray(SIGMAS[::-1].astype(np.float32), device):
        result = tw.gaussian(batch, sigmas, **options, device=device)
        assert_close(result, each_blurred(batch, np.asarray(sigmas), **options))


@tw.fuse
def augmented(batch, sigmas: tw.Table, how: tw.Const):
    if how == "measured":
        sigmas = batch.mean(axis=(1, 2, 3)) / 100
    elif how == "kept":
        sigmas = batch.mean(axis=(1, 2, 3), keepdims=True) / 100
    elif how == "doubled":
        sigmas = sigmas * 2
    return tw.gaussian(batch, sigmas, radius=3)


@pytest.mark.parametrize("how", ["passed", "doubled", "measured", "kept"])
def test_sigmas_inside_a_fused_function(device, how, slow_paths):  # noqa: F811
    batch = noise(4, 2, 7, 9) * np.float32([0, 0.3, 0.6, 1]).reshape(4, 1, 1, 1)
    for given in SIGMAS, SIGMAS[::-1] + 0:
        slow_paths.clear()
        sigmas = {"passed": given, "doubled": given * 2}.get(how, batch.mean((1, 2, 3)) / 100)
        result = augmented(batch, given, how, layout="NCHW", device=device)
        expected = each_blurred(np.moveaxis(batch, 1, -1), sigmas, radius=3)
        assert_close(np.moveaxis(result, 1, -1), expected)
    assert not slow_paths


def test_a_sigma_of_zero_leaves_its_sample_as_it_is(device):
    floats = noise(4, 5, 6)
    floats[0, 1, 1:4] = np.nan, np.inf, 1e-30
    for batch in floats, np.random.default_rng(0).integers(1 << 31, size=(4, 5, 6), dtype=np.int32):
        result = tw.gaussian(batch, SIGMAS, radius=2, layout="NHW", device=device)
        assert np.array_equal(result[0], batch[0], equal_nan=True)


@pytest.mark.parametrize("radius", [4, 60])
def test_ones_stay_within_one_at_every_sigma(device, radius):
    sigmas = np.geomspace(0.05, 500, 100)
    batch = np.ones((100, 3, 8), np.float32)
    assert (tw.gaussian(batch, sigmas, radius=radius, layout="NHW", device=device) == 1).all()
    batch[:, 1, 3] = 0.99999
    assert tw.gaussian(batch, sigmas, radius=radius, layout="NHW", device=device).max() <= 1


def test_only_an_array_with_a_radius_and_a_batch_is_for_each_sample():
    batch, pair = noise(2, 7, 9, 1), np.array([0.5, 2.0])
    by_axis = each_blurred(batch, [pair] * 2, radius=3)
    assert_close(tw.gaussian(batch, pair, radius=3), each_blurred(batch, pair, radius=3))
    assert_close(tw.gaussian(batch, [0.5, 2.0], radius=3), by_axis)
    assert_close(tw.gaussian(batch[0], pair, radius=3), by_axis[0])
    assert_close(tw.gaussian(batch, pair), each_blurred(batch, [pair] * 2))


def test_sigmas_that_do_not_fit_the_batch_are_refused():
    batch = noise(4, 5, 6, 1)
    tw.gaussian(batch, SIGMAS, radius=2)
    for images, sigmas in (batch[:3], SIGMAS), (batch, SIGMAS[:1]), (batch, np.ones((4, 2))):
        with pytest.raises(tw.ArgumentError, match=f"batch's {len(images)} samples"):
            tw.gaussian(images, sigmas, radius=2)
    with pytest.raises(tw.ArgumentError, match="not for each pixel"):
        tw.fuse(lambda img: tw.gaussian(img, img, radius=2))(batch)
    with pytest.raises(tw.ArgumentError, match="give radius="):
        tw.fuse(lambda img: tw.gaussian(img, img.mean()))(batch)
