"""Users' stencils under tilewise, JAX and Halide: python benchmarks/compilers.py DEVICE [words]

All three compile the same Python, on a 2000x3000 image with its edge repeated, and their results
are compared. Halide takes the quicker of two of its automatic schedulers.
"""

import contextlib
import functools
import importlib.resources
import math
import sys
import warnings
from types import SimpleNamespace

import common
import jax
import jax.numpy as jnp
import numpy as np
from user_stencils import PIPELINES

import tilewise as tw

SHAPE = (2000, 3000)
MATHS = "exp", "sin", "cos", "tanh", "atan2", "minimum", "where"
_PADDING = 4


def by_tilewise(pipeline):
    maths = SimpleNamespace(
        **{name: getattr(tw, name) for name in MATHS},
        position=tw.position,
        to=lambda value, dtype: value.astype(dtype),
        stage=lambda body, *images: tw.stencil(body)(*images),
    )
    return tw.fuse(lambda img: pipeline(maths, img), mode="nearest")


class Slices:
    def __init__(self, img):
        self.img, self.padded = img, jnp.pad(img, _PADDING, "edge")

    def __getitem__(self, offset):
        top, left = (each + _PADDING for each in offset)
        return self.padded[top : top + SHAPE[0], left : left + SHAPE[1]]

    def at(self, y, x):
        return self.img[jnp.clip(y, 0, SHAPE[0] - 1), jnp.clip(x, 0, SHAPE[1] - 1)]


def by_jax(pipeline):
    maths = SimpleNamespace(
        **{name: getattr(jnp, name) for name in MATHS},
        position=lambda: jnp.indices(SHAPE, sparse=True),
        to=lambda value, dtype: value.astype(dtype),
        stage=lambda body, *images: body(*map(Slices, images)),
    )
    return jax.jit(functools.partial(pipeline, maths))


def by_halide(pipeline, img, scheduler, on_cuda=False):
    import halide as hl

    warnings.filterwarnings("ignore", "The floating-point value")  # that 0.1 becomes a float32
    x, y, types = hl.Var("x"), hl.Var("y"), {"uint8": hl.UInt(8), "int32": hl.Int(32)}
    bounds = [hl.Range(0, extent) for extent in SHAPE[::-1]]

    class Window:
        def __init__(self, func):
            self.func = hl.BoundaryConditions.repeat_edge(func, bounds)

        def __getitem__(self, offset):
            return hl.Expr(self.func[x + offset[1], y + offset[0]])

        def at(self, row, column):
            row, column = hl.clamp(row, 0, SHAPE[0] - 1), hl.clamp(column, 0, SHAPE[1] - 1)
            return hl.Expr(self.func[column, row])

    def stage(body, *images):
        func = hl.Func()
        func[x, y] = body(*map(Window, images))
        return func

    maths = SimpleNamespace(
        **{name: getattr(hl, name) for name in MATHS[:-2]},
        minimum=hl.min,
        where=hl.select,
        position=lambda: (y, x),
        to=lambda value, dtype: hl.cast(types[dtype], value),
        stage=stage,
    )
    source = hl.ImageParam(hl.Buffer(img).type(), 2)
    source.set_estimates(bounds)
    last = pipeline(maths, source)
    last.set_estimates(bounds)
    library = next(importlib.resources.files(hl).glob(f"lib*/*_{scheduler.lower()}.so"))
    hl.load_plugin(str(library))
    whole, target = hl.Pipeline(last), hl.get_host_target()
    options = {"experimental_gpu_schedule": "1"} if on_cuda and "Mulla" in scheduler else {}
    target = hl.Target("host-cuda-cuda_capability_86") if on_cuda else target
    whole.apply_autoscheduler(target, hl.AutoschedulerParams(scheduler, options))
    compiled, dtype = (
        whole.compile_to_callable([source], target),
        np.asarray(hl.Buffer(last.type(), [1])).dtype,
    )

    given = hl.Buffer(img)
    given.set_host_dirty()

    def run():
        result = np.empty(SHAPE, dtype)
        compiled(given, made := hl.Buffer(result))
        made.copy_to_host()
        return result

    return run


def on_the_cpu(pipeline, img):
    from cpu import milliseconds

    ours, theirs = by_tilewise(pipeline), by_jax(pipeline)
    there = jax.device_put(img, jax.devices("cpu")[0])
    calls = [lambda: ours(img), lambda: theirs(there).block_until_ready()]
    calls += [by_halide(pipeline, img, each) for each in ("Mullapudi2016", "Adams2019")]
    for call in calls[1:]:
        assert np.isclose(call(), calls[0](), atol=1e-4).mean() > 0.99
    mine, peer, *halides, floor = milliseconds(*calls, img.copy, rounds=2, repeats=3)
    return [each * 1e3 for each in (mine, peer, min(halides), floor)]


def on_cuda(pipeline, img):
    """Each has its own stream, and Halide copies its result back, so kernels alone are timed."""
    import halide
    from torch import profiler

    there, held = jax.device_put(img), tw.asarray(img, "cuda")
    ours, theirs = by_tilewise(pipeline), by_jax(pipeline)
    expected = np.asarray(ours(held))

    def microseconds(call, expected=expected, calls=5):
        assert np.isclose(np.asarray(call()), expected, atol=1e-4).mean() > 0.99
        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as trace:
            for _ in range(calls):
                np.asarray(call())
        kernels = (each for each in trace.events() if not each.name.startswith("Memcpy"))
        return sum(each.device_time for each in kernels) / calls

    halides = []
    for scheduler in ("Mullapudi2016", "Li2018"):
        with contextlib.suppress(halide.HalideError):  # some of their kernels cannot be launched
            halides.append(microseconds(by_halide(pipeline, img, scheduler, on_cuda=True)))
    mine, peer = microseconds(lambda: ours(held)), microseconds(lambda: theirs(there))
    return mine, peer, min(halides, default=math.inf), microseconds(lambda: COPY(held), img)


COPY = tw.fuse(lambda img: img)


def main(device):
    names = {each.__name__.replace("_", " "): each for each in PIPELINES}
    common.heading("work", "tilewise, µs", "JAX, µs", "Halide, µs", "ratio", "copy, µs")
    for name in common.chosen(names):
        img = common.image(SHAPE, PIPELINES[names[name]])
        mine, *peers, floor = (on_cuda if device == "cuda" else on_the_cpu)(names[name], img)
        times = (f"{each:.0f}" for each in (mine, *peers))
        common.row(name, *times, f"{min(peers) / mine:.1f}x", f"{floor:.0f}")


if __name__ == "__main__":
    main(sys.argv.pop(1))
