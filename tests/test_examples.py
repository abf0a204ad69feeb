import runpy
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from tests.support import reference
from tests.support.compiling import plan_for
from tests.support.reference import assert_close
from tilewise.dtypes import F16
from tilewise.targets.limits import H100


@pytest.fixture(scope="module")
def slices():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "slices.py"))
    return example["blur_rows"], *example["stack"](2), example["WEIGHTS"]


@pytest.mark.parametrize("schedule", ["direct", "staged"])
def test_the_stack_of_slices_is_blurred(device, slices, schedule):
    blur, colour, density, weights = slices
    results = blur(colour, density, weights, schedule=schedule, device=device)
    for result, given, layout in zip(results, (colour, density), ("NHWC", "NHW"), strict=True):
        assert result.dtype == np.float16
        assert_close(result, reference.along(given, weights, 1, mode="nearest", layout=layout))


def test_staged_float16_stays_half(slices):
    blur, *args = slices
    (step,) = plan_for(H100, blur, args, {"schedule": "staged"}).steps
    assert [tile.dtype for tile in step.lower().scratch] == [F16] * 5


def test_it_exports_to_metal_with_texture_arrays(slices):
    source = str(tw.export(*slices, target="metal", textures=True, schedule="staged"))
    assert "texture2d_array<" in source
    assert "threadgroup half" in source
