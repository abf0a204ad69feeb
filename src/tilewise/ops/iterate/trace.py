"""Tracing `tw.iterate`: the step runs once, on arrays that stand for the state."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tilewise.dtypes import I32, DType
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir.expr import node
from tilewise.ir.graph import Image
from tilewise.ir.operations import MOST_ITERATIONS, Iteration, new_counter
from tilewise.language import intrinsics
from tilewise.language.core.arithmetic import Scalar
from tilewise.language.core.axes import axes_like, like_of, size_of
from tilewise.language.core.context import ITERATION, current
from tilewise.language.core.images import channels_of, dropped_together, image_of, record, value_of
from tilewise.language.core.values import Value, result_type, stating, unified, values_in
from tilewise.language.definition import Definition
from tilewise.ops.iterate.until_trace import check_until, trace_until


def iteration() -> Any:
    """In a step of `tw.iterate`, how many steps came before it: a run-time integer.

    >>> import numpy as np, tilewise as tw
    >>> tw.iterate(lambda x: x * 10 + tw.iteration(), 4, np.array([0, 7]))
    array([  123, 70123])
    """
    counter = current().iteration
    if counter is None:
        raise LanguageError("tw.iteration() has a meaning only in a step of tw.iterate")
    current().memo[counter] = True  # this loop's steps may differ from one another
    return Value(Scalar(node("uniform", I32, attr=counter)), frozenset([ITERATION]))


def trace_iteration(
    step: Definition,
    n: Any,
    arguments: Mapping[str, Any],
    images: int,
    dtypes: tuple[DType | None, ...] | DType | None,
    until: Any,
    several: bool,
) -> tuple[Any, ...]:
    """Records the loop. The first `images` arguments are the state; `dtypes` is the step's.

    A function `until` is given tuples if the state is `several`.
    """
    trace = current()
    if trace.stencil_depth:
        raise LanguageError(
            "tw.iterate works on whole images, and cannot be called inside a stencil; call it in a "
            "@tw.fuse function, and pass its result to the stencil"
        )
    check_until(until)
    if n is None and until is None:
        raise ArgumentError(
            'n is None, so tw.iterate needs until= to end it; until="unchanged" is one way'
        )
    count = size_of("n", MOST_ITERATIONS if n is None else n)
    counter, inputs = new_counter(), dict(arguments)
    initial, state, fixed = [], [], []
    for index, (name, value) in enumerate(arguments.items()):
        is_image = step.role(name) == "any" and _is_image(value)
        if index < images and not is_image:
            raise ArgumentTypeError(f"the state is an image or a tuple of them, not {value!r}")
        if index < images:
            dtype, first = result_type(value), image_of(name, value)
            if first.values or first.dtype is not dtype:
                first = image_of(name, intrinsics.cast(value, dtype))
            initial.append(first)
            label = name.replace(" ", "_")
            state.append(Image(label, dtype, first.channels, (), like_of(value), first.dropped))
            inputs[name] = value_of(state[-1])
        elif is_image and (image := image_of(name, value)).values:  # computed once, beforehand
            fixed.append(image)
            inputs[name] = stating(value_of(image), result_type(value))
    earlier = len(trace.operations)
    with trace.having(iteration=counter):
        returned = step.apply(inputs, dtypes=dtypes)
    if any(each.has_effects for each in trace.operations[earlier:]):
        raise LanguageError(
            f"{step.name} updates a tw.State, which happens once in a call and not at every step; "
            "carry those values in tw.iterate's own state, which may be a tuple of images"
        )
    results = returned if isinstance(returned, tuple) else (returned,)
    if len(results) != images:
        raise LanguageError(
            f"the state has {images} image(s), but {step.name} returns {len(results)}"
        )
    updates = [_update(step.name, *pair) for pair in zip(state, results, strict=True)]
    ending = None
    if until is not None:
        ending = trace_until(until, state, updates, several, counter, has_cap=n is not None)
    operation = Iteration(
        (*initial, *fixed, *updates, *(ending.tests if ending else ())),
        step.name,
        count,
        counter,
        tuple(initial),
        tuple(state),
        tuple(updates),
        tuple(fixed),
        tuple(trace.operations[earlier:]),
        ending,
    )
    record(operation)
    for each in state:  # each keeps its own order, whatever the other operands have
        operation.results.append(dataclasses.replace(each, like=frozenset(), producer=operation))
    return tuple(map(value_of, operation.results))


def _is_image(value: Any) -> bool:
    return not isinstance(value, tuple) and any(each.varies for each in values_in(value))


def _update(step: str, state: Image, result: Any) -> Image:
    channels, like = channels_of(result), like_of(result) or state.like
    same_axes = axes_like(like, bool(channels)) == axes_like(state.like, bool(channels))
    if channels != state.channels or not same_axes:
        raise LanguageError(
            f"{step} must give {state.name} back with the same axes and channels, since its "
            "result is the next step's state"
        )
    values = tuple(each.expr for each in unified(intrinsics.cast(result, state.dtype)))
    return Image(f"next_{state.name}", state.dtype, channels, values, like, dropped_together(like))
