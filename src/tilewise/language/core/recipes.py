"""Recipes: what the host computes from a call's numbers before it launches anything.

A trace depends only on the kinds of their results, and takes the arrays among them as tables.
"""

import contextvars
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewise.dtypes import F32, DType

HOST_FLOAT = contextvars.ContextVar("tilewise working float", default=F32)
"""The working float type of the function whose recipe is running."""


@dataclass(frozen=True)
class Argument:
    """Stands for one of the call's numbers."""

    name: str


@dataclass(frozen=True, eq=False)
class Recipe:
    function: Callable[..., Any]
    operands: tuple[Any, ...]
    """Recipes, arguments and constants."""
    working: DType
    names: frozenset[str]
    """The arguments that the result depends on."""


def names_in(recipes: Iterable[Recipe]) -> frozenset[str]:
    return frozenset[str]().union(*(each.names for each in recipes))


def kind_of(result: Any) -> Hashable:
    """All that a trace may know of a result: everything but the values of floats and arrays."""
    kind: Any = type(result)
    if isinstance(result, np.ndarray) and result.ndim:
        return result.dtype, result.shape, np.count_nonzero(result) < result.size
    if isinstance(result, tuple | list):
        return kind, *map(kind_of, result)
    if isinstance(result, float | np.floating):
        return (kind,)
    if isinstance(result, int | str | np.integer | np.bool_ | None):
        return kind, result
    raise TypeError(f"it returned a {kind.__name__}")


class Results:
    """The results of recipes for one call's numbers. Each recipe runs once."""

    def __init__(self, numbers: Mapping[str, Any]) -> None:
        self.numbers = numbers
        self._values: dict[Recipe, Any] = {}
        self._kinds: dict[Recipe, Hashable] = {}

    def __getitem__(self, operand: Any) -> Any:
        if type(operand) is not Recipe:
            return self.numbers[operand.name] if type(operand) is Argument else operand
        if operand not in self._values:
            operands = [self[each] for each in operand.operands]
            outside = contextvars.Context()  # of any trace, as it will be in later calls
            outside.run(HOST_FLOAT.set, operand.working)
            self._values[operand] = outside.run(operand.function, *operands)
        return self._values[operand]

    def kind(self, recipe: Recipe) -> Hashable:
        """The kind of the result, or None if the recipe fails. Tracing then reports why."""
        if recipe not in self._kinds:
            try:
                self._kinds[recipe] = kind_of(self[recipe])
            except Exception:
                self._kinds[recipe] = None
        return self._kinds[recipe]

    def have(self, kinds: Mapping[Recipe, Hashable]) -> bool:
        return all(self.kind(recipe) == kind for recipe, kind in kinds.items())
