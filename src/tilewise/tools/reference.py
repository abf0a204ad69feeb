"""The library's operations in plain NumPy and float64. They share no code with the compiler."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_NUMPY_MODES: dict[str, Any] = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
}


def layout_of(img: Any, layout: str | None = None) -> str:
    return layout or {1: "W", 2: "HW", 3: "HWC", 4: "NHWC"}[np.ndim(img)]


def spatial_axes(img: Any, layout: str | None = None) -> list[int]:
    return [axis for axis, letter in enumerate(layout_of(img, layout)) if letter in "DHW"]


def pad(img: Any, widths: Any, mode: str = "reflect", cval: float = 0) -> Any:
    if mode == "constant":
        return np.pad(img, widths, constant_values=cval)
    # By index, since numpy.pad reflects wrongly when the two sides differ and exceed the axis.
    for axis, (before, after) in enumerate(widths):
        most = max(before, after)
        index = np.pad(np.arange(img.shape[axis]), most, _NUMPY_MODES[mode])
        img = np.take(img, index[most - before : len(index) - most + after], axis)
    return img


def windows(
    img: Any,
    size: Sequence[int],
    origin: Any = 0,
    mode: str = "reflect",
    cval: float = 0,
    layout: str | None = None,
) -> Iterator[tuple[tuple[int, ...], Any]]:
    """For each position in a window of `size`, the image shifted by it."""
    img = np.asarray(img, np.float64)
    axes = spatial_axes(img, layout)
    widths = [(0, 0)] * img.ndim
    for axis, length, shift in zip(axes, size, np.broadcast_to(origin, len(axes)), strict=True):
        widths[axis] = length // 2 + shift, length - 1 - length // 2 - shift
    padded = pad(img, widths, mode, cval) if img.size else img
    for position in itertools.product(*map(range, size)):
        index = [slice(None)] * img.ndim
        for axis, start in zip(axes, position, strict=True):
            index[axis] = slice(start, start + img.shape[axis])
        yield position, padded[tuple(index)] if img.size else img


def neighbours(img: Any, mode: str) -> dict[tuple[int, ...], Any]:
    """For each offset of at most one pixel, the image read there."""
    return {(y - 1, x - 1): each for (y, x), each in windows(img, (3, 3), mode=mode)}


def correlate(img: Any, weights: Any, origin: Any = 0, **options: Any) -> Any:
    weights = np.asarray(weights, np.float64)
    shifted = windows(img, weights.shape, origin, **options)
    return sum(weights[position] * each for position, each in shifted)


def convolve(img: Any, weights: Any, **options: Any) -> Any:
    origin = [length % 2 - 1 for length in np.shape(weights)]
    return correlate(img, np.flip(weights), origin, **options)


def along(img: Any, taps: Any, axis: int, **options: Any) -> Any:
    shape = [1] * len(spatial_axes(img, options.get("layout")))
    shape[axis] = -1
    return correlate(img, np.reshape(taps, shape), **options)


def separable(img: Any, column: Any, row: Any, **options: Any) -> Any:
    return along(along(img, column, 0, **options), row, 1, **options)


def gaussian(img: Any, sigma: Any, **options: Any) -> Any:
    rank = len(spatial_axes(img, options.get("layout")))
    img = np.asarray(img, np.float64)
    for axis, each in enumerate(np.broadcast_to(sigma, rank)):
        if radius := int(4 * each + 0.5):
            taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / each) ** 2)
            img = along(img, taps / taps.sum(), axis, **options)
    return img


def unsharp(img: Any, sigma: float, **options: Any) -> Any:
    return 2.0 * img - gaussian(img, sigma, **options)


def over_squares(statistic: Any, img: Any, size: int, mode: str) -> Any:
    """`statistic` of each pixel's square window. It takes an `axis`, as `np.median` does."""
    widths = [(size // 2, size // 2)] * 2 + [(0, 0)] * (img.ndim - 2)
    padded = pad(img.astype(np.float64), widths, mode)
    squares = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (0, 1))
    return np.array([statistic(row, axis=(-2, -1)) for row in squares])


def bilateral(img: Any, radius: int, sigma_color: float, sigma_space: float, **options: Any) -> Any:
    total, weights, channels = 0.0, 0.0, tuple(range(2, img.ndim))
    for (y, x), value in windows(img, (2 * radius + 1,) * 2, **options):
        if (distance := np.hypot(y - radius, x - radius)) <= radius:
            difference = np.abs(value - img).sum(channels, keepdims=True)
            weight = np.exp(
                -0.5 * ((difference / sigma_color) ** 2 + (distance / sigma_space) ** 2)
            )
            total, weights = total + weight * value, weights + weight
    return total / weights


def sobel(img: Any, axis: int | None = None, **options: Any) -> Any:
    axes = range(len(spatial_axes(img, options.get("layout"))))
    if axis is None:
        return np.sqrt(sum(sobel(img, each, **options) ** 2 for each in axes))
    img = along(img, [-1, 0, 1], axis, **options)
    for each in set(axes) - {axis}:
        img = along(img, [1, 2, 1], each, **options)
    return img


def laplace(img: Any, **options: Any) -> Any:
    return correlate(img, [[0, 1, 0], [1, -4, 1], [0, 1, 0]], **options)


def harris(img: Any, k: float = 0.04, size: int = 3, **options: Any) -> Any:
    gy, gx = sobel(img, 0, **options), sobel(img, 1, **options)
    ones = np.ones((size, size))
    xx, xy, yy = (correlate(each, ones, **options) for each in (gx * gx, gx * gy, gy * gy))
    return xx * yy - xy * xy - k * (xx + yy) ** 2


def bilinear(img: Any, y: Any, x: Any) -> Any:
    """The image between its pixels, which repeat beyond its edges."""
    total = 0.0
    for row, column in itertools.product(
        (np.floor(y), np.floor(y) + 1), (np.floor(x), np.floor(x) + 1)
    ):
        weight = (1 - abs(y - row)) * (1 - abs(x - column))
        value = img[row.astype(int) % img.shape[0], column.astype(int) % img.shape[1]]
        total = total + value * np.expand_dims(weight, tuple(range(2, img.ndim)))
    return total


def tetrahedral(table: Any, colour: Any) -> Any:
    """One colour through a 3-D table."""
    position = colour.clip(0, 1) * (len(table) - 1)
    corner = np.minimum(position.astype(int), len(table) - 2)
    fractions, result = position - corner, table[tuple(corner[::-1])].astype(float)
    for axis in np.argsort(-fractions):
        before = table[tuple(corner[::-1])]
        corner[axis] += 1
        result += fractions[axis] * (table[tuple(corner[::-1])] - before)
    return result


def grade(img: Any, cube: Any) -> Any:
    """Grades 8-bit RGB through curves and a table whose domains are 0 to 1."""
    knots = np.linspace(0, 255, len(cube.curves))
    curved = np.stack([np.interp(img[..., c], knots, cube.curves[:, c]) for c in range(3)], -1)
    return 255 * np.apply_along_axis(lambda colour: tetrahedral(cube.table, colour), -1, curved)


def cheapest_paths(costs: Any) -> Any:
    """The least cost to each pixel from the top row, moving at most one column a row."""
    totals = costs.astype(np.float64)
    for above, row in itertools.pairwise(totals):
        padded = np.pad(above, 1, "edge")
        row += np.minimum(np.minimum(padded[:-2], padded[2:]), above)
    return totals


def carve(img: Any, width: int) -> Any:
    """Narrows a grey image by backward energy. Of equal seams, the leftmost goes."""
    while img.shape[1] > width:
        totals, kept = cheapest_paths(abs(sobel(img, 0)) + abs(sobel(img, 1))), []
        start, stop = 0, img.shape[1]
        for row, total in zip(img[::-1], totals[::-1], strict=True):
            column = start + int(total[start:stop].argmin())
            kept.append(np.delete(row, column))
            start, stop = max(column - 1, 0), column + 2
        img = np.array(kept[::-1])
    return img


def mog2(pixels: Any, history: int) -> list[int]:
    """The masks of one pixel through a short video, with the other settings at their defaults."""
    masks, model = [], list[list[Any]]()  # each component's weight, variance and mean
    for number, pixel in enumerate(pixels.astype(np.float64), 1):
        rate, heavier, match, is_background = 1 / min(2 * number, history), 0.0, None, False
        for component in model:
            component[0] = weight = (1 - rate) * component[0] - 0.05 * rate
            _, variance, mean = component
            if match is None:
                distance = np.square(pixel - mean).sum()
                is_background |= heavier < 0.9 and distance < 16 * variance
                if distance < 9 * variance:
                    match, step = component, rate / (weight + rate)
                    variance = np.clip(variance + step * (distance - variance), 4, 75)
                    component[:] = weight + rate, variance, mean + step * (pixel - mean)
            heavier += component[0]
        for component in model:
            component[0] *= (1 if match else 1 - rate) / heavier
        if match is None:
            model = [[rate if model else 1.0, 15.0, pixel], *model[:4]]
        model.sort(key=lambda component: -component[0])
        masks.append(0 if is_background else 127 if _is_shadow(pixel, model) else 255)
    return masks


def _is_shadow(pixel: Any, model: list[list[Any]]) -> bool:
    heavier = 0.0
    for weight, variance, mean in model:
        if heavier > 0.9 or not mean.any():
            break
        shade = pixel @ mean / (mean @ mean)
        if 0.5 <= shade <= 1 and np.square(shade * mean - pixel).sum() < 16 * variance * shade**2:
            return True
        heavier += weight
    return False


def _walled(field: Any, periodic: bool, sign: int = 1) -> Any:
    """`field` with a ring of ghost cells. Behind a wall lies `sign` times the cell before it."""
    field = np.pad(field, [(1, 1), (1, 1), (0, 0)][: field.ndim], "wrap" if periodic else "edge")
    if not periodic:
        field[[0, -1]] *= sign
        field[:, [0, -1]] *= sign
    return field


def _around(field: Any) -> Any:
    return field[1:-1, :-2] + field[1:-1, 2:] + field[:-2, 1:-1] + field[2:, 1:-1]


def _slopes(field: Any) -> tuple[Any, Any]:
    return (field[2:, 1:-1] - field[:-2, 1:-1]) / 2, (field[1:-1, 2:] - field[1:-1, :-2]) / 2


def divergence(velocity: Any, periodic: bool) -> Any:
    down, across = _slopes(_walled(np.asarray(velocity, float), periodic, -1))
    return down[..., 0] + across[..., 1]


def fluid_step(
    velocity: Any,
    dye: Any,
    dt: float,
    periodic: bool,
    viscosity: float = 0.0,
    force: Any = 0.0,
    sweeps: int = 40,
) -> tuple[Any, Any]:
    size = np.array(velocity.shape[:2])[:, None, None]
    upstream = np.indices(velocity.shape[:2]) - dt * np.moveaxis(velocity.astype(float), -1, 0)
    upstream = upstream % size if periodic else np.clip(upstream, -0.5, size - 0.5)

    def advected(field: Any, sign: int) -> Any:
        return bilinear(_walled(field.astype(float), periodic, sign), *(upstream + 1))

    velocity = start = advected(velocity, -1)
    spread = viscosity * dt
    for _ in range(sweeps):
        velocity = (start + spread * _around(_walled(velocity, periodic, -1))) / (1 + 4 * spread)
    velocity = velocity + dt * force
    source = divergence(velocity, periodic)
    pressure = np.zeros_like(source)
    for _ in range(sweeps):
        pressure = (_around(_walled(pressure, periodic)) - source) / 4
    return velocity - np.stack(_slopes(_walled(pressure, periodic)), -1), advected(dye, 1)
