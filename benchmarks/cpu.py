"""tilewise beside OpenCV and Numba on the CPU: python benchmarks/cpu.py [words to match]"""

import functools
import math
import time

import common
import cv2
import numpy as np
import scipy.ndimage
from common import ODD, UHD, WEIGHTS, WORK
from PIL import Image, ImageFilter

import tilewise as tw

BORDER = cv2.BORDER_REFLECT


def opencv_gaussian(img, sigma):
    size = len(common.gaussian_taps(sigma))
    return cv2.GaussianBlur(img, (size, size), sigma, borderType=BORDER)


def opencv_sobel(img):
    return cv2.magnitude(*(cv2.Sobel(img, -1, x, 1 - x, borderType=BORDER) for x in (0, 1)))


def opencv_for(name):
    if "unsharp" in name:
        return lambda img: cv2.addWeighted(img, 2, opencv_gaussian(img, 2), -1, 0)
    if "Gaussian" in name:
        return lambda img: opencv_gaussian(img, 5 if "sigma 5" in name else 2)
    if "correlate" in name:
        weights = WEIGHTS[int(name.rpartition("x")[2])]
        return lambda img: cv2.filter2D(img, -1, weights, borderType=BORDER)
    if "Harris" in name:
        return lambda img: cv2.cornerHarris(img, 3, 3, 0.04, borderType=BORDER)
    return opencv_sobel


def milliseconds(*calls, rounds=5, repeats=6):
    """Medians. The calls take turns, so that a noisy machine slows them alike."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            call()
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                taken.append((time.perf_counter() - start) * 1e3)
    return [float(np.median(taken)) for taken in times]


def filters():
    common.heading("3840x2160", "tilewise, ms", "OpenCV, ms", "ratio", "4001x2003, cost a pixel")
    for name in common.chosen(WORK):
        dtype, channels, ours = WORK[name]
        img, odd = (common.image(shape + channels, dtype) for shape in (UHD, ODD))
        calls = [(ours, img), (opencv_for(name), img), (ours, odd)]
        mine, peer, uneven = milliseconds(*(lambda f=f, x=x: f(x) for f, x in calls))
        cost = uneven / math.prod(ODD) / (mine / math.prod(UHD))
        common.row(name, f"{mine:.2f}", f"{peer:.1f}", f"{peer / mine:.1f}x", f"{cost:.2f}")


OPENCV = {
    tw.median: lambda img, size: cv2.medianBlur(img, size),
    tw.bilateral: lambda img, radius, *sigmas: cv2.bilateralFilter(img, 2 * radius + 1, *sigmas),
    tw.box: lambda img, size: cv2.blur(img, (size, size)),
    tw.erode: lambda img, size: cv2.erode(img, np.ones((size, size), np.uint8)),
    tw.gaussian: opencv_gaussian,
    tw.correlate: lambda img, weights: cv2.filter2D(img, -1, weights),
}


def nonlinear():
    common.heading(
        "work", "tilewise, ms", "OpenCV, ms", "SciPy, ms", "against SciPy", "first call, s"
    )
    for name in common.chosen(common.NONLINEAR):
        shape, dtype, function, *args = common.NONLINEAR[name]
        img = common.image(shape, dtype)
        calls = [functools.partial(common.nonlinear_call(name), img)]
        first = common.seconds_once(calls[0])
        if "256³" not in name and not (function is tw.median and dtype != "u1"):
            calls.append(functools.partial(OPENCV[function], img, *args))
        mine, *opencv = (f"{each:.2f}" for each in milliseconds(*calls, rounds=3, repeats=3))
        scipys = ["none", ""]
        if function in common.NDIMAGE:
            theirs = functools.partial(getattr(scipy.ndimage, common.NDIMAGE[function]), img, *args)
            taken = common.seconds_once(theirs) * 1e3
            scipys = [f"{taken:.0f}", f"{taken / float(mine):.0f}x"]
        common.row(name, mine, *opencv or ["none"], *scipys, f"{first:.2f}")


def tables():
    table, index = (
        common.RNG.random(1 << 20, np.float32),
        common.RNG.integers(0, 1 << 20, UHD, "i4"),
    )
    photo, cube = common.photograph(), common.CUBE
    picture, pillows = (
        Image.fromarray(photo),
        ImageFilter.Color3DLUT(33, cube.table.ravel().tolist()),
    )
    common.heading("3840x2160", "tilewise, ms", "peer, ms", "ratio")
    for name, who, *calls in (
        (
            "lookup in 2²⁰ floats",
            "NumPy",
            lambda: tw.lookup(table, index),
            lambda: table.take(index, mode="clip"),
        ),
        (
            "grade through 33³",
            "Pillow",
            lambda: tw.grade(photo, cube),
            lambda: picture.filter(pillows),
        ),
    ):
        mine, peer = milliseconds(*calls, rounds=3, repeats=3)
        common.row(name, f"{mine:.1f}", f"{peer:.1f} {who}", f"{peer / mine:.1f}x")


def against_numba():
    import numba

    def body(a):
        total = 0.0
        for dy in range(-2, 3):
            for dx in range(-2, 3):
                total += abs(a[dy, dx] - a[0, 0])
        return total

    kernel, img = numba.stencil(body, neighborhood=((-2, 2), (-2, 2))), common.image(UHD, "f4")
    theirs, ours = numba.njit(lambda a: kernel(a), parallel=True), tw.stencil(body)
    mine, peer = milliseconds(lambda: ours(img), lambda: theirs(img))
    common.heading("one body", "tilewise, ms", "parallel numba.stencil, ms", "ratio")
    common.row("5x5 absolute differences", f"{mine:.2f}", f"{peer:.1f}", f"{peer / mine:.1f}x")


def latency():
    small = common.image((64, 64), "f4")
    ours = common.host_microseconds(lambda: tw.gaussian(small, 2.0))
    peer = common.host_microseconds(lambda: opencv_gaussian(small, 2))
    imported, cold, cached = common.first_call_seconds(
        "img = np.ones((2160, 3840), np.float32)", "tw.gaussian(img, 2.0)"
    )
    common.heading("latency", "time")
    common.row("Gaussian sigma 2 of 64x64", f"{ours:.1f} µs (OpenCV {peer:.1f})")
    common.row("`import tilewise`, after NumPy", f"{imported:.3f} s")
    common.row("first call: cold; cached on disk", f"{cold:.3f} s; {cached:.3f} s")


if __name__ == "__main__":
    print(f"{tw.devices()[0].model}, {cv2.getNumThreads()} threads, OpenCV {cv2.__version__}")
    filters()
    nonlinear()
    for section in common.chosen(["tables", "against_numba", "latency"]):
        globals()[section]()
