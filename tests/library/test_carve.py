"""Seam carving, against the `seam-carving` package and against searches of every seam."""

import importlib.util
import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from skimage import data

import tilewise as tw
from tests.support import hosts, installed
from tests.support.samples import fails, succeeds
from tilewise.runtime.cuda import nvrtc

ENERGIES = ["backward", "forward"]
PHOTO = data.camera()[80:125, 190:260].copy()


@pytest.fixture(scope="module")
def resize():
    """The package's, run by Python: compiling it would take longer than all these tests."""
    if not importlib.util.find_spec("seam_carving"):
        installed.missing("the seam-carving package")
    numba = importlib.import_module("numba")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numba.config, "DISABLE_JIT", 1)
        return importlib.import_module("seam_carving").resize


@pytest.mark.parametrize("energy", ENERGIES)
def test_shrinking_equals_the_package(device, rng, resize, energy):
    ties, wide = rng.integers(0, 3, (21, 33), np.uint8), np.tile(data.camera()[:135], 2)[:, :550]
    for img, size in (PHOTO, (55, 38)), (ties, (2, 21)), (wide.copy(), (548, 135)):
        got = tw.carve(img, *size, energy, device=device)
        assert_array_equal(got, resize(img, size, energy), strict=True)


def seam_cost(img, seam, energy):
    img = img.astype(int)
    if energy == "backward":
        edges = abs(ndimage.sobel(img, 0)) + abs(ndimage.sobel(img, 1))
        return edges[np.arange(len(img)), seam].sum()
    padded, total = np.pad(img, [(0, 0), (1, 1)], "edge"), 0
    for y, x in enumerate(seam):
        left, _, right = padded[y, x : x + 3]
        step = seam[y - 1] - x if y else 0
        total += abs(right - left) + abs(step) * abs(img[y - 1, x] - (left if step < 0 else right))
    return total


@pytest.mark.parametrize("energy", ENERGIES)
def test_no_seam_is_cheaper(device, rng, energy):
    seams = [s for s in itertools.product(range(5), repeat=4) if abs(np.diff(s)).max() <= 1]
    imgs = rng.integers(0, 256, (6, 4, 5), np.uint8)
    _, indices = tw.carve(imgs, 4, None, energy, return_index=True, layout="NHW", device=device)
    for img, index in zip(imgs, indices, strict=True):
        seam = tuple(np.setdiff1d(np.arange(20), index) % 5)
        assert seam in seams
        assert seam_cost(img, seam, energy) == min(seam_cost(img, each, energy) for each in seams)


def test_enlarging(device, resize):
    img = PHOTO // 2 * 2  # so that no mean is rounded
    assert_array_equal(tw.carve(img, 100, device=device), resize(img, (100, 45)))


def test_enlarging_takes_at_most_half_the_size_a_pass(resize):
    img = PHOTO[:12, :16] // 16 * np.uint16(256)
    assert_array_equal(tw.carve(img, 50, 15), resize(img, (50, 15)))
    assert_array_equal(tw.carve(np.array([[7]], np.uint16), 3, 2), np.full((2, 3), 7))
    assert tw.carve(np.array([[1, 2]], np.uint16), 3).tolist() == [[1, 1, 2]]
    assert tw.carve(np.array([[0, 9, 1, 2, 1, 2]], np.uint16), 7).tolist() == [
        [0, 9, 1, 2, 2, 1, 2]
    ]


def test_colour_follows_its_grey(device):
    img = data.astronaut()[100:140, 200:250].copy()
    carved, index = tw.carve(img, 41, return_index=True, device=device)
    assert_array_equal(carved, img.reshape(-1, 3)[index], strict=True)
    grey = np.rint(img @ [0.2125, 0.7154, 0.0721]).astype(np.uint8)
    assert_array_equal(grey.ravel()[index], tw.carve(grey, 41))


@pytest.mark.parametrize(
    ("dtype", "channels", "layout"), [("f2", 2, "HWC"), ("u4", 4, "HWC"), ("i2", 6, "CHW")]
)
def test_any_depth_and_channels(dtype, channels, layout):
    def arranged(grey):
        return np.stack([grey.astype(dtype)] * channels, layout.index("C"))

    img = PHOTO // 8 if dtype != "u4" else (PHOTO > 99) * np.uint8(1)
    got = tw.carve(arranged(img), 60, layout=layout)
    assert_array_equal(got, arranged(tw.carve(img, 60)), strict=True)


def test_seams_go_round_what_is_not_finite(device):
    img = PHOTO.astype("f4")
    img[10:30, 20], img[44, :60] = np.nan, np.inf
    carved = tw.carve(img, 65, device=device)
    assert (np.isnan(carved).sum(), np.isinf(carved).sum()) == (20, 60)
    assert np.isnan(tw.carve(img * np.nan, 65, device=device)).all()


def test_keep_outweighs_any_energy(device, rng):
    img, keep = rng.integers(0, 2, (300, 40), np.uint8) * np.uint8(255), np.zeros((300, 40), bool)
    img[:, :20], keep[150, :30] = 0, True
    _, index = tw.carve(img, 32, keep=keep, return_index=True, device=device)
    assert keep.ravel()[index].sum() == 30


def test_drop_leaves_nothing_and_then_resizes(device):
    drop, keep = np.zeros((2, *PHOTO.shape), bool)
    drop[5:9, 3:9], drop[8:12, 50:54], keep[:, 30:35] = True, True, True
    carved, index = tw.carve(PHOTO, 55, keep=keep, drop=drop, return_index=True, device=device)
    assert_array_equal(carved, PHOTO.ravel()[index], strict=True)
    assert carved.shape == (45, 55)
    assert (drop.ravel()[index].sum(), keep.ravel()[index].sum()) == (0, keep.sum())


def test_drop_across_the_image_behind_keep_and_everywhere():
    drop, keep = np.zeros((2, *PHOTO.shape), bool)
    drop[20:22], keep[:, 9] = True, True
    done = []
    options = {"keep": keep, "drop": drop, "return_index": True, "progress": done.append}
    _, index = tw.carve(PHOTO, **options)
    assert index.shape == PHOTO.shape and not drop.ravel()[index].any()
    assert done == sorted(set(done)) and done[-1] == 1
    drop[:], drop[20, 30], keep[19:22, 28:33] = False, True, True
    assert not drop.ravel()[tw.carve(PHOTO, 69, **options)[1]].any()
    with pytest.raises(tw.ArgumentError, match="nothing of the image"):
        tw.carve(PHOTO, **options | {"drop": np.ones_like(drop)})


def test_progress_and_stopping():
    done = []
    expected = tw.carve(PHOTO, 55, 38, progress=done.append)
    assert len(done) == 22 and done == sorted(set(done)) and done[-1] == 1
    with pytest.raises(ZeroDivisionError):
        tw.carve(PHOTO, 55, 38, progress=lambda done: 1 / 0)
    assert_array_equal(tw.carve(PHOTO, 55, 38), expected)


def test_one_trace_serves_every_target(capsys):
    @tw.fuse
    def carved(img, size: tw.Shape):
        print("traced")
        return tw.carve(img, *size)

    carved(PHOTO, (68, 44))
    assert "traced" in capsys.readouterr().out
    assert_array_equal(carved(PHOTO, (60, 41)), tw.carve(PHOTO, 60, 41))
    assert not capsys.readouterr().out
    with pytest.raises(tw.ArgumentError, match="at least 1"):
        carved(PHOTO, (0, 41))


def test_memory_does_not_grow_with_seams():
    def peak(width):
        tw.carve(img, width)
        tracemalloc.start()
        tw.carve(img, width)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    img = data.camera()
    assert peak(100) <= peak(511)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"width": 0}, "at least 1"),
        ({"height": 2.5}, "whole number"),
        ({"energy": "sideways"}, "backward"),
        ({"keep": np.ones((3, 3), bool), "width": 9}, "cannot be combined"),
        ({"drop": np.ones((3, 3), bool)}, "cannot be combined"),
        ({"keep": 1}, "a mask"),
        ({"keep": np.ones(70, bool)}, "rows and columns"),
        ({"progress": True}, "function"),
        ({"layout": "NW"}, "two spatial axes"),
    ],
)
def test_mistakes(options, words):
    with pytest.raises(tw.Error, match=words):
        tw.carve(PHOTO, **options)


def test_the_gpu_code_is_free_of_faults():
    img = data.astronaut()[:35, :21].copy()
    report = tw.check(tw.carve, img, 19, 37, "forward")
    assert report.ok
    assert_array_equal(report.result, tw.carve(img, 19, 37, "forward"))


def test_an_export_carves_other_sizes(resize):
    exported = tw.export(tw.carve, PHOTO, 66, target="metal")
    assert "for " in exported.swift
    for img in data.camera()[:140, 200:271], PHOTO[:, :66]:
        sizes = dict(zip(("height", "width"), img.shape, strict=True))
        got = hosts.run_metal(exported, {"img": img}, **sizes)["result"]
        assert_array_equal(got, resize(img, (66, len(img))))
    with pytest.raises(tw.ArgumentError, match="by itself"):
        tw.export(tw.carve, PHOTO, drop=PHOTO > 9, target="metal")


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mask = np.zeros(PHOTO.shape, np.uint8)
    mask[5:9, 3:9] = 255
    tw.imwrite("in.png", PHOTO)
    tw.imwrite("mask.png", mask)
    succeeds("carve", "in.png", "out.png", "--width", "55", "--height", "38")
    assert_array_equal(tw.imread("out.png"), tw.carve(PHOTO, 55, 38))
    succeeds("carve", "in.png", "out.png", "--width", "60", "--drop", "mask.png", "--seams")
    drawn = tw.imread("out.png")
    is_red = (drawn == (255, 0, 0)).all(axis=-1)
    assert (is_red.sum(axis=1) == 10).all() and is_red[mask > 0].all()
    assert_array_equal(drawn[~is_red].reshape(45, 60, 3)[..., 1], tw.carve(PHOTO, 60, drop=mask))
    tw.imwrite("clear.png", np.dstack([PHOTO, 255 - mask // 2]))
    succeeds("carve", "clear.png", "out.png", "--width", "66", "--keep", "mask.png")
    assert (tw.imread("out.png")[..., 1] < 255).sum(axis=1).tolist() == [0] * 5 + [6] * 4 + [0] * 36
    fails("carve", "in.png", "out.png", "--width", "9", "--keep", "missing.png")
    tw.imwrite("small.png", mask[:9])
    assert "--drop is 70x9" in fails("carve", "in.png", "out.png", "--drop", "small.png")


def test_each_compiler_accepts_the_export():
    def exported(target):
        return tw.export(tw.carve, np.zeros((9, 9, 3), "u1"), 8, keep=np.eye(9) > 0, target=target)

    assert nvrtc.compile_cubin(str(exported("cuda")), "sm_80").startswith(b"\x7fELF")
    validator = hosts.Dawn()
    assert validator.complaint(exported("wgsl")) is None
    validator.process.communicate(timeout=30)
