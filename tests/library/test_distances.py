"""The distance transform, against SciPy's."""

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tests.support import hosts


def expected(mask, spacing=None):
    return ndimage.distance_transform_edt(mask, spacing) if not mask.all() else mask * np.inf


def masks(rng, shape):
    """A batch with the background in many places."""
    grid = np.indices(shape)
    radius = np.sqrt(sum((each - each.max() / 2) ** 2 for each in grid))
    corners = grid.sum(0) > 0, grid.sum(0) < grid.sum(0).max()
    lines = grid[0] > 0, grid[-1] < shape[-1] - 1, grid[0] != grid[-1]
    curved = abs(radius - min(shape) / 2) > 0.5, grid.sum(0) % 2 > 0
    flat = np.ones(shape, bool), np.zeros(shape, bool)
    noise = (rng.random(shape) > share for share in (3 / radius.size, 0.01, 0.5))
    return np.stack([*corners, *lines, *curved, *flat, *noise])


def assert_rounded(result, exact, units=1):
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, exact, rtol=units * 2.0**-23)


@pytest.mark.parametrize("shape", [(1,), (333,), (35, 33), (19, 64), (3, 1025), (18, 35, 7)])
def test_it_is_exact_wherever_the_background_is(device, rng, shape):
    batch = masks(rng, shape)
    result = tw.distance(batch, layout="N" + "DHW"[-len(shape) :], device=device)
    assert np.array_equal(result, np.float32([*map(expected, batch)]))


@pytest.mark.parametrize(
    ("shape", "spacing"),
    [((19, 64), 2.5), ((9, 600), (1e3, 1e-3)), ((18, 35, 7), (0.01, 1.3, 0.7))],
)
def test_spacing(device, rng, shape, spacing):
    batch = masks(rng, shape)
    result = tw.distance(batch, spacing, layout="N" + "DHW"[-len(shape) :], device=device)
    assert_rounded(result, [expected(each, spacing) for each in batch], 3)


def test_squares_past_32_bits(device):
    for shape in (3, 70_000), (70_000,):
        mask = np.ones(shape, bool)
        mask.flat[[5, 2000]] = False
        assert_rounded(tw.distance(mask, device=device), expected(mask))


def test_float64_has_scipys_bits_where_float32_would_round_the_squares(rng):
    for shape in (8000, 20), (20, 8000), (2, 3, 9000), (2, 5000, 3):
        mask = np.ones(shape, bool)
        mask[(*(rng.integers(0, min(n, 20), 6) for n in shape),)] = False
        result = tw.distance(mask, dtype=np.float64, layout="DHW"[-len(shape) :])
        assert np.array_equal(result, expected(mask))


def test_no_background_is_infinitely_far(device):
    assert np.isposinf(tw.distance(np.ones((1, 19, 64), bool), layout="NHW", device=device)).all()


def test_channels_values_and_borders(rng):
    img = np.float32(rng.choice([0, -0.0, 0.25, np.nan, *[-3] * 30], (20, 13, 3)))
    result = tw.distance(img, mode="constant")
    assert_rounded(result, np.dstack([expected(img[..., c] != 0) for c in range(3)]))


def test_empty_arrays(device):
    for shape in (0,), (0, 5), (5, 0):
        assert tw.distance(np.ones(shape, bool), device=device).shape == shape


def test_as_a_stage(rng):
    @tw.fuse
    def signed(img, level):
        return tw.distance(img > level) - tw.distance(img <= level)

    img = ndimage.gaussian_filter(rng.random((30, 15), np.float32), 2)
    assert_rounded(signed(img, 0.5), expected(img > 0.5) - expected(img <= 0.5))


def test_no_race_or_unset_value(rng):
    assert tw.check(tw.distance, rng.random((18, 35, 7)) > 0.01, layout="DHW")


def test_an_export_takes_other_sizes(rng):
    exported = tw.export(tw.distance, np.ones((20, 50), np.uint8), target="wgsl")
    mask = np.uint8(rng.random((45, 37)) > 0.01)
    result = hosts.run_wgsl(exported, {"mask": mask}, height=45, width=37)["result"]
    assert_rounded(result, expected(mask))


@pytest.mark.parametrize("spacing", [0, -1, np.nan, np.inf, (1, 2, 3), "1", (1, 1e12)])
def test_bad_spacing_is_refused(spacing):
    with pytest.raises(tw.Error, match="spacing"):
        tw.distance(np.ones((4, 5), bool), spacing)


def test_dask_arrays_are_refused():
    with pytest.raises(tw.ArgumentError, match="cannot be run in chunks"):
        tw.distance(da.ones((8, 8), chunks=4))
