"""Choices that a shader's author faces, timed through WebGPU: python benchmarks/shaders.py [words]

Each form is what tw.export writes. The forms of one question are first checked
against the CPU's result. They then run in long command buffers, over more memory than a GPU's
cache holds: compiled as trusted, and with the checks that wgpu adds by default. On a software
adapter the images are tiny, and only the comparison means anything.
"""

import functools
import sys
from pathlib import Path

import numpy as np
from common import UHD, chosen, heading, image, row, seconds_once

import tilewise as tw
from tilewise.call.operands import Operands
from tilewise.targets.limits import BASELINE

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.hosts import WgslHost

SETS, REPEATS, ROUNDS = 4, 15, 5
ZOOM, SHIFT = 0.7, 0.2


@tw.stencil(mode="nearest", dtype=np.uint8)
def blur(img, radius: tw.Const):
    span = range(-radius, radius + 1)
    return sum(img[dy, dx] * 1.0 for dy in span for dx in span) / len(span) ** 2


@tw.stencil(mode="nearest", dtype=np.uint8)
def zoom(img):
    y, x = tw.position()
    return img.sample(y * ZOOM + SHIFT, x * ZOOM + SHIFT)


def default_schedule(function, *args):
    """The register blocks that a call would use, within WebGPU's default limits."""
    spec = function.specialize(Operands(function.definition, *function.bind(args, {})))
    return spec.plan(BASELINE).schedule


def questions(img):
    """For each, the call, and the export's options for each of its forms."""
    textures = {"textures": True}
    sampled = {**textures, "sampler": True}
    yield "bilinear zoom", (zoom, img), {"computed": textures, "sampler": sampled}
    for radius in (1, 3):
        name, call = f"{2 * radius + 1}x{2 * radius + 1} mean", (blur, img, radius)
        forms = {
            "buffer": {},
            "buffer, in register blocks": {"schedule": default_schedule(*call)},
            "texture, compute": textures,
            "texture, compute, staged": {**textures, "schedule": "staged"},
            "texture, pixel shader": {"stage": "fragment"},
        }
        yield name, call, forms


def microseconds(gpu, make, trusted):
    def run(commands):
        gpu.queue.submit([commands])
        gpu.queue.on_submitted_work_done_sync()

    times, hosts = [], [make(trusted=trusted) for _ in range(SETS)] * REPEATS
    for _ in range(ROUNDS):
        encoder = gpu.create_command_encoder()
        for host in hosts:
            host.encode(encoder)
        times.append(seconds_once(functools.partial(run, encoder.finish())))
    return min(times) / len(hosts) * 1e6


def main():
    device = tw.asarray([0], "webgpu").device
    gpu, size = device.queue.gpu, (45, 80) if device.is_software else UHD
    img = image((*size, 4), "u1")
    print(f"{device.model}, {size[1]} x {size[0]} RGBA bytes.")
    heading("work", "form", "trusted, µs", "checked", "largest error, of 255")
    for name, (function, *args), forms in questions(img):
        for form, options in forms.items() if chosen([name]) else ():
            exported = tw.export(function, *args, target="wgsl", **options)
            make = functools.partial(WgslHost, gpu, exported, {"img": img})
            error = np.abs(make().run()["result"].astype(int) - function(*args)).max()
            assert error <= 2, f"{name}, {form}: off by {error}"  # a sampler's weights have 8 bits
            if device.is_software:
                row(name, form, "no GPU", "", error)
            else:
                times = (microseconds(gpu, make, trusted) for trusted in (True, False))
                row(name, form, *(f"{each:.1f}" for each in times), error)


if __name__ == "__main__":
    main()
