"""Every lowering for the CPU stays inside its arrays, and each task inside its own elements."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import ndimage

import tilewise as tw
from tests.support.guarded import DEVICES, NATIVE, Trespass
from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.kernel import Buffer, Kernel, Store
from tilewise.lower.builder import task_position
from tilewise.plan.steps import source_of
from tilewise.runtime.device import Dispatch


@pytest.fixture(scope="module", params=DEVICES)
def guarded(request):
    return DEVICES[request.param]


@tw.sweep(first=0, outside=1 << 20)
def cheapest(above, energy):
    return energy[0, 0] + min(above[-1], above[0], above[1])


def cheapest_by_numpy(energy):
    rows = [np.zeros(energy.shape[1], int)]
    for row in energy:
        rows.append(row + ndimage.minimum_filter1d(rows[-1], 3))
    return np.array(rows[1:])


@tw.fuse
def straight_up(img):
    return tw.backtrack(tw.cast(img * 0, np.int8), img)


def turned(tile):
    result = tw.local((5, 21), tile.dtype)
    for y, x in tw.parallel(5, 21):
        result[y, x] = 255 - tile[y + 1, x + 2]
    return result


def tile_maxima(img):
    rows = np.maximum.reduceat(img, range(0, img.shape[0], 8), 0)
    return np.maximum.reduceat(rows, range(0, img.shape[1], 24), 1)


@tw.stencil
def slope(img):
    return img[0, 1] - img[-1, 0]


def slope_by_numpy(img):
    padded = np.pad(img.astype(int), 1, "symmetric")
    return padded[1:-1, 2:] - padded[:-2, 1:-1]


SQUARES = np.arange(256, dtype=np.int32) ** 2
LONG_TABLE = np.arange(255 * 255 + 1, dtype=np.int32)[::-1].copy()
LOWERINGS = {
    "stencil": (slope, slope_by_numpy),
    "stages": (
        tw.fuse(lambda img: tw.erode(tw.dilate(img, 5), 3), mode="wrap"),
        lambda img: ndimage.grey_erosion(
            ndimage.grey_dilation(img, 5, mode="wrap"), 3, mode="wrap"
        ),
    ),
    "tables": (
        tw.fuse(lambda img: tw.lookup(SQUARES, img) + tw.lookup(LONG_TABLE, img * img)),
        lambda img: SQUARES[img] + LONG_TABLE[img.astype(int) ** 2],
    ),
    "reduction of rows": (tw.fuse(lambda img: tw.reduce(img, "max", 1)), lambda img: img.max(1)),
    "reduction of columns": (tw.fuse(lambda img: tw.reduce(img, "sum", 0)), lambda img: img.sum(0)),
    "reduction after a stencil": (
        tw.fuse(lambda img: tw.tile_reduce(slope(img), (8, 24), "max")),
        lambda img: tile_maxima(slope_by_numpy(img)),
    ),
    "scan of rows": (tw.fuse(lambda img: tw.scan(img, axis=1)), lambda img: img.cumsum(1)),
    "scan of columns": (tw.fuse(lambda img: tw.scan(img, axis=0)), lambda img: img.cumsum(0)),
    "integral": (tw.integral, lambda img: img.cumsum(0).cumsum(1)),
    "sweep": (cheapest, cheapest_by_numpy),
    "backtrack": (straight_up, lambda img: np.full((len(img), 1), img[-1].argmin())),
    "iterate": (
        tw.fuse(lambda img: tw.iterate(lambda state: tw.dilate(state, 3), 5, img)),
        lambda img: ndimage.grey_dilation(img, 11),
    ),
    "tile map": (
        tw.fuse(lambda img: tw.map_tiles(turned, img, (5, 21), (1, 2))),
        lambda img: 255 - img,
    ),
    "transpose": (tw.fuse(lambda img: tw.transpose(img)), np.transpose),
}
VIEWS = {
    "whole": lambda shape, dtype: np.empty(shape, dtype),
    "cropped": lambda shape, dtype: np.empty(np.add(shape, 3), dtype)[*map(slice, shape)],
    "every other": lambda shape, dtype: np.empty((*shape, 2), dtype)[..., 0],
    "reversed": lambda shape, dtype: np.flip(np.empty(shape, dtype)),
    "transposed": lambda shape, dtype: np.empty(shape, dtype, "F"),
}


def laid_out(device, contents, view):
    array = VIEWS[view](contents.shape, contents.dtype)
    array[...] = contents
    return device.holding(array)


def check(device, function, by_numpy, img, source="whole", result="cropped"):
    expected = by_numpy(img)
    expected = expected if expected.dtype == np.uint8 else expected.astype(np.int32)
    out = laid_out(device, np.zeros_like(expected), result)
    function(laid_out(device, img, source), out=out)
    assert_array_equal(out, expected)


@pytest.mark.parametrize("name", LOWERINGS)
def test_each_lowering(guarded, rng, name):
    for shape in ((3, 5), (131, 1043)):
        check(guarded, *LOWERINGS[name], rng.integers(0, 256, shape, np.uint8))


@given(
    st.sampled_from([*LOWERINGS]),
    st.tuples(st.sampled_from([1, 2, 9, 67, 259]), st.sampled_from([1, 7, 17, 65, 129, 2051])),
    *[st.sampled_from([*VIEWS])] * 2,
)
def test_any_size_and_strides(guarded, name, shape, source, result):
    img = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    check(guarded, *LOWERINGS[name], img, source, result)


def test_a_transposed_image_on_its_way_into_rows(guarded, rng):
    check(guarded, *LOWERINGS["stencil"], rng.integers(0, 256, (131, 150), np.uint8), "transposed")


def test_a_large_median_whose_last_tiles_overhang(guarded, rng):
    img = rng.integers(0, 256, (40, 75), np.uint8)
    assert_array_equal(tw.median(img, 15, device=guarded), ndimage.median_filter(img, 15))


@tw.stencil
def brightest(frame, peaks: tw.State):
    for channel in range(3):
        if frame[0, 0][channel] > 100:
            peaks[channel] = max(peaks[channel], frame[0, 0][channel])
    return peaks.copy()


@pytest.mark.parametrize(("shape", "result"), [((3, 5), "every other"), ((17, 4113), "cropped")])
def test_state(guarded, rng, shape, result):
    frames = rng.integers(0, 256, (2, *shape, 3), np.uint8)
    peaks = tw.state(frames[0], 3, np.uint8, device=guarded)
    out = laid_out(guarded, frames[0], result)
    for frame in frames:
        brightest(frame, peaks, out=out)
    assert_array_equal(out, np.where(frames > 100, frames, 0).max(0))


def test_state_that_pixels_index_with_anything(guarded):
    @tw.stencil
    def tally(signal, counts: tw.State):
        counts[signal[0]] += 1

    indices = np.resize(np.array([-(1 << 31), -4, -1, 1, 3, (1 << 31) - 1], np.int32), 70)
    counts = tw.state(indices, 3, np.int32, device=guarded)
    tally(indices, counts)
    assert_array_equal(counts, np.arange(3)[:, None] == np.resize([0, 0, 2, 1, 2, 2], 70))


def run_four_tasks(statement, step=1):
    """`statement` is a function of an array of four elements, and of the task's number."""
    values = Buffer("values", I32, "device", writable=True)
    kernel = Kernel("faulty", (values,), (), (1, 1, 1), [statement(values, task_position(I32)[0])])
    program = NATIVE.load(
        "", "faulty_kernel", lambda: source_of(kernel, "simulator", NATIVE.limits)
    )
    array = NATIVE.holding(np.zeros(4 * step, np.int32)[::step])
    program.bind(Dispatch(kernel.parameters, (), (4, 1, 1), 1))(0, [array.memory.address])


def writes_back(values, task):
    pair = build.minimum(task, 2)
    return Store(values, pair, kernel.load(values, pair, 2))


@pytest.mark.parametrize(
    ("statement", "step", "words"),
    [
        (writes_back, 1, "another task touches"),
        (lambda values, task: Store(values, build.const(1), task), 1, "the tasks' order"),
        (lambda values, task: Store(values, task, kernel.load(values, task)), 2, "in a gap"),
    ],
)
def test_the_guard_sees_a_task_trespass(statement, step, words):
    with pytest.raises(Trespass, match=words):
        run_four_tasks(statement, step)


@pytest.mark.parametrize("offset", [-1, 1])
def test_the_guard_stops_a_read_past_either_end(offset):
    code = f"""
import resource
from tests.runtime.test_memory_safety import *
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
run_four_tasks(lambda a, task: Store(a, task, kernel.load(a, build.add(task, {offset}))))
"""
    ended = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], timeout=99)
    assert -ended.returncode in (signal.SIGSEGV, signal.SIGBUS)
