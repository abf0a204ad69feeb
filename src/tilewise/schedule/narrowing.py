"""Integer narrowing: computes in 8 or 16 bits where ranges allow, so that a vector holds more."""

import dataclasses
from collections import Counter

from tilewise.dtypes import BOOL, I8, I16, I32, U8, U16, DType
from tilewise.ir import bounds, build, graph
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import Access, Image
from tilewise.ir.traverse import loop_parts, loop_result, walk
from tilewise.schedule.groups import Group

_ARITHMETIC = ("add", "sub", "mul", "neg", "abs", "min", "max", "and", "or", "xor", "shl", "shr")
_COMPARISONS = ("lt", "le", "eq", "ne")


def _narrow_type(*exprs: Expr) -> DType:
    reach = bounds.hull(*(expr.bounds for expr in exprs))
    return next((each for each in (U8, I8, I16, U16) if each.holds(reach)), I32)


def _type_of(expr: Expr) -> DType:
    return _narrow_type(expr) if expr.dtype is I32 else expr.dtype


def _is_scaled_flag(value: Expr, scale: Expr) -> bool:
    return value.op == "cast" and value.args[0].dtype is BOOL and scale.op == "const"


def narrowed(group: Group) -> Group:
    images: dict[Image, Image] = {}
    roots = [value for image in group.stages for value in image.values]
    narrower = _Narrower(roots, images)
    for image in group.stages:
        values = [narrower.narrow(value) for value in image.values]
        dtype = image.dtype
        if image not in group.outputs and dtype is I32:
            border = group.borders.get(image)
            edge = [border.value(I32)] if border and border.has_constant else []
            dtype = _narrow_type(image.values[0], *edge)
            values = [build.cast(values[0], dtype)]
        images[image] = Image(image.name, dtype, image.channels, tuple(values))
    outputs = tuple(map(images.__getitem__, group.outputs))
    return dataclasses.replace(group, outputs=outputs, names={})


class _Narrower:
    def __init__(self, roots: list[Expr], images: dict[Image, Image]) -> None:
        self.images = images
        self.became: dict[Expr, Expr] = {}
        self.types: dict[Expr, DType] = {}
        nodes = walk(roots)
        self.carried = {each for expr in nodes if expr.op == "loop" for each in expr.attr.carried}
        uses = Counter(arg for expr in nodes for arg in expr.args)
        for expr in reversed(nodes):
            operands = expr.args[expr.op == "select" :]
            if expr.op in (*_ARITHMETIC, *_COMPARISONS, "select") and operands[0].dtype is I32:
                result = () if expr.dtype is BOOL else (expr,)
                dtype = self.types.setdefault(expr, _narrow_type(*result, *operands))
                if expr.op in ("shl", "shr") and operands[1].bounds[1] >= dtype.bits:
                    self.types[expr] = I32
                for arg in operands:
                    # A sum keeps one type throughout, rather than widening as it grows.
                    same_sum = expr.op == arg.op == "add" and uses[arg] == 1
                    if same_sum and all(dtype.holds(each.bounds) for each in arg.args):
                        self.types[arg] = dtype

    def narrow(self, root: Expr) -> Expr:
        for expr in walk([root], self.became):
            self.became[expr] = self._narrow(expr)
        return self.became[root]

    def _as(self, expr: Expr, dtype: DType) -> Expr:
        value = self.became[expr]
        if value.op == "select" and all(each.op == "const" for each in value.args[1:]):
            condition, *sides = value.args  # in its user's type, so that the two may fuse
            return build.select(condition, *(build.cast(each, dtype) for each in sides))
        return build.cast(value, dtype)

    def _narrow(self, expr: Expr) -> Expr:
        if expr.op == "read":  # its offsets are addresses, and stay as they are
            access: Access = expr.attr
            image = self.images.get(access.image, access.image)
            return graph.read(dataclasses.replace(access, image=image), _type_of(expr), expr.args)
        if expr in self.carried and expr.dtype is I32:
            return build.variable(expr.attr.name, _type_of(expr), 1, expr.bounds, expr.attr.scope)
        if expr.op == "loop":
            return self._loop(expr)
        if expr.op == "result":
            return loop_result(self.became[expr.args[0]], expr.attr)
        if expr.op == "cast":
            return self._as(expr.args[0], _type_of(expr))
        dtype = self.types.get(expr)
        if dtype and expr.op in ("shl", "mul") and _is_scaled_flag(*expr.args):
            if_set = build.cast(build.operation(expr.op, 1, expr.args[1]), dtype)
            return build.select(self.became[expr.args[0].args[0]], if_set, 0)
        if dtype is None:
            return build.rebuild(expr, tuple(self._as(arg, arg.dtype) for arg in expr.args))
        operands = (self._as(arg, BOOL if arg.dtype is BOOL else dtype) for arg in expr.args)
        return node(expr.op, BOOL if expr.dtype is BOOL else dtype, tuple(operands))

    def _loop(self, loop: Expr) -> Expr:
        count, condition, initials, updates = loop_parts(loop)
        carried = tuple(map(self.narrow, loop.attr.carried))
        values = [
            self._as(v, each.dtype)
            for part in (initials, updates)
            for v, each in zip(part, carried, strict=True)
        ]
        attr = dataclasses.replace(loop.attr, carried=carried)
        return node("loop", BOOL, (self._as(count, I32), self.became[condition], *values), attr)
