"""The filters at each size of window, beside OpenCV: python benchmarks/windows.py [words]

The image is a 1920x1080 photograph. A cell is OpenCV's time over tilewise's, on the CPU. The
word `fft` times wide correlations beside SciPy's `fftconvolve`, and `cuda` beside CuPy's.
"""

import functools
import sys

import common
import cv2
import numpy as np
from cpu import milliseconds, opencv_gaussian
from scipy.signal import fftconvolve

import tilewise as tw


def disc(size):
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))


@functools.cache
def weights(size):
    return common.RNG.random((size, size), np.float32)


SIZES = 3, 9, 15, 31, 63, 127, 255, 511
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
LARGEST = dict.fromkeys(FILTERS, 127) | {"bilateral": 31, "median": 255, "box": 511}
WIDE = [
    ((512, 512), (63, 63)),
    (common.UHD, (31, 31)),
    (common.UHD, (63, 63)),
    (common.UHD, (127, 127)),
    ((128, 128, 128), (31, 31, 31)),
    ((120, 512, 512), (15, 21, 21)),
    ((1 << 22,), (2001,)),
]


def ratio(name, img, size):
    if size > LARGEST[name] or (name == "median" and size > 5 and img.dtype != "u1"):
        return ""
    calls = [functools.partial(each, img, size) for each in FILTERS[name]]
    repeats = min(max(int(0.03 / common.seconds_once(calls[1])), 2), 50)
    mine, peer = milliseconds(*calls, rounds=2, repeats=repeats)
    return f"{peer / mine:.1f}x"


def beside_opencv():
    colour = common.photograph()[::2, ::2].copy()
    images = {"uint8 RGB": colour, "float32": colour[..., 1].astype("f4")}
    common.heading("window", *SIZES)
    for name in common.chosen(FILTERS):
        for kind, img in images.items():
            common.row(f"{name}, {kind}", *(ratio(name, img, size) for size in SIZES))


def on_the_cpu(img, taps, ours):
    peer = functools.partial(fftconvolve, img, taps, "same")
    return milliseconds(lambda: ours(img, taps), peer, rounds=2, repeats=2)


def on_cuda(img, taps, ours):
    import cupy
    from cupyx.scipy import signal
    from gpu import microseconds

    images, taps = [cupy.asarray(img) for _ in range(6)], cupy.asarray(taps)
    calls = (lambda each: ours(each, taps)), (lambda each: signal.fftconvolve(each, taps, "same"))
    return [microseconds(call, images) for call in calls]


def beside_an_fft(timed, unit):
    common.heading("float32", "window", f"tilewise, {unit}", f"fftconvolve, {unit}", "ratio")
    for shape, window in WIDE:
        ours = functools.partial(tw.convolve, mode="constant", layout="DHW"[-len(shape) :])
        mine, peer = timed(common.image(shape, "f4"), common.image(window, "f4"), ours)
        sizes = ("x".join(map(str, each)) for each in (shape, window))
        common.row(*sizes, f"{mine:.1f}", f"{peer:.1f}", f"{peer / mine:.1f}x")


if __name__ == "__main__":
    if "cuda" in sys.argv:
        beside_an_fft(on_cuda, "µs")
    elif "fft" in sys.argv:
        beside_an_fft(on_the_cpu, "ms")
    else:
        beside_opencv()
