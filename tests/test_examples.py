import functools
import runpy
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, stats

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


def test_bilateral_grid(device):
    img, cell, bins = np.float32(smooth_noise(37, 50)), 4, 5
    cells = *np.indices(img.shape) // cell, np.int32(img * bins + 0.5)

    def sliced(values):
        grid = np.zeros((*(n.max() + 1 for n in cells[:2]), bins + 1))
        np.add.at(grid, cells, values)
        for axis, mode in enumerate(["nearest", "nearest", "constant"]):
            grid = ndimage.correlate1d(grid, [1, 4, 6, 4, 1], axis, mode=mode)
        places = *np.indices(img.shape) / cell - 0.5, img * bins
        return ndimage.map_coordinates(grid, places, order=1, mode="nearest")

    found = load("bilateral_grid")["bilateral_grid"](img, cell, bins, device=device)
    np.testing.assert_allclose(found, sliced(img) / sliced(1), atol=1e-5)


def demosaicked(raw):
    """With the filters as Malvar, He and Cutler print them."""

    def filtered(quarter):
        weights = np.pad(np.array(quarter) / 8, (0, 2), "reflect")
        return ndimage.correlate(raw, weights, mode="mirror")

    green = filtered([[0, 0, -1], [0, 0, 2], [-1, 2, 4]])
    opposite = filtered([[0, 0, -1.5], [0, 2, 0], [-1.5, 0, 6]])
    of_row = filtered([[0, 0, 0.5], [0, -1, 0], [-1, 4, 5]])
    of_column = filtered([[0, 0, -1], [0, -1, 4], [0.5, 0, 5]])
    y, x = np.indices(raw.shape) % 2
    reds, greens = [raw, of_row, of_column, opposite], [green, raw, raw, green]
    return np.dstack([np.choose(2 * y + x, each) for each in (reds, greens, reds[::-1])])


def test_camera_pipe(device):
    raw = np.uint16(150 + 800 * smooth_noise(30, 44, sigma=1))
    raw[::7, ::9] = 1023
    matrix = np.array([[1.5, -0.3, -0.2], [-0.2, 1.6, -0.4], [0.1, -0.5, 1.4]])
    found = load("camera_pipe")["camera_pipe"](raw, matrix, 60, 1000, 2.0, 0.4, device=device)

    neighbours = np.zeros((5, 5), bool)
    neighbours[[0, 2, 2, 4], [2, 0, 4, 2]] = True
    cool = np.minimum(raw, ndimage.maximum_filter(raw, footprint=neighbours, mode="mirror"))
    linear = (demosaicked(np.float64(cool)) - 60) / 940 @ matrix.T
    level = np.sqrt(np.floor(np.clip(linear, 0, 1) * 1023 + 0.5) / 1023)
    error = np.abs(found - 255 * (0.6 * level + 0.4 * (3 * level**2 - 2 * level**3)))
    assert found.dtype == np.uint8
    # In float32, a rare pixel falls on the next entry of the curve.
    assert np.quantile(error, 0.99) < 0.501
    assert error.max() < 2


def optical_flow(first, second, window, depth, steps):
    flow = np.zeros((*first.shape, 2))
    if depth > 1:
        coarse = optical_flow(cv2.pyrDown(first), cv2.pyrDown(second), window, depth - 1, steps)
        flow = 2 * cv2.pyrUp(coarse, dstsize=first.shape[::-1])
    slope = np.dstack([ndimage.correlate1d(first, [-0.5, 0, 0.5], axis) for axis in (0, 1)])
    mean = functools.partial(ndimage.uniform_filter, size=window, axes=(0, 1))
    tensor = mean(slope[..., None] * slope[..., None, :]) + 1e-5 * np.eye(2)
    for _ in range(steps):
        position = np.indices(first.shape) + np.moveaxis(flow, 2, 0)
        warped = ndimage.map_coordinates(second, position, order=1, mode="reflect")
        target = mean(slope * (first - warped + (slope * flow).sum(2))[..., None]) + 1e-5 * flow
        flow = np.linalg.solve(tensor, target[..., None])[..., 0]
    return flow


def test_lucas_kanade(device):
    first = smooth_noise(48, 64)
    second = ndimage.shift(first, (1.5, -2.25), mode="reflect")
    function = load("lucas_kanade")["lucas_kanade"]
    found = function(np.float32(first), np.float32(second), 7, 2, 2, device=device)
    np.testing.assert_allclose(found, optical_flow(first, second, 7, 2, 2), atol=2e-3)
    np.testing.assert_allclose(np.median(found, (0, 1)), (1.5, -2.25), atol=0.05)


def test_nv12(device):
    luma = np.uint8(255 * np.moveaxis(smooth_noise(60, 80, 2), 2, 0))
    chroma = np.uint8(64 + 128 * np.moveaxis(smooth_noise(30, 40, 2, 2), 2, 0))
    found = load("nv12")["nv12_to_batch"](luma, chroma, (24, 33), 20, device=device)
    assert (found.shape, found.dtype) == ((2, 3, 20, 20), np.float16)
    assert found.flags.c_contiguous

    def shrunk(plane):
        return np.array(Image.fromarray(np.float32(plane)).resize((33, 24), Image.BILINEAR))

    bt709 = [[1.16438, 0, 1.79274], [1.16438, -0.21325, -0.53291], [1.16438, 2.11240, 0]]
    for result, y, uv in zip(found, luma, chroma, strict=True):
        planes = np.dstack([shrunk(each) for each in (y, uv[..., 0], uv[..., 1])])[2:22, 6:26]
        rgb = np.clip((planes - [16, 128, 128]) @ np.transpose(bt709) / 255, 0, 1)
        expected = (rgb - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        np.testing.assert_allclose(np.moveaxis(result, 0, 2), expected, atol=2e-3)


def test_augment(device):
    example = load("augment")
    batch = np.uint8(90 + 70 * np.moveaxis(smooth_noise(50, 60, 3, 3), 2, 0))
    drawn = example["draw_parameters"](np.random.default_rng(0), 3, (50, 60), (32, 40))
    deviations = [0, 0.01, 0.02]
    augment = functools.partial(example["augment"], batch, mode="nearest", device=device)
    clean = augment(**drawn | {"deviations": np.zeros(3)})
    noise = augment(**drawn | {"deviations": np.array(deviations)}) - clean

    for n, img in enumerate(np.float64(batch)):
        warp = functools.partial(ndimage.affine_transform, order=1, mode="nearest")
        planes = [warp(img[..., c], drawn["matrices"][n], 0, (32, 40)) for c in range(3)]
        blurred = ndimage.gaussian_filter(
            np.dstack(planes), drawn["sigmas"][n], mode="nearest", radius=4, axes=(0, 1)
        )
        brightness, contrast, saturation = drawn["colours"][n]
        rgb = 0.5 + contrast * (brightness * blurred / 255 - 0.5)
        grey = rgb @ [[0.299], [0.587], [0.114]]
        expected = np.clip(grey + saturation * (rgb - grey), 0, 1)
        np.testing.assert_allclose(clean[n], expected, atol=2e-5)
    assert not noise[0].any()
    units = np.vstack([noise[n].reshape(-1, 3).T / deviations[n] for n in (1, 2)])
    assert stats.kstest(units.ravel(), "norm").pvalue > 1e-4
    assert np.abs(np.corrcoef(units) - np.eye(6)).max() < 0.15


def test_count_cells():
    from skimage import filters, measure, segmentation

    example = load("count_cells")
    photo = example["dish"](240, 400)
    smooth = ndimage.gaussian_filter(np.float32(photo), 2)
    black, white = np.percentile(smooth, (1, 99.5))
    stretched = np.clip((smooth - black) / (white - black), 0, 1)
    mask = ndimage.binary_fill_holes(stretched > filters.threshold_otsu(stretched))
    depth = ndimage.gaussian_filter(ndimage.distance_transform_edt(mask), 2)
    markers = measure.label(mask & (depth == ndimage.maximum_filter(depth, 15)))
    cells = measure.regionprops(segmentation.watershed(-depth, markers, mask=mask), photo)
    assert len(cells) > ndimage.label(mask)[1]  # some touch

    table = example["count_cells"](photo)
    np.testing.assert_allclose(table["area"], [each.area for each in cells], atol=3)
    np.testing.assert_allclose(table["centroid"], [each.centroid for each in cells], atol=0.1)
    np.testing.assert_allclose(table["mean"], [each.intensity_mean for each in cells], atol=0.5)
