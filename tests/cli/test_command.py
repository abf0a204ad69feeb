"""The `tilewise` command, on images and folders."""

import os
import select
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageCms

import tilewise as tw
from tests.conftest import DEVICES, usable
from tests.support.samples import difference, fails, noise, ramp, succeeds, tilewise
from tilewise.cli import app
from tilewise.media.formats import png

EFFECTS = """
from __future__ import annotations
import dataclasses
import tilewise as tw
from neighbour import WHITE

@dataclasses.dataclass
class Levels:
    white: int = WHITE

LEVELS = Levels()

@tw.stencil
def invert(img):
    return LEVELS.white - img[0, 0]

@tw.stencil
def slope(img, gain=1.0):
    return gain * (img[0, 1] - img[0, -1])

@tw.stencil
def bright(img, level):
    if img[0, 0][0] > level:
        return True
    return False

@tw.stencil
def both(img):
    return img[0, 0], img[0, 1]

@tw.stencil
def scaled(img, gain):
    return gain * img[0, 0]

@tw.fuse
def corner(img):
    return tw.crop(img, (4, 4))

@tw.stencil
def edges(img):
    return abs(img[0, 1] - img[0, -1])

@tw.stencil
def mirrored(img):
    y, x = tw.position()
    return img.at(y, img.shape[1] - 1 - x)

@tw.stencil
def fade(img):
    red, green, blue, alpha = img[0, 0]
    return [red / 2, green / 2, blue / 2, alpha / 2]

def plain(img):
    return img
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "effects.py").write_text(EFFECTS)
    (tmp_path / "neighbour.py").write_text("WHITE = 255")
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    tw.imwrite("in.png", noise((20, 30, 3)))
    return tmp_path


def test_the_filters_equal_the_library(device):
    image = tw.imread("in.png")
    for words, expected in (
        (["blur", "--sigma", 1, "--mode", "wrap"], tw.gaussian(image, 1, mode="wrap")),
        (["sharpen", "--sigma", 1, "--amount", 0.5], tw.unsharp(image, 1, 0.5)),
        (["denoise"], tw.median(image, 3)),
        (["denoise", "--radius", 3, "--bilateral", 90], tw.bilateral(image, 3, 90, 2)),
        (["edges"], np.clip(tw.sobel(image) / 4, 0, 255)),
    ):
        succeeds(*words, "in.png", "out.png", "--device", device)
        assert difference(tw.imread("out.png"), expected).max() <= 1


def test_a_photograph_reaches_the_filter_as_contiguous_bytes(monkeypatch):
    seen, gaussian = [], tw.gaussian
    monkeypatch.setattr(tw, "gaussian", lambda img, **own: seen.append(img) or gaussian(img, **own))
    tw.imwrite("in.jpg", ramp())
    succeeds("blur", "in.jpg", "out.jpg")
    assert [(s.dtype, s.shape, s.flags.c_contiguous) for s in seen] == [("u1", (40, 56, 3), True)]


@pytest.mark.parametrize("command", ["blur", "sharpen", "denoise", "edges"])
@pytest.mark.parametrize(
    ("name", "dtype", "white"), [("a.png", "u1", 255), ("a.png", "u2", 65535), ("a.tif", "f4", 1)]
)
def test_the_colour_of_transparent_pixels_stays_unseen(command, name, dtype, white):
    inside = np.hypot(*np.mgrid[-16:16, -16:16]) < 8
    tw.imwrite(
        name, (np.where(inside[..., None], [1, 0, 0, 1], [0, 1, 0, 0]) * white).astype(dtype)
    )
    succeeds(command, name, name)
    result = tw.imread(name)
    shown = result[result[..., 3] > 0]
    assert result.dtype == dtype and shown[:, 0].any() and not shown[:, 1].any()
    if command == "blur":
        assert len(shown) > inside.sum() and (shown[:, 0] == white).all()


def test_arrays_take_a_layout():
    np.save("in.npy", volume := noise((5, 6, 7), "f4"))
    assert "layout" in fails("blur", "in.npy", "out.npy")
    succeeds("blur", "in.npy", "out.npy", "--layout", "DHW", "--sigma", 1)
    np.testing.assert_array_equal(np.load("out.npy"), tw.gaussian(volume, 1, layout="DHW"))


def test_run_gives_the_image_to_the_first_argument_that_is_not_set():
    assert "--set table=" in fails("run", "lookup", "in.png", "out.png")
    succeeds("run", "lookup", "in.png", "out.png", "--set", f"table={[*range(255, -1, -1)]}")
    np.testing.assert_array_equal(tw.imread("out.png"), 255 - tw.imread("in.png"), strict=True)


def test_run_applies_a_users_function():
    image = tw.imread("in.png")
    succeeds("run", "effects.py:invert", "in.png", "out.png")
    np.testing.assert_array_equal(tw.imread("out.png"), 255 - image, strict=True)
    succeeds("run", "effects.py:bright", "in.png", "out.png", "--set", "level=99")
    np.testing.assert_array_equal(tw.imread("out.png"), 255 * (image[..., 0] > 99))
    succeeds("run", "effects.py:slope", "in.png", "out.tif", "--set", "gain=0.5", "--mode", "wrap")
    slope = 0.5 * (np.roll(image, -1, 1).astype("f4") - np.roll(image, 1, 1))
    np.testing.assert_array_equal(tw.imread("out.tif"), slope, strict=True)


def test_transparency_follows_the_type_and_size_of_the_result():
    tw.imwrite("in.png", image := noise((8, 8, 4)) | 128)
    succeeds("run", "effects.py:scaled", "in.png", "out.tif", "--set", "gain=2.0", "--keep-alpha")
    np.testing.assert_allclose(tw.imread("out.tif"), image * [2, 2, 2, 1 / 255], rtol=1e-6)
    succeeds("run", "effects.py:invert", "in.png", "out.png", "--set", "dtype=u2", "--keep-alpha")
    np.testing.assert_array_equal(tw.imread("out.png")[..., 3], image[..., 3] * np.uint16(257))
    succeeds("run", "effects.py:corner", "in.png", "out.png")
    np.testing.assert_array_equal(tw.imread("out.png"), image[:4, :4], strict=True)
    assert "size" in fails("run", "effects.py:corner", "in.png", "out.png", "--keep-alpha")


def test_a_description_that_the_format_cannot_hold_is_mentioned():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(ramp()).save("in.png", icc_profile=profile)
    status, _, errors = tilewise("blur", "in.png", "out.npy")
    assert status == 0 and "not carried over: the colour profile" in errors


def test_run_takes_a_library_function_or_a_file_named_like_a_module(folder):
    succeeds("run", "erode", "in.png", "out.png", "--set", "size=3")
    np.testing.assert_array_equal(tw.imread("out.png"), tw.erode(tw.imread("in.png"), 3))
    (folder / "wave.py").write_text(EFFECTS)
    succeeds("run", "wave.py:bright", "in.png", "out.png", "--set", "level=99")
    np.testing.assert_array_equal(tw.imread("out.png") > 0, tw.imread("in.png")[..., 0] > 99)


def test_run_and_alpha():
    image = noise((8, 8, 4))
    tw.imwrite("in.png", image)
    succeeds("run", "effects.py:invert", "in.png", "out.png", "--keep-alpha")
    np.testing.assert_array_equal(tw.imread("out.png"), image ^ [255, 255, 255, 0])
    image[..., 3] = 255
    tw.imwrite("in.png", image)
    succeeds("run", "effects.py:invert", "in.png", "out.png")
    np.testing.assert_array_equal(tw.imread("out.png"), image ^ [255, 255, 255, 0])


def test_alpha_goes_only_through_a_function_that_averages_or_moves_pixels():
    opacity = np.clip(255 * (8 - np.hypot(*np.mgrid[-16:16, -12:20]) / 1.5), 0, 255).round()
    image = np.dstack([np.where(opacity[..., None] > 0, [200, 0, 0], [0, 200, 0]), opacity])
    tw.imwrite("in.png", image := image.astype(np.uint8))

    def result(function, *words):
        succeeds("run", function, "in.png", "out.png", *words)
        return tw.imread("out.png")

    edges = result("effects.py:edges")
    assert (edges[..., 3] == opacity).all() and edges[..., 0].any() and not edges[..., 1].any()
    assert (result("effects.py:invert")[opacity > 0, :3] == [55, 255, 255]).all()
    assert (result("effects.py:mirrored")[..., 3] == opacity[:, ::-1]).all()
    assert difference(result("effects.py:fade")[..., 3], opacity / 2).max() <= 0.5
    assert result("effects.py:edges", "--filter-alpha")[16, 12, 3] == 0
    succeeds("sharpen", "in.png", "sharp.png")
    np.testing.assert_array_equal(result("unsharp", "--set", "sigma=1.5"), tw.imread("sharp.png"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["effects.py"], "FILE.py:NAME"),
        (["none.py:f"], "none.py: No such file"),
        (["in.png:f"], "in.png: SyntaxError"),
        (["effects.py:glow"], "no glow; it has invert, slope"),
        (["effects.py:plain"], "@tw.stencil"),
        (["script.py:f"], "script.py: line 1: SystemExit"),
        (["effects.py:both"], "2 images"),
        (["effects.py:bright"], "level"),
        (["effects.py:slope", "--set", "gian=2"], "gian"),
        (["effects.py:slope", "--set", "gain"], "name=value"),
        (["effects.py:slope", "--device", "abacus"], "no device"),
    ],
)
def test_run_says_what_is_wrong(words, cause):
    assert cause in fails("run", words[0], "in.png", "out.png", *words[1:])
    assert not os.path.exists("out.png")


def test_in_a_folder_the_rest_still_run(folder):
    os.makedirs("photos/trip")
    for name in ("a.PNG", "z.png", "trip/b.png", ".hidden.png"):
        tw.imwrite(f"photos/{name}", ramp())
    (folder / "photos/[red]\x1b\n.png").write_bytes(b"")
    (folder / "photos/text.jpg").write_text("hello")
    (folder / "photos/notes.txt").write_text("hello")
    for _ in range(2):  # the first run's results are not the second's inputs
        status, output, errors = tilewise("blur", "photos", "photos/soft", "--overwrite")
        assert (status, output) == (1, "")
        assert errors.splitlines() == [
            "tilewise: skipping 1 file(s) of other kinds: notes.txt",
            r"tilewise: photos/[red]\x1b\n.png: the file is empty",
            "tilewise: photos/text.jpg: it is not a PNG, JPEG, TIFF or any other kind of image "
            "that tilewise reads",
        ]
    results = sorted((folder / "photos/soft").rglob("*.*"))
    assert [each.name for each in results] == ["a.PNG", "b.png", "z.png"]
    assert all((tw.imread(each) == tw.gaussian(ramp(), 2)).all() for each in results)


def test_folders_as_targets():
    succeeds("blur", "in.png", "new/")
    assert os.listdir("new") == ["in.png"]
    assert "must be a folder" in fails("blur", "new", "out.png")
    assert "it is a file" in fails("blur", "new", "effects.py")
    assert "no images" in fails("blur", os.mkdir("empty") or "empty", "out")
    assert "empty" in fails("blur", "", "")
    succeeds("blur", "in.png", "new/new/")
    assert "another input" in fails("blur", "new", ".")


def test_nothing_is_replaced_unasked(folder):
    os.mkdir("tilewise-demo")
    for name in ("a.jpg", "b.jpg", "tilewise-demo/ink.png"):
        tw.imwrite(name, ramp())
    (folder / "blur.metal").write_text("// edited by hand")
    before = {each: each.read_bytes() for each in folder.rglob("*.*")}
    for words in (
        ["sharpen", "a.jpg", "b.jpg"],
        ["blur", "a.jpg", "a.jpg"],
        ["blur", "a.jpg", "."],
        ["fluid", "in.png"],
        ["export", "effects.py:slope", "blur.metal"],
        ["demo"],
    ):
        status, _, errors = tilewise(*words)
        assert status == 1 and "it exists; --overwrite" in errors
    assert {each: each.read_bytes() for each in folder.rglob("*.*")} == before


def _read_and_close(screen, terminal):
    """All that a pseudo-terminal shows. On a busy machine it arrives in pieces."""
    shown = b""
    while select.select([screen], [], [], 0.5)[0]:
        shown += os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    return shown.decode()


@pytest.mark.parametrize(("answer", "status"), [(b"y\n", 0), (b"\n", 1)])
def test_a_terminal_is_asked_before_replacing(answer, status):
    pty = pytest.importorskip("pty")
    tw.imwrite("out.png", ramp())
    screen, terminal = pty.openpty()
    os.write(screen, answer)
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(tw.__path__[0])}
    words = [sys.executable, "-m", "tilewise", "blur", "in.png", "out.png"]
    done = subprocess.run(words, env=environment, stdin=terminal, stdout=terminal, stderr=terminal)
    shown = _read_and_close(screen, terminal)
    assert done.returncode == status and "Replace out.png?" in shown
    assert tw.imread("out.png").shape == [(20, 30, 3), ramp().shape][status]


def test_several_inputs_go_into_a_folder():
    os.mkdir("trip")
    for name in ("a.png", "b.png", "trip/a.png"):
        tw.imwrite(name, ramp())
    assert "several inputs" in fails("blur", "in.png", "a.png", "b.png")
    assert "two inputs" in fails("blur", "a.png", "trip/a.png", "soft")
    succeeds("blur", "a.png", "b.png", "trip", "soft")
    for name in ("a.png", "b.png", "trip/a.png"):
        np.testing.assert_array_equal(tw.imread(f"soft/{name}"), tw.gaussian(ramp(), 2))


def test_a_circular_link_fails_alone():
    os.mkdir("photos")
    os.rename("in.png", "photos/in.png")
    os.symlink("loop.png", "photos/loop.png")
    assert "loop.png" in fails("blur", "photos", "soft")
    assert os.listdir("soft") == ["in.png"]


def test_ctrl_c_while_writing_over_the_input(folder, monkeypatch):
    def interrupted(file, pages, quality):
        file.write(b"half")
        raise KeyboardInterrupt

    before = {each: each.read_bytes() for each in folder.iterdir()}
    monkeypatch.setattr(png, "write", interrupted)
    assert tilewise("blur", "in.png", "in.png", "--overwrite")[0] == 130
    assert {each: each.read_bytes() for each in folder.iterdir()} == before


def test_export_does_not_replace_a_program_or_a_picture(folder):
    for name in ("effects.py", "in.png"):
        before = (folder / name).read_bytes()
        assert ".metal" in fails("export", "effects.py:slope", name, "--array", "in.png")
        assert (folder / name).read_bytes() == before


def test_bad_options():
    assert "limit is 4,096" in fails("blur", "in.png", "out.png", "--sigma", 1e9)
    np.save("empty.npy", np.zeros((0, 5)))
    assert "empty.npy" in fails("carve", "in.png", "out.png", "--drop", "empty.npy")
    assert "limit is 599" in fails("blur", "in.png", "out.png", "--max-pixels", 599)
    for sigma in ("-1", "nan", "wide"):
        status, _, errors = tilewise("blur", "in.png", "out.png", "--sigma", sigma)
        assert status == 2 and "--sigma" in errors


def test_help_and_devices():
    for command in app.registered_commands:
        status, output, _ = tilewise(command.callback.__name__, "--help")
        assert status == 0 and command.callback.__doc__.split()[0] in output
    names = [line.split()[0] for line in tilewise("devices")[1].splitlines()]
    assert names == [str(each) for each in tw.devices()]


@pytest.mark.parametrize("name", [each for each in DEVICES if each in ("cpu", "cuda")])
def test_demo(folder, name):
    device = usable(name)
    status, output, _ = tilewise("demo", "--device", device)
    assert status == 0 and output.startswith(device) and " ms" in output
    pictures = [tw.imread(each) for each in (folder / "tilewise-demo").iterdir()]
    assert len(pictures) == 5 and all(each.std() > 20 for each in pictures)


def test_progress_shows_on_a_terminal_and_nothing_heavy_is_imported_in_a_pipe():
    pty = pytest.importorskip("pty")
    tw.imwrite("[bold].jpg", ramp())
    words = ["-m", "tilewise", "blur", "[bold].jpg", "out.jpg", "--overwrite"]
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(tw.__path__[0]), "TERM": "xterm"}
    imports = (
        subprocess.run(
            [sys.executable, "-X", "importtime", *words],
            env=environment,
            capture_output=True,
            check=True,
        )
        .stderr.decode()
        .splitlines()
    )
    assert all(line.startswith("import time:") for line in imports)
    assert not {"av", "dask", "imagecodecs", "rich", "tifffile"} & {i.split()[-1] for i in imports}
    screen, terminal = pty.openpty()
    subprocess.run([sys.executable, *words], env=environment, stderr=terminal, check=True)
    shown = _read_and_close(screen, terminal)
    assert "%" in shown and "[bold].jpg" in shown
