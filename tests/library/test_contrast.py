"""Otsu's threshold, equalization and CLAHE, against scikit-image and OpenCV."""

import cv2
import numpy as np
import pytest
from skimage.filters import threshold_otsu

import tilewise as tw
from tests.support import hosts


def pictures(shape, dtype):
    """A dim slope with noise, two kinds of pixel, two values, and one."""
    rng = np.random.default_rng(0)
    top = np.iinfo(dtype).max if np.dtype(dtype).kind != "f" else 1
    slope = np.linspace(0.1, 0.3, np.prod(shape)).reshape(shape) + 0.1 * rng.random(shape)
    classes = rng.normal(rng.choice([0.3, 0.7], shape, p=[0.7, 0.3]), 0.08).clip(0, 1)
    shades = slope, classes, rng.choice([0.0, 1.0], shape), np.full(shape, 0.4)
    return [(each * top).astype(dtype) for each in shades]


def difference(a, b):
    assert a.shape == b.shape
    return abs(a.astype(float) - b).max()


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_otsu_is_scikit_images(device, dtype):
    for img in pictures((40, 70), dtype):
        found = tw.otsu(img, device=device)
        assert found.dtype == dtype and found == threshold_otsu(img)


def test_otsu_of_wide_integers_and_of_nan():
    img = pictures((40, 70), "u1")[1]
    deep = pictures((40, 70), "i2")[1] // 64 - 99
    assert tw.otsu(deep) == threshold_otsu(deep)
    assert tw.otsu(img.astype("i4") - 2**30) == threshold_otsu(img) - 2**30
    spread = img.astype("i4") << 20
    assert ((spread > tw.otsu(spread)) == (img > threshold_otsu(img))).all()
    holed = np.where(img % 7 == 0, np.float32(np.nan), img)
    assert tw.otsu(holed) == threshold_otsu(holed[img % 7 > 0])
    assert np.isnan(tw.otsu(holed * np.nan))


def by_numpy(img):
    values, counts = np.unique(img, return_counts=True)
    above = np.cumsum(counts) - counts[0]
    return (above / above[-1])[np.searchsorted(values, img)]


def test_equalize_is_opencvs(device):
    for img in pictures((40, 70), "u1"):
        assert difference(tw.equalize(img, device=device), cv2.equalizeHist(img)) == 0
    deep = pictures((40, 70), "u2")[1]
    assert difference(tw.equalize(deep, device=device), by_numpy(deep) * 65535) < 0.51


def test_clahe_is_opencvs(device, shape=(96, 125), dtype="u1", grid=(8, 8)):
    for img in pictures(shape, dtype):
        for limit in (2.0, 0.0, 0.1, 5.7, 40.0):
            expected = cv2.createCLAHE(limit, grid[::-1]).apply(img)
            assert difference(tw.clahe(img, limit, grid, device=device), expected) <= 1


def test_clahe_of_whole_tiles_and_of_16_bits():
    test_clahe_is_opencvs("cpu", (262, 580), "u2", (1, 2))


def test_clahe_of_a_flat_image_that_the_tiles_do_not_divide_is_flat():
    for shape in ((96, 125), (37, 51), (3, 2)):
        assert np.ptp(tw.clahe(np.full(shape, 100, np.uint8))) == 0
    assert np.ptp(tw.clahe(np.full((37, 51), 0.4, np.float32))) == 0


def test_floats_run_from_0_to_1_and_keep_nan():
    img = pictures((37, 51), "u1")[1]
    shades = img / np.float32(255)
    assert difference(tw.clahe(shades) * 255, tw.clahe(img)) < 1
    is_known = img % 7 > 0
    found = tw.equalize(np.where(is_known, shades, np.nan))
    assert difference(found[is_known], by_numpy(img[is_known])) < 1e-6
    assert np.isnan(found[~is_known]).all()


def all_three(img):
    return tw.equalize(img), tw.clahe(img, 3.0, 2), img > tw.otsu(img, keepdims=True)


def test_each_sample_and_channel_is_by_itself():
    planes = np.reshape(pictures((21, 30), "u1"), (2, 2, 21, 30))
    found = tw.fuse(all_three)(np.moveaxis(planes, 1, -1).copy())
    for n, c in np.ndindex(2, 2):
        plane = planes[n, c]
        local = cv2.createCLAHE(3.0, (2, 2)).apply(plane)
        assert difference(found[0][n, ..., c], cv2.equalizeHist(plane)) == 0
        assert difference(found[1][n, ..., c], local) <= 1
        assert (found[2][n, ..., c] == (plane > threshold_otsu(plane))).all()


def test_volumes_and_signals():
    img = pictures((32, 48), "u1")[0]
    volume = np.stack([img] * 4)
    found = tw.clahe(volume, 0, (2, 4, 4), layout="DHW")
    assert difference(found[1], cv2.createCLAHE(0, (4, 4)).apply(img)) <= 1
    signal = img.ravel()
    expected = cv2.createCLAHE(2.0, (8, 1)).apply(signal[None])[0]
    assert difference(tw.clahe(signal), expected) <= 1


def test_empty_images():
    for result in tw.fuse(all_three)(np.zeros((0, 5), np.uint8)):
        assert result.shape == (0, 5)


def test_they_export_for_other_sizes_and_pass_the_checks():
    img = pictures((45, 61), "u1")[0]
    exported = tw.export(tw.clahe, img[:33, :50], target="wgsl")
    found = hosts.run_wgsl(exported, {"img": img}, height=45, width=61)["result"]
    assert difference(found, cv2.createCLAHE(2.0).apply(img)) <= 1
    assert tw.export(tw.fuse(all_three), img, target="metal").launches
    assert tw.check(tw.fuse(all_three), img).ok


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda img: tw.equalize(img.astype("i4")), "8 or 16 bits"),
        (lambda img: tw.clahe(img, -1.0), "clip_limit must be"),
        (lambda img: tw.clahe(img, np.nan), "clip_limit must be"),
        (lambda img: tw.clahe(img, grid=0), "grid must be"),
        (lambda img: tw.clahe(img, grid=(1, 2, 3)), "one for each of the 2"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tw.Error, match=message):
        call(np.zeros((4, 4), np.uint8))
