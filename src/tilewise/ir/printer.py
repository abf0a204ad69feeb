"""Stages as text: for people to read, and as the key of compiled kernels."""

from collections.abc import Sequence
from typing import Any

from tilewise.ir.expr import Expr, Loop, Variable
from tilewise.ir.graph import Access, Axis, Image, Table, Uniform
from tilewise.ir.traverse import walk


def describe(images: Sequence[Image]) -> str:
    """What `images` compute. Equal texts mean equal computations, in any process."""
    numbers: dict[object, int] = {}
    lines: list[str] = []

    def number(thing: object) -> int:
        return numbers.setdefault(thing, len(numbers))

    def label(attr: Any) -> str:
        match attr:
            case Access(image, channel, border):
                return f"{label(image)}[{channel}] {border}"
            case Image(name, dtype, channels):
                return f"{name}#{number(attr)}:{dtype}x{channels}"
            case Table(name, dtype, shape, by_value):
                geometry = " ".join(label(each.attr) for each in shape)
                return f"{name}#{number(attr)}:{dtype}({geometry}) {by_value}"
            case Uniform(name) | Variable(name):
                return f"{name}#{number(attr)} {attr.bounds}"
            case Axis(axis, bounds):
                return f"{axis} {bounds}"
            case Loop(index, carried, endless, limit):
                variables = " ".join(label(each.attr) for each in (index, *carried))
                return f"{variables} {endless} {limit}"
        return "" if attr is None else repr(attr)

    def operands(exprs: Sequence[Expr]) -> str:
        return " ".join(f"%{numbers[each]}" for each in exprs)

    for image in images:
        for expr in walk(image.values, numbers):
            parts = expr.op, expr.dtype.name, label(expr.attr), operands(expr.args)
            lines.append(f"%{number(expr)} = {' '.join(filter(None, parts))}")
        lines.append(f"{label(image)} = {operands(image.values)}")
    return "\n".join(lines)
