"""`tw.imread` and `tw.imwrite`."""

import io
import os
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

import tilewise as tw
from tests.support.samples import (
    difference,
    encoded,
    file_size_limit,
    loses,
    noise,
    public,
    ramp,
    spares,
    succeeds,
    tilewise,
)

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SHAPES = [(9, 7), (9, 7, 2), (9, 7, 3), (9, 7, 4), (1, 1), (3, 4), (4, 3, 3)]
EXTENSIONS = ".png .jpg .webp .tif .npy .avif .heic .jxl .jp2 .j2k .exr .hdr .gif .bmp".split()


def sample_for(name, shape):
    return abs(noise(shape, "f4")) if name.endswith((".exr", ".hdr")) else noise(shape)


def as_rgba(pixels):
    pixels = np.atleast_3d(pixels)
    colours = pixels[..., [0, 1, 2] if pixels.shape[2] > 2 else [0, 0, 0]]
    opaque = np.full(pixels.shape[:2], np.iinfo(pixels.dtype).max, pixels.dtype)
    return np.dstack([colours, opaque if pixels.shape[2] % 2 else pixels[..., -1]])


def test_pngsuite_reads_as_other_decoders_read_it_and_survives_blur(tmp_path):
    paths = public("pngsuite/*.png")
    for path in paths:
        ours = tw.imread(path)
        if ours.dtype == np.uint16:  # Pillow has its own decoder, but keeps only the high bytes
            theirs = np.atleast_3d(cv2.imread(str(path), cv2.IMREAD_UNCHANGED))
            theirs = as_rgba(theirs)[..., [2, 1, 0, 3]]
            key = Image.open(path).info.get("transparency")
            if isinstance(key, int):
                theirs[theirs[..., 0] == key, 3] = 0
        else:
            theirs = np.array(ImageOps.exif_transpose(Image.open(path)).convert("RGBA"))
            if path.name == "tbbn0g04.png":  # its 4-bit key, which some Pillows leave unscaled
                theirs[theirs[..., 0] == 255, 3] = 0
        np.testing.assert_array_equal(as_rgba(ours), theirs, path.name)
    (tmp_path / "in").mkdir()
    for path in paths:
        (tmp_path / "in" / path.name).symlink_to(path)
    status, _, errors = tilewise("blur", tmp_path / "in", tmp_path / "out", "--sigma", 1)
    assert status == 0 and all("the palette" in line for line in errors.splitlines())
    for path in paths:
        before, after = tw.imread(path), tw.imread(tmp_path / "out" / path.name)
        assert (after.shape, after.dtype) == (before.shape, before.dtype)
        if before.shape[2:] in ((), (3,)):
            np.testing.assert_array_equal(after, tw.gaussian(before, 1))


def test_the_public_exif_samples_come_out_upright():
    upright, *others = map(tw.imread, public("exif/*.jpg"))
    assert upright.shape[0] > upright.shape[1] and len(others) == 7
    assert all(difference(each, upright).mean() < 3 for each in others)  # each shows its number


@pytest.mark.parametrize("extension", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(tmp_path, extension, orientation):
    exif = Image.Exif()
    exif[274], exif[272] = orientation, "a camera"
    Image.fromarray(ramp()).save(path := tmp_path / f"in{extension}", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    assert tw.imread(path).flags.c_contiguous
    np.testing.assert_array_equal(tw.imread(path), expected)
    succeeds("blur", path, path, "--sigma", 0)
    assert Image.open(path).getexif().get(274, 1) == 1
    assert Image.open(path).getexif()[272] == "a camera"
    assert difference(Image.open(path), expected).mean() < 2


@pytest.mark.parametrize(
    ("extension", "dtype"),
    [(".png", "u1"), (".PNG", "u2"), (".Tiff", "u1"), (".tif", "u2"), (".tif", "i2"),
     (".tif", "f2"), (".tif", "f4"), (".tif", "f8"), (".NPY", "f4"), (".npy", "i8")],
)  # fmt: skip
def test_what_is_written_is_read_back(tmp_path, extension, dtype):
    for shape in SHAPES:
        pixels, path = noise(shape, dtype)[::-1], tmp_path / f"a{extension}"
        tw.imwrite(path, pixels)
        np.testing.assert_array_equal(tw.imread(path), pixels, strict=True)
        assert tw.imread(path).flags.writeable
    assert os.listdir(tmp_path) == [path.name]


def test_other_programs_read_16_bit_colour_and_lossless_webp(tmp_path):
    for name, dtype in (("a.png", "u2"), ("a.tif", "u2"), ("a.webp", "u1")):
        tw.imwrite(tmp_path / name, pixels := noise((8, 9, 3), dtype))
        theirs = cv2.imread(str(tmp_path / name), cv2.IMREAD_UNCHANGED)
        np.testing.assert_array_equal(theirs[..., ::-1], pixels, strict=True)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize(("mode", "shown"), [("P", "RGB"), ("1", "L")])
def test_palettes_and_single_bits_are_expanded(tmp_path, kind, mode, shown):
    image = Image.fromarray(ramp()).convert(mode)
    (tmp_path / "a").write_bytes(encoded(image, kind))
    np.testing.assert_array_equal(tw.imread(tmp_path / "a"), image.convert(shown), strict=True)


def test_a_transparent_palette_entry_becomes_alpha(tmp_path):
    image = Image.fromarray(ramp()).quantize(8)
    image.save(tmp_path / "a.png", transparency=2)
    np.testing.assert_array_equal(tw.imread(tmp_path / "a.png")[..., 3] == 0, np.array(image) == 2)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_becomes_rgb(tmp_path, kind):
    inks = np.dstack([255 - ramp(), np.full(ramp().shape[:2], 51, np.uint8)])
    image = Image.frombytes("CMYK", inks.shape[1::-1], inks.tobytes())
    (tmp_path / "a").write_bytes(encoded(image, kind))
    assert difference(tw.imread(tmp_path / "a"), ramp() * 0.8).mean() < 2


def press_profile():
    """The least ICC profile for CMYK: a table of Lab values at the corners of the inks' range."""
    corners = np.array(list(np.ndindex(2, 2, 2, 2)))
    lab = [240, 128, 128] + corners @ [[-50, -30, -40], [-60, 60, 0], [-10, 0, 70], [-110, 0, 0]]
    identity = np.eye(3, dtype=">i4") * 65536
    table = b"mft1\0\0\0\0\4\3\2\0" + identity.astype(">i4").tobytes() + bytes(range(256)) * 4
    table += lab.astype(np.uint8).tobytes() + bytes(range(256)) * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"scnrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_cmyk_goes_through_its_profile(tmp_path, name):
    Image.fromarray(ramp()).convert("CMYK").save(
        path := tmp_path / name, icc_profile=press_profile()
    )
    profiles = io.BytesIO(press_profile()), io.BytesIO(PROFILE)
    expected = ImageCms.profileToProfile(Image.open(path), *profiles, outputMode="RGB")
    # Releases of Little CMS put the perceptual black point a few levels apart.
    assert difference(tw.imread(path), expected).max() <= 8
    assert difference(expected, ramp()).mean() > 30
    assert "CMYK" in spares("blur", path)
    assert "CMYK" in loses("blur", path, path.with_stem("b"))
    assert Image.open(path.with_stem("b")).info["icc_profile"][16:20] == b"RGB "


def test_tiff_as_scanners_and_editors_write_it(tmp_path):
    path, colour = tmp_path / "a.tif", ramp()
    tifffile.imwrite(path, colour[..., 0], photometric="miniswhite")
    np.testing.assert_array_equal(tw.imread(path), 255 - colour[..., 0])
    tifffile.imwrite(path, colour[..., 0] > 99, photometric="miniswhite")
    np.testing.assert_array_equal(tw.imread(path), np.where(colour[..., 0] > 99, 0, 255))
    Image.fromarray(colour[..., 0] > 99).save(path, compression="group4")
    np.testing.assert_array_equal(tw.imread(path), np.where(colour[..., 0] > 99, 255, 0))
    planes = np.moveaxis(colour, -1, 0).astype(">u2")
    tifffile.imwrite(path, planes, photometric="rgb", planarconfig="separate", compression="lzw")
    np.testing.assert_array_equal(tw.imread(path), colour)
    tifffile.imwrite(path, colour, compression="jpeg", tile=(16, 16), bigtiff=True)
    assert difference(tw.imread(path), colour).mean() < 2
    tifffile.imwrite(path, np.uint8([[[40, 20, 0, 51]]]), photometric="rgb", extrasamples=[1])
    assert tw.imread(path).tolist() == [[[200, 100, 0, 51]]]
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(colour)
        tiff.write(colour[::4, ::4], subfiletype=1)
    np.testing.assert_array_equal(tw.imread(path), colour)


def test_every_page_is_read_and_filtered(tmp_path):
    path, stack = tmp_path / "a.tif", noise((2, 3, 12, 10), "u2")
    for options in ({}, {"truncate": True}):
        tifffile.imwrite(path, stack, imagej=True, metadata={"axes": "TZYX"}, **options)
        np.testing.assert_array_equal(tw.imread(path), stack.reshape(6, 12, 10))
        succeeds("blur", path, path)
        np.testing.assert_array_equal(tifffile.imread(path), tw.gaussian(stack, 2, layout="NNHW"))
    pages = [noise((12, 10)), noise((6, 7, 3)), noise((8, 9, 6), "f4")]
    with tifffile.TiffWriter(path) as tiff:
        for page, kind in zip(pages, ("minisblack", "rgb", "minisblack"), strict=True):
            tiff.write(page, photometric=kind, planarconfig="contig" if page.ndim > 2 else None)
    with pytest.raises(tw.Error, match="pages differ"):
        tw.imread(path)
    succeeds("blur", path, path)
    with tifffile.TiffFile(path) as tiff:
        for page, before in zip(tiff.pages, pages, strict=True):
            np.testing.assert_array_equal(
                page.asarray(), tw.gaussian(before, 2, layout="HWC"[: before.ndim])
            )


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_an_animation_keeps_its_frames_and_their_times(tmp_path, name):
    frames = noise((3, 12, 10, 3))
    first, *rest = map(Image.fromarray, frames)
    first.save(
        tmp_path / name, save_all=True, append_images=rest, duration=[40, 80, 120], lossless=True
    )
    succeeds("blur", tmp_path / name, tmp_path / name)
    np.testing.assert_array_equal(tw.imread(tmp_path / name)[..., :3], tw.gaussian(frames, 2))
    with Image.open(tmp_path / name) as image:
        image.seek(1)
        image.load()
        assert image.info["duration"] == 80


@pytest.mark.parametrize("source", [".png", ".jpg", ".webp", ".tif"])
@pytest.mark.parametrize("result", [".png", ".jpg", ".webp", ".tif"])
def test_the_colour_profile_is_kept(tmp_path, source, result):
    Image.fromarray(ramp()).save(tmp_path / f"a{source}", icc_profile=PROFILE, dpi=(300, 300))
    status, _, errors = tilewise("blur", tmp_path / f"a{source}", tmp_path / f"b{result}")
    assert (status, "the resolution" in errors) == (0, result == ".webp" != source)
    info = Image.open(tmp_path / f"b{result}").info
    assert info["icc_profile"] == PROFILE
    assert ".webp" in (source, result) or round(info["dpi"][0]) == 300


def test_16_bit_png_keeps_its_profile_and_gamma(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise((8, 8, 3), "u2"), iccprofile=PROFILE)
    succeeds("blur", tmp_path / "a.tif", path := tmp_path / "a.png")
    data, chunk = path.read_bytes(), b"gAMA" + struct.pack(">I", 50000)
    path.write_bytes(
        data[:33] + b"\0\0\0\4" + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]
    )
    succeeds("blur", path, path)
    info = Image.open(path).info
    assert (info["icc_profile"], info["gamma"], tw.imread(path).dtype) == (PROFILE, 0.5, np.uint16)


def test_any_name_and_a_wrong_extension(tmp_path):
    for name in ("[bold]é 猫 %d: 'x'\n.png", os.fsdecode(b"\xff.png"), "a" * 251 + ".png"):
        tw.imwrite(tmp_path / name, ramp())
        np.testing.assert_array_equal(tw.imread(os.fsencode(tmp_path / name)), ramp())
    (tmp_path / "a.jpg").write_bytes(encoded(ramp(), "WEBP", lossless=True))
    np.testing.assert_array_equal(tw.imread(tmp_path / "a.jpg"), ramp())


@pytest.mark.parametrize(
    ("name", "pixels", "cause"),
    [
        ("a.jpg", noise((4, 4, 4)), "transparency"),
        ("a.jpg", noise((4, 4, 3), "u2"), "uint16"),
        ("a.webp", noise((4, 4, 3), "u2"), "uint16"),
        ("a.png", noise((4, 4), "f4"), "float32"),
        ("a.png", np.array([[-1, 1]]), "int64"),
        ("a.png", noise((2, 8, 8)), "2 pages"),
        ("a.jpg", noise((2, 8, 8, 3)), "2 pages"),
        ("a.webp", noise((1, 20000)), "16,383"),
        ("a.png", noise((0, 4)), "shape"),
        ("a.xyz", noise((4, 4)), ".png"),
    ],
)
def test_a_format_says_what_it_cannot_hold(tmp_path, name, pixels, cause):
    (tmp_path / name).write_bytes(b"before")
    with pytest.raises(tw.Error, match=f"{name}: .*{cause}") as caught:
        tw.imwrite(tmp_path / name, pixels)
    assert isinstance(caught.value, ValueError)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"before"]


def test_masks_lists_and_opaque_alpha_are_written(tmp_path):
    tw.imwrite(tmp_path / "a.png", np.array([[True, False]]))
    assert tw.imread(tmp_path / "a.png").tolist() == [[255, 0]]
    tw.imwrite(tmp_path / "a.png", [[7, 200]])
    np.testing.assert_array_equal(tw.imread(tmp_path / "a.png"), np.uint8([[7, 200]]), strict=True)
    tw.imwrite(tmp_path / "a.jpg", as_rgba(ramp()))
    assert difference(tw.imread(tmp_path / "a.jpg"), ramp()).mean() < 2


@pytest.mark.parametrize("name", [*(f"a{each}" for each in EXTENSIONS), "pages.tif"])
def test_a_file_cut_anywhere_is_refused(tmp_path, name):
    path = tmp_path / name
    tw.imwrite(path, sample_for(name, (3, 16, 16) if name == "pages.tif" else (16, 16, 3)))
    data = path.read_bytes()
    for size in range(0, len(data) - 16, 7):
        path.write_bytes(data[:size])
        with pytest.raises(tw.Error, match=f"{name}: .*(empty|truncated|not a PNG)"):
            tw.imread(path)


def test_missing_and_wrong_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"none\.png: No such file") as caught:
        tw.imread(tmp_path / "none.png")
    assert isinstance(caught.value, tw.Error)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        tw.imwrite(tmp_path / "none" / "a.png", ramp())
    np.save(tmp_path / "a.npy", np.array([print], object))
    with pytest.raises(tw.Error, match="not an image"):
        tw.imread(tmp_path / "a.npy")


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_the_size_limit(tmp_path, extension):
    tw.imwrite(path := tmp_path / f"a{extension}", sample_for(extension, (10, 20, 3)))
    assert tw.imread(path, max_pixels=200).shape == (10, 20, 3)
    with pytest.raises(tw.LimitError, match="200 pixels"):
        tw.imread(path, max_pixels=199)


def test_a_small_file_that_claims_to_be_huge_is_not_decoded(tmp_path):
    data = bytearray(encoded(ramp(), "PNG"))
    data[16:24] = struct.pack(">II", 100_000, 100_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(tw.LimitError, match="10,000,000,000 pixels"):
        tw.imread(tmp_path / "a.png")


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_a_full_disk_leaves_the_old_file(tmp_path, extension):
    tw.imwrite(path := tmp_path / f"a{extension}", pixels := sample_for(extension, (64, 64, 3)))
    before = path.read_bytes()
    for limit in (100, len(before) - 1):
        with pytest.raises(OSError, match="too large") as caught, file_size_limit(limit):
            tw.imwrite(path, pixels)
        assert isinstance(caught.value, tw.Error)
        assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


def test_replacing_keeps_links_and_permissions(tmp_path):
    tw.imwrite(real := tmp_path / "real.png", ramp())
    real.chmod(0o600)
    (link := tmp_path / "link.png").symlink_to(real)
    tw.imwrite(link, [[1]])
    assert link.is_symlink() and tw.imread(real).shape == (1, 1)
    assert real.stat().st_mode & 0o777 == 0o600


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_broken_exif_does_not_stop_a_picture(tmp_path, name):
    entries = [(272, 2, 4, b"cam\0"), (274, 3, 1, b"\6\0\0\0"), (296, 2, 3, b"in\0\0"),
               (0x8769, 4, 1, b"\xff\xff\0\0")]  # fmt: skip
    odd = b"II*\0\x08\0\0\0\4\0" + b"".join(struct.pack("<HHI4s", *e) for e in entries) + bytes(4)
    for data, height in ((b"nonsense", 40), (b"II*\0", 40), (odd, 56)):
        Image.fromarray(ramp()).save(tmp_path / name, exif=b"Exif\0\0" + data)
        succeeds("blur", tmp_path / name, tmp_path / name)
        assert len(tw.imread(tmp_path / name)) == height
    assert Image.open(tmp_path / name).getexif()[272] == "cam"


def test_tiff_keeps_its_place_on_the_map_and_its_bands(tmp_path):
    tags = [
        (33550, "d", 3, (10.0, 10.0, 0.0)),
        (34737, "s", 0, "WGS 84|"),
        (42113, "s", 0, "9999"),
        (315, "s", 0, "Zoë".encode()),
    ]
    path, bands = tmp_path / "a.tif", noise((9, 8, 4), "u2")
    tifffile.imwrite(
        path, bands, photometric="minisblack", planarconfig="contig", extratags=tags,
        extrasamples=[0] * 3, resolution=(0, 0), resolutionunit="inch", byteorder=">",
    )  # fmt: skip
    succeeds("blur", path, path)
    with tifffile.TiffFile(path) as tiff:
        assert [tiff.pages[0].tags[tag[0]].value for tag in tags] == [
            *(t[3] for t in tags[:3]),
            "Zoë",
        ]
        assert tiff.pages[0].photometric == 1
        np.testing.assert_array_equal(tiff.asarray(), tw.gaussian(bands, 2))
