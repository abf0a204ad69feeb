"""What the benchmarks share: inputs, users' own stencils, and the table."""

import math
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import tilewise as tw

UHD = (2160, 3840)
ODD = (2003, 4001)
RNG = np.random.default_rng(0)


def image(shape, dtype):
    if np.dtype(dtype).kind == "f":
        return RNG.random(shape, dtype=np.float32).astype(dtype)
    return RNG.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def gaussian_taps(sigma):
    radius = int(4 * sigma + 0.5)
    taps = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
    return [tap / sum(taps) for tap in taps]


TAPS = gaussian_taps(2)
WEIGHTS = {size: RNG.random((size, size), dtype=np.float32) for size in (3, 7, 15)}


@tw.stencil
def down(img):
    return sum(tap * img[place - 8, 0] for place, tap in enumerate(TAPS))


@tw.stencil
def across(img):
    return sum(tap * img[0, place - 8] for place, tap in enumerate(TAPS))


@tw.fuse
def own_gaussian(img):
    return across(down(img))


@tw.stencil
def own_correlate(img, weights: tw.Table):
    radius = weights.shape[0] // 2
    total = 0.0
    for dy in range(-radius, radius + 1):
        for dx in range(-radius, radius + 1):
            total += weights[dy + radius, dx + radius] * img[dy, dx]
    return total


@tw.stencil
def own_gradient(img):
    gx = img[-1, 1] + 2 * img[0, 1] + img[1, 1] - img[-1, -1] - 2 * img[0, -1] - img[1, -1]
    gy = img[1, -1] + 2 * img[1, 0] + img[1, 1] - img[-1, -1] - 2 * img[-1, 0] - img[-1, 1]
    return gx, gy


@tw.stencil
def own_window(img):
    return sum(img[dy, dx] for dy in (-1, 0, 1) for dx in (-1, 0, 1))


@tw.fuse
def own_harris(img):
    gx, gy = own_gradient(img)
    xx, xy, yy = own_window(gx * gx), own_window(gx * gy), own_window(gy * gy)
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


WORK = {
    "Gaussian sigma 2, float32": ("f4", (), lambda img: tw.gaussian(img, 2.0)),
    "Gaussian sigma 5, float32": ("f4", (), lambda img: tw.gaussian(img, 5.0)),
    "Gaussian sigma 2, uint8 RGB": ("u1", (3,), lambda img: tw.gaussian(img, 2.0)),
    "Gaussian sigma 5, uint8 RGB": ("u1", (3,), lambda img: tw.gaussian(img, 5.0)),
    "correlate 3x3": ("f4", (), lambda img: tw.correlate(img, WEIGHTS[3])),
    "correlate 7x7": ("f4", (), lambda img: tw.correlate(img, WEIGHTS[7])),
    "correlate 15x15": ("f4", (), lambda img: tw.correlate(img, WEIGHTS[15])),
    "Sobel magnitude": ("f4", (), tw.sobel),
    "Harris": ("f4", (), tw.harris),
    "unsharp sigma 2": ("f4", (), lambda img: tw.unsharp(img, 2.0)),
    "own Gaussian sigma 2": ("f4", (), own_gaussian),
    "own correlate 7x7": ("f4", (), lambda img: own_correlate(img, WEIGHTS[7])),
    "own Harris": ("f4", (), own_harris),
}
"""By name: the type, the channel axis if any, and the call."""


_W63 = RNG.random((63, 63), dtype=np.float32)
NONLINEAR = {
    "median 3x3, uint8": (UHD, "u1", tw.median, 3),
    "median 5x5, uint8": (UHD, "u1", tw.median, 5),
    "bilateral radius 4, uint8 RGB": ((*UHD, 3), "u1", tw.bilateral, 4, 30, 3),
    "box 5x5, float32": (UHD, "f4", tw.box, 5),
    "box 101x101, float32": (UHD, "f4", tw.box, 101),
    "erode 5x5, uint8": (UHD, "u1", tw.erode, 5),
    "erode 101x101, uint8": (UHD, "u1", tw.erode, 101),
    "Gaussian sigma 100, float32": (UHD, "f4", tw.gaussian, 100),
    "correlate 63x63, float32, 512x512": ((512, 512), "f4", tw.correlate, _W63),
    "median 51x51, uint8, 256x256": ((256, 256), "u1", tw.median, 51),
    "median 51x51, uint16, 256x256": ((256, 256), "u2", tw.median, 51),
    "median 51x51, float32, 256x256": ((256, 256), "f4", tw.median, 51),
    "Gaussian sigma 2, float32, 256³": ((256, 256, 256), "f4", tw.gaussian, 2),
}
"""By name: the shape, the type, the function and its arguments."""
NDIMAGE = {
    tw.median: "median_filter",
    tw.box: "uniform_filter",
    tw.erode: "grey_erosion",
    tw.gaussian: "gaussian_filter",
    tw.correlate: "correlate",
}


CUBE = tw.Cube(RNG.random((33, 33, 33, 3)))


def photograph():
    """scikit-image's sample of a coffee cup, enlarged to 3840x2160."""
    import skimage.data
    from PIL import Image

    return np.asarray(Image.fromarray(skimage.data.coffee()).resize(UHD[::-1]))


def nonlinear_call(name):
    shape, _, function, *args = NONLINEAR[name]
    layout = "DHW" if len(shape) == 3 and shape[-1] > 4 else None
    return lambda img: function(img, *args, layout=layout)


def seconds_once(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def chosen(names):
    """Those of `names` that contain one of the command line's words; all if it has none."""
    return [name for name in names if not sys.argv[1:] or any(w in name for w in sys.argv[1:])]


def run_either(on_the_cpu, on_cuda):
    """The word `cuda` on the command line chooses the second."""
    if "cuda" not in sys.argv:
        return on_the_cpu()
    sys.argv.remove("cuda")
    return on_cuda()


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def host_microseconds(call, after=lambda: None, calls=500, rounds=15):
    """The median time that a call keeps its caller waiting."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls * 1e6)
        after()
    return float(np.median(times))


def first_call_seconds(setup, call):
    """In a new process: the import, then the first call with an empty and with a filled cache."""
    program = (
        f"import time, numpy as np\n{setup}\nstart = time.perf_counter()\nimport tilewise as tw\n"
        f"imported = time.perf_counter()\n{call}\n"
        "print(imported - start, time.perf_counter() - imported)"
    )
    with tempfile.TemporaryDirectory() as cache:
        # From CUDA 12.9 on, NVRTC has a cache too.
        environment = {**os.environ, "TILEWISE_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-c", program]
        cold, cached = (subprocess.check_output(command, env=environment).split() for _ in range(2))
    return float(cached[0]), float(cold[1]), float(cached[1])
