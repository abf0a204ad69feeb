"""The type rules."""

import math
import operator

import numpy as np
import pytest

import tilewise as tw
from tests.support.reference import FLOATS, TYPES

INTEGERS = [each for each in TYPES if each.kind in "iu"]
identity = tw.stencil(lambda signal: signal[0])


def _extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low, low + 1, 0, 1, 2, 7, high - 1, high, *([-1, -7] if low else [])], dtype)


def _pairs(dtype):
    return [each.ravel() for each in np.meshgrid(_extremes(dtype), _extremes(dtype))]


@tw.stencil
def arithmetic(a, b):
    a, b = a[0], b[0]
    return a + b, a - b, a * b, a // b, a % b, -a, abs(a), a < b, a & b, a ^ b, ~a, min(a, b)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_exact_unless_they_have_64_bits(target, dtype):
    a, b = _pairs(dtype)
    x, y = (each.astype(np.int64 if dtype.itemsize < 8 else dtype) for each in (a, b))
    with np.errstate(all="ignore"):
        exact = (
            x + y,
            x - y,
            a.astype(object) * b if dtype.itemsize < 8 else x * y,
            x // y,
            x % y,
            -x,
            abs(x),
            x < y,
            x & y,
            x ^ y,
            ~x,
            np.minimum(x, y),
        )
    for result, wanted in zip(arithmetic(a, b, device=target), exact, strict=True):
        assert result.tolist() == wanted.tolist()
        assert dtype.itemsize < 8 or result.dtype == wanted.dtype


@pytest.mark.parametrize(
    ("body", "given", "wanted"),
    [
        (lambda a: a[0], "u1", "i4"),
        (lambda a: a[0] * a[1], "u1", "i4"),
        (lambda a: a[0] * a[1], "u2", "i8"),
        (lambda a: a[0] * a[1] >> 8, "u2", "i4"),
        (lambda a: a[0] + 1, "u4", "i8"),
        (lambda a: max(a[0], a[1]) >> 1, "u4", "u4"),
        (lambda a: a[0] // 3, "i4", "i4"),
        (lambda a: np.uint32(a[0]) + 1, "u4", "u4"),
        (lambda a: a[0] + 1, "i8", "i8"),
        (lambda a: a[0] / 2, "i4", "f4"),
        (lambda a: a[0] / 2, "i8", "f8"),
        (lambda a: a[0] * 0.5, "f2", "f4"),
        (lambda a: a[0] * np.float64(0.5), "f4", "f4"),
        (lambda a: a[0] > 3, "f8", "?"),
        (lambda a: a[0] + a[1], "?", "i4"),
        (lambda a: a[0] & ~a[1], "?", "?"),
        (lambda a: np.uint8(a[0]), "f4", "u1"),
        (lambda a: tw.cast(a[0], np.float16), "u1", "f2"),
        (lambda a: sum(a[i] for i in range(900)), "u1", "i4"),
        (lambda a: sum(a[i] * a[i] for i in range(900)), "u2", "i8"),
    ],
)
def test_result_types(body, given, wanted):
    assert tw.stencil(body)(np.ones(4, given)).dtype == wanted


@pytest.mark.float64
def test_products_past_64_bits_are_still_right(device):
    signal = np.array([65535, 3, 40000], np.uint16)
    result = tw.stencil(lambda a: a[0] ** 5 - 1)(signal, device=device)
    np.testing.assert_allclose(result, [int(each) ** 5 - 1.0 for each in signal], rtol=1e-15)


@pytest.mark.parametrize(
    "factor", [3, -40_000, pytest.param(3_000_000_000, marks=pytest.mark.float64)]
)
def test_integer_arguments_keep_arithmetic_exact(device, factor):
    result = tw.stencil(lambda a, n: a[0] * n)(np.array([65535], np.uint16), factor, device=device)
    assert result[0] == pytest.approx(65535 * factor, abs=0.5)


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_storing_rounds_to_even_and_saturates(target, source, dtype):
    values = np.array(
        [0.5, 1.5, 2.5, -0.5, -1.5, 126.51, 254.5, 3e9, -3e9, 1e19, 1e30, -1e30], source
    )
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    wanted = [min(max(round(float(each)), low), high) for each in values] + [high, low, 0]
    values = np.append(values, np.array([np.inf, -np.inf, np.nan], source))
    assert identity(np.tile(values, 8), dtype=dtype, device=target).tolist() == wanted * 8


@pytest.mark.parametrize("source", INTEGERS, ids=str)
def test_storing_integers_saturates(device, source):
    values = _extremes(source)
    copies = tw.stencil(lambda signal: (signal[0],) * len(INTEGERS))
    for result in copies(values, dtype=tuple(INTEGERS), device=device):
        limits = np.iinfo(result.dtype)
        assert result.tolist() == [min(max(int(each), limits.min), limits.max) for each in values]


@pytest.mark.float64
def test_float64_is_rounded_once_to_float16(target):
    values = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-11, 1e-7, 65519.9, 1e300, np.nan, -0.0])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            identity(values, dtype="f2", device=target), values.astype("f2")
        )


@pytest.mark.float64
def test_dtype_float64_widens_the_arithmetic(device):
    third = tw.stencil(lambda a, scale: a[0] / 3 * scale)
    assert third(np.ones(1, np.uint8), 0.1, dtype=np.float64, device=device)[0] == 1 / 3 * 0.1
    inside = tw.fuse(lambda a, scale: third(a, scale, dtype=np.float64))
    assert inside(np.ones(1, np.uint8), 0.1, device=device)[0] == 1 / 3 * 0.1


@pytest.mark.parametrize("compare", [operator.lt, operator.eq, operator.ge])
@pytest.mark.float64
def test_uint64_compares_exactly_with_int64(device, compare):
    a, b = np.array([2**62 + 1, 2**63, 0], np.uint64), np.array([2**62, 2**63 - 1, -1])
    result = tw.stencil(lambda a, b: compare(a[0], b[0]))(a, b, device=device)
    assert result.tolist() == list(map(compare, a.tolist(), b.tolist()))


def test_min_max_and_sorted_pass_nan_on(target):
    @tw.stencil
    def extremes(a):
        return min(a[0], a[1]), max(0.0, a[0]), sorted([a[-1], a[0], a[1]])[0], tw.isnan(a[0])

    signal = np.array([1, 2, math.nan, 4, 5], np.float32)
    least, most, first, flags = extremes(signal, device=target)
    assert np.isnan(least).tolist() == [0, 1, 1, 0, 0]
    assert np.isnan(most).tolist() == flags.tolist() == [0, 0, 1, 0, 0]
    assert np.isnan(first).tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "log10", "sqrt"])
def test_float32_maths_is_accurate_everywhere(target, rng, name):
    function = getattr(np, name)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-42, 3e38, 88.7, 89, -103, -200, 127.9]
    wide = np.exp(rng.uniform(-87, 88, 2000))
    values = np.concatenate([special, wide, rng.uniform(-90, 90, 2000), rng.uniform(0.5, 2, 2000)])
    values = values.astype(np.float32)
    with np.errstate(all="ignore"):
        exact = function(values.astype(np.float64)).astype(np.float32)
    result = tw.stencil(lambda a: function(a[0]))(values, device=target)
    np.testing.assert_allclose(result, exact, rtol=4e-7, atol=3e-45)


def test_a_float_argument_too_large_for_float32_is_infinite(device):
    assert tw.stencil(lambda a, x: a[0] + x)(np.ones(1, "f4"), -1e300, device=device)[0] == -np.inf


@pytest.mark.parametrize(
    ("source", "seen_as"),
    [
        ("f4", "i4"),
        ("f4", "u4"),
        ("u4", "f4"),
        pytest.param("f8", "i8", marks=pytest.mark.float64),
        ("u1", "i1"),
    ],
)
def test_a_view_keeps_the_bits(device, rng, source, seen_as):
    values = rng.normal(size=70).astype("f8" if source == "f8" else "f4").view(source)
    viewed = tw.stencil(lambda values: values[0].astype(source).view(seen_as))
    np.testing.assert_array_equal(viewed(values, device=device), values.view(seen_as), strict=True)


def test_a_view_of_another_size_is_refused():
    with pytest.raises(tw.LanguageError, match="sizes must be equal"):
        tw.stencil(lambda values: values[0].view(np.int64))(np.zeros(3, "f4"))
