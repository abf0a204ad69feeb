"""What a camera or an editor adds to a picture is carried over, or named as lost."""

import base64
import contextlib
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, IptcImagePlugin, JpegImagePlugin, PngImagePlugin

import tilewise as tw
from tests.support.films import make, smooth
from tests.support.samples import encoded, loses, ramp, spares, succeeds
from tilewise.media.formats.tiff import writing

IPTC = b"\x1c\x02\x78\x00\x09a caption"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def camera_exif(order):
    """With a maker note that points outside itself, as Canon's does, and a thumbnail."""

    def table(entries, following=0):
        rows = (
            struct.pack(f"{order}HHI{'H2x' if kind == 3 else 'I'}", tag, kind, count, value)
            for tag, kind, count, value in entries
        )
        return (
            struct.pack(f"{order}H", len(entries))
            + b"".join(rows)
            + struct.pack(f"{order}I", following)
        )

    parts = {
        0: (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8),
        8: table([(271, 2, 6, 60), (274, 3, 1, 6), (0x8769, 4, 1, 100)], 260),
        60: b"Canon\0",
        100: table([(0x927C, 7, 18, 180), (40962, 3, 1, 56), (40963, 3, 1, 40)]),
        180: table([(6, 2, 7, 220)]),
        220: b"a lens\0",
        260: table([(513, 4, 1, 300), (514, 4, 1, 13)]),
        300: b"the thumbnail",
    }
    data = b""
    for start, part in parts.items():
        data = data.ljust(start, b"\0") + part
    return data


def segment(number, data):
    return bytes([0xFF, 0xE0 + number]) + struct.pack(">H", len(data) + 2) + data


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.avif"])
def test_exif_stays_where_its_maker_note_expects_it(name, order):
    original = camera_exif(order)
    Image.fromarray(ramp()).save("a.jpg", exif=b"Exif\0\0" + original, subsampling=0)
    succeeds("blur", "a.jpg", name)
    with Image.open(name) as image:
        data, exif = image.info["exif"].removeprefix(b"Exif\0\0"), image.getexif()
        details = exif.get_ifd(0x8769)
    assert data[180:240] == original[180:240] and b"thumbnail" not in Path(name).read_bytes()
    assert (exif[271], exif.get(274, 1), exif.get_ifd(-1)) == ("Canon", 1, {})
    assert (details[40962], details[40963]) == image.size == (40, 56)
    assert name != "a.jpg" or image.layer[0][1:3] == (1, 1)
    assert "maker note" in loses("blur", name, "a.tif")


@pytest.mark.parametrize("is_big", [False, True])
def test_exif_gps_and_iptc_pass_through_tiff(is_big, monkeypatch):
    if is_big:
        monkeypatch.setattr(writing, "_MOST_CLASSIC_BYTES", 0)
    exif = Image.Exif()
    exif[272], exif[0x8825] = "a camera", {1: "N", 2: (51.0, 30.0, 0.0)}
    exif[0x8769] = {36867: "2020:01:02 03:04:05", 0xA005: {1: "R98"}}
    resources = b"Photoshop 3.0\08BIM\4\4\0\0" + struct.pack(">I", len(IPTC)) + IPTC
    resources += b"8BIM\4\x0c\0\0\0\0\0\x09thumbnail\0"
    Image.fromarray(ramp()).save("a.jpg", exif=exif, extra=segment(13, resources))
    for source, target in (("jpg", "jpg"), ("jpg", "tif"), ("tif", "tif")):
        succeeds("blur", f"a.{source}", f"a.{target}")
    with tifffile.TiffFile("a.tif") as tiff:
        tags = tiff.pages[0].tags
        assert tags[34665].value["DateTimeOriginal"] == "2020:01:02 03:04:05"
        assert (tags[34853].value["GPSLatitudeRef"], tags[33723].value) == ("N", IPTC)
    assert b"thumbnail" not in Path("a.jpg").read_bytes()
    succeeds("blur", "a.tif", "b.jpg")
    with Image.open("b.jpg") as image:
        exif = image.getexif()
        assert (exif[272], exif.get_ifd(0x8825)[2]) == ("a camera", (51, 30, 0))
        assert exif.get_ifd(0xA005) == {1: "R98"}
        assert IptcImagePlugin.getiptcinfo(image) == {(2, 120): b"a caption"}
    assert "IPTC" in loses("blur", "b.jpg", "b.webp")


def xmp(attributes, elements=""):
    return f'<rdf:Description xmp:Rating="5" {attributes}>{elements}</rdf:Description>'.encode()


@pytest.mark.parametrize(
    ("options", "trailer", "loss"),
    [
        ({"xmp": xmp('hdrgm:Version="1.0"', "<Container:Directory><a/></Container:Directory>")},
         encoded(ramp()[..., 0], "JPEG"), "the gain map"),
        ({"xmp": xmp('GCamera:MotionPhoto="1"')}, b"\0\0\0\x18ftypmp42 and so on", "video"),
        ({"xmp": xmp('GDepth:Format="RangeInverse"'),
          "extra": segment(1, b"http://ns.adobe.com/xmp/extension/\0 data")}, b"", "the depth map"),
        ({"xmp": xmp(""), "extra": segment(1, b"FLIR\0 temperatures")}, b"", "APP1"),
        ({"xmp": xmp("")}, b"a sound clip", "12 bytes after"),
    ],
    ids=["gain map", "motion photo", "depth map", "thermal", "trailer"],
)  # fmt: skip
def test_what_a_phone_attaches_is_never_lost_in_silence(options, trailer, loss):
    Path("a.jpg").write_bytes(encoded(ramp(), "JPEG", **options) + trailer)
    assert loss in spares("blur", "a.jpg")
    assert loss in loses("blur", "a.jpg", "b.jpg")
    assert Image.open("b.jpg").info["xmp"].replace(b" >", b">") == xmp("").replace(b" >", b">")
    succeeds("blur", "b.jpg", "b.jpg")


def test_a_stereo_pair_is_a_loss_and_a_preview_is_not():
    second = Image.fromarray(ramp()[::-1])
    data = encoded(ramp(), "MPO", save_all=True, append_images=[second])
    Path("a.jpg").write_bytes(data)
    assert "other pictures" in spares("blur", "a.jpg")
    entry = data.index(struct.pack("<I", 0x030000), data.index(b"MPF") + 50) + 16
    Path("a.jpg").write_bytes(
        data[:entry] + struct.pack("<I", 0x010002) + data[entry + 4 :] + bytes(9)
    )
    succeeds("blur", "a.jpg", "a.jpg")


def test_png_keeps_the_chunks_that_are_safe_to_copy():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Title", "a title")
    notes.add(b"prVt", b"private")
    notes.add(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0<x/>")
    data = encoded(ramp(), "PNG", pnginfo=notes)
    start = data.index(b"IDAT") - 4  # ImageMagick puts them after the pixels
    Path("a.png").write_bytes(data[:33] + data[start:-12] + data[33:start] + data[-12:])
    succeeds("blur", "a.png", "a.png")
    with Image.open("a.png") as image:
        assert (image.info["Title"], image.info["xmp"]) == ("a title", b"<x/>")
        assert image.private_chunks == [(b"prVt", b"private")]
    assert "the text" in loses("blur", "a.png", "a.jpg")
    notes.add(b"gdAT", b"a gain map")
    Image.fromarray(ramp()).save("a.png", pnginfo=notes)
    assert "gdAT" in spares("blur", "a.png")


def test_tiff_names_the_tags_that_it_drops():
    tifffile.imwrite("a.tif", ramp(), extratags=[(37724, 7, 6, b"layers")], description="a note")
    assert "layers" in spares("blur", "a.tif")
    loses("blur", "a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as tiff:
        assert tiff.pages[0].description == "a note"
    np.testing.assert_array_equal(tw.imread("b.tif"), tw.gaussian(ramp(), 2))


SAMSUNG = b"\0\0\1\nImage_UTC_Data1577872800000SEFH and its table SEFT"
MORE_XMP = b"http://ns.adobe.com/xmp/extension/\0"


@pytest.mark.parametrize(
    ("extra", "trailer"),
    [
        (segment(10, b"AROT\0\0 a curve") + segment(4, b"exposure notes"), b""),
        (segment(1, MORE_XMP + b"a long history"), b""),
        (b"", SAMSUNG),
    ],
    ids=["segments", "extended XMP", "trailer"],
)
def test_a_makers_notes_go_from_jpeg_to_jpeg(extra, trailer):
    pointer = xmp('xmpNote:HasExtendedXMP="0"')
    Path("a.jpg").write_bytes(encoded(ramp(), "JPEG", extra=extra, xmp=pointer) + trailer)
    succeeds("sharpen", "a.jpg", "a.jpg")
    result = Path("a.jpg").read_bytes()
    assert extra in result and result.endswith(b"\xff\xd9" + trailer)
    assert (pointer in result) == (MORE_XMP in extra)
    assert ("bytes after" if trailer else "other data") in loses("blur", "a.jpg", "b.png")
    assert b"HasExtendedXMP" not in Path("b.png").read_bytes()


def test_notes_that_show_or_sign_the_old_pixels_are_not_carried():
    preview = encoded(ramp(), "JPEG")
    for extra, trailer in [
        (segment(4, preview[:99]) + segment(4, preview[99:]), b""),
        (segment(1, MORE_XMP + base64.b64encode(preview)), b""),
        (segment(11, b"JP jumb c2pa"), b""),
        (b"", preview + SAMSUNG),
    ]:
        Path("a.jpg").write_bytes(encoded(ramp(), "JPEG", extra=extra) + trailer)
        assert loses("blur", "a.jpg", "b.jpg") and b"SEFT" not in Path("b.jpg").read_bytes()
        assert [marker for marker, _ in Image.open("b.jpg").applist] == ["APP0"]


def test_a_newline_after_a_jpeg_is_no_loss():
    Path("a.jpg").write_bytes(encoded(ramp(), "JPEG") + b"\r\n")
    succeeds("blur", "a.jpg", "a.jpg")


@pytest.mark.parametrize(("pixels", "sampling"), [("yuvj444p", 0), ("yuvj422p", 1)])
def test_ffmpegs_jpeg_keeps_its_chroma(pixels, sampling):
    make("a.jpg", "mjpeg", smooth(pixels, 1), muxer="mjpeg")
    succeeds("blur", "a.jpg", "a.jpg")
    assert JpegImagePlugin.get_sampling(Image.open("a.jpg")) == sampling


def test_a_png_with_a_jpegs_name_is_not_made_lossy_in_place():
    Path("a.jpg").write_bytes(encoded(ramp(), "PNG"))
    assert "PNG" in spares("blur", "a.jpg")


@pytest.mark.parametrize("writer", ["libvips", "ImageMagick"])
def test_xmp_is_found_in_a_pngs_plain_text(writer):
    packet, notes = xmp("", "Zoë"), PngImagePlugin.PngInfo()
    if writer == "libvips":
        notes.add_text("XML:com.adobe.xmp", packet.decode("latin-1"), zip=True)
    else:
        notes.add_text("Raw profile type xmp", f"\nxmp\n{len(packet)}\n{packet.hex()}\n")
    Path("a.png").write_bytes(encoded(ramp(), "PNG", pnginfo=notes))
    for name in ("a.jpg", "a.png"):
        succeeds("blur", "a.png", name)
        assert Image.open(name).info["xmp"] == packet


@pytest.mark.parametrize("order", "<>")
def test_a_tiffs_fractions_keep_their_count(order):
    white = (3127, 10000, 3290, 10000)
    tifffile.imwrite("a.tif", ramp(), byteorder=order, extratags=[(318, 5, 2, white)])
    succeeds("blur", "a.tif", "a.tif")
    with tifffile.TiffFile("a.tif") as tiff:
        assert tiff.pages[0].tags[318].value == white


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="Python has them on Linux only")
def test_a_replaced_file_keeps_its_extended_attributes_and_not_its_time():
    tw.imwrite("a.png", ramp())
    os.utime("a.png", (0, 0))
    with contextlib.suppress(OSError):  # some disks have none
        os.setxattr("a.png", "user.xdg.tags", b"holiday")
    before = os.listxattr("a.png")
    succeeds("blur", "a.png", "a.png")
    assert os.listxattr("a.png") == before and os.path.getmtime("a.png") > 0
