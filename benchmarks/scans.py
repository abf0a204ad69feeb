"""Scans, integral images and matrix products beside their peers.

python benchmarks/scans.py [words to match]; the word `cuda` runs them on an NVIDIA GPU.
"""

import functools

import common
import numpy as np
from common import ODD, UHD

import tilewise as tw

SCANS = {
    "2²⁶ int32": ((1 << 26,), "i4", 0),
    "2²⁴ float32": ((1 << 24,), "f4", 0),
    "rows of 3840, float32": (UHD, "f4", 1),
    "rows of 4001, float32": (ODD, "f4", 1),
    "rows of 100, float32": ((80_000, 100), "f4", 1),
    "rows of 10, float32": ((800_000, 10), "f4", 1),
    "3840 columns, float32": (UHD, "f4", 0),
    "4001 columns, float32": (ODD, "f4", 0),
    "10 columns, float32": ((800_000, 10), "f4", 0),
    "RGB float32, down": ((1080, 1920, 3), "f4", 0),
    "RGB float32, across": ((1080, 1920, 3), "f4", 1),
    "RGB float32, over the channels": ((1080, 1920, 3), "f4", 2),
}
"""By name: the shape, the type of both the values and their sums, and the axis."""
INTEGRALS = {
    "uint8 to int32": (UHD, "u1", "i4"),
    "uint8 to int32, 4001x2003": (ODD, "u1", "i4"),
    "uint8 to int32, 640x480": ((480, 640), "u1", "i4"),
    "uint8 RGB to int32": ((*UHD, 3), "u1", "i4"),
    "uint8 to float64": (UHD, "u1", "f8"),
    "float32 to float64": (UHD, "f4", "f8"),
}
PRODUCTS = {
    "4096³": (4096, 4096, 4096),
    "4095x4097x4093": (4095, 4097, 4093),
    "1000³": (1000, 1000, 1000),
    "256³": (256, 256, 256),
    "64x16384x64": (64, 16384, 64),
    "8192x8192 by a vector": (8192, 8192, 1),
}
"""By name: M, K and N."""


@tw.fuse
def dense_layer(a, b, bias):
    return tw.maximum(tw.matmul(a, b) + bias, 0)


def _report(name, mine, peer, *others, digits=2):
    times = (f"{each:.{digits}f}" for each in (mine, peer, *others))
    common.row(name, next(times), next(times), f"{peer / mine:.2f}x", *times)


def on_the_cpu():
    import cv2
    from cpu import milliseconds

    def timed(*calls):
        return milliseconds(*(functools.partial(*each) for each in calls), rounds=3, repeats=2)

    common.heading("scan", "tilewise, ms", "NumPy, ms", "ratio", "NumPy's copy, ms")
    for name in common.chosen(SCANS):
        shape, dtype, axis = SCANS[name]
        x, ours = common.image(shape, dtype), functools.partial(tw.scan, dtype=dtype)
        _report(name, *timed((ours, x, "sum", axis), (np.cumsum, x, axis, dtype), (np.copy, x)))
    common.heading("integral", "tilewise, ms", "OpenCV, ms", "ratio")
    for name in common.chosen(INTEGRALS):
        shape, dtype, sums = INTEGRALS[name]
        img, depth = common.image(shape, dtype), cv2.CV_32S if sums == "i4" else cv2.CV_64F
        ours = functools.partial(tw.integral, dtype=sums)
        _report(name, *timed((ours, img), (cv2.integral, img, None, depth)))
    common.heading("max(a @ b + bias, 0)", "tilewise, ms", "NumPy, ms", "ratio", "a @ b alone, ms")
    for name in common.chosen(PRODUCTS):
        m, k, n = PRODUCTS[name]
        if m * k * n < 1 << 32:
            given = [common.image(shape, "f4") for shape in ((m, k), (k, n), (n,))]
            calls = (dense_layer, *given), (lambda a, b, bias: np.maximum(a @ b + bias, 0), *given)
            _report(name, *timed(*calls, (np.matmul, *given[:2])))


def on_cuda():
    import npp
    import torch
    from gpu import inputs, microseconds

    def tensors(shape, dtype):
        return [torch.from_dlpack(each).clone() for each in inputs(shape, dtype)]

    common.heading("scan", "tilewise, µs", "PyTorch, µs", "ratio", "copy, µs")
    for name in common.chosen(SCANS):
        shape, dtype, axis = SCANS[name]
        given = tensors(shape, dtype)
        ours = functools.partial(tw.scan, axis=axis, dtype=dtype)
        theirs = functools.partial(torch.cumsum, dim=axis, dtype=given[0].dtype)
        _report(name, *(microseconds(f, given) for f in (ours, theirs, torch.clone)), digits=1)
    common.heading("integral", "tilewise, µs", "fastest peer, µs", "ratio")
    for name in common.chosen(INTEGRALS):
        shape, dtype, sums = INTEGRALS[name]
        given, peers = inputs(shape, dtype), [lambda x, t=sums: x.cumsum(0, t).cumsum(1, t)]
        peers += [npp.integral] * (len(shape) == 2 and sums == "i4")
        mine = microseconds(functools.partial(tw.integral, dtype=sums), given)
        _report(name, mine, min(microseconds(each, given, 3, 3) for each in peers), digits=1)
    common.heading("a @ b", "tilewise, µs", "cuBLAS, µs", "ratio", "with bias and max, µs")
    torch.backends.cuda.matmul.allow_tf32 = False
    for name in common.chosen(PRODUCTS):
        m, k, n = PRODUCTS[name]
        given = [*zip(*(tensors(shape, "f4") for shape in ((m, k), (k, n), (n,))), strict=True)]
        calls = (
            lambda each: tw.matmul(*each[:2]),
            lambda each: torch.matmul(*each[:2]),
            lambda each: dense_layer(*each),
        )
        _report(name, *(microseconds(call, given, 6) for call in calls), digits=1)


if __name__ == "__main__":
    common.run_either(on_the_cpu, on_cuda)
