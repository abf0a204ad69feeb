"""Explicit kernels, on every device. On "cpu" they run in the simulator, which checks them."""

import dataclasses
import math
import pickle

import numpy as np
import pytest

import tilewise as tw
from tests.support import apple_stand_ins, reference
from tests.support.kernel_examples import EXAMPLES, blur, histogram, matmul
from tests.support.reference import MODES, TYPES, assert_close, random_image
from tilewise.ir.kernel import Barrier, Break, For, Forever, If, Let, Store, statements
from tilewise.ir.statements import orders_device_memory
from tilewise.plan.steps import source_of
from tilewise.runtime.cuda import nvrtc
from tilewise.runtime.devices import find_device
from tilewise.runtime.simulator.device import SIMULATOR, Simulator
from tilewise.targets.limits import H100

WITHOUT_SIMD = Simulator(dataclasses.replace(H100, has_simd_operations=False))
LEVELS = [3.5, 1.25, -2.0, 8.0]
RAMP = np.arange(2000, dtype=np.int32) * 3


def lacks(device, dtype):
    has_float64 = getattr(find_device(device).limits, "has_float64", True)
    return np.dtype(dtype) == np.float64 and not has_float64


def assert_refused(launch, *args, device):
    with pytest.raises(tw.DeviceError, match="float64"):
        launch(*args, device=device)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_are_right(device, rng, name):
    launch, args, written, expected = EXAMPLES[name](rng)
    assert launch(*args, device=device) is None
    assert_close(args[written], expected)


@pytest.mark.parametrize("name", ["tile_or", "prefix_sum"])
@pytest.mark.parametrize("width", [1, 4, 64, None])
def test_no_result_depends_on_the_simd_width(rng, name, width):
    launch, args, written, expected = EXAMPLES[name](rng)
    assert tw.check(launch, *args, simd_width=width, device=None if width else WITHOUT_SIMD)
    np.testing.assert_array_equal(args[written], expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("shape", "radius"), [((21, 30, 3), 1), ((3, 2), 7), ((1, 1), 2)])
def test_a_tile_has_every_border(device, rng, mode, shape, radius):
    @tw.kernel
    def blur_channels(img, out, radius: tw.Const):
        tile = tw.load_tile(img, radius, mode=mode, cval=-3)
        (y, x), (ty, tx), span = tw.position(), tw.thread_position(), range(2 * radius + 1)
        if y < out.shape[0] and x < out.shape[1]:
            out[y, x] = sum(tile[ty + dy, tx + dx] for dy in span for dx in span)

    img, out = random_image(rng, shape, "u1"), np.zeros(shape, np.int32)
    blur_channels[(3, 4), (8, 8)](img, out, radius, device=device)
    ones = np.ones((2 * radius + 1,) * 2)
    np.testing.assert_array_equal(out, reference.correlate(img, ones, mode=mode, cval=-3))


def test_a_tile_takes_a_part_an_uneven_halo_and_a_type(device, rng):
    @tw.kernel
    def ahead(rows, out):
        row, group = tw.group_position()
        tile = tw.load_tile(rows[row], halo=[(1, 3)], origin=group * 32, mode="wrap", dtype=float)
        t = tw.thread_position()
        out[tw.position()] = tile[t + 4] / 2 - tile[t]

    rows, out = random_image(rng, (3, 64), "i2"), np.zeros((3, 64), "f4")
    ahead[(3, 2), 32](rows, out, device=device)
    np.testing.assert_array_equal(out, np.roll(rows, -3, 1) / 2 - np.roll(rows, 1, 1))


def test_a_size_given_at_launch_compiles_once(device, rng):
    kernels = set()
    for radius, shape in ((1, (9, 20)), (4, (30, 17))):
        img, out = random_image(rng, shape), np.zeros(shape, "f4")
        launch = blur[tuple(-(-each // 8) for each in shape), (8, 8)]
        launch(img, out, radius, device=device)
        assert_close(
            out, reference.correlate(img, np.ones((2 * radius + 1,) * 2)) / (2 * radius + 1) ** 2
        )
        plan = launch.plan(H100, img, out, radius)
        assert plan.dispatch.scratch_lengths == ((8 + 2 * radius) ** 2,)
        kernels.add(id(plan.kernel))
    assert len(kernels) == 1


def test_positions_have_the_form_of_the_launch(device):
    @tw.kernel
    def where_am_i(out):
        out[tw.position()] = [
            *tw.group_position(), *tw.thread_position(), tw.thread_index(),
            math.prod(tw.grid_shape()), math.prod(tw.group_shape()),
        ]  # fmt: skip

    out = np.zeros((2, 12, 20, 8), np.int32)
    where_am_i[(2, 4, 4), (3, 5)](out, device=device)
    z, y, x = np.indices(out.shape[:3])
    expected = z, y // 3, x // 5, y % 3, x % 5, y % 3 * 5 + x % 5, 32 + 0 * z, 15 + 0 * z
    np.testing.assert_array_equal(out, np.stack(expected, -1))


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_passes_through_every_memory(device, rng, dtype):
    @tw.kernel
    def reverse(values):
        shared, own = tw.threadgroup(37, values.dtype), tw.local(2, values.dtype)
        t = tw.thread_position()
        own[t % 2] = values[t]
        shared[t] = own[t % 2]
        tw.barrier()
        values[t] = shared[36 - t]

    values = random_image(rng, 37, dtype)
    if lacks(device, dtype):
        assert_refused(reverse[1, 37], values, device=device)
        return
    expected = values[::-1].copy()
    reverse[1, 37](values, device=device)
    np.testing.assert_array_equal(values, expected)


def test_stores_round_and_saturate_and_division_is_pythons(device):
    @tw.kernel
    def convert(floats, small, signed):
        i = tw.position()
        small[i] = floats[i]
        signed[i] = [(i - 3) // 2, (i - 3) % -4, (i - 3) // (i - 2), floats[-2]]

    floats = np.array([-5, 0.5, 1.5, np.nan, 254.6, 1e20], "f4")
    small, signed = np.ones(6, "u1"), np.zeros((6, 4), "i4")
    convert[1, 6](floats, small, signed, device=device)
    assert small.tolist() == [0, 0, 2, 0, 255, 255]
    assert signed.tolist() == [
        [(i - 3) // 2, (i - 3) % -4, (i - 3) // (i - 2) if i != 2 else 0, 255] for i in range(6)
    ]


@pytest.mark.parametrize("threads", [64, 21])
@pytest.mark.parametrize("dtype", ["u1", "i4", "i8", "f4", "f8"])
def test_simd_operations(device, rng, dtype, threads):
    @tw.kernel
    def combine(values, out, places):
        i, lane = tw.position(), tw.simd_lane()
        value, bits = values[i], int(values[i])
        places[i] = [tw.simd_group(), lane]
        out[i] = [
            tw.simd_sum(value), tw.simd_prefix_sum(value), tw.simd_min(value), tw.simd_max(value),
            tw.simd_or(bits), tw.simd_and(bits | 5), tw.simd_xor(bits), tw.simd_or(value > 90),
            tw.simd_shuffle(value, lane // 2 + tw.simd_width()),
        ]  # fmt: skip

    values = rng.integers(0 if dtype == "u1" else -99, 99, threads).astype(dtype)
    out, places = np.zeros((threads, 9), "i4"), np.zeros((threads, 2), "i4")
    if lacks(device, dtype):
        assert_refused(combine[1, threads], values, out, places, device=device)
        return
    combine[1, threads](values, out, places, device=device)
    for i, (group, lane) in enumerate(places):
        members = np.flatnonzero(places[:, 0] == group)
        own = values[members[np.argsort(places[members, 1])]].astype(int)
        assert out[i].tolist() == [
            own.sum(), own[:lane].sum(), own.min(), own.max(), np.bitwise_or.reduce(own),
            np.bitwise_and.reduce(own | 5), np.bitwise_xor.reduce(own), (own > 90).any(),
            own[lane // 2],
        ]  # fmt: skip


@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_simd_operations_keep_all_64_bits(device, rng, dtype):
    @tw.kernel
    def combine(values, out, groups):
        i = tw.position()
        groups[i] = tw.simd_group()
        for place, operation in enumerate((tw.simd_sum, tw.simd_min, tw.simd_max, tw.simd_xor)):
            out[i, place] = operation(values[i])

    values = rng.integers(0, 1 << 64, 64, np.uint64)
    values = (values & np.uint64(0xC0000000FFFFFFFF)).view(dtype)  # so that high words tie
    out, groups = np.zeros((64, 4), dtype), np.zeros(64, "i4")
    combine[1, 64](values, out, groups, device=device)
    for row, own in zip(out, (values[groups == each] for each in groups), strict=True):
        assert row.tolist() == [own.sum(), own.min(), own.max(), np.bitwise_xor.reduce(own)]


def test_simd_extremes_pass_nan_on_and_one_simd_group_may_work_alone(device):
    @tw.kernel
    def first_group(values, out):
        if tw.simd_group() == 0:
            value = values[tw.simd_lane() % 2]
            out[tw.simd_lane()] = [tw.simd_min(value), tw.simd_max(value)]

    for each in (device, WITHOUT_SIMD):
        out = np.zeros((64, 2), "f4")
        first_group[1, 64](np.array([1, np.nan], "f4"), out, device=each)
        assert np.isnan(out[:2]).all()


@pytest.mark.parametrize("dtype", ["i4", "u4"])
def test_atomics_combine_and_return_the_old_value(device, rng, dtype):
    @tw.kernel
    def combine(values, cells, tickets, previous):
        i = tw.position()
        tickets[i] = tw.atomic_add(cells, (0, 0), 1)
        tw.atomic_add(cells[0], 1, -1)
        tw.atomic_min(cells, (1, 0), values[i])
        tw.atomic_max(cells, (1, 1), values[i])
        tw.atomic_and(cells, (2, 0), values[i] | 8)
        tw.atomic_or(cells, (2, 1), values[i])
        tw.atomic_xor(cells, (3, 0), values[i])
        previous[i] = tw.atomic_exchange(cells, (3, 1), i + 1)

    values = random_image(rng, 96, dtype)
    cells = np.array([[0, 100], [99999, 0], [255, 0], [0, 0]], dtype)
    tickets, previous = np.zeros((2, 96), dtype)
    combine[3, 32](values, cells, tickets, previous, device=device)
    assert cells.ravel()[:7].tolist() == [
        96, 4, values.min(), values.max(), np.bitwise_and.reduce(values | 8) & 255,
        np.bitwise_or.reduce(values), np.bitwise_xor.reduce(values),
    ]  # fmt: skip
    assert sorted(tickets) == list(range(96))
    assert sorted([*previous, cells[3, 1]]) == list(range(97))


def test_buffers_swap_between_the_steps_of_a_scan(device, rng):
    @tw.kernel
    def scan(values):
        t = tw.thread_position()
        old, new = tw.threadgroup(64, np.int32), tw.threadgroup(64, np.int32)
        old[t] = values[t]
        for level in range(6):
            tw.barrier()
            new[t] = old[t] + (old[t - (1 << level)] if t >= 1 << level else 0)
            old, new = new, old
        values[t] = old[t]

    values = random_image(rng, 64, "i4")
    expected = values.cumsum()
    scan[1, 64](values, device=device)
    np.testing.assert_array_equal(values, expected)


def test_a_barrier_orders_device_memory_within_a_threadgroup(device):
    @tw.kernel
    def halve(values):
        t, stride = tw.thread_position(), 32
        while stride:
            if t < stride:
                values[t] += values[t + stride]
            tw.barrier()
            stride //= 2

    values = np.arange(64, dtype="f4")
    assert orders_device_memory(halve[1, 64].plan(H100, values).kernel)
    assert not orders_device_memory(blur[(1, 1), (8, 8)].plan(H100, [[1]], np.eye(1), 1).kernel)
    halve[1, 64](values, device=device)
    assert values[0] == 63 * 32


def test_the_stencil_language_works_in_a_kernel(device, rng):
    @tw.kernel
    def median(rows, out):
        window = sorted(rows[tw.position()])
        out[tw.position()] = tw.sqrt(abs(window[4])) + np.mean(window[:2])

    rows, out = random_image(rng, (16, 9)), np.zeros(16, "f4")
    median[1, 16](rows, out, device=device)
    assert_close(out, np.sqrt(abs(np.median(rows, 1))) + np.sort(rows)[:, :2].mean(1))


def test_an_array_can_be_looped_over_and_a_row_filled(device):
    @tw.kernel
    def weigh(out, weights):
        total = sum(weight for weight in weights if weight > tw.position())
        out[tw.position()][:] = total

    out = np.zeros((3, 2), "i4")
    weigh[1, 3](out, np.arange(1500, dtype="u2") % 3, device=device)
    assert out.tolist() == [[1500] * 2, [1000] * 2, [0] * 2]


def test_a_kernel_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(blur)) is blur


def test_tables_captured_and_passed(device):
    @tw.kernel
    def look_up(out, table: tw.Table):
        i = tw.position()
        out[i] = LEVELS[i % 4] + RAMP[i * 100] + table[i - 2]

    out, i = np.zeros(8, "f4"), np.arange(8)
    look_up[1, 8](out, np.array([10, 20, 30], "i2"), device=device)
    assert_close(out, np.array(LEVELS)[i % 4] + i * 300 + np.clip(i - 1, 1, 3) * 10)


@tw.kernel
def scale(source, target, factor=2):
    y, x = tw.position()
    if y < target.shape[0] and x < target.shape[1]:
        target[y, x] = source[y, x] * factor


def test_views_of_host_arrays_are_written_in_place(device):
    whole = np.arange(48, dtype=">i4").reshape(6, 8)
    expected = whole.copy()
    expected[::-1, ::2] = expected[:, 1::2] * 2
    scale[(1, 1), (8, 8)](whole[:, 1::2], whole[::-1, ::2], device=device)
    np.testing.assert_array_equal(whole, expected)


def test_arrays_stay_on_their_device_and_numbers_may_change(device):
    place = SIMULATOR if device == "cpu" else device
    values, other = (tw.asarray(np.ones((3, 5), "f4"), place) for _ in range(2))
    launch = scale[(1, 1), (4, 8)]
    for factor in (2.0, 3.0):
        launch(values, other, factor)
        launch(other, other, factor)
        launch(other, target=values, factor=1)
    np.testing.assert_array_equal(values, np.full((3, 5), 36))


def test_one_array_passed_twice_is_one_array(device):
    @tw.kernel
    def twice(first, second):
        first[tw.position()] += 1
        second[tw.position()] *= 10

    values = np.arange(4, dtype="i4")
    twice[1, 4](values, values[:], device=device)
    assert values.tolist() == [10, 20, 30, 40]


def test_tensors_lists_and_empty_arrays(device):
    torch = pytest.importorskip("torch")
    out = torch.zeros(3, 2, device=device if device == "cuda" else "cpu").T
    scale[(1, 1), (4, 4)](list(np.array([[1, 2, 3], [4, 5, 6]], "f4")), out, device=device)
    assert out.tolist() == [[2, 4, 6], [8, 10, 12]]
    counts = np.zeros(4, "i4")
    histogram[2, 32](np.zeros(0, "u1"), counts, device=device)
    histogram[0, 32](np.zeros(9, "u1"), counts, device=device)
    assert not counts.any()


def test_an_mps_tensor_is_written_where_it_is(monkeypatch):
    there, launches = apple_stand_ins.give_torch_mps(pytest.importorskip("torch"), monkeypatch)
    source, target = there(np.ones((2, 3), "f4")), there(np.zeros((2, 3), "f4"))
    for wanted in (None, None, "metal"):
        scale[(1, 1), (4, 4)](source, target, device=wanted)
        source, target = target, source
    assert (len(launches), source.cpu().numpy().tolist()) == (3, [[8] * 3] * 2)
    with pytest.raises(tw.ArgumentError, match="overlaps"):
        scale[(1, 1), (4, 4)](source[:, 1:], source[:, :2])


@pytest.mark.parametrize("has_metal", [True, False])
def test_an_mlx_array_is_given_new_contents(monkeypatch, has_metal):
    mx = pytest.importorskip("mlx.core")
    if has_metal:
        apple_stand_ins.give_mlx_metal(mx, monkeypatch)
    values = mx.ones((2, 3))
    scale[(1, 1), (4, 4)](values, values, device="cpu")
    assert values.tolist() == [[2] * 3] * 2


def test_a_changed_closure_or_a_pinned_number_recompiles(device):
    @tw.kernel
    def fill(out, length):
        out[tw.position()] = len([0] * length) + offset

    out = np.zeros(1, "i4")
    for offset, length in ((10, 1), (10, 2), (20, 2), (10, 1)):
        fill[1, 1](out, length, device=device)
        assert out[0] == offset + length


def test_loops_branches_and_names_are_kept(rng):
    def kinds_and_names(name):
        launch, args, *_ = EXAMPLES[name](rng)
        body = list(statements(launch.plan(H100, *args).kernel.body))
        names = [each.variable.attr.name for each in body if isinstance(each, Let | For)]
        return [type(each) for each in body], names

    kinds, names = kinds_and_names("blur")
    assert (kinds.count(For), kinds.count(Barrier)) == (3, 1)
    assert {"ty", "tx", "y", "x", "dy", "dx"} <= set(names)
    assert names.count("total") == 1
    kinds, names = kinds_and_names("sort_rows")
    assert {Forever, Break, If} <= set(kinds)
    assert names.count("place") == 1
    kinds, names = kinds_and_names("matmul")
    assert (kinds.count(Barrier), names.count("sums")) == (2, 16)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_compile_for_cuda(rng, name):
    launch, args, *_ = EXAMPLES[name](rng)
    source = source_of(launch.plan(H100, *args).kernel, "cuda", H100)
    assert nvrtc.compile_cubin(source.text, "sm_90").startswith(b"\x7fELF")


def test_an_array_past_two_billion_elements_is_indexed_in_64_bits():
    huge = np.lib.stride_tricks.as_strided(np.zeros(1, "u1"), (50_000, 50_000), (50_000, 1))
    kernel = scale[(1, 1), (8, 32)].plan(H100, huge, huge).kernel
    (store,) = (each for each in statements(kernel.body) if isinstance(each, Store))
    assert store.index.dtype.size == 8


def test_without_a_device_named_it_still_runs(rng):
    a, out = random_image(rng, (5, 5)), np.zeros((5, 5), "f4")
    matmul[(1, 1), (8, 8)](a, a, out)
    assert_close(out, a @ a)
