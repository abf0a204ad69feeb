"""Resampling kernels under `tw.explain` and `tw.tune`, and in each GPU's language."""

import ml_dtypes
import numpy as np
import pytest

import tilewise as tw
from tests.language.test_sizes import noise, ramp
from tests.support import apple_stand_ins, msl
from tests.support.compiling import GREY, RESAMPLING, halved, plan_for
from tilewise.runtime.cuda import nvrtc
from tilewise.targets.limits import APPLE, H100
from tilewise.tools.bench import Bench

IN_32_BITS = {name: each for name, each in RESAMPLING.items() if "float64" not in name}
BFLOAT16 = tw.resize, (GREY.astype(ml_dtypes.bfloat16), (2000, 777)), {}


def figures_of(explanation):
    return {each.name: each.value for part in explanation.sections for each in part.figures}


def test_explain_says_what_is_staged_tabulated_and_inlined():
    shrunk = tw.fuse(lambda img: tw.resize(img[::-1], (40, 70)))
    explanation = tw.explain(shrunk, noise(90, 200), device="cpu")
    figures = figures_of(explanation)
    assert "90 x 200 and 40 x 70 pixels" in explanation.title
    assert figures["computes"].startswith("40 x 70 pixels")
    assert figures["phase 1"].endswith("staged in a tile")
    assert "weights_x" in figures["tabulated"]
    assert "sliced" in figures["inlined"]
    assert "not a stencil" not in explanation.verdict


def test_the_floor_counts_only_what_a_crop_reads():
    cropped = tw.fuse(lambda img: img[10:20, 30:70] * 2)
    assert Bench(cropped, (noise(300, 300),), {"device": "cpu"}).bytes_moved == 2 * 4 * 10 * 40
    assert "ramp of 5 x 6 pixels" in tw.explain(ramp, 0.5, shape=(5, 6), device="cpu").title


def test_each_resampling_schedule_can_be_pinned_and_gives_the_same_bits(device):
    bench = Bench(tw.resize, (noise(20, 150, 3), (9, 70)), {"device": device})
    (choice,) = bench.plan(None).choices
    alternatives, expected = choice.alternatives(), bench.results(None)
    assert choice.subject == "resample" and len(alternatives) > 1
    for each in alternatives[:: max(len(alternatives) // 3, 1)]:
        pinned = eval(repr(tw.Schedule(each)))
        assert bench.plan(pinned).schedule == pinned
        assert bench.results(pinned) == expected


def test_later_calls_take_the_resampling_schedule_that_tune_finds(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWISE_CACHE", str(tmp_path))
    call = halved, (noise(40, 90),), {"device": "cpu"}
    plan = Bench(*call).plan(None)
    other = next(each for each in plan.choices[0].alternatives() if each != plan.choices[0].taken)
    wanted = tw.Schedule(other)
    monkeypatch.setattr(Bench, "seconds", lambda _, schedule, rounds=0: 2 - (schedule == wanted))
    assert tw.tune(halved, *call[1], seconds=600, device="cpu") == wanted
    assert Bench(*call).plan(None).schedule == wanted


@pytest.mark.parametrize("sample", [*IN_32_BITS.values(), BFLOAT16], ids=[*IN_32_BITS, "bfloat16"])
def test_webgpu_compiles_each_kind(webgpu, sample):
    for step in plan_for(webgpu.limits, *sample).kernels:
        assert webgpu.queue.gpu.create_shader_module(code=step.source("wgsl").text)


def test_cuda_and_metal_compile_bfloat16():
    for step in plan_for(H100, *BFLOAT16).kernels:
        assert nvrtc.compile_cubin(step.source("cuda").text, "sm_90").startswith(b"\x7fELF")
    for step in plan_for(APPLE, *BFLOAT16).kernels:
        msl.check(step.source("metal").text)


@pytest.mark.parametrize("name", [each for each in IN_32_BITS if "64" not in each])
def test_mlx_runs_each_kind(monkeypatch, name):
    mx = pytest.importorskip("mlx.core")
    launches = apple_stand_ins.give_mlx_metal(mx, monkeypatch)
    function, (large, *others), options = RESAMPLING[name]
    img = noise(21, 139, *large.shape[2:], dtype=large.dtype)
    result = np.asarray(function(mx.array(img), *others, **options))
    assert launches
    expected = function(img, *others, **options, device="cpu")
    np.testing.assert_allclose(result, expected.astype(float), 1e-3, int(img.dtype == "u1") + 1e-3)
