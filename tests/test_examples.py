import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tests.support import reference
from tests.support.compiling import plan_for
from tests.support.reference import assert_close
from tilewise.dtypes import F16
from tilewise.targets.limits import H100


@functools.cache
def load(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


@pytest.fixture(scope="module")
def slices():
    example = load("slices")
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


def smooth_noise(*shape, sigma=2.0):
    """Blurred on the first two axes, and from 0 to 1."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).random(shape), sigma, axes=(0, 1))
    return (noise - noise.min()) / np.ptp(noise)


def in_layout(function, img, *args, layout, **options):
    """Calls `function` on a copy of an HWC picture in `layout`, and gives the result as HWC."""
    axis = layout.index("C")
    result = function(np.moveaxis(img, 2, axis).copy(), *args, layout=layout, **options)
    return np.moveaxis(result, axis, 2)


def halved(img, taps, length):
    """Filtered with taps from offset -1, and then at even positions only."""
    for axis in 0, 1:
        even = 2 * np.arange(length(img.shape[axis]))
        taken = [img.take(even + k - 1, axis, mode="clip") for k in range(len(taps))]
        img = np.average(taken, 0, taps)
    return img


def doubled(img, like, offset):
    position = np.indices(like.shape[:2]) / 2 + offset
    planes = np.moveaxis(img, 2, 0)
    return np.dstack(
        [ndimage.map_coordinates(p, position, order=1, mode="nearest") for p in planes]
    )


def local_laplacian(img, alpha, beta, levels, depth):
    img = img / 65535
    grey = img @ [[0.299], [0.587], [0.114]]
    centres = np.linspace(0, 1, levels)
    distance = np.floor(grey * (levels - 1) * 256) / 256 - np.arange(levels)
    remapped = centres + beta * (grey - centres) + alpha * distance * np.exp(-(distance**2) / 2)

    def collapsed(guide, stack, depth):
        shares = np.maximum(1 - np.abs(guide - centres) * (levels - 1), 0)
        if depth == 1:
            return (shares * stack).sum(2, keepdims=True)
        small = [halved(each, [1, 3, 3, 1], lambda n: (n + 1) // 2) for each in (guide, stack)]
        band = (shares * (stack - doubled(small[1], guide, -0.25))).sum(2, keepdims=True)
        return band + doubled(collapsed(*small, depth - 1), guide, -0.25)

    return np.clip(collapsed(grey, remapped, depth) * (img + 0.01) / (grey + 0.01), 0, 1) * 65535


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_local_laplacian(device, layout):
    img = np.uint16(65535 * smooth_noise(37, 50, 3))
    function = load("local_laplacian")["local_laplacian"]
    found = in_layout(function, img, 0.2, 0.7, 4, 3, layout=layout, device=device)
    assert found.dtype == np.uint16
    error = np.abs(found - local_laplacian(img, 0.2, 0.7, 4, 3))
    # In float32, a rare pixel falls on the next entry of the curve.
    assert np.quantile(error, 0.98) < 1
    assert error.max() < 100


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_interpolate(device, layout):
    def filled(level, depth):
        if depth == 1:
            return level
        coarse = filled(halved(level, [1, 2, 1], lambda n: n // 2 + 1), depth - 1)
        return level + (1 - level[..., 3:]) * doubled(coarse, level, 0)

    colour = smooth_noise(37, 50, 3)
    alpha = np.random.default_rng(1).choice([0, 0.5, 1], (37, 50, 1), p=[0.8, 0.1, 0.1])
    img = np.float32(np.dstack([colour, alpha]))
    found = in_layout(load("interpolate")["interpolate"], img, 4, layout=layout, device=device)
    total = filled(np.dstack([colour * alpha, alpha]), 4)
    np.testing.assert_allclose(found, total[..., :3] / total[..., 3:], atol=1e-5)
