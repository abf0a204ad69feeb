"""`tilewise resize`: sizes, transparency, holes, and the metadata that counts pixels."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

import tilewise as tw
from tests.support.samples import difference, fails, loses, noise, ramp, spares, succeeds, tilewise
from tilewise.tools import resampling_reference as reference

TAG = ExifTags.Base


def tags_of(name):
    with tifffile.TiffFile(name) as tiff:
        return {tag.code: tag.value for tag in tiff.pages[0].tags}


@pytest.mark.parametrize(
    ("words", "shape"),
    [
        ("--size 30x11", (11, 30)),
        ("--size 28x", (20, 28)),
        ("--size x15", (15, 21)),
        ("--width 70", (50, 70)),
        ("--width 9 --height 8", (8, 9)),
        ("--scale 1.5", (60, 84)),
        ("--scale 0.001", (1, 1)),
    ],
)
def test_sizes(words, shape):
    tw.imwrite("a.png", img := noise((40, 56, 3)))
    succeeds("resize", "a.png", "b.png", *words.split())
    exact = reference.resize(img, shape, "cubic").clip(0, 255)
    assert difference(tw.imread("b.png"), exact).max() <= 0.501


@pytest.mark.parametrize(
    "words",
    ["", "--size 30", "--size x", "--size 0x4", "--scale 0", "--scale nan", "--scale 2 --width 3"],
)
def test_a_bad_size_is_a_mistake_on_the_command_line(words):
    tw.imwrite("a.png", ramp())
    assert tilewise("resize", "a.png", "b.png", *words.split())[0] == 2
    assert not Path("b.png").exists()


@pytest.mark.parametrize("words", ["--size 900000x900000", "--scale 1e308", "--scale 4"])
def test_too_large_a_result_is_refused(words):
    tw.imwrite("a.png", ramp())
    assert "--max-pixels" in fails("resize", "a.png", "b.png", "--max-pixels", 9999, *words.split())


def test_the_method_and_the_depth():
    tw.imwrite("a.png", img := noise((40, 56)))
    words = "--scale 0.25 --method linear --no-antialias --depth 16"
    succeeds("resize", "a.png", "b.png", *words.split())
    exact = 257 * reference.resize(img, (10, 14), antialias=False)
    assert difference(tw.imread("b.png"), exact).max() <= 0.51


@pytest.mark.parametrize("channels", [2, 4])
def test_transparency(channels):
    img = np.full((8, 8, channels), 255, np.uint8)
    img[..., :-1] = 60
    tw.imwrite("opaque.png", img)
    img[:, 3:] = (*[250] * (channels - 1), 0)
    tw.imwrite("a.png", img)
    succeeds("resize", "a.png", "opaque.png", "out/", "--size", "5x3")
    result = tw.imread("out/a.png")
    assert (result[result[..., -1] > 0][:, :-1] == 60).all() and 0 < result[0, 1, -1] < 255
    assert np.array_equal(tw.imread("out/opaque.png"), np.tile(img[0, 0], (3, 5, 1)))


@pytest.mark.parametrize("method", ["nearest", "lanczos"])
def test_a_map_keeps_its_holes_and_its_place(method):
    heights = np.full((24, 24), 812.3, np.float32)
    heights[8:16, 4:12] = -9999
    place = [(33550, "d", 3, (10.0, 10.0, 0.0)), (33922, "d", 6, (4, 8, 0, 5e5, 4e6, 0))]
    tifffile.imwrite("a.tif", heights, extratags=[*place, (42113, "s", 0, "-9999")], metadata=None)
    succeeds("resize", "a.tif", "b.tif", "--size", "12x6", "--method", method)
    assert np.array_equal(tw.imread("b.tif"), heights[::4, ::2])
    tags = tags_of("b.tif")
    assert (tags[33550], tags[33922]) == ((20, 40, 0), (2, 2, 0, 5e5, 4e6, 0))


def test_a_turned_map_whose_positions_are_centres():
    matrix = np.array([[3, 1, 0, 100], [1, -3, 0, 200], [0, 0, 0, 0], [0, 0, 0, 1]], float)
    tags = [(34264, "d", 16, matrix.ravel()), (34735, "H", 8, (1, 1, 0, 1, 1025, 0, 1, 2))]
    tifffile.imwrite("a.tif", noise((8, 8)), extratags=tags, metadata=None)
    succeeds("resize", "a.tif", "b.tif", "--size", "4x2")
    scaled = np.reshape(tags_of("b.tif")[34264], (4, 4))
    for old, new in ((-0.5, -0.5), (-0.5, -0.5)), ((7.5, 7.5), (3.5, 1.5)):
        np.testing.assert_allclose(scaled @ [*new, 0, 1], matrix @ [*old, 0, 1])


def test_a_world_file_is_not_left_untrue():
    tw.imwrite("a.png", ramp())
    Path("a.pgw").write_text("1\n0\n0\n-1\n0\n0\n")
    assert "a.pgw" in loses("resize", "a.png", "b.png", "--scale", 2)
    assert "a.pgw" in spares("resize", "--scale", 2, "a.png")


def test_indices_are_not_averaged():
    image = Image.fromarray(noise((8, 8)) // 128 * 9)
    image.putpalette(noise((30,)).tolist())
    image.save("a.png")
    succeeds("resize", "a.png", "b.png", "--scale", 2, "--indices")
    with Image.open("b.png") as result:
        assert np.array_equal(result, np.kron(image, np.ones((2, 2))))


@pytest.mark.parametrize(("dpi", "scaled"), [(300, 150), (72, 72)])
def test_a_photographs_metadata(dpi, scaled):
    exif = Image.Exif()
    exif.update({TAG.XResolution: dpi, TAG.YResolution: dpi, TAG.ImageWidth: 56})
    camera = {TAG.ExifImageWidth: 56, TAG.FocalPlaneXResolution: 5000.5, 0x9214: (20, 10, 8, 4)}
    exif[ExifTags.IFD.Exif] = camera
    xmp = b'<x exif:PixelXDimension="56" GPano:FullPanoWidthPixels="112" dc:format="a"/>'
    Image.fromarray(ramp()).save("a.jpg", exif=exif, xmp=xmp, dpi=(dpi, dpi))
    succeeds("resize", "a.jpg", "b.jpg", "--scale", 0.5)
    with Image.open("b.jpg") as result:
        tags = result.getexif()
        assert result.info["dpi"] == (scaled, scaled)
        assert (tags[TAG.XResolution], tags[TAG.ImageWidth]) == (scaled, 28)
        assert [*map(tags.get_ifd(ExifTags.IFD.Exif).get, camera)] == [28, 2500.25, (10, 5, 4, 2)]
        assert result.info["xmp"] == b'<x GPano:FullPanoWidthPixels="56" dc:format="a"/>'


@pytest.mark.parametrize("layout", [[], ["--layout", "DHW"]])
def test_an_imagej_stack_keeps_its_scale(layout):
    stack, about = noise((3, 8, 12), np.uint16), {"axes": "ZYX", "unit": "um", "spacing": 2}
    roi = {"ROI": b"Iout" + bytes(60)}
    tifffile.imwrite("a.tif", stack, imagej=True, resolution=(4, 4), metadata=about | roi)
    words = "a.tif", "b.tif", "--size", "6x2", "--method", "area", *layout
    assert loses("resize", *words) == "the regions drawn on it"
    with tifffile.TiffFile("b.tif") as tiff:
        assert tiff.pages[0].resolution == (2, 1)
        assert (tiff.imagej_metadata["unit"], tiff.imagej_metadata["spacing"]) == ("um", 2)
        assert "ROI" not in tiff.imagej_metadata
        means = stack.reshape(3, 2, 4, 6, 2).mean((2, 4))
        assert difference(tiff.asarray(), means).max() <= 0.51


def test_an_ome_stack_keeps_its_scale():
    about = {"axes": "ZYX", "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3.0}
    tifffile.imwrite("a.ome.tif", noise((5, 8, 12)), metadata=about)
    succeeds("resize", "a.ome.tif", "b.ome.tif", "--size", "6x2")
    with tifffile.TiffFile("b.ome.tif") as tiff:
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        assert [pixels[f"PhysicalSize{axis}"] for axis in "XYZ"] == [0.5, 1, 3]
        assert tiff.asarray().shape == (5, 2, 6)


def test_a_tiled_file_of_many_blocks():
    img = noise((1536, 1536))
    tifffile.imwrite("a.tif", img, tile=(256, 256))
    succeeds("resize", "a.tif", "b.tif", "--width", 96, "--method", "area")
    assert difference(tw.imread("b.tif"), img.reshape(96, 16, 96, 16).mean((1, 3))).max() <= 0.501


def test_arrays():
    np.save("a.npy", batch := noise((2, 3, 8, 12), np.float32))
    succeeds("resize", "a.npy", "b.npy", "--height", 4, "--layout", "NCHW")
    assert np.array_equal(np.load("b.npy"), tw.resize(batch, (4, 6), "cubic", layout="NCHW"))
    np.save("a.npy", batch.ravel())
    assert "no rows" in fails("resize", "a.npy", "b.npy", "--height", 4)


@pytest.mark.parametrize("order", [None, "tff"])
def test_video_keeps_even_sides(order):
    pytest.importorskip("av")
    from tests.support import films

    frames = [films.interlaced(each, order) if order else each for each in films.smooth()]
    films.make("a.mkv", "ffv1", frames)
    succeeds("resize", "a.mkv", "b.mkv", "--width", 44)
    for before, after in zip(frames, films.decoded("b.mkv"), strict=True):
        assert (after.format.name, after.interlaced_frame) == ("yuv420p", bool(order))
        exact = reference.resize(films.planes(before)[0], (34, 44), "cubic")
        assert difference(films.planes(after)[0], exact).max() < 2
