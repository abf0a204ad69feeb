"""Expressions: an immutable, hash-consed graph, in which equal nodes are the same object.

That sharing is the compiler's common-subexpression elimination. Evaluating one stencil at
neighbouring pixels yields the same loads and partial sums, and so computes them once.
"""

import weakref
from dataclasses import dataclass
from typing import Any, Literal, get_args

from tilewise.dtypes import DType, Interval
from tilewise.ir import bounds

Leaf = Literal[
    "const",  # attr: the number
    "var",  # attr: Variable
]
Arithmetic = Literal[
    "add", "sub", "mul", "neg", "abs",  # signed integers are assumed not to overflow
    "div", "fma", "fmod",  # floats only
    "quot", "rem",  # integers only, rounding towards zero; any result if the divisor is 0
    "min", "max",  # pass NaN on
    "and", "or", "xor", "not", "shl", "shr", "popcount",
    "lt", "le", "eq", "ne", "isnan", "select",
    "cast",  # as in C, but never from float to integer
    "saturate",  # float to integer: nearest even, clamped, NaN gives 0
    "bitcast",
]  # fmt: skip
Maths = Literal[
    "sqrt", "floor", "ceil", "trunc", "rint", "exp", "exp2", "log", "log2", "log10", "pow",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh",
    "asinh", "acosh", "atanh", "expm1", "log1p", "cbrt", "erf", "erfc", "tgamma", "lgamma",
]  # fmt: skip
Control = Literal[
    "loop",  # attr: Loop; args: count, condition, the initial values, the updated values
    "result",  # attr: which carried value; args: the loop
]
StageOnly = Literal[
    "uniform",  # attr: Uniform
    "position",  # attr: Axis
    "extent",  # attr: Axis
    "read",  # attr: Access; args: three offsets that depend on loop indices at most
    "read_at",  # attr: Access; args: an absolute position on each of its axes
    "border",  # attr: Mode; args: a position and an extent. The position inside that stands for it.
    "rank",  # attr: which of the args, in rising order, counting from 0; NaN if any is
    # attr: a sampler's filter and its modes for x and y; args: an interpolated value, a pixel of
    # its image, x and y. It is that value, or in an export what a texture's sampler makes of it.
    "sampled",
    "table",  # attr: Table; args: an index for each axis, clamped
    "tabulated",  # attr: how many entries; args: a uint8 entry, and a formula in a variable for it
]
KernelOnly = Literal[
    "load",  # attr: Buffer; args: element index (a vector of them gathers), optionally a mask
    # attr: (name, axis), and maybe how many there are. "thread" (within its group), "group" and an
    # export's "grid" have three axes; "simd_lane", "simd_group" and "simd_width" have axis 0.
    "builtin",
    # attr: "sum", "min", "max", "or", "and", "xor", "prefix_sum" (exclusive) or "shuffle"; args: a
    # 32-bit value, and for a shuffle the lane to take it from. Only as the whole value of a `Let`
    # that every lane of the SIMD group reaches.
    "simd",
    "lane",  # attr: which; args: a vector
    "vector",  # args: its lanes
    "indices",  # args: the position on each axis of a `Grid`
    "coordinates",  # args: an element's x, y, slice and channel, where an export keeps them apart
    "swizzle",  # attr: which lanes; args: a vector
    "shuffle",  # attr: lane numbers into the args laid end to end
    "splat",  # args: a scalar
    "any",  # args: a vector of bools
    "permute",  # args: two whole vectors laid end to end, and lane numbers into them, which wrap
    # args: a float32 near 1, and a whole float32. It is the first times 2 to the second, and an
    # infinite power overrides a NaN.
    "scale",
    "unpack",  # attr: (storage type, which); args: a 32-bit word of narrow elements
    "pack",  # attr: storage type; args: the narrow elements of one 32-bit word
    "paired",  # attr: "min" or "max"; args: two words, each of two 16-bit unsigned integers
    "opaque",  # args: a float. The same, but a shader's compiler cannot tell.
    "funnel",  # args: low word, high word, bits to shift right (below 32)
]
Op = Leaf | Arithmetic | Maths | Control | StageOnly | KernelOnly

MATHS: frozenset[str] = frozenset(get_args(Maths))
_NO_SCOPES: frozenset[object] = frozenset()


@dataclass(frozen=True, eq=False)
class Variable:
    """A named value: a loop's index or carried value, a kernel's local or parameter."""

    name: str
    bounds: Interval | None = None
    scope: object = None
    """The same object for all variables of one `loop` expression."""


@dataclass(frozen=True, eq=False)
class Loop:
    """`for index in range(count): if not any(condition): break; carried = updated`.

    Where the condition is false the updates leave the carried values alone, so pixels that
    finish at different times can share one loop.
    """

    index: "Expr"
    carried: tuple["Expr", ...]
    endless: bool = False
    """Whether only the condition ends the loop."""
    limit: int = 0
    """Unless 0, it is an error to start this many iterations."""

    @property
    def scope(self) -> object:
        return self.index.attr.scope


class Expr:
    """An expression node. Construct nodes with `tilewise.ir.build`, which simplifies."""

    __slots__ = ("__weakref__", "args", "attr", "bounds", "dtype", "lanes", "op", "scopes")

    op: Op
    dtype: DType
    args: tuple["Expr", ...]
    attr: Any
    lanes: int
    """Above 1 for a vector. Scalar operands of a vector operation are broadcast."""
    bounds: Interval
    """The range of an integer or bool."""
    scopes: frozenset[object]
    """The loops whose variables the node depends on. It is loop-invariant in all others."""

    @property
    def is_read(self) -> bool:
        """Whether the node reads an image, by offset or at an absolute position."""
        return self.op in ("read", "read_at")

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{'' if self.attr is None else f' {self.attr}'}>"


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def node(
    op: Op, dtype: DType, args: tuple[Expr, ...] = (), attr: Any = None, lanes: int = 0
) -> Expr:
    """The unique node with these fields. `lanes` defaults to the widest operand's."""
    if not lanes:
        lanes = 1
        for arg in args:
            if arg.lanes > lanes:
                lanes = arg.lanes
    # `hex` tells 0.0 from -0.0 and makes NaN equal itself.
    key = (op, dtype, args, attr.hex() if type(attr) is float else attr, lanes)
    found = _interned.get(key)
    if found is not None:
        return found
    expr = Expr()
    expr.op, expr.dtype, expr.args, expr.attr, expr.lanes = op, dtype, args, attr, lanes
    expr.bounds = dtype.limits if dtype.is_float else _bounds(expr)
    scopes = _NO_SCOPES
    for arg in args:
        if arg.scopes:
            scopes = scopes | arg.scopes
    if op == "var" and attr.scope is not None:
        scopes = frozenset((attr.scope,))
    elif op == "loop":
        scopes = scopes - {attr.scope}
    expr.scopes = scopes
    _interned[key] = expr
    return expr


def _bounds(expr: Expr) -> Interval:
    found: Interval | None
    match expr.op:
        case "const":
            found = (int(expr.attr), int(expr.attr))
        case "var" | "uniform" | "position" | "extent" | "read" | "read_at" | "table":
            found = expr.attr.bounds
        case "builtin" if expr.attr[2:]:
            found = 0, expr.attr[2] - 1
        case "result":
            found = expr.args[0].attr.carried[expr.attr].bounds
        case "rank":
            found = bounds.hull(*(arg.bounds for arg in expr.args))
        case "border":
            found = 0, max(expr.args[1].bounds[1] - 1, 0)
        case "sampled":
            found = expr.args[0].bounds
        case "tabulated":
            found = expr.args[1].bounds
        case "unpack":
            found = expr.attr[0].limits
        case "mul" if expr.args[0] is expr.args[1]:
            found = bounds.square(expr.args[0].bounds)
        case _ if expr.args and not expr.args[-1].dtype.is_float:
            found = bounds.of(expr.op, [arg.bounds for arg in expr.args])
        case _:
            found = None
    return found if found is not None and expr.dtype.holds(found) else expr.dtype.limits
