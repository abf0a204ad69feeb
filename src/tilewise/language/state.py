"""Tracing a stencil that has state. It reads and writes that in order, as a kernel does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewise.dtypes import DType
from tilewise.errors import LanguageError
from tilewise.ir import build, routine
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import Image
from tilewise.ir.operations import StateUpdate
from tilewise.ir.routine import Array, Element, Name, Step, Write
from tilewise.ir.traverse import walk
from tilewise.language.context import current
from tilewise.language.explicit.arrays import ArrayView
from tilewise.language.extents import like_of
from tilewise.language.images import channels_of, value_of
from tilewise.language.operations import record
from tilewise.language.python.list_select import counted_from_start
from tilewise.language.values import Value, result_type, stating, unified

_LEAVES = ("read", "read_at", "table", "uniform", "position", "extent")


@dataclass(frozen=True)
class WholeState:
    """A `tw.State` as a fused function has it."""

    image: Image
    shape: tuple[int, ...]
    """Of one pixel's values."""

    @property
    def hint_for_arithmetic(self) -> str:
        return (
            f"{self.image.name} is a tw.State, which only a stencil can read or assign; pass it to "
            "a parameter that is annotated as tw.State"
        )

    def _refuse(self, *_: Any) -> Any:
        raise LanguageError(self.hint_for_arithmetic)

    __getitem__ = __setitem__ = _refuse


class _StateView(ArrayView):
    def _index(self, given: Any, extent: Any) -> Expr:
        """Clamped, so that no pixel reaches another's values."""
        if not isinstance(given, Value):
            return super()._index(given, extent)
        index = super()._index(counted_from_start(given, extent), extent)
        current().record(Name("$place", index))
        return index


def _array(name: str, dtype: DType, shape: tuple[int, ...]) -> Array:
    strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Array(
        name, dtype, "device", tuple(map(build.const, shape)), tuple(map(build.const, strides))
    )


class Updating:
    """One call of a stencil with state."""

    def __init__(self, name: str, states: Mapping[str, WholeState]) -> None:
        if current().conditions:
            raise LanguageError(
                f"{name} changes state, and so cannot be called under a condition that is decided "
                "at run time; pass the condition to it"
            )
        self.name, self.body = name, list[Step]()
        arrays = {each: _array(n, each.image.dtype, each.shape) for n, each in states.items()}
        self._arrays = {array: each.image for each, array in arrays.items()}
        self.views = {
            n: _StateView(Element(arrays[each]), each.shape) for n, each in states.items()
        }

    def finish(self, results: Sequence[Any], like: frozenset[Image]) -> list[Any]:
        """Records the update, and gives its results as whole images."""
        stored = [self._store(each) for each in results]
        leaves = leaves_of(self.body)
        states = tuple(self._arrays.values())
        like = like.union(states, *map(like_of, results))
        values = tuple(leaves.values()) or (build.const(0),)
        inputs = Image(self.name, values[0].dtype, len(values), values, like)
        update = record(StateUpdate((inputs, *states), self.name, self.body, leaves, self._arrays))
        wholes = []
        for array, result in zip(stored, results, strict=True):
            self._arrays[array] = update.add_result(self.name, array.dtype, channels_of(result))
            wholes.append(stating(value_of(self._arrays[array]), result_type(result)))
        return wholes

    def _store(self, result: Any) -> Array:
        exprs, dtype = [each.expr for each in unified(result)], result_type(result)
        if dtype.is_float or not all(e.dtype.is_integer and dtype.holds(e.bounds) for e in exprs):
            dtype = exprs[0].dtype  # an intermediate stays unrounded
        array = _array(self.name, dtype, (len(exprs),))
        self.body += [Write(Element(array, (build.const(at),)), e) for at, e in enumerate(exprs)]
        return array


def leaves_of(body: Sequence[Step]) -> dict[Expr, Expr]:
    """The nodes that only a stage can have, each with variables for its run-time operands."""
    nodes = walk(routine.expressions(body))
    return {each: _with_variables(each) for each in nodes if each.op in _LEAVES}


def _with_variables(leaf: Expr) -> Expr:
    args = (
        each if each.op == "const" else build.variable("at", each.dtype, bounds=each.bounds)
        for each in leaf.args
    )
    return node(leaf.op, leaf.dtype, tuple(args), leaf.attr)
