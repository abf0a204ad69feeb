"""Stencil bodies against the same bodies run by Python on each pixel."""

import collections
import functools
import math
import subprocess
import sys

import numpy as np
import pytest

import tilewise as tw
from tests.support.reference import MODES, assert_close, in_python, random_image

WEIGHTS = [0.1, 0.2, 0.4, 0.2, 0.1]
KERNEL = np.arange(25.0).reshape(5, 5) / 300
Pair = collections.namedtuple("Pair", "value place")


def branches(img):
    centre = img[0, 0]
    if centre > 200:
        result = centre - img[0, 1]
    elif centre < 50 and not img[1, 0] > 100:
        result = -1
    else:
        result = 0.5 if img[-1, 0] % 2 else centre
    return result


def sides_start_afresh(img):
    a, b = img[0, 0], [img[0, 1], 1]
    if a > 128:
        a, b[1] = a * 2, 7
    else:
        b[0] += a + b[1]
    return a + b[0] * b[1]


def early_returns(img):
    if img[0, 0] < 30:
        return 0
    for dx in (-1, 1):
        if img[0, dx] > 220:
            return dx
    total = img[1, 1]
    if total > 100 or img[2, 0] == 5:
        return total * 2
    return total


def break_and_continue(img):
    total = 0
    for dx in range(-3, 4):
        if img[0, dx] < 40:
            continue
        if img[0, dx] > 230:
            break
        total += img[0, dx]
    else:
        total += 1000
    return total


def long_loop_with_exits(img):
    total = 0
    for dx in range(-90, 90):
        if img[0, dx] == 7:
            return -dx
        if img[1, dx] == 9:
            break
        if img[0, dx] % 2:
            continue
        total += img[0, dx]
    return total


def collatz(img):
    n, steps = img[0, 0], 0
    if n > 0:
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
    return steps


def while_true(img):
    dx = 0
    while True:
        if img[0, dx] > 200 or dx > 5:
            return dx
        dx += 1


def swaps_in_a_loop(img):
    a, b = img[0, 0] + 1, img[0, 1]
    while b:
        a, b = b, a % b
    return a


def radius_from_the_pixel(img):
    radius = img[0, 0] % 3
    total = 0
    for dy in range(-radius, radius + 1):
        for dx in range(-radius, radius + 1):
            total += img[dy, dx]
    return total


def _soft(value, limit=100):
    if value > limit:
        return limit + (value - limit) / 4
    return value


def helpers_and_closures(img):
    count = 0

    def tap(dy, dx):
        nonlocal count
        if img[dy, dx] > 128:
            count += 1
            return _soft(img[dy, dx], limit=150)
        return _soft(img[dy, dx])

    double = lambda value: 2 * value if value < 99 else value  # noqa: E731
    return double(tap(0, 1)) + sum(map(_soft, [img[1, 0], 3])) + tap(1, 1) + count


def comprehensions(img):
    window = [img[dy, dx] for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
    bright = sum(each for each in window if each > 128)
    return sorted(window)[4] + max(window) - min(window[:3]) + bright + any(v < 9 for v in window)


def keyed(img):
    window = [Pair(img[0, dx] // 64, dx) for dx in range(5)]
    ordered = sorted(window, key=lambda pair: pair.value, reverse=True)
    return ordered[1].place + 10 * min(window, key=lambda pair: pair.value).place + max(window)[1]


def bubble_sort(img):
    values = [img[0, dx] for dx in range(4)]
    for i in range(4):
        for j in range(3 - i):
            if values[j] > values[j + 1]:
                values[j], values[j + 1] = values[j + 1], values[j]
    return values[1]


def histogram(img):
    counts = [0] * 4
    for dx in range(-2, 3):
        counts[img[0, dx] // 64] += 1
    return counts[img[1, 0] % 4] + WEIGHTS[img[0, 0] % 7 - 2] + counts[-1]


def captured_weights(img):
    row = sum(weight * img[0, dx - 2] for dx, weight in enumerate(WEIGHTS))
    return row + sum(KERNEL[dy, dx] * img[dy, dx] for dy in range(5) for dx in range(5))


def big_window(img):
    total, place, best = 0, 0, None
    for dy in range(-10, 11):
        for dx in range(-12, 13):
            total += img[dy, dx] * (place % 3)
            place += 1
            best = img[dy, dx] if best is None else max(best, img[dy, dx] - dx)
    return total + place + best


def big_generator(img):
    span = range(-11, 12)
    return sum(img[dy, dx] for dy in span for dx in span) + min(img[dy, 3] for dy in range(-300, 9))


def long_list(img):
    values = []
    for dx in range(-150, 150):
        last = img[0, dx] * 2 + dx
        values.append(last)
    return values[7] + values[-2] + last


def chained_and_membership(img):
    return (40 < img[0, 0] <= img[0, 1] < 250) + 2 * (img[0, 0] % 8 in (1, 2)) + (img[0, 0] and 5)


def integer_division(img):
    a, b = img[0, 0] - 128, img[0, 1] % 7 - 3 or 5
    return (
        a // b * 1000 + a % b + divmod(a, 4)[1] + a // 3 - a % -5 + (a >> 2) + (~a & 12) + (a ^ b)
    )


def float_division(img):
    a = img[0, 0] * 0.25 - 30
    return a // 1.5 + a % 1.5 + a % -2 + round(a) + int(a) + math.floor(a) + math.ceil(a) + abs(a)


def mathematics(img):
    x = img[0, 0] / 100 + 0.1
    waves = math.sin(x) + np.cos(x) + math.atan2(x, 2) + np.tanh(x) + math.erf(x) + math.hypot(x, 3)
    return waves + math.exp(-x) + math.log(x, 3) + x**2.2 + x**-2 + 2**x + np.log1p(x) + np.log10(x)


def hashed(img):
    state = img[0, 0]
    for dx in range(6):
        state = state * 6364136223846793005 + img[0, dx]
    return (state & 0xFFFFFF) % 1000


def gathers(img):
    height, width = img.shape
    return img.at(img[0, 0] - 100, width - 1) + img[img[0, 1] % 5 - 2, -3] + img.at(height, 0)


BODIES = [
    branches, sides_start_afresh, early_returns, break_and_continue, long_loop_with_exits, collatz,
    while_true, swaps_in_a_loop, radius_from_the_pixel, helpers_and_closures, comprehensions, keyed,
    bubble_sort, histogram, captured_weights, big_window, big_generator, long_list,
    chained_and_membership, integer_division, float_division, mathematics, hashed, gathers,
]  # fmt: skip
_SLOW_IN_PYTHON = (big_window, big_generator, long_list, long_loop_with_exits)


@functools.cache
def _expected(body, mode):
    shape = (3, 17) if body in _SLOW_IN_PYTHON else (9, 70)
    img = random_image(np.random.default_rng(1), shape, "u1")
    return img, in_python(body, img, mode=mode)


@pytest.mark.parametrize("body", BODIES)
def test_a_stencil_means_what_python_means(target, body):
    mode = MODES[BODIES.index(body) % len(MODES)]
    img, exact = _expected(body, mode)
    result = tw.stencil(body)(img, mode=mode, device=target)
    if result.dtype.kind == "f":
        assert_close(result, exact)
    else:
        np.testing.assert_array_equal(result, exact)


@pytest.mark.parametrize("mode", MODES)
def test_gathers_obey_every_border(device, mode):
    img, exact = _expected(gathers, mode)
    np.testing.assert_array_equal(tw.stencil(gathers)(img, mode=mode, device=device), exact)


def test_sample_is_bilinear(device, rng):
    from scipy.ndimage import map_coordinates

    @tw.stencil
    def warp(img, dy, dx):
        y, x = tw.position()
        return img.sample(y + dy[0, 0], x + dx[0, 0])

    img, dy, dx = (random_image(rng, (20, 33)) * 4 for _ in range(3))
    exact = map_coordinates(
        img, np.indices(img.shape) + np.array([dy, dx]), order=1, mode="nearest"
    )
    assert_close(warp(img, dy, dx, mode="nearest", device=device), exact)


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("width", [5, 64, 131])
def test_channels_unpack_index_and_broadcast(target, rng, layout, width):
    @tw.stencil
    def mix(img, mask):
        r, g, b = img[0, 1]
        grey = tw.dot(img[1, 0], [0.25, 0.5, 0.25])
        turned = np.eye(3)[::-1] @ img[0, 0]
        return [r - g, b * mask[0, 0]], grey, turned * mask[0, 0] + img[0, 0][::-1].max()

    img, mask = random_image(rng, (11, width, 3), "u1"), random_image(rng, (11, width))
    order = (0, 1, 2) if layout == "HWC" else (2, 0, 1)
    given = np.ascontiguousarray(img.transpose(order))
    pair, grey, colour = mix(given, mask, mode="wrap", layout=layout, device=target)
    right, below = (np.roll(img, -1, axis).astype(float) for axis in (1, 0))
    assert_close(
        pair, np.dstack([right[..., 0] - right[..., 1], right[..., 2] * mask]).transpose(order)
    )
    assert_close(grey, below @ [0.25, 0.5, 0.25])
    assert_close(
        colour, (img[..., ::-1] * mask[..., None] + img.max(2, keepdims=True)).transpose(order)
    )


@pytest.mark.parametrize("channels", [1, 3, 40])
def test_an_image_without_channels_broadcasts(device, rng, channels):
    weigh = tw.stencil(lambda img, mask: img[0, 0] * mask[0, 1] + tw.position()[1])
    img, mask = random_image(rng, (2, 6, 20, channels)), random_image(rng, (6, 20))
    exact = img * np.roll(mask, -1, 1)[..., None] + np.arange(20)[:, None]
    assert_close(weigh(img, mask, layout="NHWC", mode="wrap", device=device), exact)


def test_position_and_gathers_in_flattened_channels(device, rng):
    @tw.stencil
    def flip(img):
        y, x = tw.position()
        return img.at(y, img.shape[1] - 1 - x)

    img = random_image(rng, (9, 50, 3), "u1")
    np.testing.assert_array_equal(flip(img, device=device), img[:, ::-1])


@pytest.mark.parametrize("length", [5, 256, 100_000])
def test_tables_are_clamped(device, rng, length):
    @tw.stencil
    def look_up(img, table: tw.Table):
        return table[img[0, 0]], table[img[0, 0], 1] + table.shape[0]

    table = random_image(rng, (length, 3))
    img = rng.integers(-5, length + 5, (9, 40), dtype=np.int32)
    rows, column = look_up(img, table, device=device)
    np.testing.assert_array_equal(rows, table[img.clip(0, length - 1)])
    assert_close(column, table[img.clip(0, length - 1), 1] + length)


def test_constants_defaults_and_star_arguments(device, rng):
    @tw.stencil(mode="wrap")
    def combine(*images, pick: "tw.Const" = max, shift=1, enabled=True):
        return pick(img[0, shift] for img in images) if enabled else 0

    a, b = (random_image(rng, (4, 19)) for _ in range(2))
    assert_close(combine(a, b, device=device), np.roll(np.maximum(a, b), -1, 1))
    assert_close(combine(a, b, pick=min, shift=-2, device=device), np.roll(np.minimum(a, b), 2, 1))
    assert not combine(a, enabled=False, device=device).any()


def test_a_number_can_count_a_loop_and_out_can_give_the_size(device):
    @tw.stencil
    def ramp(times):
        total = 0
        for step in range(times):
            total += tw.position()[0] + step
        return total

    for times in (0, 3, 50):
        result = ramp(times, out=np.empty(40, np.int32), device=device)
        np.testing.assert_array_equal(result, np.arange(40) * times + sum(range(times)))


def test_a_numba_stencil_body_gives_the_same_interior(rng):
    numba = pytest.importorskip("numba")

    def body(a):
        total = 0.0
        for i in range(-2, 3):
            total += a[i, 0] * np.exp(-abs(i))
        return total - 0.25 * (a[0, 1] + a[0, -1])

    img = rng.random((12, 30))
    theirs = numba.stencil(body, neighborhood=((-2, 2), (-1, 1)))(img)
    assert_close(tw.stencil(body)(img)[2:-2, 1:-1], theirs[2:-2, 1:-1])


def test_everything_but_branching_works_without_source():
    program = """
import math, numpy as np, tilewise as tw
from math import sqrt
table = np.array([5, 6, 7])
def helper(a, b): return max(a, b) + math.floor(a / 2)
@tw.stencil
def f(img, radius):
    window = sorted(img[dx] for dx in range(-radius, radius + 1))
    wrapped = np.uint8(img[0] + 256)
    return helper(window[1], 3) + int(sqrt(float(img[0]))) + table[img[0] % 3] + wrapped
print(f(np.array([1, 4, 9], np.uint8), 1).tolist())
try: tw.stencil(lambda img: 1 if img[0] > 0 else 2)(np.ones(3))
except tw.LanguageError as error: print(error)
"""
    printed = subprocess.run([sys.executable], input=program, capture_output=True, text=True)
    assert printed.stdout.startswith("[11, 18, 30]\n"), printed.stderr
    assert "tw.where" in printed.stdout
