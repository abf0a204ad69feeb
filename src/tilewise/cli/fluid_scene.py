"""What `tilewise fluid` shows: jets of glowing ink that circle a tank and run into each other."""

import colorsys
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import tilewise as tw

# Lengths are in the tank's shorter side and times in seconds, so that every size looks alike.
_STEPS_A_SECOND = 50
_JETS = 5
_NOZZLE = 0.045
_PUSH = 34.0
_INK = 85.0
_HEAD_START = 1.0
FADE = 0.6


@tw.stencil
def _curl(velocity: Any) -> Any:
    return (velocity[0, 1][0] - velocity[0, -1][0] - velocity[1, 0][1] + velocity[-1, 0][1]) / 2


@tw.stencil
def _around_eddies(curl: Any, strength: float, most: float) -> Any:
    down, across = abs(curl[1, 0]) - abs(curl[-1, 0]), abs(curl[0, 1]) - abs(curl[0, -1])
    push = tw.clip(strength * curl[0, 0], -most, most) / (tw.hypot(down, across) + 1e-5)
    return [-across * push, down * push]


@tw.fuse
def _swirl(velocity: Any, strength: float, most: float) -> Any:
    """Vorticity confinement: a force that gives eddies back the spin that the grid takes."""
    return _around_eddies(_curl(velocity), strength, most)


@tw.stencil(dtype=np.uint8)
def _picture(dye: Any, relief: float) -> Any:
    def glow(dy: int, dx: int) -> Any:
        return 1 - tw.exp(-dye[dy, dx])

    slope = relief * (glow(1, 1) - glow(-1, -1)).sum()
    light = 1 + 0.45 * slope / (1 + abs(slope))
    return 255 * ((glow(0, 0) * light) ** 0.8 + [0.012, 0.016, 0.04])


def steps_in(seconds: float) -> float:
    return (seconds + _HEAD_START) * _STEPS_A_SECOND


def frames(fluid: tw.Fluid, rate: int, swirl: float, seed: int, mode: str) -> Iterator[Any]:
    """Yields RGB pictures on the host, `rate` to a second, without end."""
    side, steps = min(fluid.shape), math.ceil(_STEPS_A_SECOND / rate)
    dt, phases = 1 / (rate * steps), np.random.default_rng(seed).random((_JETS, 2)).tolist()
    for step in itertools.count(1):
        for jet, (sway, hue) in enumerate(phases):
            _squirt(fluid, step * dt, dt, jet / _JETS + phases[0][0], sway, hue)
        fluid.step(dt, _swirl(fluid.velocity, swirl * side / 25, swirl * side * 3, mode=mode))
        if step % steps == 0 and step * dt > _HEAD_START:
            yield np.asarray(_picture(fluid.dye, side / 100, mode=mode))


def _squirt(
    fluid: tw.Fluid, time: float, dt: float, position: float, sway: float, hue: float
) -> None:
    (height, width), side = fluid.shape, min(fluid.shape)
    angle = math.tau * (position + time / 24)
    aim = angle + math.pi + 0.75 * math.sin(math.tau * (sway + time * (0.2 + 0.2 * sway)))
    centre = height * (0.5 + 0.38 * math.sin(angle)), width * (0.5 + 0.4 * math.cos(angle))
    push = [dt * _PUSH * side * each(aim) for each in (math.sin, math.cos)]
    colour = colorsys.hsv_to_rgb((position + hue / 10 + time / 30) % 1, 0.93, dt * _INK)
    fluid.splat(centre, max(_NOZZLE * side, 1.5), push, colour)
