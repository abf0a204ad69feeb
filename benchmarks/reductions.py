"""Reductions beside their peers: python benchmarks/reductions.py [gpu] [words to match]"""

import functools
import sys

import common
import numpy as np
from common import ODD, UHD

import tilewise as tw

TILES = {
    "32x32 tile max, float32": (UHD, "f4", (32, 32), "max"),
    "32x32 tile max, float32, 4001x2003": (ODD, "f4", (32, 32), "max"),
    "32x32 tile or, uint8": (UHD, "u1", (32, 32), "or"),
    "16x16 tile sum, uint8": (UHD, "u1", (16, 16), "sum"),
    "2x2 tile mean, float32": (UHD, "f4", (2, 2), "mean"),
    "8x8 tile mean, uint8 RGB": ((*UHD, 3), "u1", (8, 8), "mean"),
    "5x15 tile min, uint16": (UHD, "u2", (5, 15), "min"),
    "240x240 tile sum, float32": (UHD, "f4", (240, 240), "sum"),
}
AXES = {
    "sum, float32": (UHD, "f4", "sum", None),
    "max, float32": (UHD, "f4", "max", None),
    "sum of 10⁷ float64": ((10**7,), "f8", "sum", None),
    "sum, uint8": (UHD, "u1", "sum", None),
    "column sums, float32": (UHD, "f4", "sum", 0),
    "row maxima, float32, 4001x2003": (ODD, "f4", "max", 1),
    "mean of each channel, uint8 RGB": ((*UHD, 3), "u1", "mean", (0, 1)),
    "max over channels, uint8 RGB": ((*UHD, 3), "u1", "max", 2),
    "column sums of 10⁶ x 4": ((10**6, 4), "f4", "sum", 0),
    "row sums of 10⁶ x 4": ((10**6, 4), "f4", "sum", 1),
    "column sums of 400,000 x 21": ((400_000, 21), "f4", "sum", 0),
    "row sums of 400,000 x 21": ((400_000, 21), "f4", "sum", 1),
    "mean of each channel, NCHW": ((32, 64, 56, 56), "f4", "mean", (0, 2, 3)),
    "middle sums of 10⁶ x 3 x 3": ((10**6, 3, 3), "f4", "sum", 1),
}
_UFUNCS = {"max": np.maximum, "min": np.minimum, "or": np.bitwise_or, "sum": np.add}


@tw.stencil
def edges(img):
    gx = img[0, 1] - img[0, -1]
    gy = img[1, 0] - img[-1, 0]
    return tw.sqrt(gx * gx + gy * gy)


STENCILS = {
    "Sobel magnitude": tw.sobel,
    "Gaussian sigma 2": lambda img: tw.gaussian(img, 2.0),
    "edges of a Gaussian": lambda img: edges(tw.gaussian(img, 1.5)),
    "Harris": tw.harris,
}


def fused_with(stencil):
    """The stencil alone, its tiles' maxima, and both."""
    return (
        tw.fuse(lambda img: stencil(img)),
        tw.fuse(lambda img: tw.tile_reduce(stencil(img), 32, "max")),
        tw.fuse(lambda img: (image := stencil(img), tw.tile_reduce(image, 32, "max"))),
    )


def whole_tiles(img, tile):
    """With an axis for each tile's rows and one for its columns. The ragged edge is left out."""
    down, across = (extent // size for extent, size in zip(img.shape, tile, strict=False))
    cropped = img[: down * tile[0], : across * tile[1]]
    return cropped.reshape(down, tile[0], across, tile[1], *img.shape[2:])


def numpy_tiles(img, tile, op):
    """Rows first, which is several times quicker than both axes at once."""
    if op == "mean":
        return whole_tiles(img, tile).sum(1, np.float32).sum(2) / np.float32(np.prod(tile))
    return _UFUNCS[op].reduce(_UFUNCS[op].reduce(whole_tiles(img, tile), 1), 2)


def opencv_axes(img, op, axis):
    import cv2

    if axis is None and img.ndim == 2:
        return {"sum": cv2.sumElems, "max": cv2.minMaxLoc}[op]
    if img.ndim == 3 and (op, axis) == ("mean", (0, 1)):
        return cv2.mean
    kinds = {"sum": cv2.REDUCE_SUM, "max": cv2.REDUCE_MAX}
    return img.ndim == 2 and functools.partial(cv2.reduce, dim=axis, rtype=kinds[op])


def on_the_cpu():
    import cv2
    from cpu import milliseconds

    def compare(name, img, *calls):
        bound = (functools.partial(call, img) for call in calls if call)
        mine, *peers = milliseconds(*bound, rounds=3, repeats=3)
        cells = [f"{peer:.2f} ({peer / mine:.1f}x)" for peer in peers]
        common.row(name, f"{mine:.2f}", f"{img.nbytes / mine / 1e6:.0f}", *[*cells, ""][:2])

    common.heading("work", "tilewise, ms", "GB/s", "NumPy, ms", "OpenCV, ms")
    for name in common.chosen(TILES):
        shape, dtype, tile, op = TILES[name]
        size = shape[1] // tile[1], shape[0] // tile[0]
        compare(
            name,
            common.image(shape, dtype),
            functools.partial(tw.tile_reduce, tile=tile, op=op),
            functools.partial(numpy_tiles, tile=tile, op=op),
            op == "mean"
            and functools.partial(cv2.resize, dsize=size, interpolation=cv2.INTER_AREA),
        )
    for name in common.chosen(AXES):
        shape, dtype, op, axis = AXES[name]
        img = common.image(shape, dtype)
        ours = functools.partial(tw.reduce, op=op, axis=axis)
        compare(
            name,
            img,
            ours,
            functools.partial(getattr(np, op), axis=axis),
            opencv_axes(img, op, axis),
        )
    common.heading("32x32 tile max after", "stencil alone, ms", "tiles", "image and tiles")
    img = common.image(UHD, "f4")
    for name in common.chosen(STENCILS):
        calls = (functools.partial(each, img) for each in fused_with(STENCILS[name]))
        common.row(name, *(f"{each:.2f}" for each in milliseconds(*calls, rounds=3, repeats=3)))


def on_a_gpu():
    import torch
    from gpu import inputs, microseconds

    def compare(name, images, ours, theirs):
        tensors = [torch.as_tensor(each, device="cuda") for each in images]
        mine, peer = microseconds(ours, images), microseconds(torch.compile(theirs), tensors)
        common.row(name, f"{mine:.1f}", f"{images[0].nbytes / mine / 1e3:.0f}", f"{peer:.1f}")
        torch.compiler.reset()

    def in_torch(x, op, axis):
        x = x.float() if op == "mean" else x.int() if x.dtype == torch.uint16 else x
        return getattr(x, {"max": "amax", "min": "amin", "or": "any"}.get(op, op))(axis)

    common.heading("work", "tilewise, µs", "GB/s", "`torch.compile`, µs")
    for name in common.chosen(TILES):
        shape, dtype, tile, op = TILES[name]
        ours = functools.partial(tw.tile_reduce, tile=tile, op=op)
        compare(
            name,
            inputs(shape, dtype),
            ours,
            lambda x, t=tile, o=op: in_torch(whole_tiles(x, t), o, (1, 3)),
        )
    for name in common.chosen(AXES):
        shape, dtype, op, axis = AXES[name]
        axes = tuple(range(len(shape))) if axis is None else axis
        ours = functools.partial(tw.reduce, op=op, axis=axis)
        compare(name, inputs(shape, dtype), ours, functools.partial(in_torch, op=op, axis=axes))
    common.heading("32x32 tile max after", "stencil alone, µs", "tiles", "image and tiles")
    images = inputs(UHD, "f4")
    for name in common.chosen(STENCILS):
        common.row(name, *(f"{microseconds(f, images):.1f}" for f in fused_with(STENCILS[name])))


if __name__ == "__main__":
    if "gpu" in sys.argv:
        sys.argv.remove("gpu")
        on_a_gpu()
    else:
        on_the_cpu()
