"""The IR as text: for people to read, and as part of the keys of compiled kernels."""

from collections.abc import Iterator, Sequence
from typing import Any

from tilewise.ir.expr import Expr, Loop, Variable
from tilewise.ir.graph import Access, Axis, Border, Graph, Image, Table, Uniform
from tilewise.ir.kernel import Kernel, Statement
from tilewise.ir.statements import blocks
from tilewise.ir.traverse import walk, walk_stages


def describe(images: Sequence[Image]) -> str:
    """`images` as text, for people and cache keys: equal texts compute the same, in any process."""
    numbers: dict[object, int] = {}
    lines: list[str] = []

    def number(thing: object) -> int:
        return numbers.setdefault(thing, len(numbers))

    def label(attr: Any) -> str:
        match attr:
            case Access(image, channel, border, indexing, batch):
                how = "" if indexing == "grid" else f" {indexing}{[*batch] or ''}"
                return f"{label(image)}[{channel}] {label(border) or None}{how}"
            case Border(mode, Uniform() as cval):
                return f"{mode} {label(cval)}:{cval.dtype}"
            case Image(name, dtype, channels):
                return f"{name}#{number(attr)}:{dtype}x{channels}"
            case Table(name, dtype, shape, by_value):
                geometry = " ".join(label(each.attr) for each in shape)
                marked = " by position" * attr.is_by_position
                return f"{name}#{number(attr)}:{dtype}({geometry}) {by_value}{marked}"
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


def describe_graph(graph: Graph) -> str:
    operands = (image for operation in graph.operations for image in operation.operands)
    parts = walk_stages([*operands, *graph.outputs])
    stages = describe([each for each in parts if isinstance(each, Image) and each.values])
    operations = (f"{each.results} = {each.kind}{[*each.operands]}" for each in graph.operations)
    return "\n".join((graph.name, stages, *operations, f"return {[*graph.outputs]}"))


def describe_code(code: Kernel | Sequence[Statement]) -> str:
    """A kernel, or some statements, one to a line."""
    texts: dict[Expr, str] = {}

    def shown(part: object) -> str:
        if not isinstance(part, Expr):
            return repr(part)
        for each in walk([part], texts):
            if each.op == "var":
                texts[each] = f"{each.attr.name}#{len(texts)}"
            else:
                attr = () if each.attr is None else (str(each.attr),)
                inside = ", ".join((*attr, *(texts[arg] for arg in each.args)))
                lanes = f"x{each.lanes}" * (each.lanes > 1)
                texts[each] = (
                    inside if each.op == "const" else f"{each.op}<{each.dtype}{lanes}>({inside})"
                )
        return texts[part]

    def lines(body: Sequence[Statement], indent: str) -> Iterator[str]:
        for statement in body:
            nested = blocks(statement)
            fields = (
                f"{k}={shown(v)}"
                for k, v in vars(statement).items()
                if v is not None and k not in nested
            )
            yield f"{indent}{type(statement).__name__} {', '.join(fields)}".rstrip()
            for name, inner in nested.items():
                yield from [f"{indent}{name}"] * bool(inner and name != "body")
                yield from lines(inner, indent + "  ")

    if not isinstance(code, Kernel):
        return "\n".join(lines(code, ""))
    heading = f"{code.name}({', '.join(map(shown, code.parameters))}), threads {code.threads}"
    return "\n".join((heading, *lines(code.body, "  ")))
