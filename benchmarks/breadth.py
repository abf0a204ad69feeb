"""The filters on inputs that nothing was tuned to: python benchmarks/breadth.py DEVICE [words]

Each row changes one thing about a 2000x3000 float32 image. The peer is OpenCV on the CPU (SciPy
where OpenCV cannot do it) and CuPy on CUDA. The floor is a copy of the input.
"""

import functools
import math
import sys
from typing import NamedTuple

import common
import numpy as np

import tilewise as tw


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
WEIGHTS = common.RNG.random((5, 5), np.float32)
FILTERS = {
    "gaussian": (tw.gaussian, 1.5),
    "correlate": (tw.correlate, WEIGHTS),
    "box": (tw.box, 7),
    "erode": (tw.erode, 5),
    "median": (tw.median, 3),
    "laplace": (tw.laplace,),
}


def by_ndimage(ndimage, to_device, name, case):
    function, *args = FILTERS[name]
    theirs = getattr(ndimage, common.NDIMAGE.get(function, name))
    axes = [axis for axis, letter in enumerate(case.layout) if letter in "HW"]
    given = [to_device(each) if np.ndim(each) else each for each in args]

    def run(img):
        wide = img.astype("f4") if img.dtype == "f2" else img
        return theirs(wide, *given, mode=case.mode, axes=axes)

    return run


def by_opencv(name, case):
    import cv2

    border = {
        "reflect": cv2.BORDER_REFLECT,
        "mirror": cv2.BORDER_REFLECT_101,
        "nearest": cv2.BORDER_REPLICATE,
        "constant": cv2.BORDER_CONSTANT,
    }.get(case.mode)
    if border is None or (name == "median" and case.dtype == "f8"):
        return None
    depth = cv2.CV_64F if case.dtype == "f8" else cv2.CV_32F
    one = {
        "gaussian": lambda img: cv2.GaussianBlur(img, (13, 13), 1.5, borderType=border),
        "correlate": lambda img: cv2.filter2D(img, depth, WEIGHTS, borderType=border),
        "box": lambda img: cv2.blur(img, (7, 7), borderType=border),
        "erode": lambda img: cv2.erode(img, np.ones((5, 5), np.uint8), borderType=border),
        "median": lambda img: cv2.medianBlur(img, 3),
        "laplace": lambda img: cv2.Laplacian(img, depth, borderType=border),
    }[name]
    if case.dtype == "f2":
        return lambda img: one(img.astype("f4")).astype("f2")
    leading = case.layout.index("H")
    if leading:
        return lambda img: [one(each) for each in img.reshape(-1, *img.shape[leading:])]
    return one


def on_the_cpu(name, case, ours):
    import scipy.ndimage
    from cpu import milliseconds

    img = case.view(common.image(case.shape, case.dtype))
    theirs = by_opencv(name, case) or by_ndimage(scipy.ndimage, np.asarray, name, case)
    calls = [functools.partial(each, img) for each in (ours, theirs)]
    calls.append(functools.partial(np.copy, np.ascontiguousarray(img)))
    return [each * 1e3 for each in milliseconds(*calls, rounds=1, repeats=3)]


def on_cuda(name, case, ours):
    import cupy
    import cupyx.scipy.ndimage
    from gpu import inputs, microseconds

    images = [case.view(each) for each in inputs(case.shape, case.dtype)]
    theirs = by_ndimage(cupyx.scipy.ndimage, cupy.asarray, name, case)
    dense = [cupy.ascontiguousarray(each) for each in images]
    return (
        microseconds(ours, images),
        microseconds(theirs, images, 3, 3),
        microseconds(cupy.copy, dense),
    )


def main(device):
    rows = {f"{name}, {label}": (name, case) for label, case in CASES.items() for name in FILTERS}
    common.heading("work", "tilewise, µs", "peer, µs", "ratio", "times the floor")
    ratios = []
    for label in common.chosen(rows):
        name, case = rows[label]
        function, *args = FILTERS[name]

        def ours(img, function=function, args=args, case=case):
            return function(img, *args, mode=case.mode, layout=case.layout)

        mine, peer, floor = (on_cuda if device == "cuda" else on_the_cpu)(name, case, ours)
        ratios.append(peer / mine)
        common.row(
            label, f"{mine:.0f}", f"{peer:.0f}", f"{peer / mine:.1f}x", f"{mine / floor:.1f}"
        )
    mean = math.exp(np.mean(np.log(ratios)))
    print(f"\nGeometric mean {mean:.2f}x; slower in {sum(r < 1 for r in ratios)} of {len(ratios)}.")


if __name__ == "__main__":
    main(sys.argv.pop(1))
