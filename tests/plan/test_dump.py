"""`TILEWISE_DUMP` shows the result of every pass, and changes none."""

import subprocess
import sys

import numpy as np
import pytest

import tilewise as tw
from tilewise.ir.passes import Pass


def dumps_in(folder):
    files = sorted(folder.iterdir())
    return [(Pass[each.stem.partition("-")[2].upper()], each.read_text("utf-8")) for each in files]


def test_a_call_shows_its_graph_partition_schedule_and_statements(tmp_path, monkeypatch, rng):
    def dumped_edges(img):
        return tw.sobel(tw.gaussian(img, 1.0)).max(axis=0)

    img = rng.random((40, 70), np.float32)
    monkeypatch.setenv("TILEWISE_DUMP", str(tmp_path / "new"))
    result = tw.fuse(dumped_edges)(img)
    texts = dict(reversed(dumps_in(tmp_path / "new")))
    first_seen = list(dict.fromkeys(each for each, _ in dumps_in(tmp_path / "new")))
    assert first_seen == [Pass.TRACE, Pass.FUSE, Pass.SCHEDULE, Pass.PLAN, Pass.LOWER, Pass.PRINT]
    assert "= reduction[" in texts[Pass.TRACE]
    assert "lanes, tile" in texts[Pass.SCHEDULE]
    assert "1 x dumped_edges['img'" in texts[Pass.PLAN]
    assert "Store" in texts[Pass.LOWER]
    monkeypatch.delenv("TILEWISE_DUMP")
    np.testing.assert_array_equal(result, dumped_edges(img))


def test_every_listed_pass_runs(tmp_path, monkeypatch):
    @tw.stencil
    def dumped_peak(frame, peak: tw.State):
        if frame[0, 0] > peak[0]:
            peak[0] = frame[0, 1]
        return peak[0]

    @tw.kernel
    def dumped_copy(values):
        values[tw.position()] = tw.simd_max(values[tw.position()])

    img = np.zeros((40, 70), np.uint8)
    monkeypatch.setenv("TILEWISE_DUMP", str(tmp_path))
    tw.export(tw.fuse(lambda img: tw.box(img, 3)), img, target="wgsl", textures=True)
    in_order = list(dict.fromkeys(each for each, _ in dumps_in(tmp_path)))
    assert in_order[-13:] == [each for each in Pass if each in in_order][-13:]
    tw.export(tw.box, img, 3, target="metal", dtype="bfloat16")
    for target in ("glsl", "hlsl"):
        tw.export(tw.box, img, 3, target=target)
    dumped_peak(img, tw.state(img, 1, np.uint8))
    tw.export(dumped_copy[1, 32], img[0], target="cuda")
    assert {each for each, _ in dumps_in(tmp_path)} == {*Pass}


def test_no_file_is_replaced(tmp_path, monkeypatch):
    for number in range(2, 5):
        (tmp_path / f"{number:04}-trace.txt").write_text("kept")
    monkeypatch.setenv("TILEWISE_DUMP", str(tmp_path))
    tw.fuse(lambda img: img + 1)(np.zeros(3))
    assert [text for _, text in dumps_in(tmp_path)].count("kept") == 3


def test_a_file_in_place_of_the_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWISE_DUMP", str(tmp_path / "file"))
    with pytest.raises(tw.ArgumentError, match="TILEWISE_DUMP must name a folder"):
        tw.fuse(lambda img: img + 1)(np.zeros(3))


def test_a_second_run_follows_the_first(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWISE_DUMP", str(tmp_path))
    for _ in range(2):
        code = "import tilewise as tw; tw.fuse(lambda img: img + 1)([0.0])"
        subprocess.run([sys.executable, "-c", code], check=True)
    passes = [each for each, _ in dumps_in(tmp_path)]
    assert passes == 2 * [Pass.TRACE, Pass.FUSE, Pass.SCHEDULE, Pass.PLAN, Pass.LOWER, Pass.PRINT]
