"""Histograms, quantiles and contrast beside OpenCV, NumPy, CuPy and PyTorch.

python benchmarks/histograms.py [words to match]; the word `cuda` runs it on an NVIDIA GPU.
"""

import functools

import common
import numpy as np
from common import ODD, UHD

import tilewise as tw

WORK = {
    "histogram, uint8": ("u1", "histogram", 256, (0, 256)),
    "histogram, float32": ("f4", "histogram", 256, (0, 1)),
    "histogram, float32, 100 bins": ("f4", "histogram", 100, (0.1, 0.9)),
    "histogram, float32, own range": ("f4", "histogram", 256, None),
    "histogram, uint8, own range": ("u1", "histogram", 256, None),
    "histogram, uint16": ("u2", "histogram", 65536, (0, 65536)),
    "quantile, uint8": ("u1", "quantile", 0.5),
    "quantile, float32": ("f4", "quantile", 0.5),
    "two quantiles, uint16": ("u2", "quantile", [0.01, 0.99]),
    "otsu, uint8": ("u1", "otsu"),
    "equalize, uint8": ("u1", "equalize"),
    "clahe, uint8": ("u1", "clahe"),
    "clahe, uint16": ("u2", "clahe"),
}
"""By name: the type, the function and its arguments."""
PICTURES = ("photograph", "noise", "flat", "4001x2003", "640x480")
CASES = {f"{work}, {each}": (work, each) for work in WORK for each in PICTURES}


@functools.cache
def picture(name, dtype):
    if name == "noise":
        return common.image(UHD, dtype)
    shape = {"4001x2003": ODD, "640x480": (480, 640)}.get(name, UHD)
    grey = tw.resize(common.photograph().mean(axis=-1, dtype=np.float32) / 255, shape)
    grey = np.full_like(grey, 0.3) if name == "flat" else grey
    return grey if dtype == "f4" else np.rint(grey * np.iinfo(dtype).max).astype(dtype)


def case(name):
    """The image, our call, and the function's name and arguments."""
    work, kind = CASES[name]
    dtype, function, *args = WORK[work]
    return picture(kind, dtype), lambda img: getattr(tw, function)(img, *args), function, args


def _opencv(img, function, args):
    import cv2

    if function == "histogram" and args[1]:
        return lambda: cv2.calcHist([img], [0], None, [args[0]], args[1])
    return {
        "otsu": lambda: cv2.threshold(img, 0, 255, cv2.THRESH_OTSU),
        "equalize": lambda: cv2.equalizeHist(img),
        "clahe": functools.partial(cv2.createCLAHE(2.0).apply, img),
    }.get(function)


def on_the_cpu():
    from cpu import milliseconds

    common.heading("3840x2160", "tilewise, ms", "OpenCV, ms", "ratio", "NumPy, ms")
    for name in common.chosen(CASES):
        img, ours, function, args = case(name)
        calls = filter(None, (functools.partial(ours, img), _opencv(img, function, args)))
        mine, *peer = milliseconds(*calls, rounds=3, repeats=3)
        opencvs = (f"{peer[0]:.2f}", f"{peer[0] / mine:.1f}x") if peer else ("", "")
        numpys = ""
        if args:
            call = functools.partial(getattr(np, function), img, *args)
            numpys = f"{common.seconds_once(call) * 1e3:.1f}"
        common.row(name, f"{mine:.2f}", *opencvs, numpys)


def _pytorch(function, args):
    import torch

    if function == "histogram":
        return lambda x: torch.histc(torch.from_dlpack(x), args[0], *args[1] or ())
    return lambda x: torch.quantile(torch.from_dlpack(x), *args)


def on_cuda():
    import cupy
    from gpu import microseconds

    common.heading("3840x2160", "tilewise, µs", "CuPy, µs", "PyTorch, µs")
    for name in common.chosen(CASES):
        img, ours, function, args = case(name)
        given = [cupy.roll(cupy.asarray(img), shift, 0) for shift in range(6)]
        peers = [lambda x, f=function, args=args: getattr(cupy, f)(x, *args)] if args else []
        peers += [_pytorch(function, args)] if img.dtype == "f4" else []
        times = [microseconds(ours, given), *(microseconds(each, given, 3, 3) for each in peers)]
        common.row(name, *(f"{each:.1f}" for each in times), *[""] * (3 - len(times)))


if __name__ == "__main__":
    common.run_either(on_the_cpu, on_cuda)
