"""Every operation on a device, against the CPU."""

import contextlib
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import tilewise as tw
from tilewise import library
from tilewise.runtime.device import Device
from tilewise.runtime.devices import find_device
from tilewise.runtime.mlx import mlx_device
from tilewise.runtime.mps import mps_device

_ARGUMENTS: dict[str, Any] = {
    "sigma": 1.5,
    "size": 3,
    "radius": 2,
    "sigma_color": 30.0,
    "sigma_space": 2.0,
    "weights": np.arange(12, dtype=np.float32).reshape(3, 4) / 66,
    "column": np.array([0.25, 0.5, 0.25], np.float32),
    "row": np.array([0.1, 0.2, 0.3, 0.4], np.float32),
    "table": np.sqrt(np.arange(256, dtype=np.float32)),
    "cube": tw.Cube(
        np.random.default_rng(0).random((4, 4, 4, 3)), np.linspace(1, [0, 0.1, 0.2], 5)
    ),
}
"""What a library function is given beside its image, by the parameter's name."""
_IMAGES = (("float32", (70, 264), "reflect"), ("uint8", (37, 91, 3), "mirror"))
_TOLERANCE = 2e-5


class Case(NamedTuple):
    description: str
    run: Callable[[Any], Any]
    """Takes the device."""
    in_place: bool = False

    def applies_to(self, device: Device) -> bool:
        return not (self.in_place and device.language == "mlx")


def _image(dtype: str, shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)


def image_parameter(function: Any) -> str:
    return next(str(n) for n in function.definition.signature.parameters if n not in _ARGUMENTS)


def _on_images(function: Any, images: Any = _IMAGES, **options: Any) -> list[Case]:
    def case(dtype: str, shape: tuple[int, ...], mode: str) -> Case:
        def run(device: Any) -> Any:
            image = {image_parameter(function): _image(dtype, shape)}
            return function(**image, **options, mode=mode, device=device)

        return Case(f"{dtype} {'x'.join(map(str, shape))}, {mode}", run)

    return list(itertools.starmap(case, images))


LIBRARY_ARGUMENTS = {
    name: {n: _ARGUMENTS[n] for n in function.definition.signature.parameters if n in _ARGUMENTS}
    for name in library.__all__
    if isinstance(function := getattr(library, name), tw.Function)
}


@tw.stencil
def _gathers(img: Any) -> Any:
    y, x = tw.position()
    moved = img.at(y - img[0, 1] // 9, x + img[1, 0] % 7)
    return tw.where(img[-1, 0] > 99, moved, img.sample(y * 0.5, x - 0.25))


@tw.stencil
def _maths(img: Any) -> Any:
    x = img[0, 0] / 100
    return tw.sin(x) + tw.exp(-x) + tw.log(x + 1) + x**1.5 + tw.atan2(x, 2) + tw.sqrt(x)


@tw.stencil
def _not_finite(img: Any) -> Any:
    value = tw.where(img[0, 0] > 250, np.nan, tw.where(img[0, 0] < 5, -np.inf, img[0, 0]))
    return tw.minimum(value, img[1, 1])


@tw.stencil
def _wide_integers(img: Any) -> Any:
    return img[0, 0] * img[0, 1] * img[1, 0] * -12345 // (img[1, 1] + 1)


@tw.fuse
def _tiles_of_a_blur(img: Any) -> Any:
    return tw.tile_reduce(tw.gaussian(img, 1.0), (16, 32), "mean")


@tw.fuse
def _centred(img: Any) -> Any:
    return img - tw.reduce(img, "mean") - tw.reduce(img, "min", 0)


@tw.sweep
def _cheapest(above: Any, img: Any) -> Any:
    return img[0, 0] + tw.minimum(tw.minimum(above[-1], above[0]), above[1])


@tw.kernel
def _sum_groups(values: Any, sums: Any, total: Any) -> None:
    shared, thread = tw.threadgroup(64, np.int32), tw.thread_position()
    shared[thread] = values[tw.position()]
    tw.barrier()
    sums[tw.position()] = shared[63 - thread] + shared[thread]
    tw.atomic_add(total, 0, shared[thread])


def _explicit(device: Any) -> Any:
    sums, total = np.zeros(256, np.int32), np.zeros(1, np.int32)
    _sum_groups[4, 64](_image("uint8", (256,)), sums, total, device=device)
    return np.append(sums, total)


def _subtract_background(device: Any) -> Any:
    subtractor, frames = tw.MOG2(device=device), _image("uint8", (6, 21, 35, 3)) // 32 * 8
    return np.stack([subtractor.apply(frame) for frame in frames])


def _long_scan(device: Any) -> Any:
    return tw.scan(_image("uint8", (100_003,)), device=device)


@tw.fuse
def _layer(x: Any, weights: Any, bias: Any) -> Any:
    return tw.maximum(x @ weights + bias, 0)


def _product(device: Any) -> Any:
    shapes = (37, 52), (52, 45), (45,)
    return _layer(*(_image("float32", shape) - 127 for shape in shapes), device=device)


@tw.stencil
def _relax(img: Any, rhs: Any) -> Any:
    return (img[0, -1] + img[0, 1] + img[-1, 0] + img[1, 0] + rhs[0, 0] + tw.iteration()) * 0.2


@tw.fuse(schedule="staged")
def _iterated(img: Any) -> Any:
    return tw.iterate(_relax, 19, img, img)


def _stir(device: Any) -> Any:
    fluid = tw.Fluid((37, 70), device=device)
    fluid.splat((18, 9), 8, velocity=(1, 3), dye=(200, 100, 50))
    for _ in range(3):
        fluid.step(1.0)
    return np.concatenate([fluid.velocity, fluid.dye], axis=-1)


_BORDERS = [("float32", (5, 9), mode) for mode in ("nearest", "wrap", "constant")]
_TYPES = [(dtype, (21, 35), "reflect") for dtype in ("int16", "uint16", "int32", "float16")]
CASES: dict[str, list[Case]] = {
    **{name: _on_images(getattr(library, name), **own) for name, own in LIBRARY_ARGUMENTS.items()},
    "grade": _on_images(tw.grade, _IMAGES[1:], **LIBRARY_ARGUMENTS["grade"]),  # colour only
    "carve": _on_images(tw.carve, [("uint8", (37, 47), "reflect")], width=43),
    "large medians": _on_images(tw.median, _IMAGES[:1], size=35),
    "sweeps": _on_images(_cheapest, [("float32", (131, 517), "reflect")]),
    "borders": _on_images(tw.gaussian, _BORDERS, sigma=2),
    "pixel types": _on_images(tw.gaussian, _TYPES, sigma=0.5),
    "staged tiles": _on_images(tw.correlate, weights=_ARGUMENTS["weights"], schedule="staged"),
    "gathers": _on_images(_gathers, [("uint8", (37, 91), "wrap")]),
    "long loops": _on_images(tw.gaussian, _IMAGES[:1], sigma=(0, 40)),
    "maths": _on_images(_maths, _IMAGES[:1]),
    "NaN and infinity": _on_images(_not_finite, _IMAGES[:1]),
    "64-bit integers": _on_images(_wide_integers, [("uint16", (21, 35), "wrap")]),
    "scan": [Case("uint8 100003", _long_scan), *_on_images(tw.scan, _IMAGES[:1], axis=0)],
    "integral": _on_images(tw.integral, _IMAGES[:1], dtype="float32"),
    "matmul": [Case("37x52 by 52x45, with a tail", _product)],
    "iterate": _on_images(_iterated, _IMAGES[:1]),
    "Fluid": [Case("a splat and three steps", _stir)],
    "tile_reduce": _on_images(_tiles_of_a_blur),
    "reduce": _on_images(_centred),
    "MOG2": [Case("six colour frames", _subtract_background, in_place=True)],
    "explicit kernel": [Case("barrier and atomics", _explicit, in_place=True)],
}


def disagreement(case: Case, device: Any) -> str | None:
    """How the device's result differs from the CPU's, beyond the rounding of floats."""
    result, wanted = np.asarray(case.run(device)), case.run("cpu")
    if (result.dtype, result.shape) != (wanted.dtype, wanted.shape):
        return f"it is {result.dtype} {result.shape}, not {wanted.dtype} {wanted.shape}"
    if wanted.dtype.kind == "f":
        scale = float(np.abs(wanted[np.isfinite(wanted)]).max())
        slack = scale * max(_TOLERANCE, float(np.finfo(wanted.dtype).eps))
        wrong = ~np.isclose(result, wanted, rtol=0, atol=slack, equal_nan=True)
    else:
        wrong = result != wanted
        # A float that differs in its last bit may round to the next integer, but rarely.
        if wrong.mean() < 0.01:
            wrong &= np.maximum(result, wanted) - np.minimum(result, wanted) != 1
    if not wrong.any():
        return None
    place = tuple(map(int, np.argwhere(wrong)[0]))
    return f"{wrong.sum()} of {wrong.size} differ; at {place}, {result[place]} for {wanted[place]}"


def devices_to_test(names: Sequence[str] | None) -> dict[str, Device]:
    """Those named, or all. On a Mac, all includes the launchers for PyTorch and MLX."""
    found = {str(each): each for each in (map(find_device, names) if names else tw.devices())}
    if "metal" in found:
        with contextlib.suppress(ImportError):
            if importlib.import_module("torch").backends.mps.is_available():
                found["metal (PyTorch)"] = mps_device()
        with contextlib.suppress(ImportError):
            if importlib.import_module("mlx.core").metal.is_available():
                found["metal (MLX)"] = mlx_device()
    return found
