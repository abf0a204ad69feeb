"""Microscopes' stacks, and pictures of many bands."""

import logging
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from scipy import ndimage

import tilewise as tw
from tests.support.samples import difference, fails, loses, noise, spares, succeeds

FUNCTIONS = """
import tilewise as tw

half = tw.fuse(lambda img: img / 2)
corner = tw.fuse(lambda img: tw.crop(img, (6, 7)))
green = tw.stencil(lambda img: img[0, 0][1] * 1.0)
"""
STACK = noise((2, 5, 3, 12, 10), "u2")
KINDS = {
    "imagej": {"imagej": True, "metadata": {"axes": "TZCYX", "spacing": 0.5, "unit": "um"}},
    "short": {"imagej": True, "truncate": True, "metadata": {"axes": "TZCYX", "spacing": 0.5}},
    "ome": {
        "ome": True,
        "metadata": {"axes": "TZCYX", "PhysicalSizeX": 0.25, "PhysicalSizeZ": 0.5},
    },
    "shaped": {"metadata": {"axes": "TZCYX", "spacing": 0.5}},
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("f.py").write_text(FUNCTIONS)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "expected"), [("half", STACK / 2), ("corner", STACK[..., :6, :7])]
)
def test_a_stack_keeps_its_axes_and_spacing_in_another_type_or_size(kind, name, expected):
    tifffile.imwrite("a.tif", STACK, photometric="minisblack", resolution=(4, 4), **KINDS[kind])
    is_unscaled = name == "corner" and kind in ("imagej", "ome")
    if is_unscaled:
        assert "the size of a pixel" in loses("run", f"f.py:{name}", "a.tif", "b.tif")
        os.replace("b.tif", "a.tif")
    else:
        succeeds("run", f"f.py:{name}", "a.tif", "a.tif")
    with tifffile.TiffFile("a.tif") as tiff:
        description = tiff.pages[0].description
        assert tiff.series[0].axes == "TZCYX" and "0.5" in description
        assert tiff.pages[0].resolution == ((1, 1) if is_unscaled else (4, 4))
        assert not (is_unscaled and ("\nunit=" in description or 'SizeX="0.25' in description))
        np.testing.assert_array_equal(tiff.asarray(), expected)
    assert "axes and spacing" in loses("blur", "a.tif", "a.npy")


@pytest.mark.parametrize("kind", ["imagej", "ome", "shaped"])
def test_a_colour_stack_may_become_grey(kind):
    options = KINDS[kind] | {"metadata": {"axes": "ZYXS"}}
    tifffile.imwrite("a.tif", stack := noise((5, 12, 10, 3)), **options)
    succeeds("run", "f.py:green", "a.tif", "a.tif")
    with tifffile.TiffFile("a.tif") as tiff:
        assert tiff.series[0].axes == "ZYX" and (tiff.asarray() == stack[..., 1]).all()


@pytest.mark.parametrize("kind", KINDS)
def test_each_z_stack_is_filtered_in_3d(kind):
    tifffile.imwrite("a.tif", STACK, photometric="minisblack", **KINDS[kind])
    succeeds("blur", "a.tif", "a.tif", "--layout", "DHW", "--sigma", 1)
    expected = ndimage.gaussian_filter(STACK * 1.0, (0, 1, 0, 1, 1))
    assert difference(tifffile.imread("a.tif"), expected).max() < 0.6


def test_plain_pages_are_a_volume_and_times_of_channels_are_not():
    tw.imwrite("a.tif", volume := noise((5, 12, 14, 3)))
    succeeds("denoise", "a.tif", "a.tif", "--layout", "DHW")
    np.testing.assert_array_equal(tw.imread("a.tif"), ndimage.median_filter(volume, (3, 3, 3, 1)))
    tifffile.imwrite("a.tif", STACK[:, 0], imagej=True, metadata={"axes": "TCYX"})
    assert "no Z" in fails("blur", "a.tif", "b.tif", "--layout", "DHW")


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_display_lut_leaves_the_values_measured(dtype):
    lut, image = noise((3, 256)), noise((2, 12, 10), dtype)
    notes = {"axes": "CYX", "LUTs": [lut, lut[::-1]], "Labels": ["DAPI", "GFP"]}
    tifffile.imwrite("a.tif", image, imagej=True, colormap=lut * np.uint16(256), metadata=notes)
    np.testing.assert_array_equal(tw.imread("a.tif"), image)
    succeeds("blur", "a.tif", "a.tif")
    with tifffile.TiffFile("a.tif") as tiff:
        np.testing.assert_array_equal(tiff.asarray(), tw.gaussian(image, 2, layout="NHW"))
        np.testing.assert_array_equal(tiff.pages[0].colormap, lut * np.uint16(256))
        np.testing.assert_array_equal(tiff.imagej_metadata["LUTs"], notes["LUTs"])
        assert tiff.imagej_metadata["Labels"] == notes["Labels"]


def write_set(volume):
    """An OME set with a file for each plane."""
    os.mkdir("set")
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(len(volume))
    )
    for z, plane in enumerate(volume):
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{z}"><Image ID="Image:0"><Pixels ID="Pixels:0" Type="uint16" '
            f'DimensionOrder="XYZCT" SizeX="10" SizeY="12" SizeZ="{len(volume)}" SizeC="1" '
            f'SizeT="1"><Channel ID="Channel:0:0"/>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"set/z{z}.ome.tif", plane, description=xml, metadata=None)


def test_an_ome_set_never_points_at_unfiltered_planes():
    write_set(volume := STACK[0, :, 0])
    succeeds("run", "f.py:half", "set", "halves")
    np.testing.assert_array_equal(tifffile.imread("halves/z1.ome.tif"), volume / 2)
    assert tw.imread("halves/z1.ome.tif").ndim == 2
    succeeds("run", "f.py:half", "set/z1.ome.tif", "set/half.ome.tif")
    np.testing.assert_array_equal(tifffile.imread("set/half.ome.tif"), volume / 2)
    succeeds("blur", "set/z1.ome.tif", "soft.tif", "--layout", "DHW")
    np.testing.assert_array_equal(tifffile.imread("soft.tif"), tw.gaussian(volume, 2, layout="DHW"))
    assert "set of files" in spares("blur", "set/z1.ome.tif")
    os.remove("set/z2.ome.tif")
    assert "axes and spacing" in loses("run", "f.py:half", "set/z1.ome.tif", "set/half.ome.tif")
    np.testing.assert_array_equal(tifffile.imread("set/half.ome.tif"), volume[1] / 2)


def test_bands_are_written_as_bands():
    def shapes(img, **options):
        tw.imwrite("a.tif", img, **options)
        np.testing.assert_array_equal(tw.imread("a.tif"), img)
        with tifffile.TiffFile("a.tif") as tiff:
            return [page.shape for page in tiff.pages]

    assert shapes(noise((64, 80, 8), "u2")) == [(64, 80, 8)]
    assert shapes(noise((8, 64, 80))) == [(64, 80)] * 8
    assert shapes(noise((6, 7, 3)), layout="NHW") == [(7, 3)] * 6
    assert shapes(noise((6, 7, 40)), layout="HWC") == [(6, 7, 40)]
    with pytest.raises(tw.Error, match="bands or pages"):
        shapes(noise((50, 50, 40)))
    np.save("a.npy", planes := noise((5, 8, 9)))
    succeeds("blur", "a.npy", "a.tif", "--layout", "CHW", "--sigma", 0)
    np.testing.assert_array_equal(tw.imread("a.tif"), np.moveaxis(planes, 0, -1))


@pytest.mark.parametrize("kind", ["imagej", "short", "shaped"])
def test_a_cut_stack_is_refused_though_logging_is_off(kind):
    tifffile.imwrite("a.tif", STACK[:1, :2, :2, :4], photometric="minisblack", **KINDS[kind])
    data = Path("a.tif").read_bytes()
    logging.disable()
    try:
        for size in range(8, len(data) - 32, 11):
            Path("a.tif").write_bytes(data[:size])
            with pytest.raises(tw.Error, match="truncated"):
                tw.imread("a.tif")
    finally:
        logging.disable(logging.NOTSET)
