"""The CPU back end: instruction sets, threads and memory."""

import ctypes
import itertools
import mmap
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewise as tw
from tests.support import reference
from tests.support.compiling import SAMPLES, plan_for
from tests.support.reference import assert_close, random_image
from tilewise.runtime.cpu import llvm, threads
from tilewise.runtime.cpu.device import CPU, CpuDevice


def _assembly(target, name):
    steps = plan_for(target.limits, *SAMPLES[name]).kernels
    return "".join(
        llvm.compile_object(step.source("llvm").text, target, True).decode() for step in steps
    )


@pytest.mark.parametrize("name", [each for each in SAMPLES if each != "matmul"])  # which is BLAS
def test_everything_cross_compiles_for_neon(name):
    assert re.search(r"\.(4s|2d)", _assembly(llvm.NEON, name))


@pytest.mark.parametrize(
    ("machine", "instruction"),
    [
        (llvm.AVX512, r"vfmadd\w+ps\s.*zmm"),
        (llvm.AVX2, r"vfmadd\w+ps\s.*ymm"),
        (llvm.NEON, r"fmla\s.*\.4s"),
    ],
)
def test_a_blur_uses_the_widest_vectors(machine, instruction):
    assert re.search(instruction, _assembly(machine, "gaussian"))


def test_memory_is_the_output_and_a_few_tiles():
    img = np.ones((2000, 3000), np.float32)
    chain = tw.fuse(lambda img: tw.harris(tw.gaussian(img, 2)))
    chain(img[:100])
    tracemalloc.start()
    chain(img)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < img.nbytes * 1.1


@pytest.mark.parametrize("count", [3, 16])
def test_any_number_of_threads(monkeypatch, rng, count):
    monkeypatch.setattr("tilewise.plan.stencil.thread_count", lambda: count)
    img = random_image(rng, (1003 + count, 1501))
    assert_close(tw.harris(img), reference.harris(img))


def test_the_thread_cap(monkeypatch):
    monkeypatch.setenv("TILEWISE_THREADS", "1")
    assert threads.thread_count() == 1
    monkeypatch.setenv("TILEWISE_THREADS", "many")
    with pytest.raises(tw.ArgumentError, match="TILEWISE_THREADS"):
        threads.thread_count()


@pytest.mark.parametrize(("dtype", "step"), [("u1", -3), ("u1", 8), ("f4", -1), ("f8", 2)])
def test_a_view_with_a_short_stride_reads_only_its_own_span(rng, dtype, step):
    """The view ends where its memory does, and the pages on either side cannot be read."""
    page, mprotect = mmap.PAGESIZE, ctypes.CDLL(None).mprotect
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), "u1")
    row = memory[page : 2 * page].view(dtype)
    row[:] = rng.uniform(0, 255, row.size)
    for guard in (0, 2 * page):
        assert mprotect(ctypes.c_void_p(memory.ctypes.data + guard), page, 0) == 0
    for view in (row[::step], row[::-step][::-1]):
        np.testing.assert_array_equal(tw.erode(view, 3), tw.erode(view.copy(), 3))


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [((17, 70), "f8", "HW"), ((33, 150, 3), "u1", "HWC"), ((2, 3, 40, 21), "f2", "NCHW")],
)
def test_a_transposed_view_is_copied_into_rows(rng, shape, dtype, layout):
    img = rng.uniform(0, 255, shape).astype(dtype).swapaxes(layout.index("H"), layout.index("W"))
    assert plan_for(CPU.limits, tw.laplace, (img,), {"layout": layout}).steps[0].name == "transpose"
    np.testing.assert_array_equal(*(tw.laplace(each, layout=layout) for each in (img, img.copy())))


@pytest.mark.parametrize("channels", [2, 5, 17])
def test_views_with_their_axes_in_any_order(rng, channels):
    both = tw.fuse(lambda a, b: (a * b, a + 1), layout="HWC")
    for order in itertools.permutations(range(3)):
        img = rng.random(np.take((17, 33, channels), order), "f4").transpose(np.argsort(order))
        np.testing.assert_array_equal(both(img, img[..., 0]), (img * img[..., :1], img + 1))


def test_a_large_result_takes_the_memory_of_a_dropped_one_only():
    add = tw.fuse(lambda img, amount: img + amount)
    img = np.broadcast_to(np.float32(0), (2048, 4096))
    corner = add(img, 1.0)[:2, :2]
    second = add(img, 2.0)
    address = second.ctypes.data
    del second
    third = add(img, 3.0)
    assert third.ctypes.data == address
    assert third.flags.writeable and third.flags.c_contiguous
    assert (corner == 1).all() and (third == 3).all()


@pytest.fixture(scope="module", params=[llvm.host(), llvm.AVX512, llvm.AVX2], ids=lambda t: t.cpu)
def processor(request):
    """One that this machine can stand in for, or else its own."""
    wanted, host = request.param, llvm.host()
    can_run = (
        wanted.triple == host.triple and wanted.limits.vector_bytes <= host.limits.vector_bytes
    )
    return CpuDevice(wanted if can_run else host)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "f4", "f8"])
def test_work_on_one_byte_is_tabulated(rng, processor, dtype):
    @tw.stencil(mode="constant", cval=7)
    def through(img, table: tw.Table):
        return table[img[0, 1] + 128], table[(img[1, 0] >> 3) - (img[0, 0] >> 2) + 47]

    img, table = rng.integers(-128, 128, (9, 131), "i1"), rng.normal(0, 50, 250).astype(dtype)
    padded = np.pad(img.astype(int), (0, 1), constant_values=7)
    indices = padded[:-1, 1:] + 128, (padded[1:, :-1] >> 3) - (img >> 2) + 47
    for found, index in zip(
        through(img, table, device=processor, dtype=dtype), indices, strict=True
    ):
        np.testing.assert_array_equal(found, table.take(index, mode="clip"))
    assert "tabulated" in plan_for(processor.limits, through, (img, table), {}).kernels[0].key


def test_tabulating_changes_no_bit():
    curve = tw.stencil(lambda signal, power: tw.tanh((signal[0] / 255) ** power))
    levels = np.arange(256)
    assert (curve(levels.astype("u1"), 2.2) == curve(levels.astype("u2"), 2.2)).all()


@tw.fuse
def _narrow_then_wide(img, weights: tw.Const, sigma: tw.Const):
    return tw.gaussian(tw.correlate(img, weights), (0, sigma))


@given(st.data(), st.sampled_from(reference.MODES), st.sampled_from([0, 0, 0.5, 3.5]))
def test_a_narrow_window_reads_long_rows_in_place(data, mode, sigma):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    width = data.draw(st.sampled_from([128, 129, 515, 1366, 2050, 4097, 4111]))
    shape = rng.integers(1, 12), width, *data.draw(st.sampled_from([(), (2,), (3,), (4,)]))
    img = random_image(rng, shape, data.draw(st.sampled_from(["u1", "f2", "f4", "f8"])))
    weights, border = (
        rng.random((rng.integers(1, 4), rng.integers(2, 4))),
        {"mode": mode, "cval": 3},
    )
    exact = reference.correlate(img, weights, **border)
    exact = reference.gaussian(exact, (0, sigma), **border)
    assert_close(_narrow_then_wide(img, weights, sigma, **border), exact)
    windows = [each for _, each in reference.windows(img, weights.shape, **border)]
    window = np.ones(weights.shape, bool)
    window[0, 0] = False
    assert (tw.erode(img, footprint=window, **border) == np.min(windows[1:], 0)).all()
