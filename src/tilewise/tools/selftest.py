"""Every operation on a device, against the same in NumPy."""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import tilewise as tw
from tilewise import library
from tilewise.runtime.apple.mlx import mlx_device
from tilewise.runtime.apple.mps import mps_device
from tilewise.runtime.device import Device
from tilewise.runtime.devices import find_device
from tilewise.tools import analysis_reference, reference, resampling_reference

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
    "matrix": np.array([[0.96, -0.29, 7.3], [0.29, 0.96, -4.6]], np.float32),
    "coordinates": np.random.default_rng(0).uniform(-4, 40, (13, 17, 2)).astype(np.float32),
    "cube": tw.Cube(
        np.random.default_rng(0).random((4, 4, 4, 3)), np.linspace(1, [0, 0.1, 0.2], 5)
    ),
}
"""A library function's arguments beside its image, by the parameter's name."""
_IMAGES = (("float32", (70, 264), "reflect"), ("uint8", (37, 91, 3), "mirror"))
_TOLERANCE = 2e-5
_HISTORY = 7
"""MOG2's history. With a longer one, its weights just reach the threshold, and rounding decides."""


class Case(NamedTuple):
    description: str
    run: Callable[[Any], Any]
    """Computes the result on the device that it is passed."""
    wanted: Callable[[], Any]
    in_place: bool = False

    def applies_to(self, device: Device) -> bool:
        return not (self.in_place and device.language == "mlx")


def _image(dtype: str, shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)


def image_parameter(function: Any) -> str:
    return next(str(n) for n in function.definition.signature.parameters if n not in _ARGUMENTS)


def _stored(exact: Any, dtype: Any) -> Any:
    if np.dtype(dtype).kind in "iu" and exact.dtype.kind == "f":
        exact = np.rint(exact).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return exact.astype(dtype)


def _on_images(
    function: Any, exact: Any, gives: str | None = None, images: Any = _IMAGES, **options: Any
) -> list[Case]:
    """A case for each image. `exact` takes it and a mode; `gives` is any other type of result."""

    def case(dtype: str, shape: tuple[int, ...], mode: str) -> Case:
        def run(device: Any) -> Any:
            image = {image_parameter(function): _image(dtype, shape)}
            return function(**image, **options, mode=mode, device=device)

        @functools.cache
        def wanted() -> Any:
            return _stored(exact(_image(dtype, shape), mode=mode), gives or dtype)

        return Case(f"{dtype} {'x'.join(map(str, shape))}, {mode}", run, wanted)

    return list(itertools.starmap(case, images))


def _filter(name: str, exact: Any, gives: str | None = None, **changes: Any) -> list[Case]:
    """The cases of a library function, with its usual arguments but for `changes`."""
    usual = LIBRARY_ARGUMENTS[name]
    arguments = {each: changes.get(each, value) for each, value in usual.items()}
    return _on_images(
        getattr(library, name), functools.partial(exact, **arguments), gives, **usual | changes
    )


def _mask(img: Any) -> Any:
    return img > 110


def _markers(img: Any) -> Any:
    return (img.astype(np.int32) - 250) * (img >= 251)


class Analysis(NamedTuple):
    """Work on a whole grey image, as a function to fuse, and in NumPy."""

    function: Callable[[Any], Any]
    exact: Callable[[Any], Any]
    dtype: str = "uint8"
    is_striped: bool = False

    def image(self, shape: tuple[int, int] = (23, 70)) -> Any:
        return _image(self.dtype, shape)[[0] * shape[0] if self.is_striped else slice(None)]

    def case(self) -> Case:
        def run(device: Any) -> Any:
            return tw.fuse(self.function)(self.image(), device=device)

        return Case(self.dtype, run, functools.cache(lambda: np.asarray(self.exact(self.image()))))


ANALYSES = {
    "argwhere": Analysis(
        lambda img: tw.argwhere(_mask(img), size=99), lambda img: np.argwhere(_mask(img))[:99]
    ),
    "canny": Analysis(
        lambda img: tw.canny(img, 100, 300),
        functools.partial(analysis_reference.canny_of_stripes, high=300),
        is_striped=True,
    ),
    "clahe": Analysis(
        lambda img: tw.clahe(img, 0, (1, 1)), analysis_reference.unclipped_clahe_of_one_tile
    ),
    "distance": Analysis(
        lambda img: tw.distance(img > 5), lambda img: analysis_reference.distance(img > 5)
    ),
    "equalize": Analysis(lambda img: tw.equalize(img), analysis_reference.equalize),
    "fill_holes": Analysis(
        lambda img: tw.fill_holes(_mask(img)), lambda img: analysis_reference.fill_holes(_mask(img))
    ),
    "histogram": Analysis(
        lambda img: tw.histogram(img, 5000, (0, 250)),
        lambda img: np.histogram(img, 5000, (0, 250))[0],
        "float32",
    ),
    "label": Analysis(
        lambda img: tw.label(_mask(img))[0], lambda img: analysis_reference.label(_mask(img))
    ),
    "otsu": Analysis(lambda img: tw.otsu(img), analysis_reference.otsu),
    "quantile": Analysis(
        lambda img: tw.quantile(img, 0.3), lambda img: np.quantile(img, 0.3), "float32"
    ),
    "reconstruct": Analysis(
        lambda img: tw.reconstruct(tw.cast(img - 40, np.uint8), img),
        lambda img: analysis_reference.reconstruct(np.maximum(img, 40) - 40, img),
    ),
    "regions": Analysis(
        lambda img: tw.regions(img.astype(np.int32) >> 5, img, count=7)["mean"],
        lambda img: np.array([img[img // 32 == each + 1].mean() for each in range(7)]),
        "float32",
    ),
    "watershed": Analysis(
        lambda img: tw.watershed(img, _markers(img)),
        lambda img: analysis_reference.watershed(img, _markers(img)),
        "float32",
    ),
}
LIBRARY_ARGUMENTS = {
    name: {n: _ARGUMENTS[n] for n in function.definition.signature.parameters if n in _ARGUMENTS}
    for name in library.__all__
    if isinstance(function := getattr(library, name), tw.Function) and name not in ANALYSES
} | {"gaussian": {"sigma": _ARGUMENTS["sigma"]}, "resize": {"shape": (23, 101)}}


@tw.stencil
def _gathers(img: Any) -> Any:
    y, x = tw.position()
    moved = img.at(y - img[0, 1] // 9, x + img[1, 0] % 7)
    return tw.where(img[-1, 0] > 99, moved, img.sample(y * 0.5, x - 0.25))


def _exact_gathers(img: Any, mode: str) -> Any:
    near, (y, x) = reference.neighbours(img, mode), np.indices(img.shape)
    rows, columns = (y - near[0, 1] // 9) % img.shape[0], (x + near[1, 0] % 7) % img.shape[1]
    moved = img[rows.astype(int), columns.astype(int)]
    return np.where(near[-1, 0] > 99, moved, reference.bilinear(img, y * 0.5, x - 0.25))


@tw.stencil
def _maths(img: Any) -> Any:
    x = img[0, 0] / 100
    return tw.sin(x) + tw.exp(-x) + tw.log(x + 1) + x**1.5 + tw.atan2(x, 2) + tw.sqrt(x)


def _exact_maths(img: Any, mode: str) -> Any:
    x = img.astype(np.float64) / 100
    return np.sin(x) + np.exp(-x) + np.log(x + 1) + x**1.5 + np.arctan2(x, 2) + np.sqrt(x)


@tw.stencil
def _not_finite(img: Any) -> Any:
    value = tw.where(img[0, 0] > 250, np.nan, tw.where(img[0, 0] < 5, -np.inf, img[0, 0]))
    return tw.minimum(value, img[1, 1])


def _exact_not_finite(img: Any, mode: str) -> Any:
    value = np.select([img > 250, img < 5], [np.nan, -np.inf], img)
    return np.minimum(value, reference.neighbours(img, mode)[1, 1])


@tw.stencil
def _wide_integers(img: Any) -> Any:
    return img[0, 0] * img[0, 1] * img[1, 0] * -12345 // (img[1, 1] + 1)


def _exact_wide_integers(img: Any, mode: str) -> Any:
    near = {at: each.astype(np.int64) for at, each in reference.neighbours(img, mode).items()}
    return near[0, 0] * near[0, 1] * near[1, 0] * -12345 // (near[1, 1] + 1)


@tw.fuse
def _tiles_of_a_blur(img: Any) -> Any:
    return tw.tile_reduce(tw.gaussian(img, 1.0), (16, 32), "mean")


def _exact_tiles_of_a_blur(img: Any, mode: str) -> Any:
    blurred = reference.gaussian(img, 1.0, mode=mode)
    rows, columns = range(0, img.shape[0], 16), range(0, img.shape[1], 32)
    return np.array([[blurred[y : y + 16, x : x + 32].mean((0, 1)) for x in columns] for y in rows])


@tw.fuse
def _centred(img: Any) -> Any:
    return img - tw.reduce(img, "mean") - tw.reduce(img, "min", 0)


def _exact_centred(img: Any, mode: str) -> Any:
    return img - img.mean(dtype=np.float64) - img.min(0)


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


def _exact_explicit() -> Any:
    groups = _image("uint8", (4, 64)).astype(np.int32)
    return np.append(groups + groups[:, ::-1], groups.sum()).astype(np.int32)


def _frames() -> Any:
    return _image("uint8", (6, 21, 35, 3)) // 32 * 8


def _subtract_background(device: Any) -> Any:
    subtractor = tw.MOG2(_HISTORY, device=device)
    return np.stack([subtractor.apply(frame) for frame in _frames()])


@functools.cache
def _exact_masks() -> Any:
    by_pixel = np.moveaxis(_frames(), 0, 2)
    masks = [[reference.mog2(pixels, _HISTORY) for pixels in row] for row in by_pixel]
    return np.moveaxis(np.array(masks, np.uint8), 2, 0)


def _signal() -> Any:
    return _image("uint8", (100_003,))


@tw.fuse
def _layer(x: Any, weights: Any, bias: Any) -> Any:
    return tw.maximum(x @ weights + bias, 0)


def _factors() -> list[Any]:
    return [_image("float32", shape) - 127 for shape in ((37, 52), (52, 45), (45,))]


def _exact_layer() -> Any:
    x, weights, bias = _factors()
    return np.maximum(x.astype(np.float64) @ weights + bias, 0).astype(np.float32)


@tw.stencil
def _relax(img: Any, rhs: Any) -> Any:
    return (img[0, -1] + img[0, 1] + img[-1, 0] + img[1, 0] + rhs[0, 0] + tw.iteration()) * 0.2


@tw.fuse(schedule="staged")
def _iterated(img: Any) -> Any:
    return tw.iterate(_relax, 19, img, img)


def _exact_iterated(img: Any, mode: str) -> Any:
    state = img
    for step in range(19):
        near = reference.neighbours(state, mode)
        state = (near[0, -1] + near[0, 1] + near[-1, 0] + near[1, 0] + img + step) * 0.2
    return state


def _stir(device: Any) -> Any:
    fluid = tw.Fluid((37, 70), device=device)
    fluid.splat((18, 9), 8, velocity=(1, 3), dye=(200, 100, 50))
    for _ in range(3):
        fluid.step(1.0)
    return np.concatenate([fluid.velocity, fluid.dye], axis=-1)


@functools.cache
def _exact_stir() -> Any:
    y, x = np.indices((37, 70, 1))[:2]
    bump = np.maximum(1 - ((y - 18) ** 2 + (x - 9) ** 2) / 64, 0) ** 2
    fields = bump * (1, 3), bump * (200, 100, 50)
    for _ in range(3):
        fields = reference.fluid_step(*fields, 1.0, periodic=False)
    return np.concatenate(fields, axis=-1).astype(np.float32)


def _square(statistic: Any) -> Any:
    return functools.partial(reference.over_squares, statistic)


_GREY, _COLOUR, _FLOAT = _IMAGES[:1], _IMAGES[1:], "float32"
_BORDERS = [("float32", (5, 9), mode) for mode in ("nearest", "wrap", "constant")]
_PYRAMID = [("float32", (35, 67), "wrap"), *_COLOUR]
_TYPES = [(dtype, (21, 35), "reflect") for dtype in ("int16", "uint16", "int32", "float16")]
CASES: dict[str, list[Case]] = {
    "bilateral": _filter("bilateral", reference.bilateral),
    "box": _filter("box", _square(np.mean)),
    "carve": _on_images(
        tw.carve,
        lambda img, mode: reference.carve(img, 43),
        images=[("uint8", (37, 47), "reflect")],
        width=43,
    ),
    "convolve": _filter("convolve", reference.convolve, _FLOAT),
    "correlate": _filter("correlate", reference.correlate, _FLOAT),
    "dilate": _filter("dilate", _square(np.max)),
    "erode": _filter("erode", _square(np.min)),
    "gaussian": _filter("gaussian", reference.gaussian),
    "grade": _filter("grade", lambda img, cube, mode: reference.grade(img, cube), images=_COLOUR),
    "harris": _filter("harris", reference.harris, _FLOAT),
    "laplace": _filter("laplace", reference.laplace, _FLOAT),
    "lookup": _filter("lookup", lambda img, table, mode: np.interp(img, range(256), table), _FLOAT),
    "median": _filter("median", _square(np.median)),
    "pyr_down": _filter("pyr_down", resampling_reference.pyr_down),
    "pyr_up": _filter("pyr_up", resampling_reference.pyr_up, images=_PYRAMID),
    "remap": _filter("remap", resampling_reference.remap),
    "resize": _filter("resize", resampling_reference.resize),
    "separable": _filter("separable", reference.separable, _FLOAT),
    "sobel": _filter("sobel", reference.sobel, _FLOAT),
    "unsharp": _filter("unsharp", reference.unsharp),
    "warp": _filter("warp", resampling_reference.warp),
    **{name: [each.case()] for name, each in ANALYSES.items()},
    "large medians": _filter("median", _square(np.median), images=_GREY, size=35),
    "sweeps": _on_images(
        _cheapest,
        lambda img, mode: reference.cheapest_paths(img),
        images=[("float32", (131, 517), "reflect")],
    ),
    "borders": _filter("gaussian", reference.gaussian, images=_BORDERS, sigma=2),
    "pixel types": _filter("gaussian", reference.gaussian, images=_TYPES, sigma=0.5),
    "staged tiles": _filter("correlate", reference.correlate, _FLOAT, schedule="staged"),
    "gathers": _on_images(_gathers, _exact_gathers, _FLOAT, [("uint8", (37, 91), "wrap")]),
    "long loops": _filter("gaussian", reference.gaussian, images=_GREY, sigma=(0, 40)),
    "maths": _on_images(_maths, _exact_maths, images=_GREY),
    "NaN and infinity": _on_images(_not_finite, _exact_not_finite, images=_GREY),
    "64-bit integers": _on_images(
        _wide_integers, _exact_wide_integers, "int64", [("uint16", (21, 35), "wrap")]
    ),
    "scan": [
        Case(
            "uint8 100003",
            lambda device: tw.scan(_signal(), device=device),
            lambda: _signal().cumsum(),
        ),
        *_on_images(tw.scan, lambda img, mode: img.cumsum(0, float), images=_GREY, axis=0),
    ],
    "integral": _on_images(
        tw.integral, lambda img, mode: img.cumsum(0, float).cumsum(1), images=_GREY, dtype=_FLOAT
    ),
    "matmul": [
        Case(
            "37x52 by 52x45, with an epilogue",
            lambda device: _layer(*_factors(), device=device),
            _exact_layer,
        )
    ],
    "iterate": _on_images(_iterated, _exact_iterated, images=_GREY),
    "Fluid": [Case("a splat and three steps", _stir, _exact_stir)],
    "tile_reduce": _on_images(_tiles_of_a_blur, _exact_tiles_of_a_blur, _FLOAT),
    "reduce": _on_images(_centred, _exact_centred, _FLOAT),
    "MOG2": [Case("six colour frames", _subtract_background, _exact_masks, in_place=True)],
    "explicit kernel": [Case("barrier and atomics", _explicit, _exact_explicit, in_place=True)],
}


def disagreement(case: Case, device: Any) -> str | None:
    """How the device's result differs from NumPy's, beyond the rounding of floats."""
    result, wanted = np.asarray(case.run(device)), case.wanted()
    if (result.dtype, result.shape) != (wanted.dtype, wanted.shape):
        return f"it is {result.dtype} {result.shape}, not {wanted.dtype} {wanted.shape}"
    if wanted.dtype.kind == "f":
        scale = float(np.abs(wanted[np.isfinite(wanted)]).max())
        slack = scale * max(_TOLERANCE, float(np.finfo(wanted.dtype).eps))
        wrong = ~np.isclose(result, wanted, rtol=0, atol=slack, equal_nan=True)
    else:
        wrong = result != wanted
        # A float that differs in its last bit may round to the next integer, but rarely.
        if wrong.mean() < 0.01 and wanted.dtype.kind != "b":
            wrong &= np.maximum(result, wanted) - np.minimum(result, wanted) != 1
    if not wrong.any():
        return None
    at = tuple(map(int, np.argwhere(wrong)[0]))
    return f"{wrong.sum()} of {wrong.size} differ; at {at}, {result[at]} for {wanted[at]}"


def devices_to_test(names: Sequence[str] | None) -> dict[str, Device]:
    """The devices named, or all. On a Mac, all includes the launchers for PyTorch and MLX."""
    found = {str(each): each for each in (map(find_device, names) if names else tw.devices())}
    if "metal" in found:
        with contextlib.suppress(ImportError):
            if importlib.import_module("torch").backends.mps.is_available():
                found["metal (PyTorch)"] = mps_device()
        with contextlib.suppress(ImportError):
            if importlib.import_module("mlx.core").metal.is_available():
                found["metal (MLX)"] = mlx_device()
    return found
