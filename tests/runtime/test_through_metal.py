"""What `wgpu` and MLX do to kernels on an Apple GPU, in models of it. None of this runs on one."""

import contextlib
import functools
import math
import types

import numpy as np
import pytest
import scipy.special

import tilewise as tw
from tests.support import hosts, opengl
from tests.support.compiling import plan_for
from tests.support.fast_maths import FastMathsDevice
from tests.support.reference import random_image
from tilewise.codegen.rewrites import arithmetic
from tilewise.runtime.webgpu import device as webgpu_device
from tilewise.schedule.schedules import Block, GpuSchedule
from tilewise.targets.limits import APPLE

FAST = FastMathsDevice()
_SPECIAL = np.array([0, -0.0, 1, -1, 3, -0.5, 30, -200, 3e38, 2e38, np.inf, -np.inf, np.nan], "f4")
X, Y = (each.ravel() for each in np.meshgrid(_SPECIAL, _SPECIAL))


@pytest.fixture(scope="module")
def apple(webgpu):
    """An adapter that says it is Metal's, so that it is given that WGSL."""
    real = webgpu.adapter
    adapter = types.SimpleNamespace(
        info={**real.info, "backend_type": "Metal"},
        limits=real.limits,
        features=set(real.features) - {"shader-f64"},
        request_device_sync=real.request_device_sync,
    )
    return webgpu_device.WebGpuDevice("metal", adapter)


@tw.stencil
def kahan(signal):
    total, lost = signal[0], 0.0
    for step in range(1, 12):
        term = signal[step] - lost
        rounded = total + term
        lost = (rounded - total) - term
        total = rounded
    return total


@tw.kernel
def kahan_of_rows(rows, totals):
    row = tw.position()
    total = lost = np.float32(0)
    for column in range(rows.shape[1]):
        term = rows[row, column] - lost
        before = total
        total += term
        lost = (total - before) - term
    totals[row] = total


def test_a_compensated_sum_needs_its_order_kept(rng, monkeypatch):
    signal = random_image(rng, (200,))
    np.testing.assert_array_equal(kahan(signal, device=FAST), kahan(signal))
    monkeypatch.setattr(arithmetic, "_measures_rounding", lambda kernel: False)
    assert (kahan(signal, device=FastMathsDevice(is_known=False)) != kahan(signal)).mean() > 0.2


def test_a_compensated_sum_holds_in_every_shader(rng, webgpu, apple, dawn):
    signal, rows = random_image(rng, (200,)), random_image(rng, (32, 5000))
    exported = tw.export(kahan, signal[:9], target="wgsl")
    assert dawn.complaint(exported) is None
    result = hosts.run_wgsl(exported, {"signal": signal}, width=200)["result"]
    np.testing.assert_array_equal(result, kahan(signal))
    drawn = opengl.run(tw.export(kahan, signal, target="glsl"), {"signal": signal})["result"]
    np.testing.assert_array_equal(drawn.ravel(), kahan(signal))
    for device in (webgpu, apple, FAST):
        np.testing.assert_array_equal(kahan(signal, device=device), kahan(signal))
        totals = np.zeros(32, "f4")
        kahan_of_rows[1, 32](rows, totals, device=device)
        np.testing.assert_array_max_ulp(totals, rows.sum(1, "f8").astype("f4"), 1)


def test_other_sums_are_left_to_the_compiler(webgpu):
    mixed = tw.stencil(lambda a: (a[0] - a[1]) + (a[2] - a[1]) - (a[3] + 1.0))
    (step,) = plan_for(webgpu.limits, mixed, (np.zeros(64, "f4"),), {}).steps
    assert "params.zero" not in step.source("wgsl").text


def identities(x, y):
    """What fast maths would simplify, and so change."""
    return (
        *(x - x, x / x, x * 0.0, x + 0.0, (x + y) - y, (x * y) / y, x * (y > 0), x / y, x / 7.0),
        *((x + 1e8) + -1e8, (x * 1e30) * 1e-30, np.sqrt(x) * np.sqrt(x), np.maximum(x, y)),
        *(x == x, x != y, x < y, ~(x >= y), x <= 3.4028235e38, np.isnan(x - y), np.isinf(x * y)),
    )


def _bits(values):
    return np.where(np.isnan(values), np.nan, values).astype("f4").view("i4")


def test_no_identity_of_real_numbers_is_assumed():
    function = tw.stencil(lambda x, y: identities(x.at(tw.position()[0]), y[0]))
    exact = function(X, Y)

    def differing(device):
        results = zip(function(X, Y, device=device), exact, strict=True)
        # A GPU may take subnormal numbers for 0.
        kept = ((a, b, ~((abs(b) < 1e-37) & (b != 0))) for a, b in results)
        return [n for n, (a, b, at) in enumerate(kept) if (_bits(a) != _bits(b))[at].any()]

    assert differing(FAST) == []
    assert len(differing(FastMathsDevice(is_known=False))) > 5


_FUNCTIONS = {
    **{
        name: (getattr(np, name),) * 2
        for name in """exp expm1 log log1p cbrt sqrt sin tan arcsin arctan sinh cosh tanh arcsinh
        arccosh arctanh""".split()
    },
    "erf": (math.erf, scipy.special.erf),
    "gamma": (math.gamma, scipy.special.gamma),
    "lgamma": (math.lgamma, lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x))),
}


def test_maths_functions_keep_nan_and_their_accuracy(rng):
    def every(values):
        value = values.at(tw.position()[0])
        return tuple(ours(value) for ours, _ in _FUNCTIONS.values())

    values = np.concatenate([_SPECIAL[:8], _SPECIAL[-3:], rng.normal(0, 2, 99)]).astype("f4")
    results = tw.stencil(every)(values, device=FAST)
    with np.errstate(all="ignore"):
        for (name, (_, theirs)), result in zip(_FUNCTIONS.items(), results, strict=True):
            rtol, atol = (4e-5, 1e-5) if "gamma" in name else (1e-6, 1e-37)
            exact = theirs(values.astype("f8")).astype("f4")
            np.testing.assert_allclose(result, exact, rtol, atol, err_msg=name)


def test_a_schedule_has_only_threadgroups_that_are_sure_to_run(webgpu, apple):
    schedule = GpuSchedule(512, Block(32, 64), (Block(2, 4), Block(2, 4)))
    call = tw.gaussian, (np.zeros((64, 256), "f4"), 1), {"schedule": schedule}
    (elsewhere,), (on_metal,) = (plan_for(each.limits, *call).steps for each in (webgpu, apple))
    assert on_metal.dispatch.threads <= 256 < elsewhere.dispatch.threads


def test_a_large_threadgroup_runs_or_is_refused(apple, monkeypatch):
    @tw.kernel
    def count(counts):
        counts[tw.position()] += 1

    counts = tw.asarray(np.zeros(1024, "i4"), apple)
    for _ in range(2):
        count[1, 1024](counts)
    np.testing.assert_array_equal(counts, 2)
    monkeypatch.setattr(apple.queue, "_send", lambda *_: None)  # as Metal skips a dispatch
    count[1, 1024](counts)  # which is not probed again
    with pytest.raises(tw.LimitError, match=r"512 threads.*registers.*at most 256"):
        count[2, 512](counts)


@tw.kernel
def through_many_arrays(values):
    thread = tw.thread_position()
    value = values[thread]
    for array in [tw.threadgroup(8, np.int32) for _ in range(33)]:
        array[thread] = value
        tw.barrier()
        value = array[7 - thread] + 1
    values[thread] = value


def test_threadgroup_arrays_are_not_too_many_arguments(apple, dawn, monkeypatch):
    shaders, compile_it = [], webgpu_device.shader_module
    monkeypatch.setattr(
        webgpu_device,
        "shader_module",
        lambda gpu, text, trusted: shaders.append(text) or compile_it(gpu, text, trusted),
    )
    given = np.arange(8, dtype="i4")
    exported = tw.export(through_many_arrays[1, 8], given, target="wgsl", name="many")
    assert dawn.complaint(exported) is None
    values = given.copy()
    through_many_arrays[1, 8](values, device=apple)
    for result in (values, hosts.run_wgsl(exported, {"values": given})["values"]):
        np.testing.assert_array_equal(result, given[::-1] + 33)
    assert [each.count("var<workgroup>") for each in shaders] == [1, 1]  # the call's, the export's


def test_mlx_states_the_size_of_a_threadgroup(monkeypatch, capfd):
    """MLX writes the signature, and shows it without a GPU when a function is exported."""
    mx = pytest.importorskip("mlx.core")
    make = mx.fast.metal_kernel
    shown = tw.stencil(lambda shown: shown[0, 1])  # its own, as the device keeps what it compiles
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(
        mx.fast, "metal_kernel", lambda **parts: functools.partial(make(**parts), verbose=True)
    )
    with contextlib.suppress(ValueError):  # it is traced, though it cannot then be saved
        mx.export_function(lambda *_: None, shown, mx.zeros((64, 256)))
    (step,) = plan_for(APPLE, shown, (np.zeros((64, 256), "f4"),), {}).steps
    limit = f"[[max_total_threads_per_threadgroup({step.dispatch.threads})]]"
    assert f"{limit}\n[[kernel]] void" in capfd.readouterr().out
