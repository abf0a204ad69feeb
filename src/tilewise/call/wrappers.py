"""The callables that wrap a `Function`: sweeps, functions of an axis, iteration and methods."""

import functools
import inspect
import types
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from tilewise.call.arguments import Keywords, parse_keywords
from tilewise.call.function import Function
from tilewise.call.specialize import Specializer
from tilewise.errors import LanguageError
from tilewise.language.core.axes import has_letters
from tilewise.language.core.context import ACTIVE
from tilewise.language.definition import KEYWORDS, Const
from tilewise.ops.iterate.trace import trace_iteration
from tilewise.ops.sweep import trace as sweeps
from tilewise.runtime.cache import remember

Result = TypeVar("Result")
MethodBody = Generator[functools.partial[Any], Any, Result]
"""A running `@tw.method`, which yields its call and is sent the result."""

_MOST_ITERATED = 256
_iterated: dict[Hashable, Function] = {}


class SweepFunction(Function):
    def __init__(self, function: Callable[..., Any], defaults: Mapping[str, Any]) -> None:
        options = {name: value for name, value in defaults.items() if name in sweeps.OPTIONS}
        super().__init__(function, False, {n: v for n, v in defaults.items() if n not in options})
        self._stated = dict(defaults)
        self.definition = sweeps.SweepDefinition(function, options)
        self._specializer = Specializer(self.definition)
        self.__signature__ = self.definition.signature

    def __repr__(self) -> str:
        return f"<tilewise sweep {self.definition.name}>"

    def init_arguments(self) -> tuple[Any, ...]:
        return self.__wrapped__, self._stated


class AxisFunction(Function):
    """A fused function of arrays of any rank, which need a layout only if `axis` has letters."""

    def bind(
        self, args: Sequence[Any], options: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Keywords]:
        arguments, keywords = super().bind(args, options)
        if has_letters(arguments["axis"]) and options.get("layout") is None:
            keywords = keywords._replace(layout=None)  # the usual one for the array's rank
        return arguments, keywords


def iterated(step: Callable[..., Any], images: int, several: bool) -> Function:
    """Returns the fused function that repeats `step`. It takes `n`, then the step's arguments."""
    key = step, images, several
    function = _iterated.get(key)
    if function is None:
        function = _new_iterated(*key)
        if not ACTIVE.get():  # a step made while tracing dies with the trace
            remember(_iterated, key, function, _MOST_ITERATED)
    return function


def _trace_loop(
    step: Function, images: int, several: bool, n: Any, /, *args: Any, **named: Any
) -> Any:
    until = None if "until" in step.definition.roles else named.pop("until", None)
    arguments, dtypes = step.definition.bind(args, named), parse_keywords(step.defaults).dtype
    results = trace_iteration(step.definition, n, arguments, images, dtypes, until, several)
    return results if several else results[0]


def _new_iterated(function: Callable[..., Any], images: int, several: bool) -> Function:
    step = function if isinstance(function, Function) else Function(function, False, {})
    definition = step.definition
    count = "n"
    while count in definition.roles:
        count += "_"
    # A partial, so that the guard on what a function captures finds the step in it.
    body: Any = functools.partial(_trace_loop, step, images, several)
    body.__name__, body.__wrapped__ = definition.name, definition.function
    body.__globals__ = getattr(definition.function, "__globals__", {})
    first = inspect.Parameter(count, inspect.Parameter.POSITIONAL_ONLY)
    until = inspect.Parameter("until", first.KEYWORD_ONLY, default=None, annotation=Const)
    last = [] if "until" in definition.roles else [until]  # a step's own parameter comes first
    parameters = first, *definition.signature.parameters.values(), *last
    body.__signature__ = inspect.Signature(parameters)
    defaults = {name: value for name, value in step.defaults.items() if name != "dtype"}
    return Function(body, False, defaults)


def finish_method(steps: MethodBody[Result], result: Any) -> Result:
    try:
        steps.send(result)
    except StopIteration as stop:
        returned: Result = stop.value
        return returned
    raise LanguageError("a @tw.method yields only once; join its calls with @tw.fuse")


def unwrap(
    function: Any, args: Sequence[Any], options: Mapping[str, Any]
) -> tuple[Any, Sequence[Any], Mapping[str, Any], Callable[[Any], Any]]:
    """Returns the function that a method calls, its arguments, and what finishes the method."""
    if not (
        isinstance(function, types.MethodType | types.FunctionType) and hasattr(function, "steps")
    ):
        return function, args, options, lambda result: result
    named = {name: value for name, value in options.items() if name not in KEYWORDS}
    owner = [function.__self__] if isinstance(function, types.MethodType) else []
    steps = function.steps(*owner, *args, **named)
    call = next(steps)
    keywords = {name: value for name, value in options.items() if name in KEYWORDS}
    return call.func, call.args, call.keywords | keywords, functools.partial(finish_method, steps)
