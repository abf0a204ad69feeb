"""Computing only the low 32 bits of 64-bit arithmetic, where a mask or a cast drops the rest."""

from typing import Any

from tilewise.dtypes import U32
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.traverse import walk

_MODULAR = frozenset(("add", "sub", "mul", "and", "or", "xor"))
"""The low bits of their results depend only on the low bits of their operands."""


def _is_modular(expr: Expr) -> bool:
    if not (expr.dtype.is_integer and expr.dtype.size == 8):
        return False
    if expr.op == "shl":
        return expr.args[1].bounds[1] < U32.bits
    return expr.op in _MODULAR or (expr.op == "cast" and expr.args[0].dtype.is_integer)


class _Opaque:
    def __contains__(self, expr: Any) -> bool:
        return not _is_modular(expr)


def low_word(value: Expr) -> Expr:
    """An integer modulo 2**32, as a uint32."""
    words: dict[Expr, Expr] = {}

    def word_of(expr: Expr) -> Expr:
        return words.get(expr) or build.cast(expr, U32)

    for expr in walk([value], _Opaque()):
        operands = [*map(word_of, expr.args)]
        words[expr] = operands[0] if expr.op == "cast" else build.operation(expr.op, *operands)
    return word_of(value)
