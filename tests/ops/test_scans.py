import dataclasses
import functools
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.transform import integral_image

import tilewise as tw
from tests.conftest import usable
from tests.support import hosts
from tests.support.compiling import plan_for
from tests.support.reference import random_image
from tilewise.ops.scan import plan as planning
from tilewise.ops.scan import schedule as schedules
from tilewise.runtime.simulator.device import Simulator
from tilewise.targets.limits import H100

SMALL = dataclasses.replace(H100, threads=128, cores=2)
"""So that small arrays take the schedules of large ones."""
WAITING = Simulator(SMALL)
NEVER_WAITING = Simulator(dataclasses.replace(SMALL, cores=8, started_groups_progress=False))


def around(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]


def assert_same(result, wanted):
    np.testing.assert_array_equal(result, wanted, strict=True)


def integers(rng, shape):
    return rng.integers(-(1 << 31), 1 << 31, shape, np.int32)


def check_sums(x, axis, exclusive, device):
    wanted = np.cumsum(x, axis, np.int32)
    result = tw.scan(x, axis=axis, exclusive=exclusive, dtype=np.int32, device=device)
    assert_same(result, wanted - x if exclusive else wanted)


def compose(f, g):
    """Of maps `x -> f[0] * x + f[1]`, which wrap exactly."""
    return [np.int32(f[0] * g[0]), np.int32(g[0] * f[1] + g[1])]


def check_compositions(rng, shape, axis, exclusive, device):
    maps = integers(rng, (*shape, 2)) | 1
    wanted = np.moveaxis(maps.copy(), axis, 0)
    for distance in (1 << level for level in range(len(wanted).bit_length())):
        pair = (np.moveaxis(each, -1, 0) for each in (wanted[:-distance], wanted[distance:]))
        wanted[distance:] = np.stack(compose(*pair), -1)
    if exclusive:
        wanted[1:], wanted[0] = wanted[:-1].copy(), (1, 0)
    result = tw.scan(maps, compose, axis, exclusive, identity=(1, 0), device=device)
    assert_same(result, np.moveaxis(wanted, 0, axis))


def test_every_length_around_a_tile(target, rng):
    for length in around(2, 16, 32, 256, 2048, 6144, 8192):
        check_sums(integers(rng, length), 0, False, target)


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_and_columns(target, rng, axis):
    for shape in itertools.product((5, 8, 9), (5, 7, 33)):
        check_sums(integers(rng, shape), axis, True, target)


@pytest.mark.parametrize("where", ["cpu", WAITING, NEVER_WAITING], ids=["cpu", "waits", "two"])
@given(data=st.data())
def test_any_axis_of_any_shape(monkeypatch, rng, where, data):
    monkeypatch.setattr(schedules, "_BYTES_A_THREAD", 256)
    monkeypatch.setattr(planning, "thread_count", lambda: 3)
    short = st.lists(st.sampled_from([1, 3, 4, 5, 32]), max_size=2)
    long = st.sampled_from(around(2, 64, 128, 512, 1024, 4096))
    shape = data.draw(st.permutations([*data.draw(short), data.draw(long)]))
    shape = [min(each, 65) if np.prod(shape) > 150_000 else each for each in shape]
    check_sums(integers(rng, shape), data.draw(st.integers(-len(shape), 0)), True, where)


@pytest.mark.parametrize("shape", [(9, 1100, 3), (9, 1027, 4), (50, 12, 2), (2, 30_000, 1)])
def test_wide_totals_are_stored_side_by_side(device, rng, shape):
    img = random_image(rng, shape, "u1")
    assert_same(tw.scan(img, axis=1, dtype=np.int64, device=device), img.cumsum(1, np.int64))
    sums = tw.integral(img, dtype=np.int64, device=device)
    assert_same(sums, img.cumsum(0, np.int64).cumsum(1))


def test_a_function_need_not_commute(target, rng):
    check_compositions(rng, (7001,), 0, False, target)


@pytest.mark.parametrize("where", ["cpu", WAITING, NEVER_WAITING], ids=["cpu", "waits", "two"])
@pytest.mark.parametrize(("shape", "axis"), [((2, 20_000), 1), ((4000, 8), 0), ((900, 7), 1)])
def test_pieces_are_joined_in_order(monkeypatch, rng, where, shape, axis):
    monkeypatch.setattr(schedules, "_BYTES_A_THREAD", 256)
    monkeypatch.setattr(planning, "thread_count", lambda: 3)
    check_compositions(rng, shape, axis, True, where)


def test_decoupled_look_back_through_several_levels(rng):
    x = rng.integers(0, 1 << 40, (34_000, 32))
    (_, step) = plan_for(SMALL, tw.scan, (x,), {"axis": 0}).steps
    assert step.facts["pieces"].startswith("266 ")  # with 16 to a node
    assert_same(tw.scan(x, axis=0, device=WAITING), x.cumsum(0))


def test_decoupled_look_back_on_a_full_gpu(cuda, rng):
    check_sums(integers(rng, (1 << 25) + 3), 0, False, cuda)
    check_sums(integers(rng, (100_001, 64)), 0, True, cuda)
    check_compositions(rng, (1 << 21,), 0, False, cuda)
    x = tw.asarray(rng.random(1 << 24, np.float32), cuda)
    assert len({np.asarray(tw.scan(x)).tobytes() for _ in range(10)}) == 1


def test_only_a_promise_of_progress_lets_threadgroups_wait():
    def waits(source):
        return "atomic" in source

    x = np.zeros(1 << 22, np.float32)
    for limits in (H100, NEVER_WAITING.limits):
        sources = [step.source("cuda").text for step in plan_for(limits, tw.scan, (x,), {}).steps]
        assert any(map(waits, sources)) == limits.started_groups_progress
    assert not waits(str(tw.export(tw.scan, x, target="cuda")))


def test_float_sums_are_accurate_and_repeat(device, rng):
    x = rng.random(100_001, np.float32)
    result = tw.scan(x, device=device)
    np.testing.assert_allclose(result, x.astype(np.float64).cumsum(), rtol=1e-6)
    assert_same(tw.scan(x, device=device), result)
    x[70_000] = np.nan
    assert_same(np.isnan(tw.scan(x, device=device)), np.arange(len(x)) >= 70_000)


@pytest.mark.parametrize(
    ("op", "dtype", "ufunc"),
    [
        ("sum", "u1", np.add),
        ("sum", "i4", np.add),
        ("sum", "?", np.add),
        ("min", "f2", np.minimum),
        ("max", "i1", np.maximum),
        ("or", "u8", np.bitwise_or),
        ("and", "?", np.bitwise_and),
        ("xor", "u2", np.bitwise_xor),
    ],
)
@pytest.mark.parametrize("where", ["cpu", "simulator"])
def test_built_in_operations_have_numpys_types(rng, where, op, dtype, ufunc):
    x = random_image(rng, (5, 43), dtype)
    assert_same(tw.scan(x, op, 1, device=where), ufunc.accumulate(x, 1))


def test_64_bit_sums(device):
    x = np.full(300, -(1 << 31), np.int32)
    assert_same(tw.scan(x, device=device), x.cumsum())


def test_asking_for_a_type():
    x = np.full(300, 200, np.uint8)
    assert_same(tw.scan(x, dtype=np.uint8), np.minimum(x.cumsum(), 255).astype(np.uint8))
    assert_same(tw.scan(x, dtype=np.float32), x.cumsum(dtype=np.float32))
    halves = np.full(5000, 0.5, np.float16)
    assert_same(tw.scan(halves), (np.arange(1, 5001) / 2).astype(np.float16))
    assert_same(tw.scan(halves, dtype=np.int32), np.rint(np.arange(1, 5001) / 2).astype(np.int32))
    assert_same(tw.scan(x[:4], np.multiply, identity=1), x[:4].astype(np.int64).cumprod())


def test_an_exclusive_scan_starts_with_the_identity():
    x = np.array([3, 1, 2], np.float32)
    assert tw.scan(x, "min", exclusive=True).tolist() == [np.inf, 3, 1]
    assert tw.scan(x > 1, "and", exclusive=True).tolist() == [True, True, False]


@pytest.mark.parametrize("where", ["cpu", "simulator"])
def test_a_function_with_a_loop(rng, where):
    def gcd(a, b):
        while b:
            a, b = b, a % b
        return a

    x = 2 ** rng.integers(20, 30, 50, np.int32) // 2 ** (np.arange(50, dtype=np.int32) // 3)
    assert_same(tw.scan(x, gcd, identity=0, device=where), np.gcd.accumulate(x))


@pytest.mark.parametrize("where", ["cpu", "simulator"])
def test_views_and_out(rng, where):
    x = integers(rng, (12, 40))
    for view in (x.T, x[::-1, ::3], x[:, 1:38], np.broadcast_to(x[:, :1], (12, 9))):
        check_sums(view, 1, False, where)
    wanted = x.cumsum(0, np.int32)
    assert_same(tw.scan(x, axis=0, out=np.empty((40, 12), np.int32).T, device=where), wanted)
    assert_same(tw.scan(x, axis=0, out=x, device=where), wanted)


def test_empty_input(device):
    for shape, axis in (((0,), 0), ((0, 4), 1), ((3, 0), 1)):
        assert_same(tw.scan(np.zeros(shape, "u1"), axis=axis, device=device), np.zeros(shape, "u8"))
    assert_same(tw.integral(np.zeros((0, 5), "i2"), device=device), np.zeros((0, 5), "i8"))


@tw.stencil
def halved(img):
    return img[0, 0] / 2


@tw.fuse
def compaction(img, level):
    kept = img > level
    places = tw.scan(kept, axis=1, exclusive=True, dtype=np.int32)
    return tw.where(kept, places, -1), halved(places)


def test_pointwise_work_joins_the_kernel(device, rng):
    img = random_image(rng, (9, 72, 3), "u1")
    places, halves = compaction(img, 99, device=device)
    wanted = (img > 99).cumsum(1) - (img > 99)
    assert_same(places, np.where(img > 99, wanted, -1).astype(np.int32))
    assert_same(halves, wanted.astype(np.float32) / 2)
    assert len(plan_for(H100, compaction, (img, 99), {}).steps) == 1


@pytest.mark.parametrize("where", ["cpu", "simulator"])
def test_composing_with_other_work(rng, where):
    img = random_image(rng, (21, 35, 3), "f4")
    sums, columns = img.cumsum(1), np.arange(1, 36)[:, None]
    for function, wanted in (
        (lambda x: tw.scan(x, axis=1) / (tw.position()[1] + 1), sums / columns),
        (lambda x: tw.scan(x, axis=1) / tw.reduce(x, "sum", 1, keepdims=True), sums / sums[:, -1:]),
        (
            lambda x: tw.laplace(tw.scan(tw.laplace(x), axis=0)),
            tw.laplace(tw.laplace(img).cumsum(0)),
        ),
        (lambda x: tw.scan(tw.scan(x, axis=2), axis=1), sums.cumsum(2)),
        (lambda x: tw.scan([x[..., 2], x[..., 0]], axis=2), img[..., ::-2].cumsum(2)),
    ):
        result = tw.fuse(function)(img, device=where)
        np.testing.assert_allclose(result, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({}, ValueError, "say which with axis="),
        ({"axis": 2}, ValueError, "no axis 2"),
        ({"axis": 0, "op": "mean"}, ValueError, "op must be"),
        ({"axis": 0, "op": "xor"}, TypeError, "bitwise"),
        ({"axis": 0, "op": max}, ValueError, "needs identity="),
        ({"axis": 0, "exclusive": "yes"}, TypeError, "True or False"),
    ],
)
def test_mistakes(options, error, words):
    with pytest.raises(error, match=words) as caught:
        tw.scan(np.ones((2, 2)), **options)
    assert isinstance(caught.value, tw.Error)


def test_integrals_around_a_band_and_a_tile(target, rng):
    for shape in itertools.product(around(2, 8), (3, 5, 7)):
        img = random_image(rng, shape, "u1")
        assert_same(tw.integral(img, device=target), integral_image(img))


@pytest.mark.parametrize("where", ["cpu", WAITING, NEVER_WAITING], ids=["cpu", "waits", "two"])
@pytest.mark.parametrize("shape", [(130, 512), (65, 1025), (3, 9000), (3001, 3), (33, 130, 3)])
def test_large_integrals(monkeypatch, rng, where, shape):
    monkeypatch.setattr(schedules, "_BYTES_A_THREAD", 256)
    monkeypatch.setattr(planning, "thread_count", lambda: 3)
    img = random_image(rng, shape, "u1")
    wanted = img.cumsum(0, np.int32).cumsum(1, np.int32)
    assert_same(tw.integral(img, dtype=np.int32, device=where), wanted)


@pytest.mark.parametrize("where", ["cpu", "simulator"])
@pytest.mark.parametrize("layout", ["W", "NCHW", "DHW", "HWC"])
def test_an_integral_sums_the_spatial_axes(rng, where, layout):
    img = random_image(rng, (2, 5, 9, 6)[-len(layout) :], "i2")
    axes = [axis for axis, letter in enumerate(layout) if letter in "DHW"]
    assert_same(
        tw.integral(img, layout=layout, device=where), functools.reduce(np.cumsum, axes, img)
    )


@pytest.mark.parametrize("where", ["cpu", "simulator"])
def test_integrals_of_floats_and_of_fused_work(rng, where):
    img = random_image(rng, (20, 30), "f4")
    np.testing.assert_allclose(
        tw.integral(img, device=where), integral_image(img), 1e-12, 1e-12, strict=True
    )
    spread = tw.fuse(lambda x: tw.integral((x[..., 0] - x[..., 1]) ** 2, dtype=np.uint32) // 2)
    pair = random_image(rng, (20, 30, 2), "u1")
    wanted = integral_image(np.diff(pair.astype(int))[..., 0] ** 2) // 2
    assert_same(spread(pair, device=where), wanted.astype(np.uint32))


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_the_integral_of_a_large_white_image(name):
    white = np.full((4096, 4096), 255, np.uint8)
    for dtype in (None, np.uint32):
        assert tw.integral(white, dtype=dtype, device=usable(name))[-1, -1] == 4_278_190_080


@pytest.mark.parametrize(
    ("shape", "own", "asked"),
    [((4096, 4096), "u1", "i4"), ((2, 2), "i1", "u8"), ((1, 2), "u1", "u1"), ((2, 2), "f4", "i8")],
)
def test_an_integral_that_could_overflow_is_refused(shape, own, asked):
    img = np.broadcast_to(np.zeros((), own), shape)
    for options in ({"dtype": asked}, {"out": np.empty(shape, asked)}):
        with pytest.raises(tw.ArgumentError, match="overflow"):
            tw.integral(img, **options)


@pytest.mark.parametrize("simd_width", [4, 64])
def test_they_pass_the_checker(rng, simd_width):
    img = random_image(rng, (70, 520), "f4")
    for function, x, options in (
        (tw.scan, img.ravel(), {}),
        (tw.scan, img, {"axis": 0}),
        (tw.scan, img, {"axis": 1}),
        (tw.scan, img.reshape(-1, 7), {"axis": 1}),
        (tw.integral, img, {"dtype": "f4"}),
    ):
        report = tw.check(function, x, simd_width=simd_width, **options)
        assert report.ok
        assert not report.bank_conflicts
    for function, options in ((tw.scan, {"axis": 1}), (tw.integral, {})):
        assert tw.check(function, integers(rng, (9, 1100, 3)), simd_width=simd_width, **options).ok


@pytest.mark.parametrize("language", ["wgsl", "metal"])
def test_exports_serve_other_sizes(rng, language):
    run = getattr(hosts, f"run_{language}")
    line = tw.export(tw.scan, integers(rng, 100), dtype="i4", target=language)
    table = tw.export(tw.integral, np.zeros((20, 30), "u1"), dtype="i4", target=language)
    for height, width in ((1, 1), (37, 301)):
        x, img = integers(rng, height * width), random_image(rng, (height, width), "u1")
        assert_same(run(line, {"x": x}, width=len(x))["result"], x.cumsum(dtype="i4"))
        result = run(table, {"img": img}, width=width, height=height)["result"]
        assert_same(result, integral_image(img).astype("i4"))


def test_an_exported_integral_states_the_size_at_which_it_would_overflow():
    exported = tw.export(tw.integral, np.zeros((4, 4), np.uint8), dtype=np.int32, target="cuda")
    assert f"at most {(2**31 - 1) // 255} pixels" in str(exported)
