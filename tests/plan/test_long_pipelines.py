"""The work that a plan does, and the code that it compiles, grow no faster than the function."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from tests.support.compiling import plan_for
from tests.support.reference import assert_close, random_image
from tilewise.codegen import clike
from tilewise.ir.traverse import walk
from tilewise.lower import pointwise
from tilewise.plan.buffers import lay_out
from tilewise.plan.stencil import StencilLaunch
from tilewise.targets.limits import APPLE, AVX2

FRAME = np.zeros((1080, 1920), "f4")


@tw.stencil
def cross(img):
    return (img[-1, 0] + img[1, 0] + img[0, -1] + img[0, 1]) * 0.25


def deconvolved(y, rounds):
    x = y
    for _ in range(rounds):
        x = x * tw.gaussian(y / (tw.gaussian(x, 1) + 1e-6), 1)
    return x


def ladder(img, rounds):
    a, b = img, img * 2
    for _ in range(rounds):
        a, b = cross(a) * 0.5 + b * 0.5, cross(b) * 0.5 + a * 0.25
    return a + b


def diamonds(img, rounds):
    for _ in range(rounds):
        img = tw.box(img, 3) * 0.5 + cross(img) * 0.5
    return img


def skips(img, rounds):
    """The running total is no stage, and every stage is computed from it."""
    for _ in range(rounds):
        img = img * 0.5 + cross(img * 0.5)
    return img


def summed(img, rounds):
    total = img
    for _ in range(rounds):
        img = cross(img)
        total = total + img
    return total


def normalised(img, rounds):
    for _ in range(rounds):
        img = cross(img)
        img = img / img.max()
    return img


def scanned(img, rounds):
    for _ in range(rounds):
        img = img * 0.5 + tw.scan(img * 0.5, "max", 1)
    return img


SHAPES = [deconvolved, ladder, diamonds, skips, summed, normalised, scanned]


def work_in(plan):
    """The nodes that its stencils compute, and the arrays that all its launches take."""
    groups = [step.group for step in plan.kernels if isinstance(step, StencilLaunch)]
    nodes = sum(len(walk(phase.values)) for group in groups for phase in group.phases)
    return nodes, sum(len(step.dispatch.arrays) for step in plan.kernels)


@pytest.mark.parametrize("limits", [AVX2, APPLE], ids=["cpu", "gpu"])
@pytest.mark.parametrize("shape", SHAPES)
def test_twice_the_rounds_are_twice_the_work(shape, limits):
    rounds = 16 if shape is deconvolved else 64
    short, long = (plan_for(limits, tw.fuse(shape), (FRAME, n), {}) for n in (rounds, 2 * rounds))
    (nodes, arrays), (more_nodes, more_arrays) = work_in(short), work_in(long)
    assert more_nodes <= 2.2 * nodes
    assert more_arrays <= 2.2 * arrays + 4
    assert len({step.identity for step in long.kernels}) <= 12
    assert lay_out(long)[1] <= 6.1 * FRAME.nbytes


@pytest.mark.parametrize("shape", [deconvolved, ladder, skips, normalised, scanned])
def test_fused_equals_apart(device, rng, shape):
    img, rounds = random_image(rng, (21, 70)) + 1, 10 if shape is deconvolved else 36
    assert_close(tw.fuse(shape)(img, rounds, device=device), shape(img, rounds))


def test_a_stage_that_two_kernels_need_is_computed_by_one():
    plan = plan_for(AVX2, tw.fuse(deconvolved), (FRAME, 20), {})
    groups = [step.group for step in plan.kernels]
    divisions = [e for g in groups for p in g.phases for e in walk(p.values) if e.op == "div"]
    assert len(groups) > 1
    assert len(divisions) == 20


@pytest.mark.parametrize(("shape", "rounds"), [(summed, 1000), (normalised, 150)])
def test_a_very_long_chain_is_planned_without_recursion(shape, rounds):
    plan = plan_for(AVX2, tw.fuse(shape), (FRAME, rounds), {})
    assert len(plan.kernels) <= 3 * rounds
    assert len({step.identity for step in plan.kernels}) <= 12


@tw.fuse
def spectrum(cube):
    return (cube * cube[..., :1]).sum(axis=(0, 1))


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(name) or function(*args))
    return calls


def test_an_export_looks_through_a_kernel_once_for_all_its_barriers(monkeypatch):
    calls = counted(monkeypatch, clike, "orders_device_memory")
    exported = tw.export(spectrum, np.zeros((8, 8, 256), "f4"), target="metal", layout="HWC")
    assert str(exported).count("threadgroup_barrier(") > len(exported.kernels)
    assert len(calls) == len(exported.kernels)


def test_interleaved_channels_are_taken_apart_once_for_them_all(monkeypatch):
    calls, counts = counted(monkeypatch, pointwise, "deinterleave"), []
    for channels in (16, 64):
        cube = np.zeros((8, 512, channels), "f4")
        plan_for(AVX2, spectrum, (cube,), {"layout": "HWC"}).kernels[0].lower()
        counts.append(len(calls))
    assert 0 < counts[1] <= 2 * counts[0]


@pytest.mark.parametrize(("channels", "dtype"), [(11, "u1"), (22, "f4")])
@pytest.mark.parametrize("width", [3, 150])
def test_awkward_numbers_of_channels(device, rng, channels, dtype, width):
    cube = rng.integers(0, 9, (2, width, channels)).astype(dtype)
    turned = tw.stencil(lambda img: img[0, 0][::-1])
    assert_array_equal(turned(cube, layout="HWC", device=device), cube[..., ::-1])


def test_cheap_work_that_a_few_reductions_share_is_not_stored():
    @tw.fuse
    def standardised(img):
        edges = tw.sobel(img)
        return (edges - edges.mean()) / edges.std()

    assert max(plan_for(APPLE, standardised, (FRAME,), {}).temporaries.values()) < FRAME.size


def test_scatters_share_the_blur_that_feeds_them(device):
    @tw.fuse
    def counted_twice(img):
        smooth = tw.gaussian(img, 2.0)
        coarse = tw.scatter(1, (smooth * 4).astype(np.int32), 4)
        return tw.scatter(smooth > 0.5, (smooth * coarse.max()).astype(np.int32) % 8, 8)

    img = np.random.default_rng(0).random((40, 50), np.float32)
    smooth = tw.gaussian(img, 2.0, device=device)
    most = np.float32(np.bincount((smooth * 4).astype(int).ravel()).max())
    expected = np.bincount((smooth * most).astype(int)[smooth > 0.5] % 8, minlength=8)
    np.testing.assert_array_equal(counted_twice(img, device=device), expected)
    assert str(tw.explain(counted_twice, img)).count("8 up, 8 down") == 1
