"""Seam carving and sweeps: python benchmarks/carving.py [COLUMNS] [cuda]

On the CPU it runs beside the `seam-carving` package, SciPy and Numba. On CUDA it gives the time
from the call to the last kernel's end, with the image already there.
"""

import sys

import common
import numpy as np

import tilewise as tw

COLUMNS = int(next((word for word in sys.argv[1:] if word.isdecimal()), 200))
COLOUR = common.photograph()[::2, ::2].copy()
GREY = np.rint(COLOUR @ [0.2125, 0.7154, 0.0721]).astype(np.uint8)
NARROWER = 1920 - COLUMNS, 1080
CARVINGS = {
    "grey, backward": (GREY, NARROWER, "backward"),
    "grey, forward": (GREY, NARROWER, "forward"),
    "RGB": (COLOUR, NARROWER, "backward"),
    "RGB, rows": (COLOUR, (1920, 1080 - COLUMNS), "backward"),
    "RGB, enlarging": (COLOUR, (1920 + COLUMNS, 1080), "backward"),
}


@tw.sweep
def cost(above, energy):
    return energy[0, 0] + min(above[-1], above[0], above[1])


@tw.sweep
def smoothed(above, img, keep):
    return above[0] * keep + img[0, 0]


def cost_by_loops(energy):
    out = np.empty_like(energy)
    out[0], last = energy[0], energy.shape[1] - 1
    for y in range(1, len(energy)):
        above, here, row = out[y - 1], out[y], energy[y]
        here[0], here[last] = row[0] + above[:2].min(), row[last] + above[-2:].min()
        for x in range(last - 1):
            here[x + 1] = row[x + 1] + min(above[x], above[x + 1], above[x + 2])
    return out


def best(call, rounds=5):
    call()
    return min(common.seconds_once(call) for _ in range(rounds)) * 1e3


def compare(name, mine, peer):
    common.row(name, f"{mine:.2f}", f"{peer:.1f}", f"{peer / mine:.1f}x")


def on_the_cpu():
    import numba
    import scipy.signal
    import seam_carving

    common.heading(f"{COLUMNS} seams of 1080p", "tilewise, ms a seam", "`seam-carving`", "ratio")
    for name, (img, size, energy) in CARVINGS.items():
        mine = best(lambda i=img, s=size, e=energy: tw.carve(i, *s, e), 3)
        peer = common.seconds_once(lambda i=img, s=size, e=energy: seam_carving.resize(i, s, e))
        compare(name, mine / COLUMNS, peer * 1e3 / COLUMNS)
    img, loops = common.image((1080, 1920), "f4"), numba.njit(cost_by_loops)
    taps = np.float32([1]), np.float32([1, -0.5])
    common.heading("a sweep of 1080p, float32", "tilewise, ms", "peer, ms", "ratio")
    compare("cheapest paths; Numba", best(lambda: cost(img)), best(lambda: loops(img)))
    for axis in (0, 1):
        compare(
            f"recursive filter, axis {axis}; SciPy's `lfilter`",
            best(lambda axis=axis: smoothed(img, 0.5, axis=axis)),
            best(lambda axis=axis: scipy.signal.lfilter(*taps, img, axis)),
        )


def on_cuda():
    import cupy

    def finished(call, *args, **options):
        return best(lambda: (call(*args, **options), cupy.cuda.get_current_stream().synchronize()))

    common.heading(f"{COLUMNS} seams of 1080p", "tilewise, µs a seam")
    for name, (img, size, energy) in CARVINGS.items():
        taken = finished(tw.carve, cupy.asarray(img), *size, energy)
        common.row(name, f"{taken * 1e3 / COLUMNS:.0f}")
    img = cupy.asarray(common.image((1080, 1920), "f4"))
    common.heading("a sweep of 1080p, float32", "tilewise, µs")
    common.row("cheapest paths", f"{finished(cost, img) * 1e3:.0f}")
    for axis in (0, 1):
        taken = finished(smoothed, img, 0.5, axis=axis)
        common.row(f"recursive filter, axis {axis}", f"{taken * 1e3:.0f}")


if __name__ == "__main__":
    (on_cuda if "cuda" in sys.argv else on_the_cpu)()
