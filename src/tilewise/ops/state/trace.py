"""Tracing a stencil with `tw.State`, which it reads and writes in order, as a kernel does."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tilewise.dtypes import DType
from tilewise.errors import LanguageError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Image
from tilewise.ir.operations import StateUpdate
from tilewise.ir.routine import Element, Name, RoutineArray, Step, Write
from tilewise.language.core import hooks
from tilewise.language.core.axes import like_of
from tilewise.language.core.context import current
from tilewise.language.core.images import WholeState, channels_of, record, stage_inputs, value_of
from tilewise.language.core.selection import normalize_index
from tilewise.language.core.values import Value, result_type, stating, unified
from tilewise.language.explicit.arrays import ArrayView


class _StateView(ArrayView):
    def _index(self, key: Any, extent: Any) -> Expr:
        """Clamps the index, so that no pixel reaches another's state."""
        if not isinstance(key, Value):
            return super()._index(key, extent)
        index = super()._index(normalize_index(key, extent), extent)
        current().record(Name("$place", index))
        return index


def _array(name: str, dtype: DType, shape: tuple[int, ...]) -> RoutineArray:
    strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return RoutineArray(
        name, dtype, "device", tuple(map(build.const, shape)), tuple(map(build.const, strides))
    )


class StateUpdateTracer:
    """Records one call of a stencil with state."""

    def __init__(self, name: str, states: Mapping[str, WholeState]) -> None:
        if current().conditions:
            raise LanguageError(
                f"{name} changes state, and so cannot be called under a condition that is decided "
                "at run time; pass the condition to it"
            )
        self.name, self.body = name, list[Step]()
        arrays = {each: _array(n, each.image.dtype, each.shape) for n, each in states.items()}
        self._arrays = {array: each.image for each, array in arrays.items()}
        self.views: dict[str, Any] = {
            n: _StateView(Element(arrays[each]), each.shape) for n, each in states.items()
        }

    def finish(self, results: Sequence[Any], like: frozenset[Image]) -> list[Any]:
        """Records the update, and gives its results as whole images."""
        stored = [self._store(each) for each in results]
        leaves = stage_inputs(self.body)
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

    def _store(self, result: Any) -> RoutineArray:
        exprs, dtype = [each.expr for each in unified(result)], result_type(result)
        if dtype.is_float or not all(e.dtype.is_integer and dtype.holds(e.bounds) for e in exprs):
            dtype = exprs[0].dtype  # an intermediate stays unrounded
        array = _array(self.name, dtype, (len(exprs),))
        self.body += [Write(Element(array, (build.const(at),)), e) for at, e in enumerate(exprs)]
        return array


hooks.state_tracer = StateUpdateTracer
