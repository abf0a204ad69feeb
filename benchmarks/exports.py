"""Default exports beside the calls that they stand for: python benchmarks/exports.py [words]

For each, the lines of code in its Metal form, and the device's time for the export and for the
call: as CUDA with buffers, and as WGSL with textures. Both queue up behind a long blur, and rotate
through more memory than the GPU's cache holds. Each export's result is first checked.

A call compiles its WGSL as trusted. The export is timed so too, and with the checks that wgpu adds
by default: a clamp on each index, and a counter in each loop.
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
from webgpu import BALLAST, between_timestamps, inputs, on_cuda, on_webgpu

import tilewise as tw
from tilewise.runtime.devices import find_device

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.cuda_host import CudaHost
from tests.support.hosts import WgslHost

SETS, ROUNDS, MOST_LAUNCHES = 6, 4, 48
HD = 1080, 1920
TIMERS = {"cuda": on_cuda, "wgsl": on_webgpu}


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
        "carving 32 columns": case(tw.carve, rgba, width=1888),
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
        slack = 1 if expected.dtype == np.uint8 else 1e-5  # a driver may round a product first
        np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=2e-3, atol=slack)


def best_round(device, timed):
    times = []
    for _ in range(1 + ROUNDS):
        for _ in range(BALLAST):
            tw.gaussian(inputs(device, UHD, "f4")[0], 40.0)
        times.append(timed())
    return min(times)


def in_turn(each, launches):
    """Enough of `each`, round and round, to fill a batch."""
    return [each[number % len(each)] for number in range(max(MOST_LAUNCHES // launches, 1))]


def microseconds(device, calls):
    results, timer = collections.deque(maxlen=SETS), TIMERS[device.language]
    for call in calls:
        results.append(call())
    batch = functools.partial(timer, device, lambda: results.extend(call() for call in calls))
    return best_round(device, batch) / len(calls)


def call_microseconds(device, each, launches):
    def call():
        # CUDA passes a small table by value.
        least = 1000 if device.language == "cuda" else 1
        args = (tw.asarray(arg, device) if np.size(arg) > least else arg for arg in each.args)
        return functools.partial(each.function(device), *args, **each.keywords)

    return microseconds(device, in_turn([call() for _ in range(SETS)], launches))


def in_one_pass(device, hosts, timestamps):
    with device.queue.batch():  # which sends the ballast on ahead
        gpu = device.queue.gpu
        encoder = gpu.create_command_encoder()
        commands = encoder.begin_compute_pass(timestamp_writes=timestamps)
        for pipeline, group, groups, _ in (each for host in hosts for each in host.passes):
            commands.set_pipeline(pipeline)
            commands.set_bind_group(0, group)
            commands.dispatch_workgroups(*groups)
        commands.end()
        gpu.queue.submit([encoder.finish()])


def hosts_for(device, export, each, **options):
    arrays, launches = arrays_for(export, each), len([*export.in_order()])
    if export.target == "cuda":
        make = functools.partial(CudaHost, export, arrays)
    else:
        make = functools.partial(WgslHost, device.queue.gpu, export, arrays, **options)
    check(make(), each)
    return in_turn([make() for _ in range(SETS if launches < MOST_LAUNCHES else 1)], launches)


def export_microseconds(device, hosts):
    if device.language == "cuda":
        return microseconds(device, [host.launch for host in hosts])
    submit = functools.partial(in_one_pass, device, hosts)
    return best_round(device, lambda: between_timestamps(device.queue.gpu, submit)) / len(hosts)


def compared(each, target, *hostings):
    """The call's time, then the export's under each of `hostings`, with its ratio."""
    device, export = find_device("cuda" if target == "cuda" else "webgpu"), exported(each, target)
    call = call_microseconds(device, each, len([*export.in_order()]))
    yield f"{call:.1f}"
    for options in hostings:
        time = export_microseconds(device, hosts_for(device, export, each, **options))
        yield f"{time:.1f} ({time / call:.2f})"


def main():
    heading("export", "lines", "CUDA call, µs", "export", "WebGPU call, µs", "trusted", "checked")
    for name in chosen(every := cases()):
        cuda = compared(every[name], "cuda", {})
        wgsl = compared(every[name], "wgsl", {"trusted": True}, {"trusted": False})
        row(name, lines_of_code(exported(every[name], "metal")), *cuda, *wgsl)


if __name__ == "__main__":
    main()
