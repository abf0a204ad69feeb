"""The library through each kind of array: python benchmarks/interfaces.py DEVICE [words]

Each cell is the wall-clock time of a warm call in µs, in a run of calls that ends by waiting for
the last. The small image shows what a call costs, and the large one that nothing is copied.
"""

import functools
import sys

import common
import numpy as np
from catalogue import CATALOGUE

import tilewise as tw

SHAPES = (100, 100), (2000, 2000)


def kinds_on(device):
    """What makes each kind from a NumPy array, and what waits for the device."""
    import jax
    import torch

    jax.config.update("jax_enable_x64", True)  # for integrals
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    kinds = {
        "tw.Array": functools.partial(tw.asarray, device=device),
        "PyTorch": functools.partial(torch.as_tensor, device=device),
        "JAX": lambda img: jax.device_put(img, jax.devices(device)[0]),
    }
    if device == "cuda":
        import cupy

        return {"CuPy": cupy.asarray, **kinds}, wait
    return {"NumPy": np.asarray, **kinds}, wait


def calls_on(device):
    """By name: what makes a function of one image, which may keep a model."""
    table = {
        name: lambda work=work: functools.partial(work.ours, layout="HW", mode="reflect")
        for name, work in CATALOGUE.items()
    }
    return table | {
        "matmul": lambda: lambda img: tw.matmul(img, img),
        "carve": lambda: lambda img: tw.carve(img, img.shape[1] - 4),
        "MOG2": lambda: tw.MOG2(device=device).apply,
    }


def microseconds(call, wait, count):
    def run():
        for _ in range(count):
            call()
        wait()

    run()
    return min(common.seconds_once(run) for _ in range(3)) / count * 1e6


def main(device):
    kinds, wait = kinds_on(device)
    calls = calls_on(device)
    for shape in SHAPES:
        img, count = common.image(shape, "f4"), 5 if shape == SHAPES[-1] else 200
        given = {name: make(img) for name, make in kinds.items()}
        common.heading("x".join(map(str, shape)), *given)
        for name in common.chosen(calls):
            bound = (functools.partial(calls[name](), each) for each in given.values())
            taken = (microseconds(each, wait, count) for each in bound)
            common.row(name, *(f"{each:.0f}" for each in taken))


if __name__ == "__main__":
    main(sys.argv.pop(1))
