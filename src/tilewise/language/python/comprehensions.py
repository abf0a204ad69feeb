"""`sum(term for ...)` and its kin, run with an accumulator, so that their loops can stay loops.

That also lets a comprehension's filter depend on the pixel.
"""

from collections.abc import Callable
from typing import Any

from tilewise.errors import LanguageError
from tilewise.language.core.context import Frame
from tilewise.language.numpy.overloads import overload_of
from tilewise.language.python.branches import RESULT, RETURNED, branch

_TOTAL, _FOUND = "total", "found"
_STARTS: dict[Any, Any] = {sum: 0, len: 0, any: False, all: True, min: None, max: None, next: None}


class Accumulator(Frame):
    function: Any
    """The built-in. None if its name stands for another function, which then gets a list."""


def accumulate(
    function: Any,
    call: Any,
    entered: Callable[[Frame], Any],
    run: Callable[[Accumulator], None],
    /,
    *args: Any,
    **options: Any,
) -> Any:
    """`function(term for ..., *args, **options)`, where `run` passes each term to `add_term`.

    `call` is what to call where `function` must be given all the terms at once.
    """
    extra = [*args, *options.values()]
    keywords = {"start"} if function is sum else {"default"} if function in (min, max) else set()
    known = any(function is each for each in _STARTS) and options.keys() <= keywords
    known = known and len(extra) <= 1 and (not args or function in (sum, next))
    frame = Accumulator({_TOTAL: (extra or [_STARTS[function]])[0] if known else [], _FOUND: False})
    frame.function = function if known else None
    with entered(frame):
        if frame.function is next and extra:
            frame.variables[RESULT] = extra[0]
        run(frame)
    variables = frame.variables
    if frame.function is next:
        if extra or variables[RETURNED] is True:
            return variables[RESULT]
        raise LanguageError("next() may find no item here; give it a default")
    if _TOTAL not in variables:
        raise LanguageError(
            f"the first item of this {function.__name__}() must be there for every pixel; "
            "give a default=, or start from a value in a `for` statement"
        )
    total = variables[_TOTAL]
    if known and (total is not None or extra):
        return total
    return call(iter(total) if function is next else total or [], *args, **options)


def add_term(frame: Accumulator, term: Any) -> None:
    function, variables = frame.function, frame.variables
    if _TOTAL not in variables:
        return  # `accumulate` reports it
    total = variables[_TOTAL]
    if function is next:
        variables.update({RESULT: term, RETURNED: True})
    elif function is None:
        variables[_TOTAL] = [*total, term]
    elif function in (sum, len):
        variables[_TOTAL] = total + (term if function is sum else 1)
    else:
        combine: Any = overload_of(function)
        found = function in (any, all) or variables[_FOUND]
        total = branch(found, lambda: combine([total, term]), lambda: term)
        variables.update({_TOTAL: total, _FOUND: True})
