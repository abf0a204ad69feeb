"""Tiled TIFF and Zarr, which are filtered a block at a time."""

import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import tilewise as tw
from tests.support.samples import difference, fails, file_size_limit, loses, noise, succeeds
from tilewise.media import chunked

FUNCTIONS = """
import tilewise as tw

slope = tw.stencil(lambda img: img[3, 0] - img[0, -2])
green = tw.stencil(lambda img: img[1, 0][1] > 99)
rows = tw.stencil(lambda img: img[0, 0] + tw.position()[0])
centred = tw.fuse(lambda img: img - tw.reduce(img, "max"))
corner = tw.fuse(lambda img: tw.crop(img, (50, 60)))
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("f.py").write_text(FUNCTIONS)
    monkeypatch.setattr(chunked, "BLOCK", 2000)


def assert_as_if_whole(words, pixels, mask=None, **options):
    for name, tile in (("tiled.tif", (16, 32)), ("plain.tif", None)):
        with tifffile.TiffWriter(name) as tiff:
            tiff.write(pixels, tile=tile, metadata=None, **options)
            if mask is not None:
                tiff.write(mask, tile=tile, subfiletype=4, photometric="mask", metadata=None)
        succeeds(*words.split(), name, name)
    with tifffile.TiffFile("tiled.tif") as tiled, tifffile.TiffFile("plain.tif") as plain:
        assert tiled.pages[0].is_tiled
        for ours, whole in zip(tiled.pages, plain.pages, strict=True):
            assert ours.dtype == whole.dtype
            assert difference(ours.asarray(), whole.asarray()).max() <= 1e-3


@pytest.mark.parametrize(
    "words",
    [
        "blur --sigma 5",
        "blur --mode wrap",
        "blur --depth 12",
        "denoise --radius 7",
        *(f"run f.py:{name}" for name in ("slope", "green", "rows", "centred", "corner")),
        "run f.py:slope --range -255 255",
    ],
)
def test_blocks_give_what_the_whole_picture_does(words):
    assert_as_if_whole(words, noise((70, 90, 3)), compression="lzw")


@pytest.mark.parametrize("words", ["blur", "denoise", "run f.py:slope"])
def test_holes_and_transparency_cross_the_blocks(words):
    holes = ndimage.binary_dilation(noise((70, 90)) < 2, iterations=5)
    heights = np.where(holes, -9999, noise((70, 90), "f4"))
    assert_as_if_whole(words, heights, extratags=[(42113, "s", 0, "-9999")])
    assert_as_if_whole(words, heights, mask=~holes)
    opacity = np.where(holes & (np.arange(70) > 40)[:, None], 0, 255).astype("u1")
    assert_as_if_whole(words, np.dstack([noise((70, 90, 3)), opacity]))


def test_planes_apart_and_jpeg_tiles_are_read():
    planes = noise((5, 70, 90), "u2")
    options = {"planarconfig": "separate", "photometric": "minisblack", "byteorder": ">"}
    tifffile.imwrite("a.tif", planes, tile=(16, 16), **options)
    succeeds("blur", "a.tif", "a.tif")
    expected = tw.gaussian(np.moveaxis(planes, 0, -1), 2, layout="HWC")
    np.testing.assert_array_equal(tw.imread("a.tif"), expected)
    tifffile.imwrite("a.tif", noise((70, 90, 3)), tile=(16, 16), compression="jpeg")
    succeeds("blur", "a.tif", "a.png")
    np.testing.assert_array_equal(tw.imread("a.png"), tw.gaussian(tifffile.imread("a.tif"), 2))


def test_a_fault_in_a_late_block_leaves_nothing():
    tifffile.imwrite("a.tif", noise((70, 90)), tile=(16, 16), compression="zlib")
    assert "--range" in fails("run", "f.py:slope", "a.tif", "b.zarr", "--depth", 8)
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:-40] + bytes(40))
    assert "a.tif: the TIFF file is truncated or damaged" in fails("blur", "a.tif", "b.tif")
    assert sorted(os.listdir()) == ["a.tif", "f.py"]


@pytest.mark.parametrize("name", ["a.tif", "a.zarr"])
def test_memory_does_not_grow_with_the_picture(name, monkeypatch):
    monkeypatch.setattr(chunked, "BLOCK", 1 << 19)
    monkeypatch.setattr("tilewise.media.formats.tiff.writing._BUFFER_BYTES", 1 << 19)
    monkeypatch.setattr(chunked, "_MOST_KEPT", 1 << 21)
    peaks = []
    for height in (2048, 2048, 16384):
        pixels = np.broadcast_to(noise(1024), (height, 1024))
        if name == "a.tif":
            tifffile.imwrite(name, pixels, tile=(128, 128))
        else:
            zarr.create_array(name, data=pixels, chunks=(512, 512), overwrite=True)
        tracemalloc.start()
        succeeds("blur", name, name)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + pixels.nbytes / 4


@pytest.mark.parametrize("command", ["blur", "edges"])
def test_holes_take_little_more_memory(command, monkeypatch):
    monkeypatch.setattr(chunked, "BLOCK", 1 << 19)
    heights, peaks = np.where(noise((512, 4096)) < 2, -9999, noise((512, 4096), "f4")), []
    for tags in [[], [(42113, "s", 0, "-9999")]] * 2:  # the first two compile
        tifffile.imwrite("a.tif", heights, tile=(128, 128), extratags=tags)
        tracemalloc.start()
        succeeds(command, "a.tif", "a.tif")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[3] < 1.5 * peaks[2]


@pytest.mark.parametrize("version", [2, 3])
def test_a_store_keeps_its_chunks_and_attributes(version):
    os.mkdir("scans")
    image, options = noise((70, 90, 3)), {"zarr_format": version, "attributes": {"unit": "K"}}
    zarr.create_array("scans/a.zarr", data=image, chunks=(20, 25, 1), **options)
    succeeds("blur", "scans", "scans")
    result = zarr.open_array("scans/a.zarr")
    assert (result.chunks, result.attrs["unit"]) == ((20, 25, 1), "K")
    assert result.metadata.zarr_format == version and os.listdir("scans") == ["a.zarr"]
    np.testing.assert_array_equal(result[:], tw.gaussian(image, 2))
    assert "attributes" in loses("blur", "scans/a.zarr", "a.tif", "--sigma", 0)
    succeeds("blur", "a.tif", "b.zarr/", "--sigma", 0)
    np.testing.assert_array_equal(tw.imread("b.zarr"), result[:])


def test_only_a_store_is_replaced_by_one():
    tw.imwrite("a.png", noise((8, 8)))
    os.mkdir("notes.zarr")
    Path("notes.zarr/notes.txt").write_text("precious")
    assert "something else" in fails("blur", "a.png", "notes.zarr")
    zarr.create_group("group.zarr").create_array("heights", data=noise((8, 8)))
    assert "group.zarr/heights" in fails("blur", "group.zarr", "b.zarr")
    succeeds("blur", "group.zarr/heights", "b.zarr")
    assert "IN is part of" in fails("blur", "group.zarr/heights", "group.zarr")
    succeeds("blur", "group.zarr/heights", "group.zarr/heights")
    np.testing.assert_array_equal(tw.imread("group.zarr/heights"), tw.imread("b.zarr"))
    zarr.create_array("c.zarr", data=noise((9, 40, 50)), chunks=(1, 40, 50))
    assert "layout" in fails("blur", "c.zarr", "b.zarr")


@pytest.mark.parametrize("options", [{"tile": (16, 16)}, {"bitspersample": 12}])
def test_a_full_disk_is_noticed_without_compression(options):
    tifffile.imwrite("a.tif", noise((64, 64), "u2") >> 4, **options)
    succeeds("blur", "a.tif", "b.tif")
    before = Path("b.tif").read_bytes()
    with file_size_limit(len(before) - 1):
        assert "too large" in fails("blur", "a.tif", "b.tif")
    assert Path("b.tif").read_bytes() == before


def test_ome_zarr_is_filtered_by_planes_or_in_3d():
    stack = noise((2, 12, 30, 40), "u2")
    image = {
        "axes": [{"name": each} for each in "czyx"],
        "datasets": [{"path": "0"}, {"path": "1"}],
    }
    group = zarr.create_group("a.zarr", zarr_format=2, attributes={"multiscales": [image]})
    group.create_array("0", data=stack, chunks=(1, 4, 16, 16))
    group.create_array("1", data=stack[..., ::2, ::2])
    for words, depth in (([], 0), (["--layout", "NDHW"], 1)):
        assert "smaller resolutions" in loses("blur", "a.zarr", "b.zarr", "--sigma", 1, *words)
        result = zarr.open_group("b.zarr")
        assert result.attrs["multiscales"][0]["datasets"] == [{"path": "0"}]
        expected = ndimage.gaussian_filter(stack * 1.0, (0, depth, 1, 1))
        assert difference(result["0"][:], expected).max() < 0.6
