"""Background subtraction with an adaptive mixture of Gaussians at each pixel (Zivkovic, 2004)."""

import functools
import math
from collections.abc import Generator
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import checked_number

# A pixel's model is a row for each component, heaviest first: weight, variance, then the mean.
_WEIGHT, _VARIANCE, _MEAN = 0, 1, 2
_TINY = float(np.finfo(np.float32).eps)
_MOST_COMPONENTS = 255


def _channels(pixel: Any) -> list[Any]:
    return [tw.cast(each, np.float32) for each in (pixel if "C" in pixel.layout else [pixel])]


def _mean(component: Any) -> list[Any]:
    return [component[index] for index in range(_MEAN, len(component))]


def _promote(model: Any, start: Any, weight: Any) -> None:
    """Moves component `start` ahead of those that weigh no more."""
    for k in range(start, 0, -1):
        if weight < model[k - 1, _WEIGHT]:
            break
        for field in range(model.shape[1]):
            lighter = model[k - 1, field]
            model[k - 1, field], model[k, field] = model[k, field], lighter


def _is_shadow(
    colour: list[Any], model: Any, count: Any, near: Any, ratio: Any, darkest: Any
) -> Any:
    """Whether a pixel is a darker version of some component of the background."""
    is_shadow, seen = False, 0.0
    for k in range(count):
        mean = _mean(model[k])
        along, length = tw.dot(colour, mean), tw.dot(mean, mean)
        if length == 0:
            break
        if darkest * length <= along <= length:
            shade, variance = along / length, model[k, _VARIANCE]
            off = [shade * m - x for m, x in zip(mean, colour, strict=True)]
            is_shadow = tw.dot(off, off) < near * variance * shade * shade
        seen += model[k, _WEIGHT]
        if is_shadow or seen > ratio:
            break
    return is_shadow


@tw.stencil
def _mog2(
    frame: Any,
    model: tw.State,
    live: tw.State,
    rate: float,
    restart: int,
    var_threshold: float,
    var_threshold_gen: float,
    background_ratio: float,
    complexity_reduction: float,
    var_init: float,
    var_min: float,
    var_max: float,
    shadow_threshold: float,
    shadow_value: tw.Const,
) -> Any:
    colour, before = _channels(frame[0, 0]), live[0]
    if frame.dtype.kind == "f" and not tw.isfinite(sum(colour)):
        if restart:
            live[0] = 0
        return tw.cast(255, np.uint8)  # and it does not spoil the model
    count = 0 if restart else before
    decay, total = rate * complexity_reduction, 0.0
    is_background = matched = False
    for k in range(len(model)):
        if k >= count:
            break
        weight, moves = (1 - rate) * model[k, _WEIGHT] - decay, False
        if not matched:
            variance, mean = model[k, _VARIANCE], _mean(model[k])
            off = [x - m for x, m in zip(colour, mean, strict=True)]
            distance = tw.dot(off, off)
            is_background |= (total < background_ratio) & (distance < var_threshold * variance)
            matched = moves = distance < var_threshold_gen * variance
            if matched:
                weight += rate
                step = rate / weight
                variance = tw.clip(variance + step * (distance - variance), var_min, var_max)
                model[k] = weight, variance, *(m + step * d for m, d in zip(mean, off, strict=True))
        faded = weight < decay
        model[k, _WEIGHT] = kept = 0.0 if faded else weight
        count, total = max(count - faded, 0), total + kept
        if moves:
            _promote(model, k, weight)

    scale = 1 / total if abs(total) > _TINY else 0.0
    is_new = not matched and rate > 0
    for k in range(count):
        weight = model[k, _WEIGHT] * scale
        model[k, _WEIGHT] = weight * (1 - rate) if is_new else weight
    if is_new:
        count = min(count + 1, len(model))
        for k in range(count):
            if k == count - 1:  # rather than model[count - 1], so that all lanes share an index
                model[k] = 1.0 if k == 0 else rate, var_init, *colour
                _promote(model, k, rate)
    if count != before:
        live[0] = count

    mask = 0
    if not is_background:
        shades = var_threshold, background_ratio, shadow_threshold
        is_shadow = shadow_value is not None and _is_shadow(colour, model, count, *shades)
        mask = shadow_value if is_shadow else 255
    return tw.cast(mask, np.uint8)


@tw.stencil
def _background(frame: Any, model: tw.State, live: tw.State, background_ratio: float) -> Any:
    blend, total = [0.0] * (model.shape[1] - _MEAN), 0.0
    for k in range(live[0]):
        weight = model[k, _WEIGHT]
        blend = [b + weight * m for b, m in zip(blend, _mean(model[k]), strict=True)]
        total += weight
        if total > background_ratio:
            break
    scale = 1 / total if abs(total) > _TINY else 0.0
    mean = [each * scale for each in blend]
    return tw.cast(mean if "C" in frame[0, 0].layout else mean[0], frame.dtype)


class MOG2:
    """Finds what moves in a video from a still camera, as OpenCV's `BackgroundSubtractorMOG2` does.

    The model stays on `device`, or else on that of the first frame. Distances and variances are in
    the frames' own units, and the defaults suit 0 to 255.

    >>> subtractor, scene = MOG2(), np.full((1, 3), 100, np.uint8)
    >>> for _ in range(30):
    ...     _ = subtractor.apply(scene)
    >>> subtractor.apply(np.array([[101, 70, 200]], np.uint8))
    array([[  0, 127, 255]], dtype=uint8)
    >>> subtractor.background()
    array([[100, 100, 100]], dtype=uint8)
    """

    def __init__(
        self,
        history: int = 500,
        var_threshold: float = 16,
        detect_shadows: bool = True,
        device: Any = None,
        *,
        components: int = 5,
        background_ratio: float = 0.9,
        var_threshold_gen: float = 9,
        var_init: float = 15,
        var_min: float = 4,
        var_max: float = 75,
        complexity_reduction: float = 0.05,
        shadow_value: int = 127,
        shadow_threshold: float = 0.5,
        layout: str | None = None,
    ) -> None:
        self._history = checked_number("history", history, 1, whole=True)
        self._components = checked_number("components", components, 1, _MOST_COMPONENTS, whole=True)
        shadow_value = checked_number("shadow_value", shadow_value, 0, 255, whole=True)
        self._settings = {
            "var_threshold": checked_number("var_threshold", var_threshold),
            "var_threshold_gen": checked_number("var_threshold_gen", var_threshold_gen),
            "background_ratio": checked_number("background_ratio", background_ratio, 0, 1),
            "complexity_reduction": checked_number(
                "complexity_reduction", complexity_reduction, 0, 1
            ),
            "var_init": checked_number("var_init", var_init),
            "var_min": checked_number("var_min", var_min),
            "var_max": checked_number("var_max", var_max, var_min),
            "shadow_threshold": checked_number("shadow_threshold", shadow_threshold, 0, 1),
            "shadow_value": shadow_value if detect_shadows else None,
        }
        self._device, self._layout = device, layout
        self._states: tuple[tw.Array, ...] = ()
        self._last: Any = None
        """The latest frame, for its size, type and kind."""
        self._frames = 0

    @tw.method
    def apply(self, frame: Any, learning_rate: float | None = None) -> Generator[Any, Any, Any]:
        """Learns from `frame`, and gives its uint8 mask: 0 background, 127 shadow, 255 foreground.

        A `learning_rate` of 0 learns nothing and 1 starts afresh. By default, or if negative, it
        falls from 1/2 to `1 / history`.
        """
        frame = frame if hasattr(frame, "dtype") else np.asarray(frame)
        rate = (
            -1
            if learning_rate is None
            else checked_number("learning_rate", learning_rate, -math.inf, 1)
        )
        states = self._states_for(frame)
        number = 1 if rate == 1 else self._frames + 1
        if rate < 0 or number == 1:
            rate = 1 / min(2 * number, self._history)
        args = frame, *states, rate, int(number == 1)
        mask = yield functools.partial(_mog2, *args, **self._settings, layout=self._layout)
        self._states, self._last, self._frames = states, frame, number
        return mask

    @tw.method
    def background(self) -> Generator[Any, Any, Any]:
        """The scene without what moves, as an image like the frames."""
        if not self._frames:
            raise tw.ArgumentError("there is no background before the first frame")
        ratio = self._settings["background_ratio"]
        args = self._last, *self._states, ratio
        return (yield functools.partial(_background, *args, layout=self._layout))

    def _states_for(self, frame: Any) -> tuple[tw.Array, ...]:
        if self._frames:
            is_same = frame.shape == self._last.shape and frame.dtype is self._last.dtype
            if not is_same and (kind := _described(frame)) != _described(self._last):
                raise tw.ArgumentError(
                    f"this frame is {kind}, but the model is of {_described(self._last)} frames; "
                    "make a new MOG2 for another video"
                )
            return self._states
        where = {"layout": self._layout, "device": self._device}
        live = tw.state(frame, 1, np.uint8, **where)
        channels = math.prod(frame.shape) // live.size if live.size else 0
        if not channels:
            raise tw.ArgumentError(f"the frame is empty: its shape is {tuple(frame.shape)}")
        return tw.state(frame, (self._components, _MEAN + channels), np.float32, **where), live


def _described(frame: Any) -> str:
    """A frame's shape and type, spelt alike for all array libraries."""
    return f"{' x '.join(map(str, frame.shape))} {str(frame.dtype).rpartition('.')[2]}"
