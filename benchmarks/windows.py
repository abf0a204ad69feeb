"""The filters at each size of window, beside OpenCV: python benchmarks/windows.py [words]

The image is a 1920x1080 photograph. A cell is OpenCV's time over tilewise's, on the CPU.
"""

import functools

import common
import cv2
import numpy as np
from cpu import milliseconds, opencv_gaussian

import tilewise as tw


def disc(size):
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))


@functools.cache
def weights(size):
    return common.RNG.random((size, size), np.float32)


SIZES = 3, 9, 15, 31, 63, 127
FILTERS = {
    "gaussian": (
        lambda img, n: tw.gaussian(img, n / 8),
        lambda img, n: opencv_gaussian(img, n / 8),
    ),
    "box": (tw.box, lambda img, n: cv2.blur(img, (n, n))),
    "erode": (tw.erode, lambda img, n: cv2.erode(img, np.ones((n, n), np.uint8))),
    "erode by a disc": (
        lambda img, n: tw.erode(img, footprint=disc(n)),
        lambda img, n: cv2.erode(img, disc(n)),
    ),
    "median": (tw.median, cv2.medianBlur),
    "correlate": (
        lambda img, n: tw.correlate(img, weights(n)),
        lambda img, n: cv2.filter2D(img, cv2.CV_32F, weights(n)),
    ),
    "bilateral": (
        lambda img, n: tw.bilateral(img, n // 2, 30, 5),
        lambda img, n: cv2.bilateralFilter(img, n, 30, 5),
    ),
}
LARGEST = {"bilateral": 31, "correlate": 63}


def ratio(name, img, size):
    if size > LARGEST.get(name, size) or (name == "median" and size > 5 and img.dtype != "u1"):
        return ""
    calls = (functools.partial(each, img, size) for each in FILTERS[name])
    mine, peer = milliseconds(*calls, rounds=2, repeats=2)
    return f"{peer / mine:.1f}x"


if __name__ == "__main__":
    colour = common.photograph()[::2, ::2].copy()
    images = {"uint8 RGB": colour, "float32": colour[..., 1].astype("f4")}
    common.heading("window", *SIZES)
    for name in common.chosen(FILTERS):
        for kind, img in images.items():
            common.row(f"{name}, {kind}", *(ratio(name, img, size) for size in SIZES))
