"""An incompressible fluid on a grid, by Stam's stable fluids (1999).

Lengths are in cells, and a velocity is (y, x). The border is `wrap` for a periodic domain, and
otherwise `nearest`: past a wall, pressure and dye are those of the cell beside it.
"""

import functools
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import checked_number

_LARGEST = 1e18
"""The largest number that may be passed in, so that the product of two is still a float32."""
_NEGLIGIBLE = 1e-30


def _wall_factor(place: Any, size: Any) -> Any:
    """The velocity's no-slip factor: 1 inside, and down to 0 at a wall half a cell out."""
    beyond = -place if place < 0 else place - (size - 1) if place > size - 1 else 0
    return 1 - 2 * beyond


def _beside(velocity: Any, axis: int, step: int) -> Any:
    """A neighbour's speed along `axis`. Behind a wall it is the opposite of this cell's."""
    speed = velocity[(step, 0) if axis == 0 else (0, step)][axis]
    if tw.border()[0] == "wrap":
        return speed
    return -speed if tw.position()[axis] == (0 if step < 0 else velocity.shape[axis] - 1) else speed


@tw.stencil
def _advect(velocity: Any, dye: Any, dt: float) -> Any:
    """Semi-Lagrangian advection. Each cell blends old values upstream, so nothing can blow up."""
    (y, x), (height, width) = tw.position(), velocity.shape
    speed = velocity[0, 0]
    upstream_y = _within(y - dt * speed[0], height)
    upstream_x = _within(x - dt * speed[1], width)
    if tw.border()[0] == "wrap":
        return velocity.sample(upstream_y, upstream_x), dye.sample(upstream_y, upstream_x)
    no_slip = _wall_factor(upstream_y, height) * _wall_factor(upstream_x, width)
    return velocity.sample(upstream_y, upstream_x) * no_slip, dye.sample(upstream_y, upstream_x)


def _within(place: Any, size: Any) -> Any:
    return place if tw.border()[0] == "wrap" else tw.clip(place, -0.5, size - 0.5)


@tw.stencil
def _diffuse(diffused: Any, advected: Any, kept: float) -> Any:
    """A Jacobi sweep towards the velocity that, diffused backwards, would be the advected one."""
    around = diffused[0, -1] + diffused[0, 1] + diffused[-1, 0] + diffused[1, 0]
    if tw.border()[0] != "wrap":  # each wall gave a copy of this cell, and not its opposite
        ends = zip(tw.position(), diffused.shape, strict=True)
        walls = sum(-2.0 * (at == 0) - 2.0 * (at == size - 1) for at, size in ends)
        around += walls * diffused[0, 0]
    share = (1 - kept) / 4
    return around * share + advected[0, 0] * kept


@tw.stencil
def _divergence(velocity: Any) -> Any:
    down = _beside(velocity, 0, 1) - _beside(velocity, 0, -1)
    across = _beside(velocity, 1, 1) - _beside(velocity, 1, -1)
    return (down + across) / 2


@tw.stencil
def _solve_pressure(pressure: Any, divergence: Any) -> Any:
    """A Jacobi sweep towards the pressure whose Laplacian is the divergence."""
    around = pressure[0, -1] + pressure[0, 1] + pressure[-1, 0] + pressure[1, 0]
    return around * 0.25 + divergence[0, 0]


@tw.stencil
def _gradient(pressure: Any) -> Any:
    down = pressure[1, 0] - pressure[-1, 0]
    across = pressure[0, 1] - pressure[0, -1]
    return [down / 2, across / 2]


@tw.fuse(layout="HWC")
def _fluid_step(
    velocity: Any,
    dye: Any,
    force: Any,
    dt: float,
    viscosity: float | None,
    fade: float,
    sweeps: tw.Const,
) -> Any:
    moved = _advect(velocity, dye, dt)
    advected = moved[0]
    velocity = advected
    if viscosity is not None:
        kept = 1 / (1 + 4 * viscosity * dt)
        velocity = tw.iterate(_diffuse, sweeps, advected, advected, kept)
    if force is not None:
        velocity = velocity + dt * force
    # Scaled as a sweep needs it, which makes it the first sweep too, from no pressure.
    divergence = _divergence(velocity) * -0.25
    pressure = tw.iterate(_solve_pressure, sweeps - 1, divergence, divergence)
    projected = velocity - _gradient(pressure)
    faded = moved[1] * tw.exp(-fade * dt)
    return _flushed(projected), _flushed(faded)


def _flushed(field: Any) -> Any:
    """Flushes tiny values to 0. They would end up subnormal, and slow a CPU many times over."""
    return tw.where(abs(field) < _NEGLIGIBLE, 0.0, field)


@tw.stencil(layout="HWC")
def _splat(field: Any, amounts: tw.Table, y: float, x: float, radius: float) -> Any:
    away = [here - centre for here, centre in zip(tw.position(), (y, x), strict=True)]
    if tw.border()[0] == "wrap":
        away = [
            each - size * tw.rint(each / size) for each, size in zip(away, field.shape, strict=True)
        ]
    weight = max(1 - tw.dot(away, away) / (radius * radius), 0) ** 2
    return field[0, 0] + weight * (amounts if len(amounts) > 1 else amounts[0])


@tw.fuse(layout="HWC", dtype=np.float32)
def _as_float32(field: Any) -> Any:
    return field


class Fluid:
    """A fluid of `shape` (height, width) cells that carries dye, between walls or `periodic`.

    `viscosity` is in cells² per unit of time, and dye falls by a factor e in `1 / fade` units.
    Each solve takes `iterations` Jacobi sweeps. The fields stay on `device`.

    >>> fluid = Fluid((32, 32))
    >>> fluid.splat((16, 8), 4, velocity=(0, 3), dye=(1, 0.5, 0))
    >>> for _ in range(6):
    ...     fluid.step(1.0)
    >>> int(fluid.dye[16, :, 0].argmax())
    13
    """

    def __init__(
        self,
        shape: Sequence[int],
        viscosity: float = 0.0,
        iterations: int = 40,
        device: Any = None,
        *,
        periodic: bool = False,
        fade: float = 0.0,
    ) -> None:
        self._shape = tuple(_numbers("shape", shape, 2, low=1, high=1 << 20, whole=True))
        self._viscosity = checked_number("viscosity", viscosity, high=_LARGEST) or None
        self._iterations = checked_number("iterations", iterations, 1, 1 << 30, whole=True)
        self._fade = checked_number("fade", fade, high=_LARGEST)
        self._mode = "wrap" if periodic else "nearest"
        if device == "auto":  # a simulation runs long enough to pay for starting a GPU
            device = next((each for each in tw.devices()[1:] if not each.is_software), None)
        self._device = device
        self.velocity = np.broadcast_to(np.float32(0), (*self._shape, 2))
        self.dye = np.broadcast_to(np.float32(0), (*self._shape, 3))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def velocity(self) -> Any:
        """float32 of shape (height, width, 2): NumPy on the CPU, and otherwise a `tw.Array`."""
        return self._velocity

    @velocity.setter
    def velocity(self, field: Any) -> None:
        self._velocity = self._field("velocity", field, 2)

    @property
    def dye(self) -> Any:
        """Like `velocity`, and RGB unless it is set to an image with other channels or none."""
        return self._dye

    @dye.setter
    def dye(self, field: Any) -> None:
        self._dye = self._field("dye", field)

    def splat(
        self, centre: Sequence[float], radius: float, velocity: Any = None, dye: Any = None
    ) -> None:
        """Adds a smooth bump that ends `radius` from `centre`, and peaks at the amounts given."""
        where = (
            *_numbers("centre", centre, 2),
            checked_number("radius", radius, 1 / _LARGEST, _LARGEST),
        )
        fields = {"velocity": (self._velocity, velocity), "dye": (self._dye, dye)}
        self._velocity, self._dye = (
            field
            if amounts is None
            else _splat(field, _amounts(name, amounts, field), *where, mode=self._mode)
            for name, (field, amounts) in fields.items()
        )

    @tw.method(keeps=("velocity", "dye"))
    def step(self, dt: float, force: Any = None) -> Generator[Any, Any, None]:
        """Advances by `dt`, however large. `force` is an acceleration, shaped like `velocity`."""
        force = None if force is None else self._field("force", force, 2)
        numbers = (
            checked_number("dt", dt, high=_LARGEST),
            self._viscosity,
            self._fade,
            self._iterations,
        )
        self._velocity, self._dye = yield functools.partial(
            _fluid_step, self._velocity, self._dye, force, *numbers, mode=self._mode
        )

    def _field(self, name: str, value: Any, *channels: int) -> Any:
        """Copies a field to the fluid's device, as float32."""
        value = tw.asarray(value)
        wanted = (*self._shape, *(channels or value.shape[2:3]))
        if value.shape != wanted or 0 in wanted:
            raise tw.ArgumentError(f"{name} must have shape {wanted}, not {value.shape}")
        field = tw.asarray(_as_float32(value), self._device or "cpu")
        return np.asarray(field) if str(field.device) == "cpu" else field


def _numbers(
    name: str,
    value: Any,
    count: int,
    low: float = -_LARGEST,
    high: float = _LARGEST,
    whole: bool = False,
) -> list[Any]:
    items = [*value] if np.iterable(value) else []
    if len(items) != count:
        raise tw.ArgumentError(f"{name} takes {count} numbers, not {value!r}")
    return [checked_number(name, each, low, high, whole) for each in items]


def _amounts(name: str, value: Any, field: Any) -> Any:
    """One amount for each of the field's channels. A single number of dye stands for all."""
    channels = field.shape[2] if field.ndim == 3 else 1
    value = [value] * channels if name == "dye" and np.isscalar(value) else value
    return np.array(_numbers(name, value, channels), np.float32)
