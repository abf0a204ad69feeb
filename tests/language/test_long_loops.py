"""Loops that never end, or not soon: Ctrl-C stops them on the CPU, and limits are errors."""

import dataclasses
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewise as tw
from tests.call.test_stress import ctrl_c, posix  # noqa: F401
from tests.support import installed
from tests.support.compiling import plan_for
from tilewise.language.core import limits
from tilewise.language.python import loop_carried
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.cuda import nvrtc
from tilewise.runtime.devices import find_device
from tilewise.targets.abi import SHOULD_STOP
from tilewise.targets.limits import H100

# ruff: noqa: F811
ENDLESS = 2001
"""No float32 has a square within 1e-6 of this."""


def root(value):
    guess = value + 1
    while abs(guess * guess - value) > 1e-6:
        guess = (guess + value / guess) / 2
    return guess


@tw.stencil
def roots(img):
    return root(img[0, 0])


@tw.sweep
def swept(above, img):
    return root(img[0, 0] + 0 * above[0])


@tw.stencil
def remembered(img, last: tw.State):
    last[()] = root(img[0, 0])
    return last[()]


def tile_of_roots(tile):
    result = tw.local(tile.shape)
    for y, x in tw.parallel(*tile.shape):
        result[y, x] = root(tile[y, x])
    return result


def slow_maximum(a, b):
    return max(a, b) + 0 * root(max(a, b))


VARIANTS = {
    "stencil": roots,
    "sweep": swept,
    "iterate": lambda img: tw.iterate(lambda _, fixed: roots(fixed) + 0 * _, 3, img, img),
    "state": lambda img: remembered(img, tw.state(img)),
    "tile map": lambda img: tw.map_tiles(tile_of_roots, img, 16),
    "reduction": lambda img: tw.reduce(img, slow_maximum, axis=1, identity=1) ** 0.5,
    "scan": lambda img: tw.scan(img, slow_maximum, axis=1, identity=1) ** 0.5,
}


@pytest.fixture(params=[1, 3], ids=["alone", "helped"])
def fours(request, monkeypatch):
    """An image large enough for that many threads. Plans are kept by shape, so each has its own."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(request.param), raising=False)
    return np.full((9, 40) if request.param == 1 else (601, 1003), 4, np.float32)


@posix
@pytest.mark.parametrize("variant", VARIANTS)
def test_ctrl_c_stops_a_while_that_never_ends(ctrl_c, fours, variant):
    assert_allclose(VARIANTS[variant](fours), 2, atol=1e-6)
    # With helpers, any thread may meet the last pixel, and every thread meets the last column.
    for stuck in (np.s_[-1, -1], np.s_[:, -1]):
        img = fours.copy()
        img[stuck] = ENDLESS
        ctrl_c(0.05)
        with pytest.raises(KeyboardInterrupt):
            VARIANTS[variant](img)
        assert_allclose(VARIANTS[variant](fours), 2, atol=1e-6)


@posix
def test_ctrl_c_stops_a_helper_that_the_caller_is_waiting_for(ctrl_c, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3), raising=False)
    img, out = np.full((2, 900, 1001), 4, np.float32)
    roots(img, out=out)
    for row in range(100, 900, 200):  # whichever strips the caller takes
        stuck = img.copy()
        stuck[row, 0] = ENDLESS
        ctrl_c(0.05)
        with pytest.raises(KeyboardInterrupt):
            roots(stuck, out=out)
    assert_allclose(roots(img), 2, atol=1e-6)


@tw.stencil
def nested(img, count):
    value = img[0, 0]
    for _ in range(count):
        for _ in range(count):
            for _ in range(count):
                value = value * 0.5 + 1
    return value


@posix
@pytest.mark.parametrize("count", [30_000, 2_000_000_000])
def test_ctrl_c_stops_a_for_of_billions_of_iterations(ctrl_c, fours, count):
    nested(fours, -count)
    ctrl_c(0.05)
    with pytest.raises(KeyboardInterrupt):
        nested(fours, count)
    assert (nested(fours, 1) == 3).all()


@posix
def test_a_handler_of_the_users_runs_midway_and_may_make_calls(ctrl_c, fours):
    seen, img = [], fours.copy()
    img[-1, -1] = ENDLESS

    def handler(*_):
        seen.append(roots(fours).max())
        if len(seen) == 3:
            raise TimeoutError("enough")
        ctrl_c(0.01)

    roots(fours)
    signal.signal(signal.SIGINT, handler)
    ctrl_c(0.05)
    with pytest.raises(TimeoutError, match="enough"):
        roots(img)
    assert_allclose(seen, [2] * 3, atol=1e-6)
    assert signal.getsignal(signal.SIGINT) is handler


@tw.stencil
def counted(img, count):
    value = img[0, 0]
    for _ in range(count):
        value = (value * 5 + 1) & 255
    return value


@posix
def test_a_handler_that_raises_nothing_leaves_the_result_whole(ctrl_c, rng):
    blurred = tw.fuse(lambda img, count: tw.dilate(counted(tw.dilate(img, 5), count), 5))
    img, other = rng.integers(0, 256, (2, 20, 70), np.uint8)
    count, finished = 1 << 20, threading.Event()  # whole periods of the sequence

    def handler(*_):
        blurred(other, 1 << 15)
        ctrl_c(0.001) if not finished.is_set() else handled.set()

    expected, handled = blurred(img, 1 << 15), threading.Event()
    signal.signal(signal.SIGINT, handler)
    ctrl_c(0.001)
    result = blurred(img, count)
    finished.set()
    assert handled.wait(60) and (result == expected).all()


def test_a_kernel_with_only_short_loops_never_polls():
    img = np.zeros((99, 99), np.uint8)

    def polls(function, *args):
        steps = plan_for(CPU.limits, function, (img, *args), {"mode": "wrap"}).kernels
        return any(SHOULD_STOP in step.source("llvm").text for step in steps)

    assert polls(counted, 1 << 20)
    assert not any([polls(tw.gaussian, 9), polls(tw.median, 5), polls(tw.fuse(tw.integral))])


def count_up(goal):
    turns = 0
    while turns != goal:
        turns += 1
    return turns


def add_up(goal):
    total = 0
    for _ in range(goal):
        total += 1
    return total


def as_stencil(goals, device):
    return tw.stencil(lambda goal: count_up(goal[0]))(goals, device=device)


def as_for(goals, device):
    return tw.stencil(lambda goal: add_up(goal[0]))(goals, device=device)


def as_uniform_for(goals, device):
    function = tw.stencil(lambda goal, most: min(goal[0], add_up(most)))
    return function(goals, int(goals.max()), device=device)


def with_state(goals, device):
    @tw.stencil
    def function(goal, last: tw.State):
        last[()] = count_up(goal[0])
        return last[()]

    return function(goals, tw.state(goals, dtype=np.int32, device=device))


def as_kernel(goals, device):
    @tw.kernel
    def function(values):
        values[tw.position()] = count_up(values[tw.position()])

    function[1, len(goals)](values := goals.copy(), device=device)
    return values


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(loop_carried, "MOST_TRIPS", 100)
    monkeypatch.setattr(limits, "TRIPS", limits.TRIPS._replace(most=100))


@pytest.mark.parametrize("variant", [as_stencil, as_for, as_uniform_for, with_state, as_kernel])
def test_a_loop_that_reaches_its_limit_is_an_error(low_limits, device, variant):
    goals = np.arange(27, 97, dtype=np.int32)
    assert (variant(goals, device) == goals).all()
    if find_device(device).language in ("cuda", "metal"):
        return  # a trap would end this process's use of the GPU, and Metal cannot report
    with pytest.raises(tw.LimitError, match="a loop ran into its limit"):
        variant(np.where(goals == 50, 101, goals).astype(np.int32), device)
    assert (variant(goals, device) == goals).all()


def test_a_helper_reports_its_limit_too(low_limits, fours):
    function, goals = tw.stencil(lambda goal: count_up(goal[0, 0])), fours.astype(np.int32)
    for row in range(0, len(goals), 50):
        endless = goals.copy()
        endless[row, 3] = -1
        with pytest.raises(tw.LimitError, match="a loop ran into its limit"):
            function(endless)
    assert (function(goals) == 4).all()


def test_a_while_with_no_counter_has_no_limit(low_limits, device):
    @tw.stencil
    def falling(signal):
        value = signal[0]
        while value > 0:
            value -= 1
        return value

    assert falling(np.array([500.5, 3], np.float32), device=device).tolist() == [-0.5, 0]


def test_a_counter_that_its_condition_bounds_needs_no_limit():
    @tw.kernel
    def function(values):
        place = 0
        while place < len(values) and values[place] > 0:
            place += 1
        values[0] = place

    assert "__trap" not in str(tw.export(function[1, 1], np.zeros(9, np.int32), target="cuda"))


def test_a_real_webgpu_reports_a_limit_when_results_are_read(low_limits):
    from tilewise.runtime.webgpu.device import WebGpuDevice

    gpu = WebGpuDevice("webgpu", installed.webgpu().adapter)
    gpu.limits = dataclasses.replace(gpu.limits, most_iterations=0)
    result = as_stencil(tw.asarray(np.array([3, 101], np.int32), gpu), gpu)
    with pytest.raises(tw.LimitError, match="a loop ran into its limit"):
        np.asarray(result)
    assert as_stencil(np.array([3, 4], np.int32), gpu).tolist() == [3, 4]


def test_cuda_traps_at_the_limit():
    function = tw.stencil(lambda goal: count_up(goal[0]))
    (step,) = plan_for(H100, function, (np.zeros(99, np.int32),), {}).kernels
    text = step.source("cuda").text
    assert "__trap();" in text and nvrtc.compile_cubin(text, "sm_90").startswith(b"\x7fELF")


@pytest.mark.parametrize("language", ["metal", "wgsl"])
def test_an_export_that_cannot_fail_states_its_limit_and_never_leaves_early(language):
    function = tw.stencil(lambda goal: count_up(goal[0]))
    text = str(tw.export(function, np.zeros(99, np.int32), target=language))
    assert "fewer than 1,073,741,824 iterations" in text and str(1 << 30) not in text


def test_a_trap_is_an_error_of_the_device(cuda):
    code = """
from tests.language.test_long_loops import *
loop_carried.MOST_TRIPS = 100
with pytest.raises(tw.DeviceError):
    as_stencil(np.array([3, 101], np.int32), "cuda")
"""
    subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True, timeout=99
    )
