"""Sending a traced graph to Dask's workers. They need neither the function nor its source."""

import io
import pickle
from typing import Any

from tilewise.dtypes import DType, as_dtype
from tilewise.ir.expr import Expr, node
from tilewise.ir.traverse import walk
from tilewise.language.tracing import Traced
from tilewise.schedule.halos import stages_behind


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """Rebuilds types and expressions by their constructors, as they compare by identity."""
        if isinstance(thing, DType):
            return as_dtype, (thing.name,)
        if isinstance(thing, Expr):
            return node, (thing.op, thing.dtype, thing.args, thing.attr, thing.lanes)
        return NotImplemented


def pack(traced: Traced) -> bytes:
    # Operands go first, or a long sum would be too deep for pickle's recursion.
    in_order = walk(
        value for stage in stages_behind(traced.graph.outputs) for value in stage.values
    )
    packed = io.BytesIO()
    _Pickler(packed).dump((in_order, traced))
    return packed.getvalue()


def unpack(packed: bytes) -> Traced:
    traced: Traced = pickle.loads(packed)[1]
    return traced
