"""Maps: nodata, masks, palettes of classes, and the place on the ground."""

import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

import tilewise as tw
from tests.support.samples import difference, fails, loses, noise, ramp, spares, succeeds, tilewise
from tilewise.media.effects import nodata

FUNCTIONS = """
import tilewise as tw

cross = tw.stencil(lambda img: (img[0, 1] + img[0, -1] + img[1, 0] + img[-1, 0]) / 4)
high = tw.fuse(lambda img: img > 100)
corner = tw.fuse(lambda img: tw.crop(img, (12, 14)))
turned = tw.fuse(lambda img: tw.transpose(img))
centred = tw.fuse(lambda img: img - tw.reduce(img, "sum"))
"""
PLACE = [(33550, "d", 3, (10.0, 10.0, 0.0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0))]
HOLE = np.zeros((24, 24), bool)
HOLE[8:14, 10:18] = HOLE[0, :3] = True


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("f.py").write_text(FUNCTIONS)


def write_map(values, hole=None, **options):
    tags = PLACE + [(42113, "s", 0, str(hole))] * (hole is not None)
    pixels = values if hole is None else np.where(HOLE, hole, values).astype(values.dtype)
    tifffile.imwrite("a.tif", pixels, extratags=tags, metadata=None, **options)


def tags_of(name):
    with tifffile.TiffFile(name) as tiff:
        return {tag.code: tag.value for tag in tiff.pages[0].tags}


@pytest.mark.parametrize(("dtype", "hole"), [("f4", -9999), ("f4", np.nan), ("i2", -32768)])
@pytest.mark.parametrize(
    "words",
    ["blur", "sharpen", "denoise", "denoise --bilateral 9000", "edges", "run f.py:cross"],
)
def test_flat_ground_stays_flat_around_a_hole(words, dtype, hole):
    write_map(np.full(HOLE.shape, 500, dtype), hole)
    succeeds(*words.split(), "a.tif", "a.tif")
    expected = np.where(HOLE, hole, 500 * (words != "edges"))
    np.testing.assert_allclose(tw.imread("a.tif"), expected, atol=1e-3 * ("--" in words))
    np.testing.assert_equal(float(tags_of("a.tif")[42113]), hole)
    assert tags_of("a.tif")[33922] == PLACE[1][3]


@pytest.mark.parametrize("mode", ["reflect", "wrap", "constant"])
def test_holes_are_left_out_of_windows(mode):
    write_map(heights := noise(HOLE.shape, "f4"), -9999)
    succeeds("blur", "a.tif", "b.tif", "--mode", mode)
    sums = ndimage.gaussian_filter(heights * ~HOLE * 1.0, 2, mode=mode)
    means = sums / ndimage.gaussian_filter(~HOLE * 1.0, 2, mode=mode, cval=1)
    assert difference(tw.imread("b.tif"), np.where(HOLE, -9999, means)).max() < 1e-3
    succeeds("denoise", "a.tif", "b.tif", "--mode", mode, "--radius", 2)
    medians = ndimage.generic_filter(
        np.where(HOLE, np.nan, heights),
        lambda w: np.nanmedian(w) if w[12] == w[12] else -9999,
        5,
        mode=mode,
    )
    assert difference(tw.imread("b.tif"), medians).max() < 1e-4


def test_a_hole_is_filled_from_the_nearest_value():
    holes = noise((9, 11, 13)) > 12
    places = np.arange(holes.size).reshape(holes.shape)
    source = np.unravel_index(nodata.filled(places, holes, (0, 1, 2)), holes.shape)
    distance = abs(source - np.indices(holes.shape)).sum(0)
    assert not holes[source].any()
    np.testing.assert_array_equal(distance, ndimage.distance_transform_cdt(holes, "taxicab"))


def test_a_value_never_becomes_nodata():
    write_map(np.full(HOLE.shape, 200, "u1"), 0)
    assert "equal to the nodata value 0" in loses("edges", "a.tif", "b.tif")
    np.testing.assert_array_equal(tw.imread("b.tif"), ~HOLE)
    succeeds("run", "f.py:high", "a.tif", "b.tif")
    np.testing.assert_array_equal(tw.imread("b.tif"), np.where(HOLE, 127, 255))
    assert tags_of("b.tif")[42113] == "127"


def test_bands_have_holes_of_their_own_and_a_colour_has_one():
    red = np.where(HOLE[..., None], 0, [200, 0, 0]).astype("u1")
    tifffile.imwrite("a.tif", red, extratags=[(42113, "s", 0, "0")])
    succeeds("blur", "a.tif", "a.tif")
    np.testing.assert_array_equal(tw.imread("a.tif"), red)
    bands = np.where(np.dstack([HOLE, HOLE.T] * 3), -1, np.arange(6) * 50).astype("i2")
    options = {"photometric": "minisblack", "planarconfig": "contig"}
    tifffile.imwrite("a.tif", bands, extratags=[(42113, "s", 0, "-1")], **options)
    for command in ("blur", "denoise"):
        succeeds(command, "a.tif", "a.tif")
        np.testing.assert_array_equal(tw.imread("a.tif"), bands)


def test_a_mask_page_is_a_mask():
    image = np.where(HOLE[..., None], 7, [200, 100, 50]).astype("u1")
    with tifffile.TiffWriter("a.tif") as tiff:
        tiff.write(image, extratags=PLACE, metadata=None)
        tiff.write(~HOLE, subfiletype=4, photometric="mask", metadata=None)
    succeeds("blur", "a.tif", "a.tif")
    np.testing.assert_array_equal(tw.imread("a.tif"), image)
    with tifffile.TiffFile("a.tif") as tiff:
        assert tiff.pages[1].is_mask and (tiff.pages[1].asarray() == ~HOLE).all()
    assert "the nodata mask" in loses("blur", "a.tif", "a.png")


def test_holes_move_with_their_pixels_and_another_size_has_no_place():
    write_map(heights := noise(HOLE.shape, "f4"), -9999)
    assert "the place on the map" in loses("run", "f.py:corner", "a.tif", "b.tif")
    np.testing.assert_array_equal(tw.imread("b.tif"), np.where(HOLE, -9999, heights)[:12, :14])
    assert not {33550, 33922} & tags_of("b.tif").keys()
    succeeds("run", "f.py:turned", "a.tif", "b.tif")
    np.testing.assert_array_equal(tw.imread("b.tif"), np.where(HOLE, -9999, heights).T)
    assert "every pixel" in fails("run", "f.py:centred", "a.tif", "b.tif")
    write_map(np.full(HOLE.shape, 500, "f4"), -9999)
    assert "the place on the map" in loses("carve", "a.tif", "b.tif", "--width", 30)
    assert {*tw.imread("b.tif").flat} == {500, -9999}


def test_a_picture_of_a_map_is_scaled_without_its_holes():
    write_map(np.linspace(100, 200, 24, dtype="f4") * np.ones((24, 1), "f4"), -9999)
    assert "--range 100 200" in fails("blur", "a.tif", "a.png", "--sigma", 0)
    Path("a.tfw").write_text("10\n0\n0\n-10\n0\n0\n")
    line = loses("blur", "a.tif", "a.png", "--sigma", 0, "--range", 100, 200)
    assert all(each in line for each in ("a.tfw", "nodata", "georeferencing"))
    assert difference(tw.imread("a.png"), np.linspace(0, 255, 24) * ~HOLE).max() <= 0.5


def test_overviews_are_a_loss_and_old_statistics_are_not_carried():
    notes = '<GDALMetadata><Item name="STATISTICS_MEAN" sample="0">5</Item><Item name="A">1</Item>'
    with tifffile.TiffWriter("a.tif") as tiff:
        tiff.write(ramp(), extratags=[(42112, "s", 0, notes + "</GDALMetadata>")])
        tiff.write(ramp()[::2, ::2], subfiletype=1)
    assert "smaller resolutions" in spares("blur", "a.tif")
    loses("blur", "a.tif", "b.tif")
    assert tags_of("b.tif")[42112] == '<GDALMetadata><Item name="A">1</Item></GDALMetadata>'


def test_classes_stay_classes():
    classes, colormap = noise(HOLE.shape) % 5, noise((3, 256), "u2")
    write_map(classes, colormap=colormap)
    np.testing.assert_array_equal(tw.imread("a.tif"), classes)
    succeeds("denoise", "a.tif", "a.tif")
    np.testing.assert_array_equal(tifffile.imread("a.tif"), ndimage.median_filter(classes, 3))
    np.testing.assert_array_equal(tags_of("a.tif")[320], colormap)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
def test_a_pictures_palette_is_a_loss_unless_its_indices_are_filtered(name):
    image = Image.fromarray(classes := noise(HOLE.shape) % 5)
    image.putpalette(noise(768).tobytes())
    image.save(name)
    assert "--indices" in spares("denoise", name)
    succeeds("denoise", name, name, "--indices")
    with Image.open(name) as result:
        np.testing.assert_array_equal(result, ndimage.median_filter(classes, 3))
        assert result.getpalette() == image.getpalette()


def write_notes(name, text):
    Path(f"{name}.aux.xml").write_text(f"<PAMDataset>{text}</PAMDataset>")


def band(value):
    return f'<PAMRasterBand band="1"><NoDataValue>{value}</NoDataValue></PAMRasterBand>'


@pytest.mark.parametrize("name", ["a.tif", "a.jp2"])
@pytest.mark.parametrize("beside", ["nodata", "mask"])
def test_holes_that_are_described_beside_a_map_are_left_out(name, beside):
    tw.imwrite(name, heights := np.where(HOLE, -9999, 500).astype("i2"))
    if beside == "mask":
        tifffile.imwrite(f"{name}.msk", ~HOLE * np.uint8(255))
    else:
        write_notes(name, band("-9.99900000000000E+03"))
    assert tilewise("blur", name, "b.tif")[0] == 0
    np.testing.assert_array_equal(tw.imread("b.tif"), heights)
    with tifffile.TiffFile("b.tif") as tiff:
        assert tiff.pages[-1].is_mask if beside == "mask" else tiff.pages[0].nodata == -9999
    tilewise("blur", name, name, "--overwrite")
    np.testing.assert_array_equal(tw.imread(name), heights)


def test_files_beside_a_map_that_cannot_be_followed_are_named():
    tw.imwrite("a.tif", ramp())
    for text in (band(0) + band(1), band("none"), "<"):
        write_notes("a.tif", text)
        assert "a.tif.aux.xml" in fails("blur", "a.tif", "b.tif")


@pytest.mark.parametrize("beside", ["a.tfw", "a.tifw", "a.tif.aux.xml", "a.tif.ovr"])
def test_a_map_is_not_replaced_by_one_that_the_files_beside_it_would_misdescribe(beside):
    tw.imwrite("a.tif", ramp())
    Path(beside).write_text("<PAMDataset><GeoTransform>0,1,0,0,0,-1</GeoTransform></PAMDataset>")
    assert beside in spares("run", "f.py:corner", "a.tif")
    assert tilewise("blur", "a.tif", "a.tif", "--overwrite")[0] == beside.endswith("ovr")


def test_a_new_nodata_value_does_not_go_beside_the_old_one():
    tw.imwrite("a.tif", np.where(HOLE, -9999, 500).astype("f4"))
    write_notes("a.tif", band(-9999))
    assert "a.tif.aux.xml" in spares("blur", "--depth", 8, "--range", 0, 1000, "a.tif")
