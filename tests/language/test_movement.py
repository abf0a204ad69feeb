"""Slices, pads, joins and transposes of whole images in a fused function, against NumPy."""

import numpy as np
import pytest

import tilewise as tw

SHAPES = {
    "W": (11,), "HW": (6, 7), "HWC": (6, 7, 3), "CHW": (3, 6, 7), "NHW": (4, 6, 7),
    "NHWC": (4, 6, 7, 3), "NCHW": (4, 3, 6, 7), "DHW": (4, 6, 7),
}  # fmt: skip


def noise(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def check(function, *arguments, **keywords):
    """Asserts that `function` gives the same shapes, types and values when it is fused."""
    expected = function(*(np.copy(e) if isinstance(e, np.ndarray) else e for e in arguments))
    found = tw.fuse(function)(*arguments, **keywords)
    pairs = zip(found, expected, strict=True) if type(expected) is tuple else [(found, expected)]
    for result, wanted in pairs:
        np.testing.assert_array_equal(result, wanted, strict=True)


MOVEMENTS = {
    "slices": lambda x: (x[1:-1], x[::2, 1::3], x[::-1], x[-2:0:-2, :99], x[..., 1:], x[4:2]),
    "integers": lambda x: (x[0], x[-1, 2], x[..., 1], x[1:, -2]),
    "new axes": lambda x: (x[None], x[:, None], x[..., None], x[0, None], np.expand_dims(x, 1)),
    "transposes": lambda x: (x.T, np.moveaxis(x, -1, 0), x.swapaxes(0, 1), x.mT),
    "flips": lambda x: (np.flip(x), np.flipud(x), np.fliplr(x), np.rot90(x), np.rot90(x, -1)),
    "rolls": lambda x: (np.roll(x, 2, 0), np.roll(x, (-9, 1), (1, -1))),
    "repeats": lambda x: (x.repeat(2, 0), np.repeat(x, 3, -1), np.tile(x, (2, 1)), np.tile(x, 2)),
    "pads": lambda x: (np.pad(x, 2), np.pad(x, (1, 9), "reflect"), np.pad(x, (3, 0), "edge")),
    "joins": lambda x: (np.concatenate([x, x[1:]]), np.hstack([x, x]), np.dstack([x, x[::-1]])),
    "stacks": lambda x: (np.stack([x, x[::-1]]), np.stack([x, x], 1), np.stack([x, x], -1)),
    "splits": lambda x: (*np.array_split(x, 2, 1), *np.split(x, [1, -1]), np.unstack(x)[1]),
}


@pytest.mark.parametrize("layout", ["HW", "HWC", "NCHW"])
@pytest.mark.parametrize("name", MOVEMENTS)
def test_movements_are_numpys(name, layout):
    check(MOVEMENTS[name], noise(*SHAPES[layout], dtype=np.uint8), layout=layout)
