"""The weights of a Gaussian and its derivatives: on the host, or on the device for each sample."""

import math
import operator
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import (
    check_numbers,
    check_radius,
    is_image,
    one_for_each_axis,
    per_axis,
    spatial_axes,
    whole_per_axis,
)

_LEAST_SIGMA = 1e-15
"""Up to this sigma an axis is left as it is, whatever the order, as in SciPy."""


def _derivative(weight: Any, offset: Any, sigma: Any, order: int) -> Any:
    """The weight at `offset` of a derivative, from the Gaussian's own, by Hermite's recurrence."""
    previous = 0.0
    for lower in range(order):
        previous, weight = weight, (offset * weight - lower * previous) / sigma / sigma
    return weight


def _bell(sigma: Any, truncate: float, radius: int | None, order: int, shift: int) -> Any:
    """The weights for one axis, or None for none. Only a derivative's are normalized."""
    check_numbers("sigma", [sigma], sigma)
    sigma = float(sigma)
    if sigma < 0 or truncate < 0:
        raise tw.ArgumentError(f"sigma and truncate cannot be negative; got {sigma} and {truncate}")
    if radius is None:
        check_radius(f"sigma {sigma}", truncate * sigma - 0.5)
        radius = int(truncate * sigma + 0.5)
    if sigma <= _LEAST_SIGMA:
        return np.eye(1, 2 * radius + 1, radius)[0] if shift else None
    if radius == 0 and order == 0:
        return None
    offsets = np.arange(-radius, radius + 1)
    bell = np.exp(-0.5 * (offsets / sigma) ** 2)
    return _derivative(bell / bell.sum(), offsets, sigma, order) if order else bell


def _radii(img: Any, radius: Any) -> list[int | None]:
    radii = one_for_each_axis("radius", radius, img)
    whole = whole_per_axis("radius", [0 if each is None else each for each in radii], img, least=0)
    check_radius("radius", max(whole))
    return [None if given is None else each for given, each in zip(radii, whole, strict=True)]


def bells_of(
    img: Any, sigma: Any, truncate: Any, radius: Any, orders: list[int], origin: Any
) -> list[Any]:
    """The weights for each axis, where the whole batch has the same."""
    if getattr(sigma, "ndim", 0) == 1 and "N" in img.layout and len(sigma) != len(orders):
        raise tw.ArgumentError(
            f"sigma has {len(sigma)} entries, and layout {img.layout} has {len(orders)} spatial "
            "axes; an array has one sigma for each sample only if radius= is given too"
        )
    axes = zip(
        one_for_each_axis("sigma", sigma, img),
        map(float, per_axis("truncate", truncate, img)),
        _radii(img, radius),
        orders,
        whole_per_axis("origin", origin, img),
        strict=True,
    )
    return [tw.precompute(_bell, *each, name="weights") for each in axes]


def is_per_sample(img: Any, sigma: Any, radius: Any) -> bool:
    """Whether `sigma` has an entry for each sample, and not one for each spatial axis."""
    if is_image(sigma):
        return True
    return radius is not None and getattr(sigma, "ndim", 0) > 0 and "N" in img.layout


def _summable_share(distance: Any, sigma: Any, radius: int) -> Any:
    """The normalized weight at `distance` from the centre.

    It is the difference of two tails' sums, each rounded to the floats' spacing just under 1. So
    the weights add up to 1 without any rounding, and a blur of 0 to 1 stays within 1.
    """
    side, from_here, beyond = 0.0, 0.0, 0.0
    for step in range(radius):
        side = side + tw.exp(-0.5 * ((radius - step) / sigma) ** 2)
        from_here = side if radius - step >= distance else from_here
        beyond = side if radius - step > distance else beyond
    unit = 2.0 ** (np.finfo(tw.float_type()).nmant + 1)
    inner, outer = (tw.rint(each / (1 + 2 * side) * unit) / unit for each in (from_here, beyond))
    return 1 - 2 * outer if distance == 0 else inner - outer


def _plain_share(offset: Any, sigma: Any, radius: int) -> Any:
    total = sum(tw.exp(-0.5 * (each / sigma) ** 2) for each in range(-radius, radius + 1))
    return tw.exp(-0.5 * (offset / sigma) ** 2) / total


@tw.stencil
def _sample_weights(img: Any, sigmas: float | tw.Table, radius: tw.Const, order: tw.Const) -> Any:
    entries: Any = sigmas
    offset, sigma = tw.position()[-1] - radius, entries[tw.position("N")] * 1.0
    if order:
        weight = _derivative(_plain_share(offset, sigma, radius), offset, sigma, order)
    else:
        weight = _summable_share(abs(offset), sigma, radius)
    return tw.where(sigma <= _LEAST_SIGMA, (offset == 0) * 1.0, weight)


def _one_for_each_sample(img: Any, sigma: Any) -> Any:
    if is_image(sigma):
        others = [axis for axis, letter in enumerate(sigma.layout) if letter != "N"]
        if not all(tw.decide(np.size(sigma, axis) == 1) for axis in others):
            raise tw.ArgumentError(
                "sigma takes one number for each sample, not for each pixel or channel; reduce "
                f"this image of layout {sigma.layout} over all its axes but N"
            )
        return np.squeeze(sigma, tuple(others)) if others else sigma
    count = math.prod(np.size(img, at) for at, letter in enumerate(img.layout) if letter == "N")
    if sigma.ndim != 1 or not tw.decide(count == sigma.shape[0]):
        raise tw.ArgumentError(
            f"with radius=, an array of sigmas has one for each of the batch's "
            f"{operator.index(count)} samples, not the shape {sigma.shape}; "
            "one for each spatial axis goes in a tuple"
        )
    return sigma


def sample_bells(
    img: Any, sigma: Any, radius: Any, orders: list[int]
) -> tuple[list[Any], list[int]]:
    """For each axis, None or a stage with a row of weights for each sample; and their lengths."""
    radii = [each for each in _radii(img, radius) if each is not None]
    if len(radii) != len(orders):
        raise tw.ArgumentError(
            "a sigma that is computed on the device, or one for each sample, cannot set the "
            "window's size; give radius= for every axis"
        )
    sigma = _one_for_each_sample(img, sigma)
    sizes, row = [2 * each + 1 for each in radii], [1] * (len(spatial_axes(img)) - 1)
    bells = [
        _sample_weights(img, sigma, size // 2, order, shape=(*row, size))
        if size > 1 or order
        else None
        for size, order in zip(sizes, orders, strict=True)
    ]
    return bells, sizes
