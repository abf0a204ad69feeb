"""Every maths function on every device, at ordinary, extreme and special values."""

import math

import numpy as np
import pytest
import scipy.special

import tilewise as tw
from tests.support.reference import FLOATS

_SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 3, 0.5, -0.5, 1e-20, -1e-20, np.inf, -np.inf, np.nan]
_OF_ONE = {
    **{
        name: (getattr(np, name),) * 2
        for name in """exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan arcsin arccos arctan
        sinh cosh tanh arcsinh arccosh arctanh""".split()
    },
    "erf": (math.erf, scipy.special.erf),
    "erfc": (math.erfc, scipy.special.erfc),
    "gamma": (math.gamma, scipy.special.gamma),
    "lgamma": (math.lgamma, lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x))),
}
_THROUGH_AN_EXPONENTIAL = ("erfc", "gamma", "power")
"""Their error grows with the logarithm of the result."""


def _compare(name, result, exact):
    info = np.finfo(result.dtype)
    exact = exact.astype(result.dtype)
    ulps = np.full(exact.shape, 64.0 if "gamma" in name else 8.0)
    if name in _THROUGH_AN_EXPONENTIAL:
        ulps += 3 * np.abs(np.nan_to_num(np.log(np.abs(exact)), posinf=0, neginf=0))
    least = ulps * info.eps if name == "lgamma" else info.tiny
    wrong = ~np.isclose(result, exact, ulps * info.eps, least, equal_nan=True)
    assert not wrong.any(), f"{result[wrong]} should be {exact[wrong]}"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", _OF_ONE)
def test_functions_of_one_number(device, rng, name, dtype):
    ours, theirs = _OF_ONE[name]
    wide = np.exp(rng.uniform(-20, 14, 300)) * rng.choice([-1, 1], 300)
    values = np.concatenate([_SPECIAL, wide, rng.uniform(-1, 1, 300), rng.uniform(-9, 9, 300)])
    values = values.astype(dtype)
    # A gather keeps the kernel to one value a thread, and so quick to compile.
    result = tw.stencil(lambda a: ours(a.at(tw.position()[0])))(values, device=device)
    with np.errstate(all="ignore"):
        _compare(name, result, theirs(values.astype("f8")))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["power", "arctan2", "fmod", "divide", "not_equal"])
def test_functions_of_two_numbers(device, rng, name, dtype):
    function = getattr(np, name)
    values = np.concatenate([_SPECIAL, [10, 6, 1.5, -17, 1e9], rng.uniform(-9, 9, 20)])
    x, y = (each.ravel().astype(dtype) for each in np.meshgrid(values, values))
    pair = tw.stencil(lambda a, b: function(a.at(tw.position()[0]), b[0]))
    with np.errstate(all="ignore"):
        _compare(name, pair(x, y, dtype=dtype, device=device), function(x.astype("f8"), y))


def test_whole_results_are_exact(device):
    whole = np.arange(1, 2000, dtype=np.float32)
    exact = tw.stencil(lambda a, two: (a[0] * 3 / a[0], tw.sqrt(a[0] * a[0]), a[0] ** two))
    three, root, square = exact(whole, 2.0, device=device)
    np.testing.assert_array_equal((three, root, square), (whole * 0 + 3, whole, whole * whole))


def test_a_quotient_by_a_constant_is_rounded_once(device):
    whole = np.arange(1, 2000, dtype=np.float32)
    found = tw.stencil(lambda a: (a[0] / 49, a[0] / 255))(whole, device=device)
    np.testing.assert_array_equal(found, (whole / 49, whole / 255))


def test_huge_divisors_and_products_that_are_rounded_first(device, rng):
    huge, (a, b) = np.float32([3e38, -2e38, 9e37]), rng.random((2, 3, 50), np.float32)
    halved = tw.stencil(lambda x: (x[0] * 0.5) / x[0])(huge, device=device)
    np.testing.assert_allclose(halved, 0.5, rtol=1e-6)
    apart = tw.fuse(lambda a, b: a - np.negative(a * b))(a, b, device=device)
    np.testing.assert_array_equal(apart, a + a * b)


def test_constants_may_be_infinite_or_undefined(device):
    @tw.stencil
    def odd(a):
        zero = np.float32(a[0] & 0)
        return 1 / zero, tw.log(zero - 1), a[0] // (a[0] & 0), min(a[0] + math.inf, -math.inf)

    results = odd(np.ones(1, np.uint8), device=device)
    np.testing.assert_array_equal(np.ravel(results), [np.inf, np.nan, 0, -np.inf])


def test_every_float16_survives_and_halfway_cases_round_to_even(device):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    copy = tw.stencil(lambda a: a[0])
    singles = copy(halves, dtype="f4", device=device)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(singles, halves.astype("f4"))
        between = np.concatenate([singles, (singles[1:] + singles[:-1]) / 2, singles * 1.0004])
        np.testing.assert_array_equal(
            copy(between, dtype="f2", device=device), between.astype("f2")
        )


def test_wide_integers_shift_count_and_convert(device, rng):
    @tw.stencil
    def wide(high, low, places):
        value = np.int64(high[0]) << 32 | low[0]
        count = places[0]
        shifted = value >> count, np.uint64(value) >> np.uint64(count), value << count
        return (
            *shifted,
            np.bitwise_count(value),
            np.float32(value >> count),
            value // (low[0] >> count | 1),
        )

    high, low = (random_bits(rng, dtype) for dtype in ("i4", "u4"))
    places = np.arange(len(high), dtype="u1") % 64
    for ours, exact in zip(
        wide(high, low, places, device=device), wide(high, low, places), strict=True
    ):
        np.testing.assert_array_equal(ours, exact)


def random_bits(rng, dtype):
    return rng.integers(0, 1 << 32, 250, "u4").view(dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_on_the_cpu_any_angle_is_accurate_whatever_its_neighbours(rng, dtype):
    angles = np.concatenate([10 ** rng.uniform(-3, 30, 500), np.pi / 2 * np.arange(1, 6e4, 97)])
    angles, sine = angles.astype(dtype), tw.stencil(lambda a: tw.sin(a[0]))
    exact = np.sin(angles.astype("f8"))
    np.testing.assert_allclose(sine(angles), exact, 3 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(sine(angles[::-1].copy())[::-1], sine(angles))


def test_a_gamma_curve_is_as_accurate_in_the_dark(device):
    levels = np.geomspace(1e-12, 1e3, 500, dtype="f4")
    curve = tw.stencil(lambda a: a.at(tw.position()[0]) ** 2.5)(levels, device=device)
    np.testing.assert_allclose(curve, levels.astype("f8") ** 2.5, 8 * np.finfo("f4").eps)
