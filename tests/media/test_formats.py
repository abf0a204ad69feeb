"""The formats beyond PNG, JPEG, TIFF and WebP."""

import base64
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import OpenEXR
import pillow_heif
import pytest
from PIL import Image, ImageCms

import tilewise as tw
from tests.support.samples import difference, fails, loses, noise, ramp, spares, succeeds

# A flat 8x8 picture of (60, 120, 180) with an Adobe RGB profile, through `cjxl -d 1`.
LOSSY_JXL = base64.b64decode(
    "/wpBQApvFQNyYiKAsBpug0ohhmzO9/MltjN1gXv52SKG2tILGnYbMEYaIGYaML72jyUsaD8lFYlMDBaZEN/74U02DgBk"
    "Dptz+Qle4rFWgo0TjuCmA++JhlaFzOQoaOKzGUw6/pDvIPEpLAUt+7QoKHT4bEKD1KSQWSp5Qp4OSPChwEIBLelDCwoo"
    "xIEPG0IMSDGhQIaFSt4IJ51sBo/F4ZNYHM6nOTphw4AHCw58SLgfTt4D/5qfx5o7Er97pBfDSwz3Deg3JXwuHi6aBgYs"
    "hvOpoOwKSNTD+MMBsV0DABKIAgDUAF3lEgAAFSqjjBu8nOv58kOHxbSN6wxttW1hSaLIODZJJ3BIEkvAxgUYhkEAZu67"
    "4sBoKkkA"
)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_others(name):
    if name.endswith(".heic"):
        return np.asarray(pillow_heif.open_heif(name).to_pillow())
    return imagecodecs.imread(name) if name.endswith(".jxl") else np.asarray(Image.open(name))


@pytest.mark.parametrize("channels", [(), (3,), (4,)])
@pytest.mark.parametrize("name", ["a.avif", "a.heic", "a.jxl", "a.jp2", "a.j2k", "a.bmp"])
def test_a_picture_is_written_read_and_filtered_in_place(name, channels):
    image = np.dstack([ramp(), ramp()[..., 0]])[..., slice(*channels) if channels else 0]
    if name == "a.bmp" and channels == (4,):
        with pytest.raises(tw.Error, match="transparency"):
            tw.imwrite(name, image)
        return
    tolerance = 2 if name in ("a.avif", "a.heic") else 0
    tw.imwrite(name, image)
    assert difference(by_others(name), image).mean() <= tolerance
    assert difference(tw.imread(name), image).mean() <= tolerance
    tw.imwrite("a.png", tw.imread(name))
    for each in (name, "a.png"):
        succeeds("blur", each, each)
    assert difference(by_others(name), tw.imread("a.png")).mean() <= tolerance


@pytest.mark.parametrize("name", ["a.avif", "a.heic", "a.jxl", "a.jp2"])
def test_quality_makes_a_smaller_file(name):
    image, sizes = ramp(64, 64) + noise((64, 64, 3)) // 16, []
    for quality in (None, 40):
        tw.imwrite(name, image, quality=quality)
        sizes.append(Path(name).stat().st_size)
    assert sizes[1] < sizes[0] and difference(tw.imread(name), image).mean() < 8


@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize("name", ["a.avif", "a.heic", "a.jxl", "a.jp2"])
def test_deep_pictures_keep_their_brightness_and_depth(name, bits):
    stored = np.rint(ramp() * ((2**bits - 1) / 255)).astype(np.uint16)
    if name == "a.heic":
        pillow_heif.encode(f"RGB;{bits}", (56, 40), stored.tobytes(), name, quality=95)
    else:
        imagecodecs.imwrite(name, stored, bitspersample=bits)
    succeeds("blur", name, name, "--sigma", 0)
    if name == "a.heic":
        again = pillow_heif.open_heif(name, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    else:
        again = imagecodecs.imread(name)
    assert difference(again, stored).mean() < 2**bits / 100
    succeeds("blur", name, "a.png", "--sigma", 0)
    assert difference(tw.imread("a.png") / 257, ramp()).mean() < 2
    assert "16 bits, which were rounded to 12" in loses("blur", "a.png", "b.avif")


def test_hdr_colour_spaces_are_carried_or_named():
    deep = ramp().astype(np.uint16) * 4
    imagecodecs.imwrite("a.avif", deep, level=90, bitspersample=10, primaries=9, transfer=16)
    for source, target in (("a.avif", "b.avif"), ("b.avif", "c.heic"), ("c.heic", "d.png")):
        succeeds("blur", source, target)
    assert b"cICP\x09\x10\0\1" in Path("d.png").read_bytes()
    assert "the colour space" in loses("blur", "d.png", "e.tif")


@pytest.mark.parametrize("name", ["a.avif", "a.heic"])
def test_a_phones_picture_is_upright_and_keeps_its_description(name):
    exif = Image.Exif()
    exif[274], exif[272] = 6, "a phone"
    options = {"exif": exif.tobytes(), "icc_profile": PROFILE, "xmp": b"<x/>", "quality": 95}
    if name == "a.heic":
        pillow_heif.encode("RGB", (56, 40), ramp().tobytes(), name, **options)
    else:
        Image.fromarray(ramp()).save(name, **options)
    succeeds("blur", name, name, "--sigma", 0)
    succeeds("blur", name, "a.png", "--sigma", 0)
    with Image.open("a.png") as image:
        assert difference(image, np.rot90(ramp(), -1)).mean() < 3
        assert (image.getexif()[272], image.getexif().get(274, 1)) == ("a phone", 1)
        assert (image.info["icc_profile"], image.info["xmp"]) == (PROFILE, b"<x/>")


def test_a_heic_with_more_pictures_is_not_replaced():
    images = pillow_heif.from_bytes("RGB", (56, 40), ramp().tobytes())
    images.add_frombytes("RGB", (56, 40), ramp()[::-1].tobytes())
    images.save("a.heic")
    assert "other pictures" in spares("blur", "a.heic")


def test_lossy_jpeg_xl_is_read_in_the_colours_of_its_profile():
    Path("a.jxl").write_bytes(LOSSY_JXL)
    assert abs(tw.imread("a.jxl") - np.array([60, 120, 180])).max() <= 3
    succeeds("blur", "a.jxl", "a.png")
    assert Image.open("a.png").info["icc_profile"][16:20] == b"RGB "
    succeeds("blur", "a.jxl", "a.jxl")
    succeeds("blur", "a.jxl", "b.png")
    assert Image.open("b.png").info["icc_profile"] == Image.open("a.png").info["icc_profile"]
    tw.imwrite("a.jxl", ramp() * np.uint16(257))
    succeeds("blur", "a.jxl", "a.png")
    assert "icc_profile" not in Image.open("a.png").info  # it is sRGB, and not linear light


def test_jpeg_xl_keeps_floats_frames_and_exif():
    tw.imwrite("a.jxl", floats := (ramp() / 200).astype("f4"))
    np.testing.assert_array_equal(tw.imread("a.jxl"), floats, strict=True)
    imagecodecs.imwrite("a.jxl", frames := noise((3, 8, 9, 3)), lossless=True)
    np.testing.assert_array_equal(tw.imread("a.jxl"), frames)
    first, *rest = map(Image.fromarray, frames)
    first.save("a.png", save_all=True, append_images=rest, duration=40)
    succeeds("blur", "a.png", "a.jxl")
    succeeds("blur", "a.jxl", "b.png", "--sigma", 0)
    np.testing.assert_array_equal(tw.imread("b.png"), tw.gaussian(frames, 2))
    assert Image.open("b.png").info["duration"] == 40
    exif = Image.Exif()
    exif[272] = "a camera"
    Image.fromarray(ramp()).save("a.jpg", exif=exif)
    succeeds("blur", "a.jpg", "a.jxl")
    succeeds("blur", "a.jxl", "b.jpg")
    assert Image.open("b.jpg").getexif()[272] == "a camera"


def test_exr_keeps_its_light_channels_and_header():
    opacity = np.linspace(0.1, 1, 56) * np.ones((40, 1))
    rgba = np.dstack([ramp() / 20 * opacity[..., None], opacity]).astype("f2")
    depth = noise((40, 56), "f4")
    OpenEXR.File({"owner": "Zoë"}, {"RGBA": rgba, "Z": depth}).write("a.exr")
    np.testing.assert_allclose(tw.imread("a.exr")[..., :3], ramp() / 20, rtol=2e-3)
    succeeds("blur", "a.exr", "a.exr")
    result = OpenEXR.File("a.exr")
    assert result.header()["owner"] == "Zoë" and result.channels()["RGBA"].pixels.dtype == "f2"
    np.testing.assert_allclose(result.channels()["RGBA"].pixels, tw.gaussian(rgba, 2), rtol=2e-3)
    np.testing.assert_array_equal(result.channels()["Z"].pixels, depth)
    assert "--range" in fails("blur", "a.exr", "a.png")
    assert "the channels Z" in loses("blur", "a.exr", "a.png", "--range", 0, 12)


def test_radiance_keeps_its_light_and_exposure():
    cv2.imwrite("a.hdr", (light := (ramp() / 20).astype("f4"))[..., ::-1])
    data = Path("a.hdr").read_bytes()
    Path("a.hdr").write_bytes(data.replace(b"FORMAT", b"EXPOSURE=2\nFORMAT"))
    succeeds("blur", "a.hdr", "a.hdr")
    assert b"EXPOSURE=2\n" in Path("a.hdr").read_bytes()
    assert difference(cv2.imread("a.hdr", -1)[..., ::-1], tw.gaussian(light, 2)).max() < 0.15


@pytest.mark.parametrize("loop", [{}, {"loop": 0}, {"loop": 3}])
def test_a_gif_keeps_its_frames_times_and_transparency(loop):
    frames = np.uint8([[250, 0, 0, 255], [0, 9, 200, 255], [0, 0, 0, 0]])[noise((3, 12, 10)) % 3]
    first, *rest = map(Image.fromarray, frames)
    times = {"duration": [40, 80, 120], "disposal": 2}
    first.save("a.gif", save_all=True, append_images=rest, **times, **loop)
    succeeds("blur", "a.gif", "a.gif", "--sigma", 0)
    result = tw.imread("a.gif")
    np.testing.assert_array_equal(result * (result[..., 3:] > 0), frames)
    with Image.open("a.gif") as image:
        assert image.info.get("loop") == loop.get("loop")
        image.seek(1)
        assert image.info["duration"] == 80
    assert "partial transparency" in spares("blur", "a.gif")


def test_a_gif_has_256_colours():
    tw.imwrite("a.gif", image := noise((256, 3))[noise((40, 40))])
    np.testing.assert_array_equal(tw.imread("a.gif"), image)
    assert "256 colours" in loses("blur", "a.gif", "b.gif")
