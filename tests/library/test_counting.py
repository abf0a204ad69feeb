"""Histograms and quantiles, against NumPy."""

import numpy as np
import pytest

import tilewise as tw
from tests.support import hosts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def around(edges, dtype):
    """The values of `dtype` on and beside each edge, with its extremes and any NaN."""
    if np.dtype(dtype).kind == "f":
        on = edges.astype(dtype)
        beside = np.concatenate([np.nextafter(on, -np.inf), on, np.nextafter(on, np.inf)])
        is_normal = (abs(beside) > 1e-37) | (beside == 0)  # some GPUs flush the others
        return np.append(beside[is_normal], np.array([np.nan, np.inf, -np.inf], dtype))
    limits = np.iinfo(dtype)
    near = [int(each) + step for each in edges for step in (-300, -2, -1, 0, 1, 2, 300)]
    return np.array([min(max(n, limits.min), limits.max) for n in (*near, -(2**64), 2**64)], dtype)


SPANS = [(0, 49), (0.1, 0.9), (-7.3, 300.1), (5, 5), (np.float64(0.1), 77), (1e3, 2e3)]


@pytest.mark.parametrize("dtype", ["u4", "f4"])
def test_values_on_and_beside_edges_fall_as_in_numpy(device, dtype):
    wide = [(2**30 + 1, 2**30 + 99), (-(2**62), 2**62 + 5)] if dtype in ("u4", "i8") else []
    for span in SPANS + wide:
        x = around(np.histogram_bin_edges(np.empty(0, dtype), 49, span), dtype)
        x = np.resize(x, 400)
        assert_same(tw.histogram(x, 49, span, device=device), np.histogram(x, 49, span)[0])


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_the_range_is_found_on_the_device(device, dtype):
    rng = np.random.default_rng(0)
    for trial in range(40):
        low = rng.integers(-120, -70 if dtype == "i1" else 60)
        high = low + 7 * rng.integers(dtype == "f2", 28)  # so that many edges are nearly whole
        scale = 1 << 22 if dtype in ("i4", "i8") and trial % 2 else 1
        ends = np.array([low * scale, high * scale], dtype)
        x = np.resize(around(np.histogram_bin_edges(ends, 49), dtype), 400).clip(*ends)
        x = np.where(np.isnan(x), ends[0], x)
        assert_same(tw.histogram(x, 49, device=device), np.histogram(x, 49)[0])


def test_without_a_range_only_finite_values_count(device):
    x = np.float32([np.nan, 1, -np.inf, 2, 50, np.inf])
    assert_same(tw.histogram(x, 49, device=device), np.histogram(x[np.isfinite(x)], 49)[0])
    assert tw.histogram(np.float32([-3e38, 0, 3e38]), 49, device=device)[::24].tolist() == [1, 1, 1]
    for nothing in (x[:1], x[:0], np.uint8([])):
        assert_same(tw.histogram(nothing, 49, device=device), np.zeros(49, int))


def test_edges_and_weights():
    edges = np.array([-np.inf, -3, 0.1, 0.1, 0.7, 8])
    x = around(edges, "f4")
    weights = np.arange(x.size, dtype=np.int32)
    expected = np.histogram(x, edges, weights=weights)[0].astype(int)
    assert_same(tw.histogram(x, edges, weights=weights), expected)
    held = tw.asarray(edges.astype("f4"), "cpu")
    assert_same(np.asarray(tw.histogram(x, held)), np.histogram(x, np.asarray(held))[0])


def test_a_million_bins(device):
    x = np.random.default_rng(1).choice(np.linspace(0, 3, 10**6 + 1, dtype="f4"), 5000)
    for span in ((0, 3), None):
        assert_same(tw.histogram(x, 10**6, span, device=device), np.histogram(x, 10**6, span)[0])


def test_samples_channels_and_tiles_are_kept_apart():
    x = np.random.default_rng(2).integers(0, 256, (2, 9, 40, 3), np.uint8)
    each = [[np.bincount(c.ravel(), minlength=256) for c in np.moveaxis(n, -1, 0)] for n in x]
    assert_same(tw.histogram(x, 256, (0, 256), axis="HW"), np.array(each))
    found = tw.histogram(x[0] > 99, 2, (0, 1), tile=(5, 32))
    assert found.shape == (2, 2, 3, 2) and found[1, 0, 2, 1] == (x[0, 5:, :32, 2] > 99).sum()


def arrays(rng, shape, dtype):
    """Values of every size and sign; few values, far apart; and one value."""
    if np.dtype(dtype).kind == "f":
        wide = rng.standard_normal(shape) * 10.0 ** rng.integers(-3, 4, shape)
    else:
        wide = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    wide = wide.astype(dtype)
    return wide, np.resize(wide.ravel()[:4], shape), np.full(shape, wide.max())


def assert_quantile(found, x, q, **options):
    """Floats have NumPy's bits. It interpolates integers in float64."""
    given = x if x.dtype.kind == "f" else x.astype(float)
    expected = np.array([np.quantile(given, each, **options) for each in np.ravel(q).tolist()])
    expected = expected if np.ndim(q) else expected[0]
    if expected.dtype == found.dtype:
        assert_same(found, expected)
    else:
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-7 * abs(given).max())


@pytest.mark.parametrize("dtype", ["f4"])
def test_quantiles_equal_numpys(device, dtype):
    rng = np.random.default_rng(3)
    for x in arrays(rng, (8201,), dtype):
        for q in ([0.0, 1.0, 0.5], [0.1, 0.7, 1e-30], [2050.5 / 8200, *rng.random(2).tolist()]):
            assert_quantile(tw.quantile(x, q, device=device), x, q)


@pytest.mark.parametrize(("shape", "axis", "dtype"), [((70, 9), 0, "u1")])
def test_quantiles_along_axes(device, shape, axis, dtype):
    for x in arrays(np.random.default_rng(4), shape, dtype):
        x[(0,) * x.ndim] = np.nan if dtype == "f4" else 0
        found = tw.quantile(x, 0.3, axis, keepdims=True, device=device)
        assert_quantile(found, x, 0.3, axis=axis, keepdims=True)


@pytest.mark.parametrize("dtype", ["i1", "i8", "f2"])
def test_histograms_of_other_types(dtype):
    test_values_on_and_beside_edges_fall_as_in_numpy("cpu", dtype)
    test_the_range_is_found_on_the_device("cpu", dtype)


def test_quantiles_of_other_types_and_axes():
    test_quantiles_equal_numpys("cpu", "f8")
    test_quantiles_along_axes("cpu", (2, 40, 30, 3), (1, 2), "i2")


def test_a_rank_is_rounded_as_a_float64_is():
    x = np.uint8([0] * 7 + [255] * 4)
    for q in (0.6, 0.7, 0.1 * 7, 0.65):
        assert tw.quantile(x, q, dtype=np.float64) == np.quantile(x, q)
    assert np.isnan(tw.quantile(x[:0], 0.5))


def test_a_new_q_or_range_is_not_traced_again(capsys):
    @tw.fuse
    def measured(x, q, top):
        print("traced")
        return tw.quantile(x, q), tw.histogram(x, 4, (0.5, top))

    x = np.arange(99, dtype=np.uint8)
    for q, top in ((0.25, 70.0), (0.5, 31.5), (0.0, 50.0)):
        value, counts = measured(x, q, top)
        assert value == np.quantile(x, q) and (counts == np.histogram(x, 4, (0.5, top))[0]).all()
    assert capsys.readouterr().out.count("traced") == 1


def statistics(img):
    low, high = np.nanpercentile(img, [2.0, 98.0], axis=0)
    return (img - np.median(img, axis=0, keepdims=True)) * high + low, *np.histogram(
        img, 7, (0, 1), density=True
    )


def test_numpys_functions_take_whole_images(device):
    img = np.random.default_rng(5).random((4, 30), np.float32)
    img[1, 2], img[:, 3], img[0, 4] = np.nan, np.nan, -1
    for found, expected in zip(
        tw.fuse(statistics)(img, device=device), statistics(img), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_stage_is_counted_as_it_would_be_stored():
    img = np.random.default_rng(6).integers(0, 256, (20, 30), np.uint8)
    counts, edges = tw.fuse(lambda x: np.histogram(tw.box(x, 3)))(img)
    expected = np.histogram(tw.box(img, 3))
    assert_same(counts, expected[0])
    np.testing.assert_allclose(edges, expected[1], rtol=1e-6)


def test_they_export_for_any_size_and_pass_the_checks():
    rng = np.random.default_rng(7)
    example, x = rng.integers(9, 99, (90, 100), np.uint8), rng.integers(0, 256, (83, 131), np.uint8)
    exported = tw.export(tw.histogram, example, 49, target="wgsl")
    counts = hosts.run_wgsl(exported, {"img": x}, height=83, width=131)["result"]
    assert counts.ravel().tolist() == np.histogram(x, 49)[0].tolist()
    assert tw.export(tw.quantile, example.astype("f4"), 0.3, target="metal").launches
    assert tw.check(tw.quantile, example, 0.3).ok


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.histogram(x, 0), "bins must be"),
        (lambda x: tw.histogram(x, "auto"), "bins must be a whole number"),
        (lambda x: tw.histogram(x, [3, 1]), "increase monotonically"),
        (lambda x: tw.histogram(x, [3]), "two or more"),
        (lambda x: tw.histogram(x, 4, (2, 1)), "larger than min"),
        (lambda x: tw.histogram(x, 4, (0, np.nan)), "not finite"),
        (lambda x: tw.histogram(x, 4, 7), r"range is \(low, high\)"),
        (lambda x: tw.histogram(x, 4, weights=x[:2]), "shape"),
        (lambda x: tw.quantile(x, 1.5), "q must be finite and from 0 to 1"),
        (lambda x: tw.quantile(x, [[0.5]]), "q is a number"),
        (lambda x: tw.quantile(x, 0.5, axis=1), "no axis 1"),
        (tw.fuse(lambda x: np.quantile(x, 0.5, method="lower")), "method="),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tw.Error, match=message):
        call(np.float32([0, 1, 2]))
