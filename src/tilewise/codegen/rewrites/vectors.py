"""One element type for each buffer, since WGSL cannot cast a pointer.

A buffer with wide accesses becomes an array of vectors, and its scalar accesses pick a lane.
Where that would be unsafe it stays an array of scalars, and its wide accesses are split.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tilewise.codegen.rewrites.rewriter import Rewriter, low_bits, shifted, widths_of
from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Buffer, Kernel, Statement, Store, load
from tilewise.targets.wgsl import VECTOR_BYTES


@dataclass(frozen=True, eq=False, repr=False)
class Vectors(Buffer):
    """Indexed by a vector's number, or by a pair: that number and a lane."""

    lanes: int = 1


def vector(*lanes: Expr) -> Expr:
    return node("vector", lanes[0].dtype, lanes, lanes=len(lanes))


def lane(whole: Expr, which: int) -> Expr:
    if whole.op == "vector":
        return whole.args[which]
    return node("lane", whole.dtype, (whole,), which, lanes=1)


class _Vectors(Rewriter):
    def __init__(
        self, kernel: Kernel, has_lane_stores: bool, may_widen: Callable[[Buffer], bool]
    ) -> None:
        super().__init__()
        loaded, stored = widths_of(kernel.body)
        self.plain = {
            each for each in (*kernel.parameters, *kernel.scratch) if type(each) is Buffer
        }
        for buffer in self.plain:
            lanes = max(loaded[buffer] | stored[buffer], default=0) // buffer.dtype.size
            if buffer.space == "constant":  # a uniform array's elements are 16 bytes apart
                lanes = VECTOR_BYTES // buffer.dtype.size
            elif buffer.atomic or not may_widen(buffer):
                continue
            if lanes > 1 and (has_lane_stores or stored[buffer] <= {lanes * buffer.dtype.size}):
                self.buffers[buffer] = Vectors(**vars(buffer), lanes=lanes)

    def _places(self, buffer: Buffer, index: Expr, lanes: int) -> tuple[Buffer, list[Expr]]:
        """One index for the whole access, or one for each of its lanes."""
        wide = self.buffers.get(buffer)
        if isinstance(wide, Vectors) and wide.lanes == lanes:
            return wide, [shifted(index, lanes.bit_length() - 1)]
        index = self.let("index", index) if lanes > 1 else index
        indices = [build.add(index, each) for each in range(lanes)]
        if not isinstance(wide, Vectors):
            return buffer, indices
        places = wide.lanes.bit_length() - 1
        return wide, [
            vector(shifted(each, places), build.cast(low_bits(each, places), I32))
            for each in indices
        ]

    def rule(self, expr: Expr) -> Expr:
        if expr.op != "load" or expr.attr not in self.plain:
            return expr
        buffer, indices = self._places(expr.attr, expr.args[0], expr.lanes)
        if len(indices) == 1:
            return load(buffer, indices[0], expr.lanes)
        return vector(*(load(buffer, each, 1) for each in indices))

    def statement(self, statement: Statement) -> None:
        if not isinstance(statement, Store) or statement.buffer not in self.plain:
            self.emit(statement)
            return
        value = statement.value
        buffer, indices = self._places(statement.buffer, statement.index, value.lanes)
        if len(indices) == 1:
            self.emit(Store(buffer, indices[0], value))
            return
        value = self.let("values", value)
        for which, index in enumerate(indices):
            self.emit(Store(buffer, index, lane(value, which)))


def use_vectors(
    kernel: Kernel, has_lane_stores: bool, may_widen: Callable[[Buffer], bool]
) -> Kernel:
    return _Vectors(kernel, has_lane_stores, may_widen).rewrite(kernel)
