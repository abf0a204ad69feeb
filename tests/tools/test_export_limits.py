"""An export keeps to its target's limits or names them, and refuses values that it cannot take."""

import re

import numpy as np
import pytest

import tilewise as tw
from tests.support import hosts, installed
from tests.support.reference import random_image

FLOATS = np.zeros((8, 8), np.float32)
DEFAULTS = {"max-color-attachment-bytes-per-sample": 32}


@tw.stencil(mode="wrap")
def shifted(img, count: tw.Const):
    return tuple(img[0, dx] for dx in range(count))


@tw.kernel
def fanned(img, a, b, c, d, e):
    y, x = tw.position()
    for out in (a, b, c, d, e):
        out[y, x] = img[y, x]


@tw.stencil
def total(*images):
    return sum(each[0, 0] for each in images)


@tw.stencil
def scaled(img, factor):
    return img[0, 0] * factor


def asked_for(exported):
    return dict(re.findall(r"Ask the device for (\w+): (\d+)", str(exported)))


@pytest.mark.parametrize(
    ("dtype", "count", "draws"), [("f4", 2, 1), ("f4", 5, 3), ("u1", 4, 1), ("u1", 5, 2)]
)
def test_draws_fit_the_tile_memory_of_any_webgpu_device(rng, dtype, count, draws):
    img = random_image(rng, (5, 9, 4), dtype)
    exported = tw.export(shifted, img, count, dtype=dtype, target="wgsl", stage="fragment")
    assert (len(exported.launches), asked_for(exported)) == (draws, {})
    gpu = installed.webgpu().queue.gpu.adapter.request_device_sync(required_limits=DEFAULTS)
    found = hosts.WgslHost(gpu, exported, {"img": img}).run()
    for dx, output in enumerate(each for each in exported.buffers if each.role == "output"):
        np.testing.assert_array_equal(found[output.name], np.roll(img, -dx, 1))


def test_draws_fit_the_tile_memory_of_an_a11():
    exported = tw.export(shifted, np.zeros((8, 8, 4), "f4"), 5, target="metal", stage="fragment")
    assert sorted(len(each.attachments) for each in exported.launches) == [1, 4]


def test_a_kernel_that_writes_many_textures_names_its_limit():
    images = [FLOATS.copy() for _ in range(6)]
    exported = tw.export(fanned[(1, 1), (8, 8)], *images, target="wgsl", textures=True)
    assert exported.launches[0].writes == tuple("abcde")
    assert asked_for(exported) == {"maxStorageTexturesPerShaderStage": "5"}


@pytest.mark.parametrize(
    ("count", "asked"), [(16, {}), (17, {"maxSampledTexturesPerShaderStage": "17"})]
)
def test_a_draw_of_many_textures_names_its_limit(count, asked):
    exported = tw.export(total, *[FLOATS] * count, target="wgsl", stage="fragment")
    assert asked_for(exported) == asked


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"factor": -70_000}, "factor from -32,768 to 32,767, not -70,000"),
        ({"factor": 0.5}, "such as 1.0"),
        ({"width": 0}, "width from 1 to"),
        ({"height": (1 << 20) + 1}, "height from 1 to 1,048,576"),
        ({"width": 1 << 20, "height": 1 << 11}, "the limit is 2\\^30"),
        ({"img_row_stride": 1 << 21, "height": 2000}, "the limit is 2\\^30"),
        ({"img_row_stride": 33}, "img_row_stride % 4 == 0"),
    ],
)
def test_values_that_would_give_wrong_pixels_are_refused(values, message):
    exported = tw.export(scaled, np.zeros((8, 8, 4), "u1"), 3, target="wgsl", row_strides=True)
    for method in (exported.pack, exported.in_order):
        with pytest.raises(tw.ArgumentError, match=message):
            method(**values)
