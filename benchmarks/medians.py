"""Large medians of 4K images: python benchmarks/medians.py [words to match]

Beside cuCIM where CuPy is installed, and otherwise beside OpenCV on the CPU. The time depends on
the picture, so each row has noise, clouds with a photograph's spectrum, and a ramp.
"""

import functools
import importlib.util

import common
import numpy as np
import scipy.fft
from common import UHD

import tilewise as tw

ROWS = {
    f"{size}x{size}, {dtype}": (size, dtype)
    for size in (13, 51, 101, 257)
    for dtype in ("uint8", "uint16", "float32")
}


@functools.cache
def pictures():
    """From 0 to 1."""
    noise = common.image(UHD, "f4")
    frequency = np.hypot(scipy.fft.fftfreq(UHD[0])[:, None], scipy.fft.rfftfreq(UHD[1]))
    clouds = scipy.fft.irfft2(scipy.fft.rfft2(noise - 0.5) / (frequency + 1e-3) ** 1.5)
    ramp = np.indices(UHD).sum(0)
    made = {"noise": noise, "clouds": clouds, "ramp": ramp}
    return {name: (each - each.min()) / np.ptp(each) for name, each in made.items()}


def on_the_cpu(img, size):
    import cv2
    from cpu import milliseconds

    calls = [functools.partial(tw.median, img, size, mode="nearest")]
    calls += [functools.partial(cv2.medianBlur, img, size)] * (img.dtype == "u1" and size < 256)
    return milliseconds(*calls, rounds=1, repeats=3)


def on_a_gpu(img, size):
    import cupy
    from cucim.skimage import filters
    from gpu import microseconds

    calls = [functools.partial(tw.median, size=size, mode="nearest")]
    if size <= 13 or img.dtype == "u1":  # otherwise it sorts each window, for many seconds
        calls.append(functools.partial(filters.median, footprint=cupy.ones((size, size), bool)))
    return [microseconds(call, [cupy.asarray(img)], calls=2, rounds=3) / 1e3 for call in calls]


def main():
    timed = on_a_gpu if importlib.util.find_spec("cupy") else on_the_cpu
    common.heading("median", *(f"{name}, ms" for name in pictures()))
    for name in common.chosen(ROWS):
        size, dtype = ROWS[name]
        top = 1 if dtype == "float32" else np.iinfo(dtype).max
        times = (timed((each * top).astype(dtype), size) for each in pictures().values())
        common.row(name, *(" / ".join(f"{t:.{2 * (t < 10)}f}" for t in pair) for pair in times))


if __name__ == "__main__":
    main()
