"""`tw.precompute`: plain Python that runs on the host, on numbers that are not compiled in."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.call.arguments import key_of
from tilewise.dtypes import DType, as_dtype
from tilewise.errors import ArgumentTypeError, LanguageError
from tilewise.language.core.context import ACTIVE, NeedsValues, current
from tilewise.language.core.recipes import Argument, Recipe, names_in
from tilewise.language.core.tables import TableView, host_type, make_table
from tilewise.language.core.values import Value, concrete, is_symbolic
from tilewise.language.python.branches import RETURNED
from tilewise.language.python.evaluator import Closure
from tilewise.language.tracing import Known

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul,
    "divide": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod,
    "power": operator.pow, "negative": operator.neg, "absolute": operator.abs,
}  # fmt: skip


def precompute(function: Callable[..., Any], *args: Any, name: str = "precomputed") -> Any:
    """`function(*args)`, run on the host for each new value of the call's numbers among `args`.

    Arrays in the result become tables called `name`, and floats become run-time numbers, so new
    values need no tracing. Shapes, integers, strings, None and the presence of zeros are compiled
    in. `function` is ordinary Python, and its result must follow from `args` alone.

    >>> import numpy as np, tilewise as tw
    >>> def curve(gamma):
    ...     return np.rint(255 * np.linspace(0, 1, 256) ** gamma).astype(np.uint8)
    >>> @tw.fuse
    ... def graded(img, gamma):
    ...     return tw.precompute(curve, gamma)[img]
    >>> graded(np.array([0, 64, 255], np.uint8), 0.5).tolist()
    [0, 128, 255]
    """
    _check_function(function)
    trace = ACTIVE.get()
    if trace is None or not is_symbolic(args):
        return function(*args)
    recipe = _recipe(function, *args)
    if not recipe.names:
        return function(*concrete(args, ""))
    trace.note_branches()
    if trace.results is None or (kind := trace.results.kind(recipe)) is None:
        raise NeedsValues(recipe.names)
    trace.kinds[recipe] = kind
    return _traced(recipe, name)


def _check_function(function: Any) -> None:
    if not callable(function):
        raise ArgumentTypeError(f"tw.precompute takes a function first, not {function!r}")
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, Closure) or RETURNED in getattr(function, "__globals__", ()):
        raise LanguageError(
            "tw.precompute runs its function again in later calls, so define that outside the "
            "compiled function, and pass it what it needs as arguments"
        )


def _recipe(function: Callable[..., Any], *args: Any) -> Recipe:
    return _shared(Known(key_of(function), function), current().working, *map(_operand, args))


@functools.lru_cache(maxsize=4096)
def _shared(function: Known, working: DType, *operands: Recipe | Argument | Known) -> Recipe:
    """Makes equal recipes one object, so that stages share a table and traces share a result."""
    names = {each.name for each in operands if isinstance(each, Argument)}
    names |= names_in(each for each in operands if isinstance(each, Recipe))
    plain = (each.value if isinstance(each, Known) else each for each in operands)
    return Recipe(function.value, tuple(plain), working, frozenset(names))


def _operand(value: Any) -> Recipe | Argument | Known:
    if isinstance(value, _PrecomputedTable | _PrecomputedNumber):
        return value.recipe
    if isinstance(value, list | tuple) and is_symbolic(value):
        return _recipe(_as_list if isinstance(value, list) else _as_tuple, *value)
    if isinstance(value, Value) and not value.varies:
        # The host repeats the arithmetic itself, since the traced one rounds to float32.
        ufunc, operands = value.origin or ("", ())
        if ufunc in _OPERATORS:
            return _recipe(_OPERATORS[ufunc], *operands)
        if value.expr in current().numbers:
            return Argument(current().numbers[value.expr])
    value = concrete(value, "tw.precompute runs before the launch, and cannot take pixels")
    is_mutable = isinstance(value, list | tuple | dict | np.ndarray)
    return Known(key_of(value), copy.deepcopy(value) if is_mutable else value)


def _as_list(*items: Any) -> list[Any]:
    return [*items]


def _as_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _traced(recipe: Recipe, name: str) -> Any:
    """The result of `recipe`, as the function being traced holds it."""
    results = current().results
    assert results is not None
    result = results[recipe]
    if isinstance(result, tuple | list):
        parts = (_shared(_ITEM, recipe.working, recipe, Known(at, at)) for at in range(len(result)))
        return getattr(result, "_make", type(result))([_traced(each, name) for each in parts])
    if isinstance(result, np.ndarray):
        return _PrecomputedTable(recipe, name, result)
    if isinstance(result, float | np.floating):
        return _PrecomputedNumber(recipe, name)
    return result


_ITEM = Known(operator.getitem, operator.getitem)


class _PrecomputedTable(TableView):
    def __init__(self, recipe: Recipe, name: str, example: np.ndarray[Any, Any]) -> None:
        if not example.size:
            raise NeedsValues(recipe.names)
        trace, dtype = current(), host_type(as_dtype(example.dtype))
        table = make_table(name, dtype, example.shape, on_host=True)
        table = trace.memo.setdefault((recipe, name), table)
        trace.recipes[table] = recipe
        super().__init__(table, min(recipe.names))
        self._deps = recipe.names
        self.recipe, self._has_zeros = recipe, not example.all()

    @property
    def may_hold_zeros(self) -> bool:
        return self._has_zeros


class _PrecomputedNumber(Value):
    def __init__(self, recipe: Recipe, name: str) -> None:
        element = _PrecomputedTable(recipe, name, np.ones(1))[0]
        super().__init__(element.scalar, element.deps)
        self.recipe = recipe
