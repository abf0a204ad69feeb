"""Outside an array, an explicit kernel's store is dropped and its load gives zero."""

import operator
import pickle
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from tests.support.kernel_examples import EXAMPLES
from tilewise.call import kernel_plans
from tilewise.plan.steps import source_of
from tilewise.runtime.cpu.device import CpuDevice
from tilewise.runtime.cuda import nvrtc
from tilewise.runtime.devices import find_device
from tilewise.runtime.simulator.device import Simulator
from tilewise.targets.limits import H100

FAR = [-(1 << 31), -70_000, -4, -1, 0, 1, 2, 3, 4, 5, 70_000, (1 << 31) - 1]


@pytest.fixture
def run(device, monkeypatch):
    """Launches a function. The simulator gets the code that a GPU would, and finds no fault."""
    lower = kernel_plans.lower
    if isinstance(find_device(device), CpuDevice | Simulator):
        monkeypatch.setattr(kernel_plans, "lower", lambda *given: lower(*given[:3]))
    return lambda function, threads, *args: tw.kernel(function)[1, threads](*args, device=device)


def at(array, *indices):
    inside = all(0 <= index < extent for index, extent in zip(indices, array.shape, strict=True))
    return array[indices] if inside else 0


def gather(img, rows, columns, out):
    y, x = tw.position()
    out[y, x] = img[rows[y], columns[x]]


@pytest.mark.parametrize(
    ("dtype", "index_type"), [("f4", "i4"), ("u1", "i8"), ("?", "u4"), ("f2", "u8"), ("i8", "i1")]
)
def test_each_axis_of_a_load_is_checked(run, dtype, index_type):
    img = np.arange(1, 13).reshape(3, 4).astype(dtype)
    indices = np.array([*FAR, (1 << 32) + 1]).astype(index_type)
    out = np.ones((len(indices),) * 2, dtype)
    run(gather, out.shape, img, indices, indices, out)
    assert_array_equal(out, [[at(img, y, x) for x in indices.tolist()] for y in indices.tolist()])


def number_the_threads(out):
    y, x = tw.position()
    out[y - 2, x - 3] = 1 + tw.thread_index()


def test_a_store_stays_inside_a_view(run, device):
    whole = np.zeros((9, 11), np.int32)
    if device == "cuda":  # where a view is used in place
        whole = pytest.importorskip("torch").as_tensor(whole, device=device)
    run(number_the_threads, (8, 12), whole[3:6, 4:8])
    expected = np.zeros((9, 11))
    expected[3:6, 4:8] = np.arange(1, 97).reshape(8, 12)[2:5, 3:7]
    assert whole.tolist() == expected.tolist()


def through_own_memory(indices, out, length):
    thread = tw.thread_index()
    index = indices[thread]
    fixed, sized, own = tw.threadgroup((2, 4), int), tw.threadgroup(length, int), tw.local(4, int)
    fixed[thread // 4, thread % 4] = sized[thread] = 7
    own[:] = 7
    tw.barrier()
    fixed[0, index] = sized[index] = own[index] = index
    tw.barrier()
    out[thread] = [fixed[0, index], sized[index], own[index], fixed[1, thread % 4]]


def test_threadgroup_and_local_arrays(run):
    out = np.ones((len(FAR), 4), np.int32)
    run(through_own_memory, len(FAR), np.array(FAR, np.int32), out, 3)
    expected = [[i * (0 <= i < 4), i * (0 <= i < 3), i * (0 <= i < 4), 7] for i in FAR]
    assert out.tolist() == expected


def count(indices, counts, found):
    thread, shared = tw.thread_index(), tw.threadgroup(3, int)
    shared[thread] = 5
    tw.barrier()
    index = indices[thread]
    found[thread] = tw.atomic_add(counts, (1, index), 1) + tw.atomic_max(shared, index, 9)


def test_an_atomic_outside_changes_nothing_and_gives_zero(run):
    counts, found = np.full((3, 3), 10, np.int32), np.ones(len(FAR), np.int32)
    run(count, len(FAR), np.array(FAR, np.int32), counts, found)
    assert counts.tolist() == [[10] * 3, [11] * 3, [10] * 3]
    assert found.tolist() == [15 * (0 <= each < 3) for each in FAR]


def tile_of_a_plane(volume, plane, start, out):
    tile = tw.load_tile(volume[plane], origin=start, mode="wrap")
    out[tw.position()] = tile[tw.position()]


@pytest.mark.parametrize(("plane", "start"), [(1, 2), (2, 0), (-1, 0), (0, (1 << 31) - 2)])
def test_a_tile_of_a_part_that_is_not_there_is_zeros(run, plane, start):
    volume, out = np.arange(1, 11, dtype=np.float32).reshape(2, 5), np.ones(4, np.float32)
    run(tile_of_a_plane, 4, volume, plane, start, out)
    assert out.tolist() == [at(volume, plane, (start + each) % 5) for each in range(4)]


def from_the_end(values, out):
    out[-3] = values[-3] + values[4] + 1


@pytest.mark.parametrize("length", [2, 3, 5])
def test_constant_indices_into_arrays_of_any_length(run, length):
    values, out = np.arange(1, length + 1, dtype=np.int32), np.zeros(length, np.int32)
    run(from_the_end, 1, values, out)
    total = at(values, length - 3) + at(values, 4) + 1
    assert out.tolist() == [total * (place == length - 3) for place in range(length)]


def test_an_empty_array_has_no_element(run):
    out = np.ones((1, 1), np.float32)
    run(gather, (1, 1), np.ones((0, 3), np.float32), [0], [0], out)
    assert out == 0


def random_integer(rng, depth):
    """A function of four integers, which may be Python's or a kernel's."""
    if not depth:
        pick, constant = rng.randrange(5), rng.randint(-3, 8)
        return lambda *given: (*given, constant)[pick]
    a, b, test = (random_integer(rng, rng.randrange(depth)) for _ in range(3))
    combine, factor = rng.choice([operator.add, operator.sub, min, max]), rng.randint(-2, 3)
    return rng.choice(
        [
            lambda *given: combine(a(*given), b(*given)),
            lambda *given: combine(a(*given), b(*given)),
            lambda *given: a(*given) * factor + 1,
            lambda *given: a(*given) % given[-1],
            lambda *given: a(*given) if test(*given) < b(*given) else b(*given),
        ]
    )


def random_condition(rng, index):
    """It comes close to saying that `index` lies inside, or outside."""
    low, high = rng.randint(-1, 1), rng.randint(-2, 1)
    above, below = (rng.choice([operator.lt, operator.le, operator.ne]) for _ in range(2))
    join = rng.choice([operator.and_, operator.and_, operator.or_])
    return lambda *given: join(above(low, index(*given)), below(index(*given), given[-1] + high))


@pytest.mark.parametrize("seed", range(20))
def test_no_guard_that_is_needed_is_left_out(run, seed):
    rng = random.Random(seed)
    indices = [random_integer(rng, rng.randrange(4)) for _ in range(8)]
    cases = [(each, random_condition(rng, each)) for each in indices]
    first, beyond = rng.randint(-1, 1), rng.randint(-1, 1)

    def visit(read, write, thread, number, length):
        for turn in range(first, length + beyond):
            for case, (index, condition) in enumerate(cases):
                given = thread, turn, number, length
                if condition(*given):
                    write(case, turn, read(index(*given)))
                else:
                    write(case, turn, -read(index(*given)))

    def in_a_kernel(img, number, out):
        def write(case, turn, value):
            out[tw.position(), case, turn + 1] = value

        visit(lambda index: img[1, index + 0 * number], write, tw.position(), number, img.shape[1])

    def write(case, turn, value):
        expected[thread, case, turn + 1] = value

    img, number = np.arange(1, 19, dtype=np.int32).reshape(3, 6), rng.randint(-7, 7)
    out, expected = np.zeros((2, 9, len(cases), 8), np.int32)
    for thread in range(len(out)):
        visit(lambda index: at(img, 1, index), write, thread, number, img.shape[1])
    run(in_a_kernel, len(out), img, number, out)
    assert_array_equal(out, expected)


@pytest.mark.parametrize("checked", [True, False])
def test_the_simulator_reports_the_access(checked):
    out = np.ones((1, 2), np.float32)
    launch = tw.kernel(checked=checked)(gather)[1, (1, 2)]
    report = tw.check(launch, np.full((2, 2), 5, np.float32), [0], [2, 1], out)
    assert [each.kind for each in report.faults] == ["out of range"]
    assert out.tolist() == [[0, 5]]
    launch = tw.kernel(tile_of_a_plane, checked=checked)[1, 2]
    with pytest.raises(tw.KernelError, match="index 2 on axis 0 of volume") as raised:
        launch(np.ones((2, 5), np.float32), 2, 0, out[0], device="simulator")
    assert "unset" not in str(raised.value)


def unchecked(launch):
    return tw.kernel(launch.definition.function, checked=False)[launch.groups, launch.threads]


@pytest.mark.parametrize("language", ["cuda", "metal", "wgsl"])
def test_an_export_has_guards_unless_they_are_declined(language):
    launch, out = tw.kernel(number_the_threads)[1, (8, 12)], np.zeros((3, 4), np.int32)
    with_guards, without, unpickled = (
        str(tw.export(each, out, target=language))
        for each in (launch, unchecked(launch), pickle.loads(pickle.dumps(unchecked(launch))))
    )
    assert with_guards.count("if (") == without.count("if (") + 1
    assert unpickled == without


def clamped_and_wrapped(img, out):
    y, x = tw.position()
    height, width = img.shape
    if y < out.shape[0] and 0 < x + 1 <= out.shape[1]:
        total = img[min(max(y - 1, 0), height - 1), (x - 1) % width] + img[-1, 0]
        for column in range(1, width):
            total += img[y if y < height else 0, column - 1]
        out[y, x] = total


def product(a, b, out):
    y, x = tw.position()
    if (
        y < min(a.shape[0], out.shape[0])
        and x < min(b.shape[1], out.shape[1])
        and a.shape[1] == b.shape[0]
    ):
        total = 0.0
        for i in range(a.shape[1]):
            total += a[y, i] * b[i, x]
        out[y, x] = total


@pytest.mark.parametrize("name", ["blur", "matmul", "borders", "product"])
def test_a_kernel_that_keeps_inside_gets_no_guard(rng, name):
    img = np.zeros((9, 9), np.float32)
    own = {
        "borders": (tw.kernel(clamped_and_wrapped)[(2, 2), (8, 8)], (img, img.copy())),
        "product": (tw.kernel(product)[(2, 2), (8, 8)], (img, img.copy(), img.copy())),
    }
    launch, args, *_ = own.get(name) or EXAMPLES[name](rng)
    sources = {str(tw.export(each, *args, target="cuda")) for each in (launch, unchecked(launch))}
    assert len(sources) == 1


def test_guards_compile_for_cuda():
    indices, counts = np.zeros(4, np.int64), np.zeros((3, 3), np.int32)
    plan = tw.kernel(count)[1, 4].plan(H100, indices, counts, np.zeros(4, np.int32))
    source = source_of(plan.kernel, "cuda", H100)
    assert nvrtc.compile_cubin(source.text, "sm_90").startswith(b"\x7fELF")


def test_checked_is_a_bool():
    with pytest.raises(tw.ArgumentTypeError, match="checked is True or False"):
        tw.kernel(checked="no")(gather)
