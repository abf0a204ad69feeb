import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.csgraph import connected_components

import tilewise as tw

UFUNCS = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "or": np.bitwise_or,
    "and": np.bitwise_and,
    "xor": np.bitwise_xor,
}


def identity(op, dtype):
    if dtype.kind == "f":
        return {"min": np.inf, "max": -np.inf}.get(op, 0)
    low, high = (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"min": high, "max": low, "and": -1 if low else high}.get(op, 0)


def by_numpy(values, index, shape, op="sum"):
    index = index if isinstance(index, tuple) else (index,)
    shape = shape if isinstance(shape, tuple) else (shape,)
    values, *index = np.broadcast_arrays(values, *index)
    dtype = values.dtype
    if op == "sum":
        dtype = np.dtype({"f": "f8", "u": "u8"}.get(dtype.kind, "i8"))
    inside = np.all([(i >= 0) & (i < n) for i, n in zip(index, shape, strict=True)], axis=0)
    bins = np.full(shape, identity(op, dtype), dtype)
    with np.errstate(invalid="ignore"):
        UFUNCS[op].at(bins, tuple(each[inside] for each in index), values[inside].astype(dtype))
    return bins.astype(values.dtype) if dtype.kind == "f" else bins


def random_values(rng, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return (rng.integers(-800, 800, shape) / 8).astype(dtype)
    if dtype == "?":
        return rng.random(shape) < 0.5
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def indices(rng, shape, bins):
    """Noise, long runs, one bin and none."""
    yield rng.integers(-2, bins + 2, shape, np.int32)
    yield np.sort(rng.integers(-1, bins, shape, np.int32), axis=None).reshape(shape)
    yield np.full(shape, bins - 1, np.int32)
    yield np.full(shape, bins, np.int32)


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "bins", "ops"),
    [
        ("?", 3000, "sum min or and"),
        ("u1", 37, "max min and xor"),
        ("i2", 3000, "max min and"),
        ("u4", 9000, "sum min max"),
        ("i8", 37, "sum min xor"),
        ("u8", 9000, "max and"),
        ("f2", 37, "sum max"),
        ("f4", 9000, "sum min max"),
    ],
)
def test_every_op_equals_ufunc_at(device, dtype, bins, ops):
    rng = np.random.default_rng(1)
    ops, values = tuple(ops.split()), random_values(rng, (67, 301), dtype)
    for index in indices(rng, values.shape, bins):
        found = tw.scatter((values,) * len(ops), index, bins, ops, device=device)
        for op, each in zip(ops, found, strict=True):
            assert_same(each, by_numpy(values, index, bins, op))


def test_counts_from_one_pixel_to_many_threads(device):
    rng = np.random.default_rng(2)
    for shape in [(1, 1), (3, 5), (300, 700), (5000, 3), (2, 9001)]:
        index = rng.integers(0, 256, shape, np.uint8)
        assert_same(tw.scatter(1, index, 256, device=device), by_numpy(1, index, 256))


def test_a_million_bins(device):
    rng = np.random.default_rng(3)
    for index in indices(rng, (70_001,), 10**6):
        assert_same(tw.scatter(1, index, 10**6, device=device), by_numpy(1, index, 10**6))


def test_an_index_for_each_axis_and_none_wraps_into_range(device):
    rng = np.random.default_rng(4)
    index = [rng.integers(-1, 6, (40, 50), np.int32) for _ in range(3)]
    index[0][:3], index[1][3:6] = 1 << 30, -(1 << 31)
    values, index = random_values(rng, (40, 50), "i2"), tuple(index)
    found = tw.scatter(values, index, (5, 4, 4), device=device)
    assert_same(found, by_numpy(values, index, (5, 4, 4)))
    wide = np.array([1, (1 << 32) + 1, -(1 << 32), 2])
    assert tw.scatter(1, wide, 3, device=device).tolist() == [0, 1, 1]


def test_nan_and_infinity_stay_in_their_bins(device):
    values = np.float32([1, np.nan, 2, np.inf, 3, np.inf, -np.inf, -0.5, 1e-30])
    index, ops = np.int32([0, 0, 1, 1, 2, 3, 3, 4, 6]), ("sum", "min", "max")
    for op, found in zip(ops, tw.scatter((values,) * 3, index, 7, ops, device=device), strict=True):
        assert_same(found, by_numpy(values, index, 7, op))


@pytest.mark.float64
def test_float64_keeps_its_digits_and_its_range(device):
    rng = np.random.default_rng(14)
    index = rng.integers(0, 9, 5000, np.int32)
    values = rng.standard_normal(5000) * np.array([1e-300, 1, 1e9, 1e300, 0, 1, 1, 1, 1])[index]
    index[:5], values[:5] = (5, 6, 7, 8, 8), (np.inf, -np.inf, np.nan, np.inf, -np.inf)
    sums, least = tw.scatter((values, values), index, 10, ("sum", "min"), device=device)
    np.testing.assert_allclose(sums, by_numpy(values, index, 10), rtol=1e-12)
    assert_same(least, by_numpy(values, index, 10, "min"))


def test_a_long_float_sum_does_not_stall(device):
    values = np.full((300, 700), 0.75, np.float32)
    values[::50, ::100] = 1 << 24
    (found,) = tw.scatter(values, np.zeros(values.shape, np.int32), 1, device=device)
    assert found == pytest.approx(values.sum(dtype="f8"), rel=2e-6)


def test_means_and_empty_arrays(device):
    index = np.int32([0, 2, 2])
    assert_same(
        tw.scatter(np.uint8([5, 200, 201]), index, 3, "mean", device=device),
        np.float32([5, np.nan, 200.5]),
    )
    assert tw.scatter(np.float32([]), index[:0], 2, "max", device=device).tolist() == [-np.inf] * 2
    assert tw.scatter(1, index, 0, device=device).shape == (0,)


@pytest.mark.parametrize("axis", ["HW", (1,), (0, 3)])
def test_the_axes_that_are_kept_come_first(device, axis):
    rng = np.random.default_rng(5)
    index = rng.integers(-1, 8, (2, 70, 301, 3), np.int8)
    values = random_values(rng, index.shape, "u1")
    combined = (1, 2) if axis == "HW" else axis
    kept = [each for each in range(4) if each not in combined]
    places = (*np.indices(index.shape)[kept], index)
    expected = by_numpy(values, places, (*(index.shape[each] for each in kept), 7))
    assert_same(tw.scatter(values, index, 7, axis=axis, layout="NHWC", device=device), expected)


@pytest.mark.parametrize("tile", [(8, 24), (3, 5), (40, 100)])
def test_each_tile_has_its_own_bins(device, tile):
    rng = np.random.default_rng(6)
    index = rng.integers(0, 13, (2, 203, 517), np.uint8)
    (n, y, x), values = np.indices(index.shape), random_values(rng, index.shape, "f4")
    places = n, y // tile[0], x // tile[1], index
    shape = *(each.max() + 1 for each in places[:3]), 12
    found = tw.scatter((1, values), index, 12, tile=tile, layout="NHW", device=device)
    assert_same(found[0], by_numpy(1, places, shape))
    assert_same(found[1], by_numpy(values, places, shape))


def test_tiles_of_each_channel_and_bins_that_become_channels(device):
    index = np.random.default_rng(13).integers(0, 4, (19, 30, 3), np.uint8)
    y, x, c = np.indices(index.shape)
    expected = by_numpy(1, (y // 4, x // 4, c, index), (5, 8, 3, 4))
    assert_same(tw.scatter(1, index, 4, tile=4, device=device), expected)
    commonest = tw.fuse(lambda img: tw.scatter(1, img[..., 0], 4, tile=4).argmax(axis="C"))
    assert (commonest(index, device=device) == expected[:, :, 0].argmax(axis=-1)).all()


def test_the_pixels_are_computed_in_the_kernel_that_scatters_them(device):
    @tw.stencil
    def step(img):
        return abs(img[0, 1] - img[0, 0])

    @tw.stencil
    def rarity(img, counts: tw.Table):
        return counts[img[0, 0]]

    def function(img):
        return rarity(img, tw.scatter(1, step(img), 256, axis="HW"))

    imgs = np.random.default_rng(7).integers(0, 256, (2, 33, 70), np.uint8)
    steps = abs(np.diff(imgs.astype(int), axis=2, append=imgs[..., -1:]))
    expected = [np.bincount(s.ravel(), minlength=256)[i] for s, i in zip(steps, imgs, strict=True)]
    assert_same(tw.fuse(function, layout="NHW")(imgs, device=device), np.array(expected))
    plan = tw.explain(tw.fuse(lambda img: tw.scatter(1, step(img), 256)), imgs[0], device="cpu")
    assert plan.launches == 2


def first_of_each_set(a, b, count):
    inside = (np.minimum(a, b) >= 0) & (np.maximum(a, b) < count)
    graph = sparse.coo_array((np.ones(inside.sum()), (a[inside], b[inside])), (count, count))
    _, sets = connected_components(graph, directed=False)
    return np.unique(sets, return_index=True)[1][sets].astype(np.int32)


def test_a_union_gives_each_bin_the_first_of_its_set(device):
    rng, count = np.random.default_rng(8), 20_000
    path, shuffled = np.arange(count, dtype=np.int32), rng.permutation(count).astype(np.int32)
    graphs = [rng.integers(-9, count + 9, (2, n), np.int32) for n in (9_000, 70_000)]
    graphs += [(each[1:], each[:-1]) for each in (path, path[::-1].copy(), shuffled)]
    for a, b in graphs:
        assert_same(tw.scatter(a, b, count, "union", device=device), first_of_each_set(a, b, count))


def test_each_sample_has_its_own_union(device):
    a, b = np.random.default_rng(9).integers(0, 60, (2, 3, 5, 9), np.int32)
    found = tw.scatter(a, (b // 10, b % 10), (6, 10), "union", axis=(1, 2), device=device)
    expected = [first_of_each_set(p.ravel(), q.ravel(), 60) for p, q in zip(a, b, strict=True)]
    assert_same(found, np.reshape(expected, (3, 6, 10)))


def test_a_float_sum_on_the_cpu_is_the_same_for_any_threads(monkeypatch):
    rng = np.random.default_rng(10)
    values, index = rng.standard_normal((900, 700)), rng.integers(0, 5, (900, 700), np.int32)
    sums = []
    for threads in (1, 7):
        monkeypatch.setattr("tilewise.ops.scatter.plan.thread_count", lambda n=threads: n)
        sums.append(tw.fuse(lambda v, i: tw.scatter(v, i, 5))(values, index))
    assert_same(*sums)
    np.testing.assert_allclose(sums[0], by_numpy(values, index, 5), rtol=1e-10)


def test_out_may_be_strided():
    out = np.zeros(8, np.int64)
    tw.scatter(1, np.int32([0, 3, 3]), 4, out=out[::2])
    assert out.tolist() == [1, 0, 0, 0, 0, 0, 2, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda i: tw.scatter(1, i * 1.0, 3), "must hold integers"),
        (lambda i: tw.scatter(1, i, (3, 3)), "an index and a size for each axis"),
        (lambda i: tw.scatter(1, i, -1), "cannot be negative"),
        (lambda i: tw.scatter(1, i, 3, "prod"), "op must be one of"),
        (lambda i: tw.scatter(i * 0.5, i, 3, "or"), "is bitwise"),
        (lambda i: tw.scatter((i, i), i, 3, "union"), "no other op"),
        (lambda i: tw.scatter(i[:2], i, 3), "index has shape .* values has"),
        (lambda i: tw.scatter(1, lambda k: i + k, 3), "must be an array"),
        (lambda i: tw.scatter(i, lambda k: k, 3), "with repeats= functions"),
        (lambda i: tw.scatter(1, i, 3, axis=0, tile=2), "not both"),
        (lambda i: tw.scatter(1, (i, i), (1 << 16, 1 << 16)), "the limit is"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tw.Error, match=message):
        call(np.int32([0, 1, 2]))


def test_a_pixel_may_contribute_several_times(device):
    rng = np.random.default_rng(11)
    starts, lengths = rng.integers(-1, [[[60]], [[6]]], (2, 45, 70), np.int32)

    def coverage(starts, lengths):
        return tw.scatter(lambda k: lengths - k, lambda k: starts + k, 64, repeats=lengths)

    steps = np.arange(6)[:, None, None]
    expected = by_numpy(np.maximum(lengths - steps, 0), starts + steps, 64)
    assert_same(tw.fuse(coverage)(starts, lengths, device=device), expected)


def test_a_repetition_cannot_go_into_a_stage():
    def blurred(img):
        return tw.scatter(lambda k: tw.box(img + k, 3), img, 9, repeats=img)

    with pytest.raises(tw.LanguageError, match="only into arithmetic"):
        tw.fuse(blurred)(np.eye(4, dtype=np.uint8))


@pytest.mark.parametrize("shape", [(9, 40, 3), (2, 3, 4, 5, 6)])
def test_an_array_of_any_rank_needs_no_layout(shape):
    index = np.random.default_rng(12).integers(0, 5, shape)
    expected = by_numpy(1, (np.arange(shape[-1]), index), (shape[-1], 5))
    assert_same(tw.scatter(1, index, 5, axis=tuple(range(len(shape) - 1))), expected)
