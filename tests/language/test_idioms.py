"""What NumPy and Numba users write, against the same bodies run by Python on each pixel."""

import copy
import dataclasses
import functools
import importlib.util
import itertools
import math
import numbers

import numpy as np
import pytest

import tilewise as tw
from tests.support import installed
from tests.support.reference import in_python, random_image

BLUR = np.outer([1, 2, 1], [1, 3, 2]) / 24
SPAN = (-1, 0, 1)
GREY, COLOUR = [], []


def grey(body):
    GREY.append(body)
    return body


def colour(body):
    COLOUR.append(body)
    return body


def _window(img):
    return [img[dy, dx] for dy in SPAN for dx in SPAN]


def _rows(img):
    return [[img[dy, dx] for dx in SPAN] for dy in SPAN]


@grey
def indexing_and_reshaping(img):
    m = np.array(_rows(img))
    turned = np.rot90(m)[0, 1] + np.flip(m, 1)[2, 0] + np.roll(m.ravel(), 2)[0]
    return [m[0, 2], m[:, 1].sum(), m.T[0][1], m.reshape(-1)[5], m.size + m.shape[0], turned]


@grey
def broadcasting_and_products(img):
    m = np.array(_rows(img))
    both = np.stack([m[0], m[1]], axis=-1)
    return [(m * [1, 2, 3])[0, 2], (m - m[0])[2, 1], (m @ BLUR)[1, 2], (BLUR * m).sum(), both[2, 0]]


@grey
def axes(img):
    m = np.array(_rows(img))
    ranks = np.sort(m, axis=0)[0, 2], np.sort(_rows(img))[2, 0], np.argmax(m, axis=0)[1]
    return [m.sum(axis=0)[1], m.mean(1)[2], np.max(_rows(img), -1)[0], np.diff(m)[1, 1], *ranks]


@grey
def statistics(img):
    w = _window(img)
    spread = np.ptp(w), np.std(w, ddof=1), np.array(w).var(), np.linalg.norm(w, 1)
    ranks = np.percentile(w, 30), np.median(w), np.argsort(w, kind="stable")[1], np.argmin(w)
    return [*spread, *ranks, np.average(w, weights=BLUR.ravel()), np.cumsum(w)[4]]


@grey
def missing_values(img):
    w = [1.0, *(value if value > 60 else math.nan for value in _window(img))]
    return [np.nanmean(w), np.nanmax(w), np.nansum(w), np.nan_to_num(w)[3], np.argmax(w)]


@grey
def curves(img):
    x = img[0, 0]
    steps = np.digitize(x, [50, 95, 200]), np.digitize(x, [200, 95], right=True)
    close = math.isclose(x, img[0, 1], abs_tol=40), np.isclose(x, img[1, 0], rtol=0.3)
    line = np.interp(x, [20, 100, 200], [0, 10, 5]), np.polyval([0.5, -2, 3], x)
    return [*steps, *close, *line, np.select([x < 50, x < 150], [1, x], 7), math.modf(x / 8)[0]]


@grey
def scratch_arrays(img):
    window, counts, total = np.empty((3, 3)), np.zeros(4, np.int32), np.zeros(2, int)
    for dy, dx in np.ndindex(3, 3):
        window[dy, dx] = img[dy - 1, dx - 1]
        counts[img[dy, dx] // 64] += 1
    if img[0, 0] > 100:
        total[1] = 2.7
    window[window > 200] = 0
    return [np.median(window), counts.argmax(), total[1], np.count_nonzero(window)]


@grey
def an_array_in_a_long_loop(img):
    running = np.zeros(2)
    for dx in range(-60, 60):
        running[0] += img[0, dx]
        running *= 0.5
    return running


@grey
def views_and_aliases(img):
    m = np.array(_rows(img))
    column, same, kept = m[:, 1], m, np.array(m)
    column[0], m[2, 1] = 5, 7
    same += 1
    np.add(m[0], 2, out=m[1])
    return [m.sum(), column[2], kept[0, 1]]


@grey
def rows_picked_at_run_time(img):
    counts, m = [[0] * 3 for _ in range(2)], np.ones((2, 2))
    for dx in range(4):
        counts[img[0, dx] % 2][img[1, dx] % 3] += 1
    row, other = counts[img[0, 0] % 2], m[img[0, 1] % 2]
    row[1] += 10
    other += img[1, 1]
    m[img[1, 0] % 2, img[0, 0] % 2] = 4
    return [*counts[0], row[1], *m[0]]


@grey
def a_list_changed_and_then_chosen(img):
    one, other = [1, img[0, 1]], [3, 4]
    if img[0, 0] > 100:
        one[0] = 5
        chosen = one
    else:
        chosen = other
    return [chosen[0], one[0]]


@grey
def a_list_changed_and_rebound_in_a_loop(img):
    pair = [img[0, 0], img[0, 1]]
    for _ in range(img[0, 0] % 4):
        pair[0] += 1
        pair = [pair[1], pair[0]]
    return pair


@grey
def filtered_comprehensions(img):
    w = _window(img)
    return [
        len([v for v in w if v > 100]),
        sum((v for v in w if v > 100), 0.5),
        max((v for v in w if v < 60), default=-1),
        min((v for v in w if v > 200), default=0),
        next((at for at, v in enumerate(w) if v > 220), -1),
        next(n for n in itertools.count() if n * n > 20),
        max((v for v in w), key=lambda v: v % 7),
    ]


@grey
def containers(img):
    w = [value // 64 for value in _window(img)]
    compared = (w[0], w[1]) < (w[2], w[3]), w[:2] == [1, 2], (w[0], 1) >= (2, w[1])
    found = {0: 5, 1: 7}.get(w[4], -1), w[0] in (None, 1), (w[0], w[1]) in [(0, 1), (2, 3)]
    return [w.count(1), w.index(max(w)), max(w, key=w.count), *compared, *found]


@functools.cache
def _doubled(value):
    return value * 2 if value > 99 else 0


@grey
def types_and_cached_helpers(img):
    x = img[0, 0]
    kinds = isinstance(x, int), isinstance(x / 2, float), isinstance(x, numbers.Real | str)
    return [*kinds, isinstance(x, float), np.isscalar(x), _doubled(x) + _doubled(100)]


@grey
def match_and_with(img):
    match img[0, 0] > 128, img[0, 1] % 3:
        case True, 0 | 1:
            return 1
        case False, rest if rest:
            result = rest + 5
        case _:
            result = -1
    with np.errstate(all="ignore"):
        if result < 0:
            return img[0, 0]
    return result


@grey
def trimmed_and_reordered(img):
    w, kept = _window(img), np.array(_window(img))
    w.remove(max(w))
    w.remove(min(w))
    copied = copy.deepcopy(kept)
    copied[0] = kept[0] / 7  # truncated, as the array holds integers
    return [*w, kept[np.argsort(kept)][2], copied[0], kept[0], np.sum(w, dtype=np.float32)]


@grey
def whole_powers_and_rounding(img):
    x, code = img[0, 0], 0
    for bit in range(60):
        code += (img[0, bit] + img[1, bit] + img[2, bit] > 300) * 2**bit
    signs = (-1) ** x, np.power(3, x % 20) % 10
    return [code % 1000, *signs, np.round(x * 1000003) % 10, round(x // 5 * 5, -1)]


@grey
def a_64_bit_generator(img):
    state = img[0, 0]
    for _ in range(3):
        state = (state * 6364136223846793005 + 1442695040888963407) & 0xFFFFFFFFFFFFFFFF
    return state >> 48


@grey
def iterators_that_tracing_runs_twice(img):
    weights, pairs, total = iter(range(90)), zip(_window(img), range(9), strict=True), 0
    for dx in range(90):
        total += next(weights) * img[0, dx]
    if (img[0, 0] > 100) is True:
        return total + sum(a * b for a, b in pairs)
    else:  # noqa: RET505
        return total - sum(a + b for a, b in pairs)


@dataclasses.dataclass(slots=True)
class _Point:
    x: int


@grey
def slots_seeds_and_exceptions(img):
    point, offset = _Point(1), np.random.default_rng(0).integers(1, 5)
    try:
        scale = {}["missing"]
    except KeyError:
        scale = 2
    finally:
        offset += 1
    if img[0, offset] > 100:
        point.x = 5
    return point.x * scale


@grey
def filters_on_a_window(img):
    w = np.array(_rows(img)).astype(np.float32)
    y, x = np.unravel_index(w.argmax(), w.shape)
    centred, ring = w - w.mean(axis=1, keepdims=True), np.delete(w.T.ravel(), 4)
    products = np.einsum("ij,ij", w, BLUR), np.convolve(w[0], [1, 2], "valid")[1]
    return [y, x, centred[0, 1], ring[5], *products]


def windows_by_slices(img):
    whole, sparse = img[-1:2, -1:2], img[-2:3:2, 1]
    return np.median(whole, axis=(0, 1)) + whole.mean() + sparse[2] - img[0, 2:-1:-1][0]


@colour
def all_channels_of_a_window(img):
    w = _window(img)
    bright = np.any([img[0, 0] > 240, img[0, 1] > 240])
    return img[0, 0] * bright - np.mean(w) + np.sort(w, axis=None)[4] + np.argmax(w)


@colour
def the_shape_of_a_pixel(img):
    pixel = img[0, 0]
    total = np.zeros(pixel.shape)
    total += np.average(_window(img), axis=0, weights=BLUR.ravel())
    return total + pixel.ndim + np.size(pixel) + np.array_equal(pixel // 128, img[0, 1] // 128)


@colour
def pixels_in_an_array(img):
    w = np.array([img[0, dx] for dx in SPAN])
    return np.median(w, axis=0) + (w * [1, 2, 3])[0] + w[:, 1].sum() + w.sum(axis=1)


@colour
def pixels_treated_alike(img):
    return np.mean(_window(img), axis=0) + np.sort(_window(img), axis=0)[2]


@colour
def a_pixel_accumulated_and_copied(img):
    total, pixel = np.zeros(3), img[0, 0]
    for dx in SPAN:
        total += img[0, dx]
    changed = np.array(pixel)
    changed[:2] = 0
    return total + changed - pixel


@pytest.mark.parametrize("body", GREY + COLOUR)
def test_an_idiom_means_what_it_means_in_python(rng, body):
    img = random_image(rng, (4, 9, 3) if body in COLOUR else (4, 9), "u1")
    result = tw.stencil(body)(img)
    np.testing.assert_allclose(result, in_python(body, img), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("shape", [(4, 9), (4, 9, 3)])
def test_slices_are_windows_of_offsets(rng, shape):
    img = random_image(rng, shape, "u1")
    result = tw.stencil(windows_by_slices)(img)
    np.testing.assert_allclose(result, in_python(windows_by_slices, img), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("body", GREY)
def test_it_means_the_same_in_a_kernel(rng, body):
    class Neighbours:
        def __init__(self, img):
            self.img = img

        def __getitem__(self, offsets):
            y, x = tw.position()
            return self.img[(y + offsets[0]) % 4, (x + offsets[1]) % 9]

    @tw.kernel
    def kernel(img, out):
        out[tw.position()] = body(Neighbours(img))

    img = random_image(rng, (4, 9), "u1")
    expected = in_python(body, img, mode="wrap")
    out = np.zeros(expected.shape, np.float32)
    kernel[(1, 1), (4, 9)](img, out, device="cpu")
    np.testing.assert_allclose(out, expected, rtol=1e-5, atol=1e-4)


def test_one_value_can_be_raveled():
    first = tw.stencil(lambda img: np.ravel(img[0])[0])
    assert first(np.uint8([3, 4])).tolist() == [3, 4]


def test_numbas_helpers_and_types(rng):
    if not importlib.util.find_spec("numba"):
        installed.missing("Numba")
    numba = importlib.import_module("numba")
    larger = numba.njit(lambda a, b: a if a > b else b)
    halved = numba.vectorize(lambda a: a // 2 if a > 9 else a)
    img = random_image(rng, (4, 9), "u1")
    result = tw.stencil(lambda a: halved(larger(a[0, 0], numba.int32(a[0, 1] / 2))))(img)
    half = np.maximum(img, np.pad(img, ((0, 0), (0, 1)), "edge")[:, 1:] // 2)
    np.testing.assert_array_equal(result, np.where(half > 9, half // 2, half))


def test_a_product_in_place_reaches_aliases_and_keeps_the_shape(rng):
    def mixed(img, other):
        pair = np.zeros(2)
        pair[0], pair[1] = img[0, 0], img[0, 1]
        same = pair
        pair @= np.array(other)
        return same[0] - 2 * same[1]

    img, matrix = random_image(rng, (4, 9), "u1"), [[1.0, 2.0], [3.0, -4.0]]
    result = tw.stencil(lambda img: mixed(img, matrix))(img)
    np.testing.assert_allclose(result, in_python(lambda img: mixed(img, matrix), img))
    with pytest.raises(tw.LanguageError, match="write a = a @ b"):
        tw.stencil(lambda img: mixed(img, matrix[0]))(img)


def test_offsets_from_a_table_of_bytes(device, rng):
    @tw.stencil(mode="wrap")
    def moved(img, offsets: tw.Table):
        return img[offsets[0], offsets[1]]

    img = rng.random((9, 40), np.float32)
    result = moved(img, np.array([-3, 17], np.int8), device=device)
    np.testing.assert_array_equal(result, np.roll(img, (3, -17), (0, 1)))
