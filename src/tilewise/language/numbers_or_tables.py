"""Parameters annotated `float | tw.Table`, which take a number, a sequence or an array.

A number is a run-time value, and an array is a table. A tuple or a list is compiled in.
"""

import re
from collections.abc import Callable
from typing import Any, get_args

import numpy as np

from tilewise.dtypes import DType
from tilewise.ir.graph import Border
from tilewise.language.core.images import Window
from tilewise.language.core.values import is_whole
from tilewise.language.definition import Definition


class FunctionDefinition(Definition):
    """The definition of a stencil or fused function, which may have such parameters."""

    def __init__(self, function: Callable[..., Any], is_stencil: bool) -> None:
        super().__init__(function, is_stencil)
        self.numeric = frozenset(
            name
            for name, parameter in self.signature.parameters.items()
            if self.roles[name] == "table" and _allows_float(parameter.annotation)
        )

    def _prepare(self, name: str, value: Any, border: Border, working: DType) -> Any:
        is_array = is_whole(value) or (isinstance(value, np.ndarray) and value.ndim > 0)
        if name in self.numeric and not (
            isinstance(value, Window) or (is_array and self.is_stencil)
        ):
            return value
        return super()._prepare(name, value, border, working)


def _allows_float(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return "float" in re.split(r"\s*\|\s*", annotation)
    return float in get_args(annotation)


def takes_numbers(definition: Definition, name: str) -> bool:
    return isinstance(definition, FunctionDefinition) and name in definition.numeric
