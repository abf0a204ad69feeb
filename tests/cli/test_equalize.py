"""`tilewise equalize`: its curves, hues, depths, transparency and holes."""

import colorsys

import cv2
import numpy as np
import pytest
import tifffile

import tilewise as tw
from tests.support.samples import difference, noise, succeeds, tilewise

DIM = noise((40, 56, 3)) // 4 + 60
GREY = DIM[..., 0].copy()


def equalized(img, *words, suffix=".png"):
    tw.imwrite("a" + suffix, img)
    succeeds("equalize", "a" + suffix, "b" + suffix, "--overwrite", *words)
    return tw.imread("b" + suffix)


def test_grey_is_opencvs_at_any_depth():
    assert difference(equalized(GREY), cv2.equalizeHist(GREY)).max() <= 1
    expected, words = cv2.createCLAHE(3.0, (2, 2)).apply(GREY), ["--clip-limit", 3, "--grid", 2]
    assert difference(equalized(GREY, *words), expected).max() <= 1
    assert difference(equalized(GREY, *words, "--depth", 16) / 257, expected).max() <= 1


def test_colours_keep_their_hues():
    found = equalized(DIM)
    luma = found @ [0.299, 0.587, 0.114]
    assert abs(np.quantile(luma, [0, 0.25, 0.75, 1]) - [0, 64, 191, 255]).max() < 2
    is_vivid = np.ptp(found, axis=-1) > 30
    old, new = (
        np.array([colorsys.rgb_to_hsv(*p / 255)[0] for p in x[is_vivid]]) for x in (DIM, found)
    )
    assert is_vivid.mean() > 0.3 and abs((old - new + 0.5) % 1 - 0.5).max() < 0.01


def test_unseen_pixels_are_not_counted():
    img = np.dstack([GREY, np.full_like(GREY, 200)])
    img[:, 20:] = 255, 0
    found = equalized(img)
    assert (found[..., 1] == img[..., 1]).all() and (found[:, 20:] == img[:, 20:]).all()
    assert difference(found[:, :20, 0], cv2.equalizeHist(GREY[:, :20])).max() <= 1


def test_holes_are_not_counted_and_numbers_keep_their_range():
    heights = GREY.astype(np.int16) * 10 - 900
    heights[:, 20:] = -9999
    tifffile.imwrite("a.tif", heights, extratags=[(42113, "s", 0, "-9999", True)])
    succeeds("equalize", "a.tif", "b.tif")
    found, known = tifffile.imread("b.tif"), heights[:, :20]
    expected = known.min() + cv2.equalizeHist(GREY[:, :20]) / 255 * np.ptp(known)
    assert (found[:, 20:] == -9999).all() and difference(found[:, :20], expected).max() < 2


@pytest.mark.parametrize("words", ["--grid 0", "--clip-limit -1", "--clip-limit nan"])
def test_a_bad_option_is_a_mistake_on_the_command_line(words):
    tw.imwrite("a.png", GREY)
    assert tilewise("equalize", "a.png", "b.png", *words.split())[0] == 2
