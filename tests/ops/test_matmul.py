import dataclasses

import numpy as np
import pytest
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st

import tilewise as tw
from tests.support import hosts
from tests.support.compiling import plan_for
from tests.support.reference import random_image
from tilewise.ops.matmul import schedule
from tilewise.runtime.simulator.device import Simulator
from tilewise.targets.limits import BASELINE, H100

ONE_CORE = Simulator(dataclasses.replace(H100, cores=1))
"""Which takes large tiles for small products."""
everywhere = pytest.mark.parametrize("where", ["cpu", "simulator"])


def around(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]


def matrices(rng, *shapes):
    """Whole numbers, whose products are exact in any order."""
    return [rng.integers(-9, 10, shape).astype(np.float32) for shape in shapes]


def assert_same(result, wanted):
    np.testing.assert_array_equal(result, wanted, strict=True)


def test_sizes_around_a_tile_and_a_slab(device, rng):
    for m, k, n in ((31, 15, 33), (33, 17, 31), (65, 33, 35), (32, 16, 32), (64, 36, 28)):
        a, b = matrices(rng, (m, k), (k, n))
        assert_same(tw.matmul(a, b, device=device), a @ b)


@given(data=st.data())
def test_any_size_in_any_order(rng, data):
    m, n = (data.draw(st.sampled_from(around(2, 16, 64, 128, 256))) for _ in "mn")
    a, b = matrices(rng, (m, k := data.draw(st.sampled_from(around(2, 16, 32)))), (k, n))
    a, b = (np.asarray(each, order=data.draw(st.sampled_from("CF"))) for each in (a, b))
    for where in ("cpu", ONE_CORE):
        assert_same(tw.matmul(a, b, device=where), a @ b)


@pytest.mark.parametrize("tiles", schedule._SHARES_OF_PEAK, ids=lambda each: str(each.tile))
@pytest.mark.parametrize("extra", [4, 1])
def test_every_tile_passes_the_checker(monkeypatch, rng, tiles, extra):
    monkeypatch.setattr(schedule, "_SHARES_OF_PEAK", {tiles: 1.0})
    m, n, k = (each + extra for each in (*tiles.tile, tiles.slab))
    a, b = matrices(rng, (m, k), (k, n))
    report = tw.check(tw.fuse(lambda a, b: tw.matmul(a, b)), a, b)
    assert report.ok
    assert not report.bank_conflicts
    assert_same(report.result, a @ b)


@pytest.mark.parametrize("size", [(1000, 1000, 1000), (2047, 2049, 2045), (2048, 512, 2048)])
def test_large_products(cuda, rng, size):
    a, b = matrices(rng, size[:2], size[1:])
    assert_same(tw.matmul(a, b, device=cuda), a @ b)


def test_tiles_fit_the_least_threadgroup_memory(rng):
    a, b = matrices(rng, (128, 20), (20, 128))
    least = Simulator(
        dataclasses.replace(ONE_CORE.limits, threadgroup_bytes=BASELINE.threadgroup_bytes)
    )
    for dtype in (np.float32, np.float64):
        assert_same(tw.matmul(a.astype(dtype), b, device=least), (a @ b).astype(dtype))


@everywhere
@pytest.mark.parametrize(
    "shapes",
    [
        ((7,), (7,)),
        ((7,), (7, 5)),
        ((5, 7), (7,)),
        ((3, 5, 7), (7, 2)),
        ((5, 7), (2, 7, 3)),
        ((2, 1, 5, 7), (3, 7, 5)),
        ((7,), (3, 7, 5)),
        ((3, 5, 7), (7,)),
        ((3, 0), (0, 5)),
        ((0, 3), (3, 5)),
        ((0, 2, 3), (3, 5)),
    ],
    ids=str,
)
def test_vectors_batches_and_empty_arrays(rng, where, shapes):
    a, b = matrices(rng, *shapes)
    assert_same(tw.matmul(a, b, device=where), np.asarray(a @ b))


@pytest.mark.parametrize("shapes", [((20_000,), (20_000,)), ((2, 5, 4099), (2, 4099, 7))], ids=str)
def test_a_long_inner_axis_takes_split_k(device, rng, shapes):
    a, b = matrices(rng, *shapes)
    assert len(plan_for(H100, tw.matmul, (a, b), {}).steps) == 2
    assert_same(tw.matmul(a, b, device=device), np.asarray(a @ b))


@everywhere
def test_views_and_out(rng, where):
    (x,) = matrices(rng, (24, 24))
    for a, b in ((x[::-1, ::2], x[1:13, 3:]), (x, x.T), (np.broadcast_to(x[:, :1], (24, 24)), x)):
        assert_same(tw.matmul(a, b, device=where), a @ b)
    wanted = x @ x
    assert_same(tw.matmul(x, x, out=np.empty((48, 24), "f4").T[:, ::-2], device=where), wanted)
    assert_same(tw.matmul(x, x, out=x, device=where), wanted)


def test_float32_accuracy(device, rng):
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((33, 1001), (1001, 35)))
    wanted = a.astype(np.float64) @ b
    assert np.linalg.norm(tw.matmul(a, b, device=device) - wanted) < 1e-6 * np.linalg.norm(wanted)


def test_what_is_not_finite_stays_in_its_row_and_column(device):
    a, b = np.ones((33, 17), np.float32), np.ones((17, 35), np.float32)
    a[32, 0], b[16, 34] = np.inf, np.nan
    wanted = np.full((33, 35), 17, np.float32)
    wanted[32], wanted[:, 34] = np.inf, np.nan
    assert_same(tw.matmul(a, b, device=device), wanted)


@everywhere
@pytest.mark.parametrize(
    ("left", "right", "product"),
    [
        ("u1", "i1", "i8"),
        ("u2", "u2", "i8"),
        ("i4", "i2", "i8"),
        ("u8", "u1", "u8"),
        ("?", "?", "?"),
    ],
)
def test_integers_are_exact_or_wrap_as_in_numpy(rng, where, left, right, product):
    a, b = random_image(rng, (5, 9), left), random_image(rng, (9, 7), right)
    assert_same(tw.matmul(a, b, device=where), a.astype(product) @ b.astype(product))


def test_wide_integers_lose_no_bits_to_floats(rng):
    a = rng.integers(-1 << 20, 1 << 20, (40, 40), np.int32)
    assert_same(tw.matmul(a, a), a.astype(np.int64) @ a)
    huge = a.astype(np.int64) << 9 | 1
    assert_same(tw.matmul(huge, huge), huge @ huge)


@everywhere
def test_float_types(rng, where):
    a, b = matrices(rng, (5, 9), (9, 7))
    for left, right, product in (("f2", "f2", "f2"), ("i1", "f4", "f4"), ("f4", "f8", "f8")):
        assert_same(
            tw.matmul(a.astype(left), b.astype(right), device=where), (a @ b).astype(product)
        )


@tw.fuse
def layer(x, weights, bias, scale):
    product = (x - 1) @ weights
    return tw.maximum(product * scale + bias, 0), product > 0


def test_pointwise_work_joins_the_kernel(device, rng):
    x, weights, bias = matrices(rng, (2, 19, 9), (9, 35), (35,))
    active, positive = layer(x, weights, bias, 2.0, device=device)
    assert_same(active, np.maximum((x - 1) @ weights * 2 + bias, 0))
    assert_same(positive, (x - 1) @ weights > 0)
    assert len(plan_for(H100, layer, (x, weights, bias, 2.0), {}).steps) == 1


@everywhere
def test_composing_with_other_work(rng, where):
    a, b, column = matrices(rng, (6, 9), (9, 6), (6, 1))

    def masked(a, b, column):
        y, x = tw.position()
        return tw.where(x <= y, tw.matmul(a, b), column)

    for function, wanted in (
        (masked, np.where(np.tri(6), a @ b, column)),
        (lambda a, b, c: np.matmul(a, b) @ c + c, a @ b @ column + column),
        (lambda a, b, c: tw.laplace(tw.matmul(tw.laplace(a), b)), tw.laplace(tw.laplace(a) @ b)),
        (lambda a, b, c: tw.matmul(tw.reduce(a, "max", 1), a), a.max(1) @ a),
        (lambda a, b, c: tw.scan(tw.matmul(b, a), axis=0), (b @ a).cumsum(0)),
    ):
        assert_same(tw.fuse(function)(a, b, column, device=where), wanted)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (np.ones((2, 3)), np.ones((2, 3)), r"\(2, 3\) and \(2, 3\) do not fit"),
        (np.ones((2, 1)), np.ones((5, 3)), "1 columns, and the second 5 rows"),
        (np.ones((2, 3, 3)), np.ones((4, 3, 3)), "batches of 2 and 4"),
        (np.ones((2, 3)), 2.0, "takes a whole array"),
    ],
)
def test_mistakes(a, b, words):
    with pytest.raises(tw.Error, match=words) as caught:
        tw.matmul(a, b)
    assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize("language", ["wgsl", "metal"])
def test_an_export_serves_other_sizes(rng, language):
    exported = tw.export(layer, *matrices(rng, (20, 8), (8, 12), (12,)), 2.0, target=language)
    for m, k, n in ((1, 1, 1), (35, 19, 33)):
        x, weights, bias = matrices(rng, (m, k), (k, n), (n,))
        sizes = {"x_height": m, "x_width": k, "bias_width": n}
        arguments = {"x": x, "weights": weights, "bias": bias}
        result = getattr(hosts, f"run_{language}")(exported, arguments, **sizes)["result"]
        assert_same(result, np.maximum((x - 1) @ weights * 2 + bias, 0))


EXPORTED = {  # the function, the shapes of its arguments for (m, k, n), and an example's sizes
    "large tiles": (np.matmul, lambda m, k, n: [(m, k), (k, n)], (1080, 1920, 1081)),
    "transposed": (lambda a, b: a.T @ b.T, lambda m, k, n: [(k, m), (n, k)], (4000, 50, 14)),
    "a batch": (
        lambda a, b: np.maximum((a * a) @ b, 1),
        lambda m, k, n: [(3, m, k), (3, k, n)],
        (14, 50, 4000),
    ),
}


@pytest.mark.parametrize("case", EXPORTED)
def test_an_export_keeps_its_register_block_as_loops(rng, case):
    function, shapes, example = EXPORTED[case]
    fused = tw.fuse(lambda a, b: function(a, b), layout="NHW" if case == "a batch" else None)
    exported = tw.export(fused, *(np.zeros(s, "f4") for s in shapes(*example)), target="wgsl")
    assert len(exported.launches) == 1 and str(exported).count("fma(") == 1
    for sizes in ((2, 3, 5), (131, 37, 150)):
        a, b = matrices(rng, *shapes(*sizes))
        renamed = dict(zip(example, sizes, strict=True))
        changed = {name: renamed.get(size, size) for name, size in exported.parameters.items()}
        assert_same(hosts.run_wgsl(exported, {"a": a, "b": b}, **changed)["result"], function(a, b))


def test_an_exported_dot_product_has_one_length(rng):
    exported = tw.export(tw.matmul, *matrices(rng, 600, 600), target="metal")
    (length,), (a, b) = exported.parameters, matrices(rng, 1025, 1025)
    assert hosts.run_metal(exported, {"a": a, "b": b}, **{length: 1025})["result"] == a @ b


def test_tilewise_threads_caps_blas_during_a_product(monkeypatch):
    def threads():
        found = threadpoolctl.threadpool_info()
        return {each["num_threads"] for each in found if each["user_api"] == "blas"}

    seen, matmul = [], np.matmul
    product = tw.fuse(lambda a, b: a @ b)
    product(np.eye(3), np.ones((3, 4)))  # tracing needs the real `np.matmul`
    product.forget_calls()
    monkeypatch.setenv("TILEWISE_THREADS", "1")
    monkeypatch.setattr(np, "matmul", lambda *args: seen.append(threads()) or matmul(*args))
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threads()
        assert (product(np.eye(3), np.ones((3, 4))) == 1).all()
        assert threads() == before
    assert [1 in each for each in seen] == [bool(before)]  # Apple's BLAS is not listed
