"""Integers give what Python's give: at 32 bits, through filters, and in run-time loops."""

import math
import random

import numpy as np
import pytest
import scipy.ndimage as ndi

import tilewise as tw

WIDE = ["i4", "u4"]


def _any_values(rng, shape, dtype):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def _expression(choose, depth):
    if not depth:
        return choose.choice(["a", "b", "a", "b", "c", str(choose.choice([1, 3, -7, 2**31]))])
    left, right = (_expression(choose, choose.randrange(depth)) for _ in range(2))
    forms = "{} + {}", "{} - {}", "{} & {}", "{} | {}", "{} ^ {}", "min({}, {})", "max({}, {})"
    forms += "abs({} - {})", "{} // ({} | 1)", "{} % ({} | 1)", "({} < {}) + 0", "-{}", "{} >> 5"
    forms += "{} << 3", "{} * {} & 0xFFFFFFFF", "{} * 5 >> 2"
    return f"({choose.choice(forms).format(left, right)})"


@pytest.mark.parametrize("seed", range(8))
def test_random_arithmetic_on_32_bit_pixels_is_pythons(device, rng, seed):
    choose = random.Random(seed)
    expressions = ", ".join(f"{_expression(choose, 3)} + 0 * a" for _ in range(12))
    body = eval(f"lambda a, b, c: ({expressions})")
    dtypes = WIDE[seed % 2], WIDE[seed // 2 % 2], "u1"
    arrays = [_any_values(rng, 70, each) for each in dtypes]
    for place, array in enumerate(arrays):
        array[place : place + 2] = np.iinfo(array.dtype).min, np.iinfo(array.dtype).max
    results = tw.fuse(body)(*arrays, device=device)
    wanted = [body(*each) for each in zip(*(array.tolist() for array in arrays), strict=True)]
    for result, exact in zip(results, zip(*wanted, strict=True), strict=True):
        np.testing.assert_array_equal(result, exact)


def test_comparing_a_widened_pixel_with_a_constant(device):
    def compared(x):
        wide = x.astype(np.int64)
        return (
            wide < 0,
            wide >= -5,
            wide == 7,
            wide > 3,
            np.minimum(wide, 0) < 0,
            (x >> 9) * 1 < wide * 0,
        )

    x = np.array([-(2**31), -5, 0, 7], "i4")
    np.testing.assert_array_equal(tw.fuse(compared)(x, device=device), compared(x))


def test_the_quotient_that_int32_cannot_hold(device):
    a, b = np.array([-(2**31), 7, -7], "i4"), np.array([-1, -2, 0], "i4")
    quotients, remainders = tw.fuse(lambda a, b: divmod(a, b))(a, b, device=device)
    assert (quotients.tolist(), remainders.tolist()) == ([2**31, -4, 0], [0, -1, 0])


def test_the_distance_between_unsigned_pixels(device):
    a, b = np.array([13], np.uint32), np.array([300], np.uint32)
    assert tw.stencil(lambda a, b: abs(a[0] - b[0]))(a, b, device=device) == 287


def test_an_integer_made_from_a_float_is_exact(device):
    scaled = tw.stencil(lambda a: (int(a[0]) * 100_000, round(a[0]) + 2**31))
    products, sums = scaled(np.array([3e6], "f4"), device=device)
    assert (products[0], sums[0]) == (3 * 10**11, 3 * 10**6 + 2**31)


def test_a_value_converted_by_hand_wraps_as_in_numpy(device, rng):
    def mixed(x, seed):
        h = (x.astype(np.uint32) ^ seed) * 0x9E3779B1 + seed
        h ^= h << 13
        return h ^ h >> 15

    values = _any_values(rng, 70, "u4")
    np.testing.assert_array_equal(
        tw.fuse(mixed)(values, 31, device=device), mixed(values, 31), strict=True
    )


@pytest.mark.parametrize("name", ["mean", "median", "var", "std", "nanmean", "average"])
@pytest.mark.parametrize(
    ("dtype", "level"), [("i4", 2 * 10**9), ("u4", 4 * 10**9), ("i8", 2**62), ("u8", 2**63)]
)
def test_a_windows_statistics_do_not_wrap(rng, name, dtype, level):
    statistic = getattr(np, name)
    signal = level + rng.integers(0, 50, 40).astype(dtype) * (1 if level < 2**32 else 2**40)
    result = tw.stencil(lambda a: statistic(a[0:4]))(signal)
    windows = np.lib.stride_tricks.sliding_window_view(signal.astype("f8"), 4)
    np.testing.assert_allclose(result[:-3], statistic(windows, axis=1), rtol=1e-6)


def test_the_variance_of_an_image_of_large_integers(device, rng):
    img = 2 * 10**9 + rng.integers(0, 50, (20, 30), "i4")
    assert tw.fuse(lambda a: a.var())(img, device=device) == pytest.approx(img.var(), rel=1e-5)


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize(
    ("mode", "cval"), [("reflect", 0), ("constant", 2**30 + 1), ("constant", 0.5)]
)
def test_averages_of_32_bit_pixels_have_every_bit(device, rng, dtype, mode, cval):
    img, options = _any_values(rng, (23, 41), dtype), {"mode": mode, "cval": cval}
    exact = img.astype("f8")
    for result, wanted in (
        (
            tw.box(img, (3, 6), device=device, **options),
            ndi.uniform_filter(exact, (3, 6), **options),
        ),
        (
            tw.gaussian(img, 1.5, device=device, **options),
            ndi.gaussian_filter(exact, 1.5, **options),
        ),
    ):
        assert result.dtype == dtype
        np.testing.assert_allclose(result, wanted, rtol=0, atol=0.51)


@pytest.mark.parametrize(
    "smooth",
    [
        lambda img: tw.box(img, 3),
        lambda img: tw.gaussian(img, 2),
        lambda img: tw.unsharp(img, 2, 1.5),
        lambda img: tw.bilateral(img, 1, 10, 2),
        lambda img: tw.box(tw.gaussian(img, 1), 2),
        lambda img: tw.correlate(img, [[0.25, 0.5, 0.25]], dtype=img.dtype),
    ],
)
def test_a_flat_image_of_large_integers_stays_as_it_is(device, smooth):
    img = np.full((9, 40), 2**24 + 1, "i4")
    np.testing.assert_array_equal(tw.fuse(smooth)(img, device=device), img, strict=True)


@pytest.mark.parametrize("blur", [tw.box, tw.gaussian])
def test_so_does_one_of_64_bits(blur):
    img = np.full((9, 40), 2**62 + 1)
    np.testing.assert_array_equal(blur(img, 3), img, strict=True)


@pytest.mark.parametrize(
    ("ours", "theirs", "cval"),
    [
        (tw.erode, ndi.grey_erosion, np.inf),
        (tw.dilate, ndi.grey_dilation, -np.inf),
        (tw.median, ndi.median_filter, 0.75),
    ],
)
def test_picking_among_32_bit_pixels_and_a_float_border(device, rng, ours, theirs, cval):
    img = _any_values(rng, (9, 40), "i4")
    wanted = np.rint(theirs(img * 1.0, 3, mode="constant", cval=cval))
    np.testing.assert_array_equal(ours(img, 3, mode="constant", cval=cval, device=device), wanted)


def test_means_that_are_stored_as_integers_have_every_bit(device, rng):
    img = _any_values(rng, (6, 40), "i4")
    wanted = np.rint(img.reshape(3, 2, 20, 2).mean((1, 3)))
    windows = tw.stencil(lambda a: a[0:2, 0:2].mean())(img, dtype="i4", device=device)
    np.testing.assert_array_equal(windows[::2, ::2], wanted)
    np.testing.assert_array_equal(tw.tile_reduce(img, 2, "mean", dtype="i4", device=device), wanted)


@pytest.mark.parametrize("level", [2.0**30 + 7, 2.0**30 + 7.5])
def test_comparing_32_bit_pixels_with_a_float_constant(device, level):
    def compared(x):
        return x < level, x <= level, x > level, x >= level, x == int(level) * 1.0

    x = 2**30 + np.arange(16, dtype="i4")
    np.testing.assert_array_equal(tw.fuse(compared)(x, device=device), compared(x))


def test_a_float_average_of_32_bit_pixels_keeps_its_fraction(device):
    signal = np.array([0, 0, 1, 0, 0], "i4")
    for blur, wanted in (tw.box, ndi.uniform_filter), (tw.gaussian, ndi.gaussian_filter):
        result = blur(signal, 3, dtype="f4", device=device)
        np.testing.assert_allclose(result, wanted(signal * 1.0, 3), rtol=1e-6)


@pytest.mark.parametrize(("mode", "cval"), [("reflect", 0), ("constant", 20_000_001)])
def test_derivatives_of_large_integers(device, rng, mode, cval):
    img = 20_000_000 + rng.integers(0, 9, (9, 40), "i4")
    exact, options = img.astype("f8"), {"mode": mode, "cval": cval}
    weights = np.array([[1, 0, -3], [4, -2, 0]])
    for ours, theirs, extra in (
        (tw.sobel, ndi.sobel, [1]),
        (tw.laplace, ndi.laplace, []),
        (tw.correlate, ndi.correlate, [weights]),
        (tw.convolve, ndi.convolve, [weights]),
    ):
        result = ours(img, *extra, device=device, **options)
        np.testing.assert_array_equal(result, theirs(exact, *extra, **options).astype("f4"))


@pytest.mark.parametrize("dtype", WIDE)
def test_a_sweep_of_32_bit_pixels_is_exact(device, rng, dtype):
    img = _any_values(rng, (30, 40), dtype)
    sums = tw.sweep(lambda above, a: above[0] + a[0, 0])(img, first=0, device=device)
    np.testing.assert_array_equal(sums, img.cumsum(0, np.int64), strict=True)
    means = tw.sweep(lambda above, a: (above[0] + a[0, 0]) // 2)(img, first=img, device=device)
    wanted = img.astype("i8")
    for y in range(1, len(img)):
        wanted[y] = (wanted[y - 1] + wanted[y]) // 2
    np.testing.assert_array_equal(means, wanted.astype(dtype), strict=True)


def test_the_moments_of_an_image_stay_integers(device, rng):
    img = rng.integers(0, 65536, (9, 40), np.uint16)
    weighted = tw.stencil(lambda a: a[0, 0] * math.prod(tw.position()))
    wanted = (img * np.indices(img.shape).prod(0)).sum()
    result = tw.fuse(lambda a: weighted(a).sum())(img, device=device)
    np.testing.assert_array_equal(result, wanted, strict=True)


def test_a_sum_that_could_pass_64_bits_is_a_float():
    img = np.full((4, 4), 2 * 10**9, "i4")
    for total in np.sum, tw.integral, lambda squares: tw.tile_reduce(squares, 4, "sum"):
        assert tw.fuse(lambda a: total(a * a))(img).max() == 6.4e19  # noqa: B023


def test_a_product_of_32_bit_matrices_is_exact(device, rng):
    a, b = (rng.integers(-(2**25), 2**25, shape, "i4") for shape in ((5, 40), (40, 7)))
    np.testing.assert_array_equal(tw.matmul(a, b, device=device), a.astype("i8") @ b, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "i1", "i4", "?"])
@pytest.mark.parametrize(
    "body", [lambda a, b: ~a, lambda a, b: ~(a & b) | ~np.maximum(a, b), lambda a, b: ~~a ^ ~b]
)
def test_inverting_flips_the_bits_of_the_type(device, rng, dtype, body):
    a, b = (rng.integers(0, 256, 40).astype(dtype) for _ in range(2))
    np.testing.assert_array_equal(tw.fuse(body)(a, b, device=device), body(a, b))
    for function in (tw.fuse(body), tw.stencil(lambda a, b: body(a[0], b[0]))):
        np.testing.assert_array_equal(function(a, b, dtype=dtype, device=device), body(a, b))


def test_inverting_what_outgrew_its_type_is_refused():
    with pytest.raises(tw.LanguageError, match=r"astype\(np.uint8\)"):
        tw.fuse(lambda a: ~(a + 1))(np.zeros(3, "u1"))


def _factorial(n):
    product = 1
    for factor in range(2, n + 1):
        product *= factor
    return product


def test_a_product_in_a_run_time_loop_does_not_wrap():
    counts = np.array([0, 5, 20, 21, 25, 100], "u1")
    exact = [math.factorial(each) for each in counts]
    logs = tw.stencil(lambda n: math.log(_factorial(n[0])))(counts)
    np.testing.assert_allclose(logs, [*map(math.log, exact)], rtol=1e-6)
    whole = tw.stencil(lambda n: _factorial(n[0]))
    np.testing.assert_allclose(whole(counts), [*map(float, exact)], rtol=1e-14)
    assert whole(counts, dtype="i8").tolist() == [min(each, 2**63 - 1) for each in exact]
    uniform = tw.stencil(lambda a, n: a[0] + math.log(_factorial(n)))
    assert uniform(np.zeros(1, "f4"), 25)[0] == pytest.approx(58.0036, abs=1e-4)


def test_what_grew_in_a_loop_can_shrink_again():
    @tw.stencil
    def choose_half(n):
        return _factorial(2 * n[0]) // (_factorial(n[0]) * _factorial(n[0]))

    halves = np.array([3, 10, 15], "u1")
    wanted = [math.comb(2 * n, n) for n in halves.tolist()]
    np.testing.assert_allclose(choose_half(halves), wanted, rtol=1e-8)


def test_a_remainder_that_was_lost_is_nan():
    result = tw.stencil(lambda n: _factorial(n[0]) % 1_000_003)(np.array([20, 30], "u1"))
    np.testing.assert_array_equal(result, [math.factorial(20) % 1_000_003, np.nan])


def _collatz(n):
    steps = 0
    while n > 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def _hashed(n):
    h = 7
    for i in range(n % 50):
        h = h * 31 + i << 1
    return h & 0xFFFFFF


def _longest_run(n):
    longest = run = other = 0
    for i in range(n % 90):
        run = run + 1 if i * i % 7 else 0
        longest = max(longest, run)
        for _ in range(i % 3):
            run, other = other + 2, run
    return (longest * 1000 + other) % 1009


def _binomial(n):
    n, c = n % 31, 1
    for k in range(n):
        c = c * (2 * n - k) // (k + 1)
    return c & 0xFFFF


def _congruential(n):
    h = n
    for _ in range(n % 7):
        h = (h * 6364136223846793005 + 1442695040888963407) % 2**64
    return (h & 0xFFFF) + (h < 0)


@pytest.mark.parametrize("function", [_collatz, _hashed, _longest_run, _binomial, _congruential])
def test_growing_integers_need_no_float64_unless_their_size_is_used(device, function):
    starts = np.array([1, 27, 49, 77_031, 2**31 - 1], "i4")
    compiled = tw.stencil(lambda n: function(n[0]))
    assert compiled(starts, device=device).tolist() == [*map(function, starts.tolist())]
    assert "double" not in str(tw.export(compiled, starts, target="metal"))


def _next_power(n):
    power = 1
    while power < n:
        power *= 2
    return power


def _octaves(n):
    frequency, total = 1, 0.0
    for _ in range(n % 5):
        total += math.sin(frequency) / frequency
        frequency *= 2
    return total


@pytest.mark.parametrize(
    ("function", "dtype", "wanted"),
    [
        (_next_power, None, "i8"),
        (_octaves, None, "f4"),
        (lambda n: _factorial(n % 21), "i8", "i8"),
        (lambda n: math.sqrt((n - 7) ** 2 + (n + 7) ** 2), None, "f4"),
        (lambda n: (n - 2**30) ** 2, None, "u8"),
        (lambda n: n * n * n > 27**3, None, "?"),
        (lambda n: n * n * n // 1000, "i4", "i4"),
    ],
)
def test_only_returning_what_may_pass_64_bits_needs_float64(device, function, dtype, wanted):
    starts = np.array([1, 20, 27, 28, 12_003], "i4")
    compiled = tw.stencil(lambda n: function(n[0]), dtype=dtype)
    result, exact = compiled(starts, device=device), [*map(function, starts.tolist())]
    assert result.dtype == wanted
    assert result.tolist() == (pytest.approx(exact, rel=1e-5) if wanted == "f4" else exact)
    assert tw.export(compiled, starts, target="wgsl")


def test_a_stride_that_doubles_up_to_a_limit_stays_narrow():
    @tw.kernel
    def total(values, result, count):
        i, stride = tw.thread_position(), 1
        while stride < count:
            if i % (2 * stride) == 0 and i + stride < count:
                values[i] += values[i + stride]
            tw.barrier()
            stride *= 2
        result[0] = values[0]

    arrays = np.ones(32, "f4"), np.zeros(1, "f4")
    source = str(tw.export(total[1, 32], *arrays, 32, target="metal"))
    assert "int stride" in source and "long " not in source.replace("along ", "")
