"""No kernel takes more arrays or parameters than its device allows, if splitting can avoid it."""

import dataclasses
import functools
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

import tilewise as tw
from tests.support import hosts
from tests.support.compiling import plan_for
from tilewise.runtime.simulator.device import Simulator
from tilewise.targets.abi import packing
from tilewise.targets.limits import APPLE, BASELINE, H100

MANY = 34
RNG = np.random.default_rng(0)
IMAGES = tuple(RNG.integers(0, 9, (MANY, 5, 12)).astype("f4"))
SMALL_TABLES = tuple(RNG.integers(0, 9, (MANY, 256)).astype("f4"))
LARGE_TABLES = tuple(RNG.integers(0, 9, (MANY, 300)).astype("f4"))
OLD_CUDA = dataclasses.replace(H100, parameter_bytes=4096)
TIGHT = dataclasses.replace(H100, bindings=8, parameter_bytes=4096)

right = tw.stencil(lambda img: img[0, 1], mode="wrap")


def rolled(img):
    return np.roll(img, -1, 1)


def weighted(images):
    return sum([(place % 3 + 1) * each for place, each in enumerate(images)])


@tw.fuse
def least_of_boxes(img):
    return functools.reduce(tw.minimum, [tw.box(abs(img - k) * 25, 5) for k in range(MANY)])


@tw.stencil(mode="wrap")
def neighbours(*images):
    return weighted([each[0, 1] for each in images])


@tw.stencil
def looked_up(img, *tables: tw.Table):
    return weighted([table[int(img[0, 0])] for table in tables])


@tw.fuse
def every_step(img):
    steps = [img]
    for _ in range(MANY):
        steps += [right(steps[-1]) + 1]
    return tuple(steps[1:])


@tw.fuse
def mixed(*images):
    total = weighted(images)
    return [each - total for each in images]


@tw.sweep
def downwards(above, *images):
    return above[0] + weighted([each[0, 0] for each in images])


@tw.stencil
def remembering(total: tw.State, *images):
    total[0] = weighted([each[0, 0] for each in images])
    return total[0]


def fused(function):
    return tw.fuse(lambda *images: function(images))


TOTAL, FIRST = weighted(IMAGES), IMAGES[0]
CASES = {
    "stages": (
        least_of_boxes,
        [FIRST],
        np.min([ndimage.correlate(abs(FIRST - k), np.ones((5, 5))) for k in range(MANY)], 0),
    ),
    "inputs": (neighbours, IMAGES, rolled(TOTAL)),
    "inputs of a stage": (fused(lambda xs: right(weighted(xs))), IMAGES, rolled(TOTAL)),
    "sorted inputs": (
        tw.stencil(lambda *xs: sorted([x[0, 0] for x in xs])[4]),
        IMAGES[:10],
        np.sort(IMAGES[:10], 0)[4],
    ),
    "channels": (tw.fuse(lambda *xs: list(xs)), IMAGES, np.stack(IMAGES, -1)),
    "mixed channels": (
        mixed,
        IMAGES[:9],
        np.stack(IMAGES[:9], -1) - weighted(IMAGES[:9])[..., None],
    ),
    "outputs": (every_step, [FIRST], tuple(np.roll(FIRST, -k, 1) + k for k in range(1, MANY + 1))),
    "small tables": (looked_up, [FIRST, *SMALL_TABLES], weighted(SMALL_TABLES)[FIRST.astype(int)]),
    "large tables": (looked_up, [FIRST, *LARGE_TABLES], weighted(LARGE_TABLES)[FIRST.astype(int)]),
    "before a scan": (fused(lambda xs: tw.scan(weighted(xs), "sum", 1)), IMAGES, TOTAL.cumsum(1)),
    "after a scan": (
        fused(lambda xs: weighted([tw.scan(xs[0], "sum", 1), *xs[1:]])),
        IMAGES,
        TOTAL - FIRST + FIRST.cumsum(1),
    ),
    "round an integral": (
        fused(lambda xs: tw.integral(weighted(xs[:5]), dtype="f4") + weighted(xs[5:10])),
        IMAGES[:10],
        weighted(IMAGES[:5]).cumsum(0).cumsum(1) + weighted(IMAGES[5:10]),
    ),
    "before a reduction": (fused(lambda xs: weighted(xs).max(axis=1)), IMAGES, TOTAL.max(1)),
    "after reductions": (
        fused(lambda xs: xs[0] + weighted([x.max() for x in xs[:10]])),
        IMAGES[:10],
        FIRST + weighted([each.max() for each in IMAGES[:10]]),
    ),
    "beside a reduction": (
        tw.fuse(lambda x: (*every_step(x), tw.tile_reduce(x, (5, 4), "max"))),
        [FIRST],
        (
            *(np.roll(FIRST, -k, 1) + k for k in range(1, MANY + 1)),
            FIRST.reshape(1, 5, 3, 4).max((1, 3)),
        ),
    ),
    "round a product": (
        fused(lambda xs: (sum(xs[:6]) @ tw.transpose(sum(xs[6:12]))) + tw.crop(xs[0], (5, 5))),
        IMAGES[:12],
        sum(IMAGES[:6]) @ sum(IMAGES[6:12]).T + FIRST[:, :5],
    ),
    "in a sweep": (fused(lambda xs: downwards(*xs, first=0)), IMAGES, TOTAL.cumsum(0)),
    "in an iteration": (
        fused(lambda xs: tw.iterate(lambda x: right(x) + weighted(xs), 2, xs[0])),
        IMAGES,
        rolled(rolled(FIRST) + TOTAL) + TOTAL,
    ),
}


def assert_results(results, expected):
    if not isinstance(expected, tuple):
        results, expected = [results], [expected]
    for result, exact in zip(results, expected, strict=True):
        assert_array_equal(result, exact)


@pytest.mark.parametrize("name", CASES)
def test_plans_keep_within_the_limits(name):
    function, args, _ = CASES[name]
    for limits in (APPLE, OLD_CUDA):
        for step in plan_for(limits, function, args, {}).kernels:
            assert len(step.dispatch.arrays) <= limits.bindings
            assert struct.calcsize(packing(step.dispatch.parameters)[0]) <= limits.parameter_bytes


@pytest.mark.parametrize("name", CASES)
def test_split_kernels_give_the_same_results(name):
    function, args, expected = CASES[name]
    assert_results(function(*args, device=Simulator(TIGHT)), expected)
    steps = plan_for(TIGHT, function, args, {}).kernels
    assert max(len(step.dispatch.arrays) for step in steps) <= TIGHT.bindings


@pytest.mark.parametrize("name", ["stages", "inputs", "small tables", "after a scan"])
def test_on_each_device(device, name):
    function, args, expected = CASES[name]
    assert_results(function(*args, device=device), expected)


def test_the_inputs_of_a_stencil_with_state():
    device = Simulator(TIGHT)
    state = tw.state(FIRST, (1,), device=device)
    assert_array_equal(remembering(state, *IMAGES, device=device), TOTAL)
    steps = plan_for(TIGHT, remembering, (state, *IMAGES), {}).kernels
    assert max(len(step.dispatch.arrays) for step in steps) <= TIGHT.bindings


def test_a_kernel_that_just_fits_is_not_split():
    assert len(plan_for(APPLE, neighbours, IMAGES[:29], {}).steps) == 1
    assert len(plan_for(APPLE, neighbours, IMAGES[:30], {}).steps) == 2


def test_a_running_minimum_keeps_few_arrays():
    plan = plan_for(APPLE, least_of_boxes, [FIRST], {})
    assert len(plan.steps) <= MANY // 2
    assert max(len(step.dispatch.arrays) for step in plan.steps) <= 5


@pytest.mark.parametrize("name", ["inputs", "channels", "small tables", "round a product"])
def test_exports_keep_within_the_limits(name):
    function, args, _ = CASES[name]
    exported = tw.export(function, *args, target="wgsl")
    assert max(len(each.arguments) for each in exported.kernels) <= BASELINE.bindings


def test_a_split_export_runs():
    exported = tw.export(looked_up, FIRST, *SMALL_TABLES, target="metal")
    names = [each.name for each in exported.buffers if each.role == "input"]
    tables = {name: SMALL_TABLES[int(name.removeprefix("tables_"))] for name in names[1:]}
    results = hosts.run_metal(exported, {"img": FIRST, **tables})
    assert_array_equal(results["result"], CASES["small tables"][2])


def test_an_export_writes_few_textures_at_once():
    five = tw.fuse(lambda img: tuple([img + k for k in range(5)]))
    exported = tw.export(five, FIRST, target="wgsl", textures=True)
    assert sorted(len(each.arguments) for each in exported.kernels) == [2, 5]
