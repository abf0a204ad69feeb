"""The library on other shapes, views and types: python benchmarks/breadth.py DEVICE [words]

Each row changes one thing about a 2000x3000 float32 image. The peer is OpenCV on the CPU (SciPy or
NumPy where OpenCV cannot do it) and CuPy on CUDA. The floor is a copy that moves as many bytes as
the input and the result hold.
"""

import functools
import math
import sys
from typing import NamedTuple

import common
import numpy as np
from catalogue import CATALOGUE, Arrays, OpenCV


class Case(NamedTuple):
    shape: tuple = (2000, 3000)
    dtype: str = "f4"
    layout: str = "HW"
    mode: str = "reflect"
    view: object = lambda array: array


CASES = {
    "plain": Case(),
    **{f"{side}²": Case((side, side)) for side in (64, 300, 1024, 16384)},
    "1999x3001": Case((1999, 3001)),
    "100,000x60": Case((100_000, 60)),
    "a crop": Case(view=lambda array: array[3:-4, 5:-6]),
    "transposed": Case(view=lambda array: array.T),
    "flipped": Case(view=lambda array: array[:, ::-1]),
    "every other pixel": Case(view=lambda array: array[::2, ::2]),
    "one channel of RGB": Case((2000, 3000, 3), "u1", view=lambda array: array[..., 1]),
    "RGB of RGBA": Case((2000, 3000, 4), "u1", "HWC", view=lambda array: array[..., :3]),
    "BGR as RGB": Case((2000, 3000, 3), "u1", "HWC", view=lambda array: array[..., ::-1]),
    **{mode: Case(mode=mode) for mode in ("mirror", "nearest", "wrap", "constant")},
    **{np.dtype(dtype).name: Case(dtype=dtype) for dtype in ("u1", "u2", "f2", "f8")},
    **{
        f"{count} channels, {np.dtype(dtype).name}": Case((1000, 1500, count), dtype, "HWC")
        for count in range(1, 6)
        for dtype in ("u1", "f4")
    },
    "NCHW": Case((4, 3, 500, 750), layout="NCHW"),
    "NHWC": Case((4, 500, 750, 3), layout="NHWC"),
    "256 of 32x32 RGB": Case((256, 32, 32, 3), "u1", "NHWC"),
    "256 of 28x28": Case((256, 28, 28), layout="NHW"),
}


_image = functools.lru_cache(maxsize=1)(common.image)


def by_opencv(work, case, img):
    import cv2

    if not work.by_opencv or case.mode == "wrap":
        return None
    one, leading = functools.partial(work.by_opencv, OpenCV(case.mode)), case.layout.index("H")

    @np.errstate(over="ignore")  # Harris outgrows float16
    def theirs(img):
        if img.dtype == "f2":
            return np.asarray(one(img.astype("f4")), "f2")
        return [one(each) for each in img.reshape(-1, *img.shape[leading:])]

    theirs = theirs if leading or img.dtype == "f2" else one
    try:
        theirs(img)
    except cv2.error:
        return None
    return theirs


def by_arrays(work, case, xp, ndimage):
    on = Arrays(xp, ndimage, case.layout, case.mode)
    return work.by_arrays and functools.partial(work.by_arrays, on)


def on_the_cpu(work, case, ours):
    import scipy.ndimage
    from cpu import milliseconds

    img = case.view(_image(case.shape, case.dtype))
    theirs = by_opencv(work, case, img) or by_arrays(work, case, np, scipy.ndimage)
    copy = functools.partial(np.copyto, *np.ones((2, (img.nbytes + ours(img).nbytes) // 2), "u1"))
    calls = [functools.partial(each, img) for each in (ours, theirs) if each]
    slowest = max(map(common.seconds_once, calls))
    repeats = min(max(int(0.01 / slowest), 1 if slowest > 0.1 else 3), 50)
    mine, *peer, floor = milliseconds(*calls, copy, rounds=1, repeats=repeats)
    return mine * 1e3, peer and peer[0] * 1e3, floor * 1e3


@functools.cache
def floor_on_cuda(moved):
    import cupy
    from gpu import copy_of, microseconds

    return microseconds(copy_of, [cupy.ones(moved // 2, "u1") for _ in range(6)])


def on_cuda(work, case, ours):
    import cupy
    import cupyx.scipy.ndimage
    from gpu import inputs, microseconds

    images = [case.view(each) for each in inputs(case.shape, case.dtype)]
    theirs = by_arrays(work, case, cupy, cupyx.scipy.ndimage)
    return (
        microseconds(ours, images, rounds=3),
        theirs and microseconds(theirs, images, 3, 3),
        floor_on_cuda(images[0].nbytes + ours(images[0]).nbytes),
    )


def main(device):
    rows = {f"{name}, {label}": (name, case) for label, case in CASES.items() for name in CATALOGUE}
    common.heading("work", "tilewise, µs", "peer, µs", "ratio", "times the floor")
    ratios, lost = [], 0
    for label in common.chosen(rows):
        name, case = rows[label]
        ours = functools.partial(CATALOGUE[name].ours, mode=case.mode, layout=case.layout)
        mine, peer, floor = (on_cuda if device == "cuda" else on_the_cpu)(
            CATALOGUE[name], case, ours
        )
        compared = (f"{peer:.1f}", f"{peer / mine:.1f}x") if peer else ("none", "")
        common.row(label, f"{mine:.1f}", *compared, f"{mine / floor:.2f}")
        ratios += [peer / mine] if peer else []
        lost += bool(peer) and mine > max(peer, 1.25 * floor)
    print(
        f"\nGeometric mean {math.exp(np.mean(np.log(ratios))):.2f}x over {len(ratios)} cases; "
        f"{lost} are slower than the peer and more than 1.25 times the floor."
    )


if __name__ == "__main__":
    main(sys.argv.pop(1))
