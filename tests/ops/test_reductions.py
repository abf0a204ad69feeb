"""`tile_reduce` and `reduce` against NumPy, on and around the boundaries of tiles and kernels."""

import itertools
import math

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import tilewise as tw
from tests.support.reduction_examples import (
    assert_same,
    brightest,
    busy_tiles,
    last_nonzero,
    numpy_reduce,
    numpy_tiles,
    sparse_image,
    with_tiles,
)
from tests.support.reference import random_image
from tilewise.plan.stencil import StencilLaunch
from tilewise.tools.bench import Bench

_IDENTITY = {last_nonzero: 0}
TILED = {
    "square": ("HW", "f4", (32, 32), "max"),
    "colour": ("HWC", "u1", (8, 6), "mean"),
    "odd": ("HW", "f4", (3, 13), "sum"),
    "in order": ("HW", "i4", (5, 20), last_nonzero),
    "prime, past a threadgroup": ("NCHW", "i2", (67, 131), "min"),
    "volume": ("DHW", "?", (2, 1, 2), "xor"),
    "signal": ("W", "u2", (100,), "sum"),
}


@pytest.mark.parametrize("name", TILED)
def test_tiles_at_sizes_around_their_own(target, rng, name):
    layout, dtype, tile, op = TILED[name]
    axes = [axis for axis, letter in enumerate(layout) if letter in "DHW"]
    for times, more in ((2, -1), (2, 1), (3, 0)):
        sides = iter(each * times + more + 4 * (each < 4) for each in tile)
        shape = [next(sides) if each in "DHW" else {"N": 2, "C": 3}[each] for each in layout]
        img = sparse_image(rng, shape, dtype)
        result = tw.tile_reduce(
            img, tile, op, identity=_IDENTITY.get(op), layout=layout, device=target
        )
        assert_same(result, numpy_tiles(img, tile, op, axes))


@hypothesis.given(st.integers(1, 150), st.integers(1, 600))
def test_tiles_of_an_image_of_any_size(height, width):
    img = sparse_image(np.random.default_rng(height), (height, width), "u1")
    image, tiles = with_tiles(img, (16, 24), "sum")
    assert_same(image, tw.dilate(img, 3))
    assert_same(tiles, numpy_tiles(image, (16, 24), "sum"))


@pytest.mark.parametrize("tile", [1, (1, 10**30), 1000])
def test_tiles_of_one_pixel_and_larger_than_the_image(device, rng, tile):
    img = random_image(rng, (20, 70), "u1")
    sides = tile if isinstance(tile, tuple) else (tile, tile)
    assert_same(tw.tile_reduce(img, tile, "sum", device=device), numpy_tiles(img, sides, "sum"))


@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "op"),
    [
        ((70_001,), [None], "f4", "mean"),
        ((700, 3), [0, 1], "u1", "max"),
        ((37, 301), [0, -1], "f4", "sum"),
        ((3, 5, 40, 4), [(0, 2, 3), (1, 2)], "i4", last_nonzero),
    ],
)
def test_axes(target, rng, shape, axes, dtype, op):
    x = sparse_image(rng, shape, dtype)
    for axis, keepdims in zip(axes, (False, True), strict=False):
        result = tw.reduce(
            x, op, axis, keepdims=keepdims, identity=_IDENTITY.get(op), device=target
        )
        assert_same(result, numpy_reduce(x, op, axis, keepdims))


@hypothesis.given(st.data())
def test_any_axes_of_any_view(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 17, 300]), min_size=1, max_size=4))
    hypothesis.assume(math.prod(shape) < 500_000)
    x = sparse_image(np.random.default_rng(0), shape, "i4")
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    x = x[tuple(slice(None, None, data.draw(st.sampled_from([1, 1, 1, -1, 2]))) for _ in shape)]
    axes = tuple(data.draw(st.sets(st.integers(0, x.ndim - 1))))
    op = data.draw(st.sampled_from(["xor", last_nonzero]))
    assert_same(tw.reduce(x, op, axes, identity=_IDENTITY.get(op)), numpy_reduce(x, op, axes))


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))])
@pytest.mark.parametrize("step", [1, -1])
def test_each_axis_of_a_permuted_or_reversed_colour_image(rng, order, step):
    x = rng.integers(0, 256, (190, 301, 3), np.uint8)[..., ::step].transpose(order)
    for axis in range(3):
        assert_same(tw.reduce(x, "sum", axis), x.sum(axis, np.uint64))


@pytest.mark.parametrize(
    ("dtype", "op", "result"),
    [
        ("?", "sum", "i8"),
        ("?", "and", "?"),
        ("i1", "or", "i1"),
        ("u4", "sum", "u8"),
        ("i4", "mean", "f4"),
        ("i8", "mean", "f8"),
        ("f2", "sum", "f2"),
    ],
)
def test_result_types(rng, dtype, op, result):
    x = random_image(rng, (9, 40), dtype)
    assert tw.reduce(x, op, 0).dtype == result
    assert_same(tw.reduce(x, op, 0), numpy_reduce(x, op, 0))


def test_integer_sums_pass_32_bits_and_means_are_exact(device):
    img = np.full((300, 301), 65535, "u2")
    assert tw.reduce(img, "sum", device=device) == 300 * 301 * 65535
    assert tw.reduce(img, "mean", device=device) == 65535


def test_over_two_billion_values():
    ones = np.broadcast_to(np.ones(1 << 16, "u1"), ((1 << 15) + 1, 1 << 16))
    assert tw.reduce(ones, "sum") == ones.size


def test_dtype_and_out(rng):
    img = random_image(rng, (20, 30), "u1")
    means = numpy_tiles(img, (2, 3), "mean")
    assert_same(tw.tile_reduce(img, (2, 3), "mean", dtype="u1"), np.rint(means).astype("u1"))
    sums = img.astype("f4")
    tw.reduce(sums, "sum", 0, out=sums[3])
    np.testing.assert_array_equal(sums[3], img.sum(0))


@pytest.mark.parametrize("op", ["max", "sum"])
def test_a_nan_reaches_only_its_own_tile(device, op):
    img = np.ones((70, 70), "f4")
    img[33, 69], img[0, 0] = np.nan, -np.inf
    assert_same(tw.tile_reduce(img, 32, op, device=device), numpy_tiles(img, (32, 32), op))


def test_empty_input_is_as_in_numpy(device):
    empty = np.zeros((0, 3), "u1")
    assert_same(tw.reduce(empty, "and", 0, device=device), np.full(3, 255, "u1"))
    assert_same(tw.reduce(empty, "sum", device=device), np.zeros((), "u8"))
    assert np.isnan(tw.reduce(empty, "mean", device=device))
    assert tw.reduce(empty, "max", 1, device=device).shape == (0,)
    assert tw.tile_reduce(empty, 2, "max", device=device).shape == (0, 2)
    with pytest.raises(ValueError, match="an empty axis has no max"):
        tw.reduce(empty, "max", 0, device=device)


def test_float_sums_are_as_accurate_as_numpy_s(device, rng):
    for x in (np.full(1_000_003, 0.1, "f4"), rng.random(1_000_003, "f4")):
        exact = x.sum(dtype="f8")
        error = abs(float(tw.reduce(x, "sum", device=device)) - exact)
        assert error <= max(abs(float(x.sum()) - exact), np.spacing(np.float32(exact)))


def test_float_sums_do_not_depend_on_the_thread_count(rng, monkeypatch):
    x, sums = rng.standard_normal((1500, 2001)), []
    for threads in (1, 2, 7):
        for module in ("ops.reduce.plan_pass", "plan.stencil"):
            monkeypatch.setattr(f"tilewise.{module}.thread_count", lambda n=threads: n)
        function = tw.fuse(
            lambda x: (x.sum(), x.sum(0), tw.tile_reduce(tw.laplace(x * 2), 48, "sum"))
        )
        sums.append([each.tobytes() for each in function(x)])
    assert sums[0] == sums[1] == sums[2]


@pytest.mark.parametrize("where", ["cpu", "simulator"])
def test_no_schedule_changes_a_sum(rng, where):
    function = tw.fuse(lambda x: tw.tile_reduce(tw.gaussian(x, 0.5), (8, 12), "sum"))
    x = rng.standard_normal((50, 300)).astype("f8" if where == "cpu" else "f4")
    (step,) = Bench(function, (x,), {"device": where}).plan(None).kernels
    assert isinstance(step, StencilLaunch)
    by_block = {each.blocks[-1]: each for each in step.alternatives()}
    schedules = [*map(tw.Schedule, [*by_block.values()][:4]), "staged", tw.Schedule(fused=False)]
    assert len(schedules) > 4
    assert len({function(x, schedule=each, device=where).tobytes() for each in schedules}) == 1


def test_a_function_may_compare_whole_pixels(device, rng):
    img = random_image(rng, (40, 50, 3), "u1") // 64
    first = img.reshape(-1, 3)[img.sum(2).argmax()]
    assert_same(tw.tile_reduce(img, 64, brightest, identity=0, device=device), first[None, None])


def test_a_function_may_loop_and_sets_the_type(rng):
    def gcd(a, b):
        while b:
            a, b = b, a % b
        return a

    x = rng.integers(1, 20, (5, 40), "i4") * np.arange(1, 6, dtype="i4")[:, None]
    assert_same(tw.reduce(x, gcd, 1, identity=0), np.gcd.reduce(x, 1))
    small = x.astype("u1")
    assert_same(tw.reduce(small, np.maximum, 0, identity=0), small.max(0))
    assert_same(tw.reduce(small, lambda a, b: a + b, identity=0), np.asarray(x.sum()))
    assert_same(tw.reduce(small, tw.hypot, identity=0), np.asarray(np.linalg.norm(x)))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: tw.reduce(x, "or"), TypeError, "bitwise"),
        (lambda x: tw.reduce(x, "product"), ValueError, "op must be sum, mean"),
        (lambda x: tw.reduce(x, "sum", 2), ValueError, "no axis 2"),
        (lambda x: tw.reduce(x, "sum", (0, -2)), ValueError, "twice"),
        (lambda x: tw.reduce(x, max), ValueError, "needs identity="),
        (lambda x: tw.reduce(x, "mean", identity=0), ValueError, 'not with "mean"'),
        (lambda x: tw.tile_reduce(x, 0, "sum"), ValueError, "at least 1"),
        (lambda x: tw.tile_reduce(x, 2.5, "sum"), TypeError, "integers"),
        (lambda x: tw.tile_reduce(x, (2, 2, 2), "sum"), ValueError, "each of the 2 spatial"),
        (tw.fuse(lambda x: x - tw.tile_reduce(x, 2, "max")), ValueError, "as a tw.Table"),
        (tw.fuse(lambda x: x[1:] - x[1:].max(1)), ValueError, "keepdims=True"),
        (tw.stencil(lambda x: tw.reduce(x, "sum")), tw.LanguageError, "inside a stencil"),
        (lambda x: tw.fuse(lambda x: x.sum(2))(x[..., None][..., :0]), ValueError, "no channels"),
    ],
)
def test_mistakes(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(np.ones((4, 4), "f4"))
    assert isinstance(caught.value, tw.Error)


def test_after_stencils_it_is_the_same_launch(device, rng):
    img = np.zeros((70, 131), "f4")
    img[rng.integers(0, 70, 5), rng.integers(0, 131, 5)] = 900
    mask, tiles = busy_tiles(img, 20.0, device=device)
    assert_same(mask, busy_tiles(img, 20.0)[0])
    assert_same(tiles, numpy_tiles(mask, (32, 32), "or"))
    assert tiles.any() and not tiles.all()
    assert tw.explain(busy_tiles, img, 20.0, device=device).launches == 1


@pytest.mark.parametrize("simd_width", [2, 32])
def test_the_gpu_code_has_no_faults(rng, simd_width):
    img = sparse_image(rng, (45, 131, 3), "u1")
    for function, args, expected, count in (
        (with_tiles, ((16, 8), "sum"), numpy_tiles(tw.dilate(img, 3), (16, 8), "sum"), 1),
        (tw.reduce, ("mean", (0, 1)), numpy_reduce(img, "mean", (0, 1)), 1),
        (tw.reduce, ("min", 0), img.min(0), 1),
    ):
        report = tw.check(function, img, *args, simd_width=simd_width)
        assert (report.faults, report.launches) == ((), count)
        assert_same(report.result[-1] if function is with_tiles else report.result, expected)


def test_many_channels_are_reduced_alike_without_being_unrolled(rng):
    img = random_image(rng, (9, 20, 300), "u1")
    function = tw.fuse(lambda x: (tw.dilate(x, 3), x.sum()), layout="HWC")
    assert_same(function(img)[1], numpy_reduce(img, "sum"))
    assert Bench(function, (img,), {}).plan(None).kernels[0].geometry.interleave == 300


def test_an_expensive_image_is_computed_once(rng):
    function = tw.fuse(lambda img: (smooth := tw.median(img, 3)) - smooth.min())
    img = random_image(rng, (20, 70), "u1")
    assert_same(function(img), (lambda m: m - m.min())(tw.median(img, 3).astype("i4")))
    *_, last = Bench(function, (img,), {}).plan(None).kernels
    assert not any(last.group.halo)


@tw.fuse
def standardised(img, axis: tw.Const):
    return (img - img.mean(axis, keepdims=True)) / np.std(img, axis, keepdims=True)


def test_results_broadcast(device, rng):
    img = random_image(rng, (21, 70, 3), "f4")
    np.testing.assert_allclose(
        standardised(img, 1, device=device), standardised.__wrapped__(img, 1), atol=1e-5
    )


@pytest.mark.parametrize(("layout", "axis"), [("NHWC", None), ("NHWC", (1, 2)), ("NCHW", (0, 3))])
def test_results_broadcast_over_batches_and_channels(rng, layout, axis):
    img = random_image(rng, (2, 4, 21, 3), "f4")
    np.testing.assert_allclose(
        standardised(img, axis, layout=layout), standardised.__wrapped__(img, axis), atol=1e-5
    )


@tw.stencil
def contrast(img, means: tw.Table, peak: tw.Table, floors):
    y, x = tw.position()
    return (img[0, 0] - means[y // 8, x // 8]) / peak[0] + floors + means.shape[1]


def test_results_as_tables_and_numbers(rng):
    img = random_image(rng, (21, 70, 3), "u1")
    means = numpy_tiles(img, (8, 8), "mean").repeat(8, 0).repeat(8, 1)[:21, :70]
    result = tw.fuse(lambda x: contrast(x, tw.tile_reduce(x, 8, "mean"), x.max(), x.min((0, 1))))(
        img
    )
    assert_same(result, (img - means) / img.max() + img.min((0, 1)) + 9)


def test_a_result_is_an_image_of_its_own_size(rng):
    @tw.fuse
    def pyramid(img):
        half = tw.tile_reduce(img, 2, "max")
        return tw.tile_reduce(tw.erode(half, 3), 2, "min") + half.shape[1]

    img = random_image(rng, (21, 70), "i4") // 2
    expected = numpy_tiles(tw.erode(numpy_tiles(img, (2, 2), "max"), 3), (2, 2), "min") + 35
    assert_same(pyramid(img), expected.astype(np.int64))


def test_a_result_without_axes_stays_an_array_of_its_kind(device):
    x = np.arange(5, dtype="f4")
    on_device = tw.asarray(x, device)
    peak = tw.reduce(on_device, "max")
    assert (type(peak), peak.shape, float(peak)) == (tw.Array, (), 4)
    assert not tw.reduce(on_device, "min")
    assert tw.reduce(x, "max", out=tw.asarray(np.zeros((), "f4")), device=device).item() == 4


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "mlx.core"])
def test_other_libraries_get_results_without_axes(library):
    module = pytest.importorskip(library)
    x = (getattr(module, "asarray", None) or module.array)(np.arange(5, dtype="f4"))
    peak = tw.reduce(x, "max")
    assert (type(peak), tuple(peak.shape), peak.item()) == (type(x), (), 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (tw.tile_reduce(tw.dilate(x, 3), (8, 5), "mean"),),
        lambda x: (x - x.mean(), tw.reduce(x, last_nonzero, (0, 1), identity=0)),
    ],
)
def test_dask_arrays(rng, function):
    da = pytest.importorskip("dask.array")
    img, fused = sparse_image(rng, (37, 70, 3), "u1"), tw.fuse(function)
    for lazy, expected in zip(fused(da.from_array(img, (10, 33, 2))), fused(img), strict=True):
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        assert_same(np.asarray(lazy), expected)
