"""The watershed and reconstruction beside scikit-image, on short paths and on long ones.

python benchmarks/flooding.py [words to match]; the word `cuda` runs it on an NVIDIA GPU.
"""

import sys

import common
import numpy as np
import regions
from common import UHD

import tilewise as tw

SMALL = (1080, 1920)


def cells(shape):
    depth, markers, mask, _ = tw.fuse(regions.CELLS["find_markers"])(regions.CELLS["dish"](*shape))
    return -depth, markers, mask


def hills(shape):
    return tw.gaussian(np.random.default_rng(0).random(shape, np.float32), 3.0)


def marked(img, count=50):
    markers = np.zeros(img.shape, np.int32)
    markers.flat[np.random.default_rng(0).choice(img.size, count)] = np.arange(count) + 1
    return img, markers, np.ones(img.shape, bool)


def lowered(img, depth):
    return np.maximum(img, depth) - depth, img


def spiral(side):
    y, x = np.indices((side, side))
    ring = np.minimum(np.minimum(y, x), side - 1 - np.maximum(y, x))
    mask = np.uint8((ring % 2 == 0) ^ ((y == ring + 1) & (x == ring)))
    return mask * (y + x == 0), mask


CASES = {
    "watershed, cells, 3840x2160": lambda: cells(UHD),
    "watershed, cells, 641x479": lambda: cells((479, 641)),
    "watershed, 50 markers in noise, 1920x1080": lambda: marked(hills(SMALL)),
    "watershed, 50 markers on a plateau, 1920x1080": lambda: marked(np.zeros(SMALL, np.float32)),
    "reconstruct, peaks of noise, 1920x1080": lambda: lowered(hills(SMALL), 0.02),
    "reconstruct, peaks of a uint8 photograph, 3840x2160": lambda: lowered(
        common.photograph()[..., 1].copy(), 30
    ),
    "reconstruct, a uint8 spiral, 512x512": lambda: spiral(512),
}


def main(device):
    from skimage.morphology import reconstruction
    from skimage.segmentation import watershed

    peers = {
        "watershed": lambda img, markers, mask: watershed(img, markers, mask=mask),
        "reconstruct": reconstruction,
    }
    common.heading("", f"tilewise on {device}, ms", "scikit-image, ms", "ratio")
    for name in common.chosen(CASES):
        function, inputs = name.partition(",")[0], CASES[name]()
        there = [tw.asarray(each, device) for each in inputs]
        calls = {"": getattr(tw, function)}
        ours = regions.least_seconds(calls, there, there[0].device.wait, 3)[""]
        theirs = min(common.seconds_once(lambda: peers[function](*inputs)) for _ in "ab")  # noqa: B023
        common.row(name, f"{ours * 1e3:.1f}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.1f}x")


if __name__ == "__main__":
    is_cuda = "cuda" in sys.argv
    sys.argv[1:] = [word for word in sys.argv[1:] if word != "cuda"]
    main("cuda" if is_cuda else "cpu")
