"""`tilewise count`."""

import csv
import io
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage
from skimage import data, filters, measure

import tilewise as tw
from tests.support.samples import fails, succeeds, tilewise


def rows(*words):
    status, output, errors = tilewise("count", *words)
    assert (status, errors) == (0, "")
    return [*csv.DictReader(io.StringIO(output))]


def column(name, *words):
    return [float(row[name]) for row in rows(*words)]


def discs():
    """Two that touch, a ring, and a speck."""
    y, x = np.indices((50, 90))
    one, two, ring = (np.hypot(y - 25, x - centre) for centre in (15, 33, 65))
    mask = (one < 11) | (two < 11) | ((ring < 12) & (ring > 6))
    mask[47, 86] = True
    return np.where(mask, 200, 20).astype(np.uint8)


def test_the_table_is_scikit_images():
    coins = data.coins()
    tw.imwrite("=coins.png", coins)
    succeeds("count", "=coins.png", "table.csv", "--save-labels", "labels.png")
    labels = ndimage.label(coins > filters.threshold_otsu(coins))[0]
    np.testing.assert_array_equal(tw.imread("labels.png"), labels.astype(np.uint16), strict=True)
    heading, *found = csv.reader(Path("table.csv").read_text().splitlines())
    assert ",".join(heading) == "file,page,label,area,y,x,top,left,bottom,right,sum,mean,min,max"
    assert found[0][:2] == ["./=coins.png", "0"]
    expected = [
        [
            *(r.label, r.area, *r.centroid, *r.bbox, r.area * r.intensity_mean),
            *(r.intensity_mean, r.intensity_min, r.intensity_max),
        ]
        for r in measure.regionprops(labels, coins)
    ]
    np.testing.assert_allclose(np.array(found)[:, 2:].astype(float), expected, rtol=1e-6)


def test_holes_necks_and_specks():
    tw.imwrite("a.png", discs())
    *large, speck = column("area", "a.png")
    assert speck == 1 and column("area", "a.png", "--min-area", 2) == large
    cleaned = "a.png", "--fill-holes", "--split"
    np.testing.assert_allclose(sorted(column("x", *cleaned)), [15, 33, 65, 86], atol=1)
    assert column("label", *cleaned, "--min-area", 2) == [1, 2, 3]
    assert len(rows(*cleaned, "--tolerance", 9)) == 3
    assert len(rows("a.png", "--sigma", 1.5)) == 2
    assert len(rows("a.png", "--dark")) == 2
    assert not rows("a.png", "--threshold", 200)


def test_a_flat_picture_has_no_objects_unless_a_level_is_given():
    tw.imwrite("a.png", np.full((50, 90), 9, np.uint8))
    assert rows("a.png") == rows("a.png", "--dark") == []
    assert column("area", "a.png", "--threshold", 3, "--split") == [50 * 90]


def test_depth_colour_and_transparency():
    grey = discs()
    tw.imwrite("grey.png", grey)
    areas = column("area", "grey.png")
    tw.imwrite("deep.png", grey * np.uint16(257))
    assert column("max", "deep.png") == [200 * 257] * 3
    tw.imwrite("colour.png", np.dstack([grey * 0, grey, 255 - grey]))
    assert column("area", "colour.png") == areas
    assert column("area", "colour.png", "--channel", 2, "--dark") == areas
    opacity = np.where(np.arange(90) < 50, 255, 0).astype(np.uint8) + grey * 0
    tw.imwrite("cut.png", np.dstack([np.where(opacity, grey, 255).astype(np.uint8), opacity]))
    np.save("gaps.npy", np.where(opacity, grey, np.nan).astype(np.float32))
    for name in "cut.png", "gaps.npy":
        assert column("area", name) == [max(areas)]
        assert len(rows(name, "--dark", "--sigma", 1)) == 1


def test_a_stack_is_pages_or_a_volume():
    stack = np.stack([discs(), discs(), np.full_like(discs(), 20)])
    tifffile.imwrite("a.tif", stack, photometric="minisblack")
    np.save("a.npy", np.moveaxis(stack, 0, -1))
    assert (
        column("page", "a.tif") == column("page", "a.npy", "--layout", "HWN") == [0] * 3 + [1] * 3
    )
    assert column("back", "a.tif", "--layout", "DHW", "--save-labels", "b.tif") == [2] * 3
    np.testing.assert_array_equal(tw.imread("b.tif"), ndimage.label(stack > 20)[0])
    rows("a.npy", "--layout", "HWN", "--save-labels", "b.npy")
    np.testing.assert_array_equal(np.load("b.npy")[..., 1], ndimage.label(stack[1] > 20)[0])


def test_labels_keep_their_numbers():
    labels = np.uint8([[0, 3, 3], [7, 0, 3]])
    indexed = Image.fromarray(labels).convert("P")
    indexed.putpalette([255, 0, 0] * 8)
    indexed.save("a.png")
    np.save("b.npy", labels.astype(np.int64) << 40)
    found = rows("a.png", "b.npy", "--labelled")
    assert [int(row["label"]) for row in found] == [3, 7, 3 << 40, 7 << 40]
    assert [row["area"] for row in found] == ["3", "1"] * 2
    assert "whole numbers" in fails("count", save("c.npy", labels / 2), "--labelled")


def save(name, array):
    np.save(name, array)
    return name


def test_a_folder_makes_one_table_although_a_file_fails():
    Path("in").mkdir()
    tw.imwrite("in/a.jpg", discs())
    Path("in/b.png").write_bytes(b"\x89PNG")
    status, _, errors = tilewise("count", "in", "t.csv", "--save-labels", "labels")
    assert status == 1 and errors.count("\n") == 1 and "b.png" in errors
    assert Path("t.csv").read_text().count("a.jpg") == tw.imread("labels/a.tif").max() == 3


def test_nothing_is_replaced_unasked():
    tw.imwrite("a.png", discs())
    Path("t.csv").write_text("mine")
    Path("b.tif").write_text("mine")
    for words in ["t.csv"], ["--save-labels", "b.tif"]:
        status, _, errors = tilewise("count", "a.png", *words)
        assert status == 1 and "--overwrite" in errors
    assert Path("t.csv").read_text() == Path("b.tif").read_text() == "mine"
    assert "would replace an input" in fails("count", "a.png", "--save-labels", "a.png")


def test_mistakes_are_named():
    tw.imwrite("a.png", discs())
    assert "exact values" in fails("count", "a.png", "--save-labels", "b.jpg")
    assert "counts from 0" in fails("count", "a.png", "--channel", 1)
    assert "folder does not exist" in fails("count", "a.png", "no/t.csv")
    assert "not video" in fails("count", "a.mp4")
    assert "--channel" in fails("count", save("b.npy", np.ones((40, 40, 6))))
    assert "not pictures" in fails("count", save("c.npy", np.ones(9)))
    for words in ["t.txt"], ["--labelled", "--dark"], ["--sigma", "nan"]:
        assert tilewise("count", "a.png", *words)[0] == 2
