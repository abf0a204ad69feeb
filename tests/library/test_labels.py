import cv2
import numpy as np
import pytest
from scipy import ndimage
from skimage import data

import tilewise as tw


def spiral(height, width):
    """One path of ones, beside one of zeros."""
    mask = np.zeros((height, width), bool)
    for ring in range(0, min(height, width) // 2 - 1, 2):
        bottom, right = height - 1 - ring, width - 1 - ring
        mask[[ring, bottom], ring : right + 1] = mask[ring : bottom + 1, [ring, right]] = True
        mask[ring + 1, ring], mask[ring + 2, ring + 1] = False, True
    return mask


def masks(shape, seed=0):
    rng = np.random.default_rng(seed)
    yield from (np.zeros(shape, bool), np.ones(shape, bool))
    yield from (np.indices(shape).sum(axis=0) % 2 == parity for parity in (0, 1))
    yield from (rng.random(shape) < share for share in (0.1, 0.3, 0.6, 0.9))
    yield ndimage.gaussian_filter(rng.standard_normal(shape), 2) > 0
    if len(shape) == 2:
        yield from (spiral(*shape), ~spiral(*shape))


SHAPES = {"W": [(333,)], "HW": [(75, 131), (64, 96)], "DHW": [(7, 18, 67)]}
CASES = [("W", 1), ("HW", 1), ("HW", 2), ("DHW", 1), ("DHW", 2), ("DHW", 3)]


def assert_labelled(mask, connectivity=1, **keywords):
    structure = ndimage.generate_binary_structure(mask.ndim, connectivity)
    labels, count = tw.label(mask, connectivity, **keywords)
    expected, total = ndimage.label(mask, structure)
    np.testing.assert_array_equal(labels, expected, strict=True)
    assert count.shape == () and count == total


@pytest.mark.parametrize(("layout", "connectivity"), CASES)
def test_labels_are_numbered_as_scipy_numbers_them(device, layout, connectivity):
    for mask in (each for shape in SHAPES[layout] for each in masks(shape)):
        assert_labelled(mask, connectivity, layout=layout, device=device)


@pytest.mark.parametrize(("layout", "connectivity"), CASES[:4])
def test_holes_are_filled_as_scipy_fills_them(device, layout, connectivity):
    structure = ndimage.generate_binary_structure(len(layout), connectivity)
    for mask in masks(SHAPES[layout][0]):
        filled = tw.fill_holes(mask, connectivity, layout=layout, device=device)
        np.testing.assert_array_equal(
            filled, ndimage.binary_fill_holes(mask, structure), strict=True
        )


@pytest.mark.parametrize("shape", [(1, 1), (1, 33), (40, 1), (700, 1100), (0, 5), (5, 0)])
def test_the_smallest_and_larger_images(shape):
    for mask in masks(shape):
        assert_labelled(mask)
        assert np.array_equal(
            tw.fill_holes(mask), ndimage.binary_fill_holes(mask) if mask.size else mask
        )


def test_a_diagonal_is_one_region_or_four(device):
    assert [tw.label(np.eye(4, dtype=bool), n, device=device)[1] for n in (2, 1)] == [1, 4]


def test_any_nonzero_value_is_foreground_whatever_the_border():
    img = np.float32([[np.nan, 0, -0.25], [0, -0.0, 7], [1e-30, 0, 0]])
    assert_labelled(img, mode="wrap")
    assert_labelled(img, mode="constant", cval=1)


def test_each_sample_and_channel_is_labelled_by_itself(device):
    batch = np.random.default_rng(1).random((3, 21, 45, 2)) < 0.6
    labels, counts = tw.label(batch, device=device)
    filled = tw.fill_holes(batch, device=device)
    for n, c in np.ndindex(3, 2):
        expected, count = ndimage.label(batch[n, ..., c])
        assert (labels[n, ..., c] == expected).all() and counts[n, c] == count
        assert (filled[n, ..., c] == ndimage.binary_fill_holes(batch[n, ..., c])).all()


def test_the_launches_do_not_grow_with_the_image_and_pass_the_check():
    small, large = (tw.explain(tw.label, spiral(n, n)).launches for n in (200, 1500))
    assert small == large
    assert tw.check(tw.label, spiral(40, 70), 2)
    assert tw.check(tw.fill_holes, spiral(40, 70))


@pytest.mark.parametrize("connectivity", [0, 4, 8, 1.5])
def test_a_connectivity_counts_axes(connectivity):
    with pytest.raises(tw.Error, match="connectivity"):
        tw.label(np.eye(3), connectivity)


def by_opencv(img, low, high):
    return cv2.Canny(img, low, high, L2gradient=True) > 0


def test_canny_equals_opencv(device):
    noise = np.random.default_rng(2).integers(0, 256, (97, 203), np.uint8)
    for img in (data.camera()[100:197, 150:353], noise, noise // 128 * 255, noise * 0):
        for low, high in ((50.0, 150.0), (400.5, 90.25), (0.0, 0.0), (-5.0, 600.0)):
            found = tw.canny(img.copy(), low, high, device=device)
            np.testing.assert_array_equal(found, by_opencv(img, low, high), strict=True)


def test_canny_blurs_first_and_takes_the_steepest_channel():
    photos = np.stack([data.astronaut()[:150, :170], data.coffee()[100:250, 200:370]])
    for photo, found in zip(photos, tw.canny(photos, 20, 70, sigma=1.5), strict=True):
        assert (found == by_opencv(tw.gaussian(photo, 1.5), 20, 70)).all()


def test_canny_of_a_volume():
    plane = data.camera()[100:160, 150:230]
    found = tw.canny(np.stack([plane] * 3), 4 * 50, 4 * 150, layout="DHW")
    assert (found == by_opencv(plane, 50, 150)).all()
    distance = np.linalg.norm(np.indices((33, 33, 33)) - 16, axis=0)
    shell = tw.canny(np.float32(1 / (1 + np.exp(distance - 10))), 1, 4, layout="DHW")
    assert abs(distance[shell] - 10).max() < 1 and ndimage.binary_fill_holes(shell)[16, 16, 16]


def test_canny_takes_thresholds_that_are_computed():
    img = data.camera()[:90, :120]
    found = tw.fuse(lambda img: tw.canny(img, img.max() / 64, img.max() / 32))(img)
    assert found.any() and (found == by_opencv(img, img.max() / 64, img.max() / 32)).all()
