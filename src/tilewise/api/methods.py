"""`@tw.method`: a method that comes down to one compiled call, which the tools can then see."""

import functools
import types
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from tilewise.errors import LanguageError
from tilewise.language.definition import KEYWORDS

Given = ParamSpec("Given")
Result = TypeVar("Result")
Steps = Generator[functools.partial[Any], Any, Result]


def method(body: Callable[Given, Steps[Result]]) -> Callable[Given, Result]:
    """Lets `tw.export`, `tw.explain`, `tw.tune` and `tw.check` take a method as a function.

    The method yields its call once, as a `functools.partial`, and is sent the result. It should
    change its object only after that: the first three tools stop at the `yield`.

    >>> import functools, numpy as np, tilewise as tw
    >>> class Blurring:
    ...     img = np.eye(3)
    ...     @tw.method
    ...     def step(self, sigma):
    ...         self.img = yield functools.partial(tw.gaussian, self.img, sigma)
    >>> len(tw.export(Blurring().step, 1.0, target="cuda").launches)
    1
    """

    @functools.wraps(body)
    def run(*args: Given.args, **options: Given.kwargs) -> Result:
        steps = body(*args, **options)
        return finish(steps, next(steps)())

    run.steps = body  # type: ignore[attr-defined]
    return run


def finish(steps: Steps[Result], result: Any) -> Result:
    try:
        steps.send(result)
    except StopIteration as stop:
        returned: Result = stop.value
        return returned
    raise LanguageError("a @tw.method yields only once; join its calls with @tw.fuse")


def unwrap(
    function: Any, args: Sequence[Any], options: Mapping[str, Any]
) -> tuple[Any, Sequence[Any], Mapping[str, Any], Callable[[Any], Any]]:
    """The function behind a method, its arguments, and what to do with its result."""
    if not (
        isinstance(function, types.MethodType | types.FunctionType) and hasattr(function, "steps")
    ):
        return function, args, options, lambda result: result
    own = {name: value for name, value in options.items() if name not in KEYWORDS}
    owner = [function.__self__] if isinstance(function, types.MethodType) else []
    steps = function.steps(*owner, *args, **own)
    call = next(steps)
    keywords = {name: value for name, value in options.items() if name in KEYWORDS}
    return call.func, call.args, call.keywords | keywords, functools.partial(finish, steps)
