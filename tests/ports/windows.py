"""Files and the command on Windows, where an open file cannot be replaced and text is not UTF-8.

`.ci/ports` runs this file under Wine.
"""

import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from tests.support.samples import ramp, succeeds
from tilewise.media import formats
from tilewise.runtime.cpu import llvm

NAME = "é 猫"
"""No single code page of Windows spells this."""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    (tmp_path / NAME).mkdir()
    monkeypatch.chdir(tmp_path / NAME)


def test_this_is_windows():
    assert sys.platform == "win32"
    assert "windows" in llvm.host().triple


@pytest.mark.parametrize(
    "kind", [each for each in formats.FORMATS if each != formats.JPEG_XL], ids=lambda k: k.name
)
def test_a_picture_is_filtered_in_place(kind):
    flat = np.full((48, 64, 3), 96, np.uint8 if kind.holds(np.dtype("u1")) else np.float32)
    tw.imwrite(path := Path(NAME + kind.extensions[0]), flat)
    succeeds("blur", path, path, "--sigma", 2)
    assert_allclose(tw.imread(path), flat, atol=2)
    assert [*Path().iterdir()] == [path]


def test_jpeg_xl_is_refused():
    with pytest.raises(tw.Error, match="JPEG XL needs"):
        tw.imwrite("ramp.jxl", ramp())
    assert not [*Path().iterdir()]


def test_a_video_is_filtered_in_place():
    with av.open(path := f"{NAME}.mp4", "w") as clip:
        stream = clip.add_stream("h264", 25, width=56, height=40)
        for frame in [av.VideoFrame.from_ndarray(ramp(), "rgb24") for _ in range(5)] + [None]:
            clip.mux(stream.encode(frame))
    succeeds("blur", path, path, "--sigma", 2)
    with av.open(path) as clip:
        frames = [each.to_ndarray(format="rgb24") for each in clip.decode(video=0)]
    assert_allclose(frames, [tw.gaussian(ramp(), 2)] * 5, atol=12)


def test_the_command_runs_a_users_file_and_fills_the_cache(monkeypatch):
    source = "import tilewise as tw\n@tw.stencil\ndef flip(猫):\n    return 255 - 猫[0, 0]\n"
    Path("mine.py").write_text(source, "utf-8", newline="\r\n")
    tw.imwrite("ramp.png", ramp())
    monkeypatch.setenv("TILEWISE_CACHE", "cache")
    words = "run", "mine.py:flip", "ramp.png", f"{NAME}.png"
    done = subprocess.run([sys.executable, "-m", "tilewise", *words], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert_array_equal(tw.imread(f"{NAME}.png"), 255 - ramp())
    assert [*Path("cache").glob("*.kernel")]


def test_a_swift_package_is_saved_over_itself():
    for sigma in (1, 2):
        exported = tw.export(tw.gaussian, ramp(), sigma, target="metal", name="Blur")
        exported.save("Blur", overwrite=True)
    (shaders,) = Path("Blur").rglob("*.metal")
    saved = shaders.read_bytes()
    assert b"kernel void" in saved and str(exported).encode().startswith(saved)
