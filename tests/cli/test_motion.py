"""`tilewise motion` reports what moves, and not what a codec does."""

import csv
import io
import os
from pathlib import Path

import av
import numpy as np
import pytest
from scipy import ndimage

from tests.support.films import codecs_in, decoded, make, smooth
from tests.support.samples import fails, noise, ramp, succeeds, tilewise


def events(*words):
    status, output, errors = tilewise("motion", *words)
    assert (status, errors) == (0, "")
    return [
        (row[0], float(row[1]), float(row[2])) for row in [*csv.reader(io.StringIO(output))][1:]
    ]


def frozen(name, visit=()):
    """A fine texture with a keyframe every two seconds, and a dark square in some frames."""
    texture = ndimage.gaussian_filter(noise((144, 192, 1), "f4"), (0.8, 0.8, 0))
    pictures = np.tile((128 + texture).clip(0, 255).astype("u1"), (120, 1, 1, 3))
    for place in visit:
        pictures[place, 40:70, place : place + 30] = (0, 0, 200)
    frames = [av.VideoFrame.from_ndarray(each).reformat(format="yuv420p") for each in pictures]
    return make(name, "libx264", frames, {"preset": "veryfast", "g": "50", "crf": "30"})


def test_keyframes_of_a_frozen_picture_are_not_motion():
    assert events(frozen("a.mp4"), "--min-width", 1)[0][1] == 2
    assert events("a.mp4") == []


def test_several_videos_need_no_out(device):
    names = [frozen("a.mp4", range(70, 80)), make("b.mp4", "libx264", smooth(count=1)), "a.mp4"]
    assert events(*names, "--device", device) == [("a.mp4", 2.8, pytest.approx(3.2, abs=0.1))]
    succeeds("motion", "a.mp4", "--events", "e.csv", "--device", device)
    assert sorted(os.listdir()) == ["a.mp4", "b.mp4", "e.csv"]
    assert "--events writes text" in fails("motion", "a.mp4", "--events", "b.mp4")


def test_masks_are_a_plain_video_whatever_they_were_made_from():
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 16}
    succeeds("motion", make("a.mov", "prores_ks", smooth("yuva444p10le"), **tags), "b.mov")
    mask = decoded("b.mov")[0]
    assert (codecs_in("b.mov"), mask.format.name, mask.color_trc) == (["h264"], "yuv420p", 2)


@pytest.mark.parametrize("brightness", [0, 1])
def test_masks_replace_masks_and_no_second_recording_by_mistake(brightness):
    for name in ("a.mp4", "b.mp4"):
        frames = [av.VideoFrame.from_ndarray(ramp(48, 64) * np.uint8(brightness))] * 2
        make(name, "libx264", [each.reformat(format="yuv420p") for each in frames])
    before = Path("b.mp4").read_bytes()
    assert "name their folder" in fails("motion", "a.mp4", "b.mp4", "--events", "e.csv")
    assert "--overwrite" not in tilewise("motion", "a.mp4", "b.mp4")[2]
    assert Path("b.mp4").read_bytes() == before
    for options in (["--no-shadows"], ["--quality", 1], []):
        succeeds("motion", "a.mp4", "masks.mp4", "--events", "e.csv", *options)
    succeeds("motion", "a.mp4", "b.mp4")  # --overwrite can mean nothing else
    assert Path("b.mp4").read_bytes() != before
