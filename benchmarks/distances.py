"""The distance transform beside OpenCV, SciPy and CuPy, wherever the background is.

python benchmarks/distances.py [words to match]; the word `cuda` runs it on an NVIDIA GPU.
"""

import functools

import common
import numpy as np
from common import ODD, UHD
from scipy import ndimage

import tilewise as tw

CUBE = (256, 256, 256)


def _blobs(*grid):
    shape = np.broadcast_shapes(*(each.shape for each in grid))
    noise = np.random.default_rng(0).random(shape, np.float32)
    noise = tw.gaussian(noise, 12.0 if len(shape) == 2 else 4.0, layout="DHW"[-len(shape) :])
    return noise > np.quantile(noise, 0.7)


def _circle(*grid):
    radius = np.sqrt(sum((each - each.max() / 2) ** 2 for each in grid))
    return abs(radius - 0.48 * min(each.size for each in grid)) > 0.5


MASKS = {
    "blobs": _blobs,
    "one corner": lambda *grid: sum(grid) > 0,
    "a line": lambda *grid: sum(grid[1:]) > 0,
    "a diagonal": lambda *grid: grid[0] != grid[-1],
    "a circle": _circle,
    "a chequerboard": lambda *grid: sum(grid) % 2 > 0,
    "no background": lambda *grid: np.True_,
}
"""By name, a function of the positions along each axis."""
CASES = {
    **{f"3840x2160, {name}": (UHD, name, None) for name in MASKS},
    **{f"256³, {name}": (CUBE, name, None) for name in MASKS},
    "3840x2160, uneven spacing": (UHD, "blobs", (1.3, 0.7)),
    "256³, uneven spacing": (CUBE, "blobs", (2.5, 0.7, 0.7)),
    "4001x2003": (ODD, "blobs", None),
    "2100x2100": ((2100, 2100), "blobs", None),
    "640x480": ((480, 640), "blobs", None),
    "512x512x60": ((60, 512, 512), "blobs", None),
    "100000x80": ((80, 100_000), "blobs", None),
}


def case(name):
    """The mask, our call, and the spacing."""
    shape, kind, spacing = CASES[name]
    mask = np.broadcast_to(MASKS[kind](*np.indices(shape, np.int32, sparse=True)), shape).copy()
    return (
        mask,
        functools.partial(tw.distance, spacing=spacing, layout="DHW"[-mask.ndim :]),
        spacing,
    )


def on_the_cpu():
    import cv2
    from cpu import milliseconds

    common.heading("distance", "tilewise, ms", "OpenCV, ms", "ratio", "SciPy, ms")
    for name in common.chosen(CASES):
        mask, ours, spacing = case(name)
        calls = [functools.partial(ours, mask)]
        if mask.ndim == 2 and not spacing:
            precise = mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE
            calls.append(functools.partial(cv2.distanceTransform, *precise))
        mine, *peer = milliseconds(*calls, rounds=3, repeats=2)
        scipys = common.seconds_once(
            functools.partial(ndimage.distance_transform_edt, mask, spacing)
        )
        opencvs = (f"{peer[0]:.1f}", f"{peer[0] / mine:.1f}x") if peer else ("", "")
        common.row(name, f"{mine:.1f}", *opencvs, f"{scipys * 1e3:.0f}")


def on_cuda():
    import cupy
    from cupyx.scipy.ndimage import distance_transform_edt
    from gpu import microseconds

    common.heading("distance", "tilewise, µs", "CuPy, µs", "ratio")
    for name in common.chosen(CASES):
        mask, ours, spacing = case(name)
        given = [cupy.asarray(mask) for _ in range(6)]
        theirs = functools.partial(
            distance_transform_edt, sampling=spacing, float64_distances=False
        )
        mine, peer = microseconds(ours, given), microseconds(theirs, given, 3, 3)
        common.row(name, f"{mine:.0f}", f"{peer:.0f}", f"{peer / mine:.1f}x")


if __name__ == "__main__":
    common.run_either(on_the_cpu, on_cuda)
