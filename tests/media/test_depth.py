"""Results at another depth or range than their file's: right, or an error that names the option."""

import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile

import tilewise as tw
from tests.support.samples import difference, fails, loses, noise, ramp, spares, succeeds
from tilewise.media.effects.depth import DepthConverter
from tilewise.media.effects.filtering import Filter, ImageEffect
from tilewise.media.picture import Picture

FUNCTIONS = """
import tilewise as tw

@tw.fuse(dtype="uint8")
def glow(img, level=180):
    return img + tw.gaussian(tw.maximum(img - level, 0), 8.0)

@tw.stencil
def slope(img):
    return img[0, 1] - img[0, -1]

@tw.stencil
def scaled(img, gain):
    return gain * img[0, 0]
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("f.py").write_text(FUNCTIONS)


@pytest.mark.parametrize(("dtype", "scale"), [("u2", 257), ("f4", 1 / 255)])
@pytest.mark.parametrize(
    "words", [["f.py:glow"], ["f.py:scaled", "--set", "gain=1.0", "--set", "dtype=uint8"]]
)
def test_a_function_for_8_bits_asks_for_that_depth(words, dtype, scale, device):
    tw.imwrite("a.png", ramp())
    tw.imwrite("a.tif", (ramp() * np.float64(scale)).astype(dtype))
    words = ["run", *words, "--device", device]
    assert "--depth 8" in fails(*words, "a.tif", "b.tif") and not Path("b.tif").exists()
    succeeds(*words, "a.tif", "b.tif", "--depth", 8)
    succeeds(*words, "a.png", "b.png")
    np.testing.assert_array_equal(tw.imread("b.tif"), tw.imread("b.png"), strict=True)


def test_a_function_that_brings_16_bits_to_8_needs_no_option():
    tw.imwrite("a.tif", ramp() * np.uint16(200))
    succeeds("run", "f.py:scaled", "a.tif", "b.jpg", "--set", "gain=0.005", "--set", "dtype=uint8")
    assert difference(tw.imread("b.jpg"), ramp()).mean() < 2


@pytest.mark.parametrize(("channels", "dtype"), [(3, "u1"), (4, "u1"), (3, "u2")])
@pytest.mark.parametrize(("gain", "cause"), [(2.0, "fit"), (0.004, "black"), ("nan", "NaN")])
def test_a_result_that_a_picture_would_spoil_is_refused(channels, dtype, gain, cause):
    tw.imwrite("a.png", noise((8, 8, channels), dtype))
    words = "run", "f.py:scaled", "--set", f"gain={gain}", "a.png"
    line = fails(*words, "b.png")
    assert cause in line and "--range" in line and not Path("b.png").exists()
    succeeds(*words, "b.tif")


def test_range_says_what_is_black_and_white(device):
    tw.imwrite("a.png", image := noise((8, 9)))
    slope = np.roll(image, -1, 1).astype(int) - np.roll(image, 1, 1)
    words = "run", "f.py:slope", "a.png", "b.png", "--mode", "wrap", "--device", device
    assert f"--range {slope.min()} {slope.max()} " in fails(*words)
    succeeds(*words, "--range", -255, 255, "--depth", 16)
    assert difference(tw.imread("b.png"), (slope + 255) * (65535 / 510)).max() <= 0.51
    succeeds(*words, "--range", 0, 255)
    np.testing.assert_array_equal(tw.imread("b.png"), slope.clip(0).astype("u1"), strict=True)
    nan = "run", "f.py:scaled", "--set", "gain=nan", "--range", 0, 1, "a.png"
    assert "NaNs" in spares(*nan)


def test_a_function_with_a_narrower_result_runs_once_for_each_later_frame():
    asked = []

    def high_byte(img, dtype=np.uint8, **keywords):
        asked.append(dtype)
        return (img >> 8).astype(dtype)

    apply = Filter(ImageEffect(high_byte, saturates=False), DepthConverter(None))
    for _ in range(3):
        assert np.array_equal(apply(Picture(ramp() * np.uint16(257))).pixels, ramp())
    assert asked == [np.uint8, *[np.float32] * 3]


def test_a_dark_picture_may_stay_dark():
    tw.imwrite("a.png", image := noise((8, 8)) % 3)
    succeeds("run", "f.py:scaled", "a.png", "a.png", "--set", "gain=1.0")
    np.testing.assert_array_equal(tw.imread("a.png"), image)


def test_white_stays_white_in_another_type():
    tw.imwrite("a.tif", ramp() * np.uint16(257))
    assert "rounded to uint8" in loses("blur", "a.tif", "a.jpg")
    assert difference(tw.imread("a.jpg"), tw.gaussian(ramp(), 2)).mean() < 2
    succeeds("blur", "a.tif", "a.jpg", "--depth", 8)
    assert "takes --depth 8," in fails("blur", "a.tif", "a.jpg", "--depth", 16)
    tw.imwrite("a.png", ramp())
    succeeds("blur", "a.png", "b.tif", "--depth", 32)
    np.testing.assert_allclose(tw.imread("b.tif"), tw.gaussian(ramp() / 255, 2), atol=1e-6)
    assert "not linear light" in loses("blur", "a.png", "a.exr", "--sigma", 0)
    np.testing.assert_allclose(tw.imread("a.exr"), ramp() / 255, atol=1e-6)
    tw.imwrite("a.png", image := noise((8, 8, 4)) | 1)
    succeeds("blur", "a.png", "b.png", "--depth", 16, "--sigma", 0)
    np.testing.assert_array_equal(tw.imread("b.png"), image * np.uint16(257), strict=True)


@pytest.mark.parametrize(
    "values", [np.float32([480, 520]), np.int16([-5, 900]), np.uint16([0, 200])]
)
def test_measurements_need_a_range_to_become_a_picture(values):
    tw.imwrite("a.tif", values.repeat(8) * np.ones((8, 1), values.dtype))
    assert f"--range {values[0]:g} {values[1]:g} " in fails("denoise", "a.tif", "a.bmp")
    succeeds("denoise", "a.tif", "a.bmp", "--range", *values)
    assert tw.imread("a.bmp")[0].tolist() == [0] * 8 + [255] * 8


def test_12_bit_tiff_keeps_its_values_and_its_white():
    image = np.uint16([100, 4000]).repeat(8) * np.ones((8, 1), np.uint16)
    tifffile.imwrite("a.tif", image, bitspersample=12)
    np.testing.assert_array_equal(tw.imread("a.tif"), image)
    succeeds("sharpen", "a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as tiff:
        assert tiff.pages[0].bitspersample == 12
        np.testing.assert_array_equal(tiff.asarray(), tw.unsharp(image, 1.5).clip(0, 4095))
    for name, white in (("a.png", 65535), ("a.jxl", 4095), ("a.jp2", 4095)):
        succeeds("denoise", "a.tif", name)
        assert difference(imagecodecs.imread(name), image * (white / 4095)).max() <= 0.5
    succeeds("denoise", "a.tif", "a.bmp", "--depth", 8)
    assert difference(tw.imread("a.bmp"), image * (255 / 4095)).max() <= 0.5
    succeeds("run", "f.py:scaled", "a.tif", "b.tif", "--set", "gain=2.0")
    np.testing.assert_array_equal(tw.imread("b.tif"), image * 2)
    Path("a.cube").write_text("LUT_1D_SIZE 2\n1 1 1\n0 0 0\n")
    succeeds("grade", "a.tif", "b.tif", "--lut", "a.cube")
    np.testing.assert_array_equal(tw.imread("b.tif")[..., 0], 4095 - image)
