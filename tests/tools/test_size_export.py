"""Exports of images that differ in size are run at other sizes, and compared with NumPy."""

import numpy as np
import pytest

import tilewise as tw
from tests.language.test_sizes import noise
from tests.support import hosts

RUN = {"wgsl": hosts.run_wgsl, "metal": hosts.run_metal}
SIZES = [(1, 1), (2, 3), (3, 2), (4, 5), (9, 71), (38, 6)]


@pytest.fixture(params=RUN)
def language(request):
    return request.param


def sizes_of(exported, arrays):
    """The parameters that are the extents of `arrays`."""
    buffers = (each for each in exported.buffers if each.name in arrays)
    pairs = (pair for b in buffers for pair in zip(b.shape, arrays[b.name].shape, strict=True))
    return {str(size): extent for size, extent in pairs if str(size) in exported.parameters}


def run(exported, arrays, **numbers):
    return RUN[exported.target](exported, arrays, **sizes_of(exported, arrays), **numbers)["result"]


def admits(exported, arrays, **numbers):
    values = {**exported.parameters, **sizes_of(exported, arrays), **numbers}
    return all(each(**values) for each in exported.conditions)


MOVEMENTS = {
    "every other": lambda img: img[::2, ::3],
    "backwards": lambda img: img[::-1, ::-2] * 2,
    "differences": lambda img: img[2:] - img[:-2],
    "cropped twice": lambda img: img[1:-1][1:-1] + img[2:-2],
    "the corner": lambda img: img[-3:, :4] + 1,
    "one row": lambda img: img - img[0],
    "padded": lambda img: np.pad(img, ((1, 4), (3, 0)), "symmetric"),
    "rolled": lambda img: np.roll(img, (3, -2), (0, 1)),
    "repeated": lambda img: np.repeat(img, 3, 1),
    "joined": lambda img: np.concatenate([img[2:], img[:2] * 2]),
    "stacked": lambda img: np.stack([img, img[::-1]]),
    "transposed": lambda img: img.T + 1,
    "new axes": lambda img: img[None, :, None] * 2,
    "summed down": lambda img: img.T[1:].sum(axis=0),
    "running sums": lambda img: np.cumsum(img.T[::-1], axis=1),
}


@pytest.mark.parametrize("name", MOVEMENTS)
def test_movements_at_any_size_that_leaves_pixels(language, name):
    function = MOVEMENTS[name]
    exported = tw.export(tw.fuse(function), noise(6, 4), target=language)
    for size in SIZES:
        img = noise(*size)
        if admits(exported, {"img": img}):
            assert np.array_equal(run(exported, {"img": img}), function(img)), size
        else:
            assert function(img).size == 0 or size[name == "summed down"] <= 2
