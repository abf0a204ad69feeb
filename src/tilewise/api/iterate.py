"""`tw.iterate`: for each step, a fused function that takes `n` and the step's own arguments."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

from tilewise.api.methods import Steps, method
from tilewise.call.function import Function
from tilewise.call.keywords import parse
from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.language.context import ACTIVE
from tilewise.ops.iterate.trace import trace_iteration
from tilewise.runtime.memo import remember

_MOST_STEPS = 256
_repeated: dict[Hashable, Function] = {}


@method
def iterate(
    step: Callable[..., Any], n: Any, state: Any, *fixed: Any, **options: Any
) -> Steps[Any]:
    """`state = step(state, *fixed)`, `n` times over, several steps to a launch.

    `step` is a stencil or a function of whole images. The state keeps its type, and is rounded
    to it after every step. A tuple of images is passed as so many arguments, and comes back as one.

    >>> import numpy as np, tilewise as tw
    >>> @tw.stencil(mode="wrap")
    ... def spread(heat, source):
    ...     return (heat[-1] + heat[1]) / 2 + source[0]
    >>> tw.iterate(spread, 3, np.zeros(5), np.array([0, 0, 4.0, 0, 0]))
    array([1., 2., 6., 2., 1.])
    """
    several = isinstance(state, tuple)
    images = state if several else (state,)
    if not callable(step) or not isinstance(step, Hashable):
        raise ArgumentTypeError(f"the step is a stencil or a function of images, not {step!r}")
    if not images:
        raise ArgumentError("the state is an image or a tuple of them, and cannot be empty")
    key = step, len(images), several
    function = _repeated.get(key)
    if function is None:
        function = _function_for(*key)
        if not ACTIVE.get():  # a step made while tracing dies with the trace
            remember(_repeated, key, function, _MOST_STEPS)
    return (yield functools.partial(function, n, *images, *fixed, **options))


def _trace(step: Function, images: int, several: bool, n: Any, /, *args: Any, **named: Any) -> Any:
    arguments, dtypes = step.definition.bind(args, named), parse(step.defaults).dtype
    results = trace_iteration(step.definition, n, arguments, images, dtypes)
    return results if several else results[0]


def _function_for(given: Callable[..., Any], images: int, several: bool) -> Function:
    step = given if isinstance(given, Function) else Function(given, False, {})
    own = step.definition
    count = "n"
    while count in own.roles:
        count += "_"
    # A partial, so that the guard on what a function captures finds the step in it.
    body: Any = functools.partial(_trace, step, images, several)
    body.__name__, body.__wrapped__ = own.name, own.function
    body.__globals__ = getattr(own.function, "__globals__", {})
    body.__signature__ = inspect.Signature(
        [
            inspect.Parameter(count, inspect.Parameter.POSITIONAL_ONLY),
            *own.signature.parameters.values(),
        ]
    )
    defaults = {name: value for name, value in step.defaults.items() if name != "dtype"}
    return Function(body, False, defaults)
