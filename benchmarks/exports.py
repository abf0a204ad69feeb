"""Default exports beside the calls that they stand for: python benchmarks/exports.py [words]

For each, the lines of code in its Metal form, and the device's time for the export and for the
call: as CUDA with buffers, and as WGSL with textures. Both queue up behind a long blur, and rotate
through more memory than the GPU's cache holds. Each export's result is first checked.
"""

import collections
import functools
import math
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import UHD, chosen, heading, image, row
from shaders import microseconds as wgsl_microseconds
from webgpu import BALLAST, inputs, on_cuda, on_webgpu

import tilewise as tw
from tilewise.runtime.devices import find_device

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.cuda_host import CudaHost
from tests.support.hosts import WgslHost

SETS, ROUNDS, MOST_LAUNCHES = 6, 4, 48
HD = 1080, 1920


@tw.stencil(mode="nearest", dtype=np.float16)
def convolve(img, weights: tw.Table):
    total = 0.0
    for dy in range(-8, 9):
        for dx in range(-8, 9):
            total += weights[dy + 8, dx + 8] * img[dy, dx]
    return total


@tw.stencil(dtype=np.uint8)
def gain(img, factor):
    return img[0, 0] * factor


@tw.sweep
def cost(above, energy):
    return energy[0, 0] + min(above[-1], above[0], above[1])


@tw.fuse
def tile_or(flags):
    return tw.tile_reduce(flags, (32, 32), "or")


@tw.kernel
def by_hand(img, out):
    tile = tw.load_tile(img, halo=1, mode="nearest")
    (ty, tx), (y, x) = tw.thread_position(), tw.position()
    if y < out.shape[0] and x < out.shape[1]:
        out[y, x] = tile[ty, tx + 1] + tile[ty + 2, tx + 1]


class Case(NamedTuple):
    function: Any
    """Gives what is called, from a device, as a model has its state there."""
    args: tuple
    keywords: dict = {}  # noqa: RUF012
    textures: bool = True


def case(function, *args, textures=True, **keywords):
    return Case(lambda device: function, args, keywords, textures)


def cases():
    rgba, floats, bits = image((*HD, 4), "u1"), image(HD, "f4"), image(HD, "u4")
    weights = image((17, 17), "f4") / 145
    return {
        "17x17 window, staged": case(convolve, image((*HD, 4), "f2"), weights, schedule="staged"),
        "Gaussian sigma 2": case(tw.gaussian, rgba, 2.0, mode="nearest"),
        "Gaussian sigma 2, grey, reflected": case(tw.gaussian, floats, 2.0),
        "Sobel": case(tw.sobel, floats),
        "gain": case(gain, rgba, 1.5),
        "median 5x5": case(tw.median, rgba, 5),
        "explicit kernel": case(by_hand[(135, 60), (8, 32)], floats, floats.copy()),
        "OR of each tile": case(tile_or, bits),
        "sweep": case(cost, floats),
        "carving 320 columns": case(tw.carve, rgba, width=1600),
        "MOG2": Case(lambda device: tw.MOG2(device=device).apply, (rgba[..., :3].copy(),)),
        "prefix sum": case(tw.scan, bits.ravel(), dtype="uint32", textures=False),
        "fluid, 256 x 256": Case(
            lambda device: tw.Fluid((256, 256), viscosity=0.1, device=device).step, (1.0,)
        ),
        "matmul": case(tw.matmul, floats, floats.T.copy(), textures=False),
    }


def exported(each, target):
    textures = each.textures and target != "cuda"
    function = each.function("cpu")
    return tw.export(function, *each.args, target=target, textures=textures, **each.keywords)


def lines_of_code(export):
    text = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", str(export))
    return sum(bool(line.strip()) for line in text.splitlines())


def arrays_for(export, each):
    given = (arg for arg in each.args if isinstance(arg, np.ndarray))
    wanted = (b for b in export.buffers if "input" in b.role and not b.is_state)
    return {b.name: next(given) for b in wanted if b.contents is None}


def check(host, each):
    """Compares the first output with the CPU's, where the call returns it."""
    expected = each.function("cpu")(*each.args, **each.keywords)
    if isinstance(expected, np.ndarray):
        found = host.run()[next(b.name for b in host.exported.buffers if b.role == "output")]
        found = found.reshape(*expected.shape[:2], -1)[..., : math.prod(expected.shape[2:])]
        np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=2e-3, atol=1e-5)


def microseconds(device, calls, launches):
    """The best round's time for one of `calls`, which take turns."""
    count = max(MOST_LAUNCHES // launches, 1)
    results = collections.deque(maxlen=SETS)

    def run():
        results.extend(calls[number % len(calls)]() for number in range(count))

    run()
    best = math.inf
    for _ in range(ROUNDS):
        for _ in range(BALLAST):
            tw.gaussian(inputs(device, UHD, "f4")[0], 40.0)
        best = min(best, (on_cuda if device.language == "cuda" else on_webgpu)(device, run))
    return best / count


def call_microseconds(device, each, launches):
    def call():
        args = (
            tw.asarray(arg, device) if np.size(arg) > 1000 else arg  # a small table stays here
            for arg in each.args
        )
        return functools.partial(each.function(device), *args, **each.keywords)

    return microseconds(device, [call() for _ in range(SETS)], launches)


def export_microseconds(device, export, each, code=None):
    arrays, launches = arrays_for(export, each), len([*export.in_order()])
    if export.target == "cuda":
        make = functools.partial(CudaHost, export, arrays, code=code)
    else:
        make = functools.partial(WgslHost, device.queue.gpu, export, arrays, code=code)
    check(make(), each)
    hosts = [make() for _ in range(SETS if launches < MOST_LAUNCHES else 1)]
    if export.target == "cuda":
        return microseconds(device, [host.launch for host in hosts], launches)
    return wgsl_microseconds(device.queue.gpu, hosts, max(MOST_LAUNCHES // launches, 1))


def compared(each, target):
    device, export = find_device("cuda" if target == "cuda" else "webgpu"), exported(each, target)
    ours = export_microseconds(device, export, each)
    theirs = call_microseconds(device, each, len([*export.in_order()]))
    return f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"


def main():
    heading("export", "lines", "CUDA, µs", "call", "ratio", "WGSL, µs", "call", "ratio")
    for name in chosen(every := cases()):
        times = (*compared(every[name], "cuda"), *compared(every[name], "wgsl"))
        row(name, lines_of_code(exported(every[name], "metal")), *times)


if __name__ == "__main__":
    main()
