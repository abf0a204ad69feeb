"""`tw.check` finds each planted fault, and raises no alarm about correct code."""

import dataclasses
import linecache

import numpy as np
import pytest

import tilewise as tw
from tests.support.compiling import SAMPLES
from tests.support.kernel_examples import EXAMPLES
from tests.support.reference import assert_close, random_image
from tilewise.dtypes import F32, I32, U8, U32
from tilewise.ir import build
from tilewise.ir.expr import node
from tilewise.ir.kernel import Assign, Barrier, Break, Buffer, If, Kernel, Let, Store, load
from tilewise.ir.statements import map_statements
from tilewise.lower.gpu.tiling import FIRST_GROUP
from tilewise.plan import steps
from tilewise.runtime.array import Array
from tilewise.runtime.device import Dispatch
from tilewise.runtime.simulator.device import SIMULATOR, inspecting
from tilewise.targets.limits import H100
from tilewise.targets.verify import InvalidKernel, verify


def missing_barrier(img, out):
    (y, x), (ty, tx) = tw.position(), tw.thread_position()
    tile = tw.threadgroup((4, 8))
    tile[ty, tx] = img[y, x]  # here
    out[y, x] = tile[3 - ty, tx]  # here


def missing_barrier_in_a_loop(img, out):
    (y, x), (ty, tx) = tw.position(), tw.thread_position()
    tile = tw.threadgroup((4, 8))
    for step in range(3):
        tile[ty, tx] = img[y, x] + step  # here
        tw.barrier()
        out[y, x] += tile[3 - ty, tx]  # here


def short_halo(img, out):
    tile, (ty, tx) = tw.load_tile(img, halo=(1, 0)), tw.thread_position()
    out[tw.position()] = tile[ty, tx] + tile[ty, tx + 1]  # here


def halo_never_loaded(img, out):
    (y, x), (ty, tx) = tw.position(), tw.thread_position()
    tile = tw.threadgroup((4, 9))
    tile[ty, tx] = img[y, x]
    tw.barrier()
    right = tile[ty, tx + 1]  # here
    out[y, x] = right * 2  # here


def swapped_indices(img, out):
    tile, (ty, tx) = tw.load_tile(img), tw.thread_position()
    out[tw.position()] = tile[tx, ty]  # here


def negative_index(img, out):
    y, x = tw.position()
    out[y, x] = img[y, x - 1]  # here


def early_return(img, out):
    y, x = tw.position()
    if x >= 13:
        return
    tw.barrier()  # here
    out[y, x] = img[y, x]


def barrier_on_both_sides(img, out):
    if tw.thread_index() < 5:
        tw.barrier()  # here
    else:
        tw.barrier()  # here


def unset_atomic(img, out):
    count = tw.threadgroup(1, np.int32)
    tw.atomic_add(count, 0, 1)  # here
    tw.barrier()
    out[tw.position()] = count[0]


def atomic_read_too_soon(img, out):
    count = tw.threadgroup(1, np.int32)
    if tw.thread_index() == 0:
        count[0] = 0
    tw.barrier()
    tw.atomic_add(count, 0, 1)  # here
    out[tw.position()] = count[0]  # here


def unset_decides(img, out):
    own = tw.local(2)
    own[0] = 1
    value = own[tw.thread_index() % 2]  # here
    while value > 0:  # here
        value -= 1
        out[tw.position()] = value


def unset_passed_on(img, out):
    first, second, t = tw.threadgroup(32), tw.threadgroup(32), tw.thread_index()
    second[t] = first[t] + 1  # here
    tw.barrier()
    out[tw.position()] = tw.simd_sum(second[31 - t])  # here


def groups_share_an_output(img, out):
    out[tw.thread_position()] = img[tw.position()]  # here


def barrier_between_groups(img, out):
    y, x = tw.position()
    out[y, x] = 1  # here
    tw.barrier()
    img[y, x] = out[y, 15 - x]  # here


def lanes_missing(img, out):
    if tw.thread_index() % 2:
        out[tw.position()] = tw.simd_sum(1)  # here


FAULTS = {
    missing_barrier: ("race", r"thread \(0, 0\) of group \(0, 0\) writes|tile\[3, 0\]"),
    missing_barrier_in_a_loop: ("race", "no barrier between"),
    short_halo: ("out of range", r"thread \(0, 7\) .* index 8 on axis 1 of tile, which is 8 long"),
    halo_never_loaded: ("unset read", r"tile\[0, 8\] .* thread \(0, 7\) .* reaches out"),
    swapped_indices: ("out of range", r"thread \(0, 4\) .* index 4 on axis 0"),
    negative_index: ("out of range", "index -1 on axis 1 of img"),
    early_return: ("divergent barrier", r"\(0, 0\) of group \(0, 1\) waits .* thread \(0, 5\)"),
    barrier_on_both_sides: ("divergent barrier", "same barrier"),
    unset_atomic: ("unset read", r"count\[0\] .* atomically"),
    atomic_read_too_soon: ("race", r"reads count\[0\] .* atomically updates"),
    unset_decides: ("unset read", r"own\[1\] .* decides"),
    unset_passed_on: ("unset read", r"first\[\d+\] .* reaches out"),
    groups_share_an_output: ("race", "threadgroups run in no order"),
    barrier_between_groups: ("race", "threadgroups run in no order"),
    lanes_missing: ("divergent SIMD operation", "every lane"),
}


def marked_lines(function):
    code = function.__code__
    last = max(number for *_, number in code.co_lines() if number)
    numbers = range(code.co_firstlineno, last + 1)
    return {n for n in numbers if "# here" in linecache.getline(code.co_filename, n)}


@pytest.mark.parametrize("function", FAULTS)
def test_a_planted_fault_is_found_at_its_line(function):
    kind, pattern = FAULTS[function]
    launch, out = tw.kernel(function)[(2, 2), (4, 8)], np.zeros((8, 16), "f4")
    report = tw.check(launch, np.ones((8, 16), "f4"), out.copy())
    assert not report
    assert {each.kind for each in report.faults} == {kind}
    assert {line.number for f in report.faults for line in f.lines} == marked_lines(function)
    assert "# here" in str(report)
    assert all(each.threads for each in report.faults)
    with pytest.raises(tw.KernelError, match=pattern):
        launch(np.ones((8, 16), "f4"), out, device="cpu")
    assert not out.any()


def test_a_race_is_found_across_batches_and_in_a_long_loop():
    @tw.kernel
    def far_apart(out):
        out[tw.position() % len(out)] = 1

    @tw.kernel
    def long_after(out, times):
        shared, t = tw.threadgroup(2), tw.thread_position()
        shared[t] = 0
        tw.barrier()
        for step in range(times):
            out[t] += shared[t if step else 0]
        shared[t] = 1

    (race,) = tw.check(far_apart[200, 256], np.zeros(199 * 256)).faults
    assert sorted(each.group for each in race.threads) == [(0,), (199,)]
    assert {each.kind for each in tw.check(long_after[1, 2], np.zeros(2), 600).faults} == {"race"}


def test_what_only_looks_wrong_raises_no_alarm():
    @tw.kernel
    def careful(out):
        shared, t = tw.threadgroup(33), tw.thread_position()
        shared[t] = t
        if tw.group_position() % 2:
            tw.barrier()
            out[tw.position()] = tw.where(t < 31, shared[t + 1], 32)
        else:
            out[tw.position()] = shared[t] + 1
            tw.barrier()
        for _ in range(tw.group_position()):
            tw.barrier()
            shared[31 - t] = 0

    out = np.zeros(128, "f4")
    assert tw.check(careful[4, 32], out)
    np.testing.assert_array_equal(out, np.arange(128) % 32 + 1)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_raise_no_alarm(rng, name):
    launch, args, *_ = EXAMPLES[name](rng)
    report = tw.check(launch, *args)
    assert (report.faults, report.launches) == ((), 1)


@pytest.mark.parametrize(("pitch", "ways"), [(32, 32), (34, 2), (33, None)])
def test_bank_conflicts_are_counted_and_are_no_fault(pitch, ways):
    @tw.kernel
    def transpose(img):
        tile, (y, x) = tw.threadgroup((32, pitch)), tw.thread_position()
        tile[y, x] = img[y, x]
        tw.barrier()
        img[y, x] = tile[x, y] + tile[0, 0]  # here

    report = tw.check(transpose[(1, 1), (32, 32)], np.zeros((32, 32), "f4"))
    assert report.ok
    found = [(each.message.split("-")[0], each.lines[0].number) for each in report.bank_conflicts]
    assert found == ([(str(ways), *marked_lines(transpose.__wrapped__))] if ways else [])


def _small(rng, argument):
    """Like a sample's image, but with data, and a few tiles at most."""
    if not isinstance(argument, np.ndarray) or argument.size < 300 or argument.any():
        return argument
    shape = [min(extent, most) for extent, most in zip(argument.shape, (21, 139, 9), strict=False)]
    return random_image(rng, shape, argument.dtype)


# The arguments of the two left out cannot be cut down alike, and their own tests check them.
@pytest.mark.parametrize("name", [each for each in SAMPLES if each not in ("state", "matmul")])
def test_generated_code_has_no_fault_and_agrees_with_the_cpu(rng, name):
    function, args, options = SAMPLES[name]
    args = [_small(rng, each) for each in args]
    report = tw.check(function, *args, **options)
    assert report.ok, report
    assert report.launches
    expected = function(*args, **options, device="cpu")
    several = isinstance(expected, tuple)
    for result, exact in (
        zip(report.result, expected, strict=True) if several else [(report.result, expected)]
    ):
        (assert_close if result.dtype.kind == "f" else np.testing.assert_array_equal)(result, exact)


def test_a_fault_in_generated_code_is_found(rng, monkeypatch):
    def without_barriers(*fields):
        kernel = Kernel(*fields)
        body = map_statements(kernel.body, lambda each: [] if isinstance(each, Barrier) else [each])
        return dataclasses.replace(kernel, body=body)

    monkeypatch.setattr(steps, "Kernel", without_barriers)
    monkeypatch.setattr(steps, "_programs", {})
    shifted = tw.stencil(lambda img: img[-2, 0] + img[2, 1])
    report = tw.check(shifted, random_image(rng, (40, 70)), schedule="staged")
    assert {each.kind for each in report.faults} == {"race"}
    assert "tw.stencil(lambda img" in str(report)


def test_what_cannot_be_checked_is_refused():
    kernel = tw.kernel(negative_index)
    with pytest.raises(tw.ArgumentTypeError, match=r"negative_index\[groups, threads\]"):
        tw.check(kernel, np.zeros(1))
    with pytest.raises(tw.ArgumentTypeError, match="takes kernel"):
        tw.check(negative_index, np.zeros(1))
    with pytest.raises(tw.ArgumentError, match="power of two"):
        tw.check(kernel[1, 1], np.zeros(1), simd_width=24)


BYTES, WORDS = Buffer("bytes", U8, "device"), Buffer("words", U32, "device", writable=True)
ZERO = build.const(0)


def _kernel(*body):
    return Kernel("probe", (BYTES, WORDS, *FIRST_GROUP), (), (1, 1, 1), list(body))


@pytest.mark.parametrize(
    ("index", "byte", "kinds"),
    [(4, 1, []), (4, 2, ["unset read"]), (2, 0, ["misaligned access"]), (8, 0, ["out of range"])],
)
def test_a_word_may_overhang_an_array_if_those_bytes_go_unused(index, byte, kinds):
    word = load(BYTES, build.const(index), 1, dtype=U32)
    kernel = _kernel(Store(WORDS, ZERO, build.cast(node("unpack", U8, (word,), (U8, byte)), U32)))
    arrays = [Array.from_host(SIMULATOR, np.ones(6, dtype)) for dtype in ("u1", "u4")]
    program = SIMULATOR.load("", "", lambda: steps.source_of(kernel, "simulator", H100))
    with inspecting() as inspection:
        launch = program.bind(Dispatch(kernel.parameters, (), (1, 1, 1), 1))
        launch(0, [each.memory.address for each in arrays])
    assert [each.kind for each in inspection.findings] == kinds


_COUNT = build.variable("count", I32)
MALFORMED = {
    "outside its scope": [
        If(build.TRUE, [Let(_COUNT, ZERO)]),
        Let(build.variable("n", I32), _COUNT),
    ],
    "no mutable variable": [Let(_COUNT, ZERO), Assign(_COUNT, ZERO)],
    "declared twice": [Let(_COUNT, ZERO), Let(_COUNT, ZERO)],
    "types disagree": [Let(_COUNT, node("add", I32, (ZERO, build.const(0, F32))))],
    "read-only": [Store(BYTES, ZERO, build.const(0, U8))],
    "no loop": [Break()],
}


@pytest.mark.parametrize("complaint", MALFORMED)
def test_the_verifier_refuses_malformed_kernels(complaint):
    with pytest.raises(InvalidKernel, match=complaint):
        verify(_kernel(*MALFORMED[complaint]), H100)
