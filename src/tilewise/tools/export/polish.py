"""Rewrites that change nothing but how a lowered kernel reads."""

import dataclasses
from collections import Counter

from tilewise.codegen.rewrites.rewriter import Rewriter
from tilewise.dtypes import BOOL
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import (
    Assign,
    Comment,
    For,
    If,
    Kernel,
    Let,
    Statement,
    operands,
    statements,
)
from tilewise.ir.statements import map_statements, replaced, substituted, variables_read
from tilewise.ir.traverse import walk
from tilewise.lower.borders import map_border

FOLD = "fold"
"""An operation for printing only. attr: the border's mode; args: a position and an extent."""
_UNNAMED = ("t", "result", "old")
_MOST_GROUPS = 1 << 25
_SHORT, _PART, _LINE = 4, 9, 22
"""In nodes: what may be repeated, what may be part of a statement, and what fills one."""


def _size(expr: Expr) -> int:
    return 1 + sum(map(_size, expr.args))


def without_unused_variables(kernel: Kernel) -> Kernel:
    def kept(statement: Statement) -> list[Statement]:
        if isinstance(statement, Let) and not statement.mutable and statement.variable not in read:
            return []
        return [statement]

    while True:
        read = {each for one in statements(kernel.body) for each in variables_read(one)}
        if all(map(kept, statements(kernel.body))):
            return kernel
        kernel = dataclasses.replace(kernel, body=map_statements(kernel.body, kept))


class _Folds(Rewriter):
    """Finds border arithmetic by building it again: equal expressions are the same object."""

    def __init__(self, extents: list[Expr]) -> None:
        super().__init__()
        self.extents = extents
        self.expanded: dict[Expr, Expr] = {}

    def _expand(self, expr: Expr) -> Expr:
        for each in walk([expr], self.expanded):
            value = self.definitions.get(each)
            if value and each.attr.name == "t" and not self.mutable.intersection(walk([value])):
                self.expanded[each] = self._expand(value)
            else:
                args = tuple(self.expanded[arg] for arg in each.args)
                self.expanded[each] = build.with_args(each, args) if args else each
        return self.expanded[expr]

    def rule(self, expr: Expr) -> Expr:
        if expr.op not in ("max", "select") or not expr.dtype.is_integer:
            return expr
        whole = self._expand(expr)
        for remainder in (each for each in walk([whole]) if each.op == "rem"):
            dividend = remainder.args[0]
            for position in (dividend, *dividend.args[:1]):
                for extent in (each for each in self.extents if each.dtype is position.dtype):
                    for mode in ("reflect", "mirror", "wrap"):
                        is_plain = not any(each.op == "load" for each in walk([position]))
                        if is_plain and map_border(position, extent, mode) is whole:
                            return node(FOLD, expr.dtype, (position, extent), mode)  # type: ignore[arg-type]
        return expr


def _conjuncts(condition: Expr) -> list[Expr]:
    if condition.op != "and":
        return [condition]
    return [each for arg in condition.args for each in _conjuncts(arg)]


class _Facts(Rewriter):
    """Drops the tests and clamps that an enclosing `if`, or a value's range, makes needless."""

    def __init__(self, is_fragment: bool) -> None:
        super().__init__()
        self.renamed = {"tile_y": "y", "tile_x": "x"} if is_fragment else {"thread": "thread_index"}
        self.facts: frozenset[Expr] = frozenset()
        self.values: dict[Expr, Expr] = {}
        self.groups: dict[Expr, Expr] = {}

    def nested(self, owner: Statement, field: str, body: list[Statement]) -> list[Statement]:
        outer = self.facts
        if isinstance(owner, If) and field == "body":
            known = [
                owner.condition,
                *_conjuncts(self.definitions.get(owner.condition, owner.condition)),
            ]
            self.facts |= {each for each in known if self.is_timeless(each)}
        made, self.facts = self.block(body), outer
        return made

    def _is_named(self, value: Expr) -> bool:
        is_group = value in self.groups.values()
        return value.op in ("const", "var") and value not in self.mutable and not is_group

    def _holds(self, condition: Expr) -> bool:
        return condition is build.TRUE or condition in self.facts

    def rule(self, expr: Expr) -> Expr:
        expr = self.values.get(expr, expr)
        if expr.op == "builtin" and expr.attr[0] == "group":  # only a variable can have a range
            return self.groups.setdefault(
                expr, build.variable("group", expr.dtype, bounds=(0, _MOST_GROUPS))
            )
        if len(expr.args) == 2 and expr.args[0].dtype.kind == "i":
            expr = self._plainer(expr, *expr.args)
        return build.TRUE if expr in self.facts else expr

    def _plainer(self, expr: Expr, a: Expr, b: Expr) -> Expr:
        match expr.op:
            case "lt" if a.op == "const" and a.attr < a.dtype.limits[1]:
                return build.le(a.attr + 1, b)
            case "le" if a.op == "add" and build.split_constant(a)[1] > 0:
                return build.lt(build.sub(a, 1), b)
            case "add" if b.op == "mul" and b.args[1].op == "const" and b.args[1].attr < 0:
                return build.sub(a, build.mul(b.args[0], -b.args[1].attr))
            case "max" if self._holds(build.le(b, a)):
                return a
            case "min" if self._holds(build.lt(a, build.add(b, 1))):
                return a
        inside = expr.op == FOLD and self._holds(build.le(0, a)) and self._holds(build.lt(a, b))
        return a if inside else expr

    def statement(self, statement: Statement) -> None:
        match statement:
            case Let(variable, value, False) if self._is_named(value):
                self.values[variable] = value
            case Let(variable, value, False):
                name = self.renamed.get(variable.attr.name, variable.attr.name)
                low, high = zip(variable.bounds, value.bounds, strict=True)
                self.values[variable] = build.variable(
                    name, value.dtype, value.lanes, (max(low), min(high))
                )
                self.append(Let(self.values[variable], value))
            case If(condition, body, otherwise) if condition.op == "const":
                self.body += body if condition.attr else otherwise
            case _:
                self.append(statement)

    def rewrite(self, kernel: Kernel) -> Kernel:
        made = super().rewrite(kernel)
        back = {variable: builtin for builtin, variable in self.groups.items()}
        return dataclasses.replace(
            made, body=map_statements(made.body, lambda s: [substituted(s, back)])
        )


class _Inlining(Rewriter):
    """Writes unnamed values where they are used, and names the rest for what they are."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.uses = Counter(v for each in statements(kernel.body) for v in variables_read(each))
        self.values: dict[Expr, Expr] = {}
        self.unnamed: set[Expr] = set()

    def rule(self, expr: Expr) -> Expr:
        return self.values.get(expr, expr)

    def _with_previous(self, statement: Statement) -> Statement:
        while (
            self.body and not isinstance(statement, For) and isinstance(last := self.body[-1], Let)
        ):
            variable, read = last.variable, variables_read(statement)
            only_copied = isinstance(statement, Assign) and statement.value is variable
            if self.uses[variable] != 1 or variable not in read or last.mutable:
                break
            size = _size(last.value) + sum(map(_size, operands(statement).values()))
            if not only_copied and (variable not in self.unnamed or size > _LINE):
                break
            statement = substituted(statement, {variable: last.value})
            self.body.pop()
        return statement

    def statement(self, statement: Statement) -> None:
        statement = self._with_previous(statement)
        if isinstance(statement, If):
            statement = _without_needless_else(statement)
        if not isinstance(statement, Let) or statement.mutable:
            self.append(statement)
            return
        variable, value = statement.variable, statement.value
        is_load = value.op == "load" and variable.attr.name != "texel"
        if variable.attr.name not in _UNNAMED and not is_load:
            self.append(statement)
            return
        is_index = value.dtype.is_integer and not any(each.op == "load" for each in walk([value]))
        most = _PART if self.uses[variable] == 1 else _SHORT if is_index else 0
        if self.is_timeless(value) and _size(value) <= most:
            self.values[variable] = value
            return
        name = "test" if value.dtype is BOOL else "index" if is_index else variable.attr.name
        renamed = self.values[variable] = build.variable(
            name, value.dtype, value.lanes, variable.bounds
        )
        self.uses[renamed] = self.uses[variable]
        self.unnamed.add(renamed)
        self.append(Let(renamed, value))


def _without_needless_else(statement: If) -> If:
    """Where the edge needs no other code than the interior, as in a copy."""
    match statement.otherwise:
        case [If(condition, body, [])] if [
            each for each in body if not isinstance(each, Comment)
        ] == statement.body and set(_conjuncts(condition)) <= set(_conjuncts(statement.condition)):
            return If(condition, statement.body)
    return statement


def _reworded(statement: Statement, is_fragment: bool) -> list[Statement]:
    if not isinstance(statement, Comment):
        return [statement]
    text = statement.text.replace(", 1 x 1 at a time for each thread", "")
    text = text.replace("This block reaches", "This window reaches")
    return [] if is_fragment and "tile" in text else [replaced(statement, text=text)]


def polish(kernel: Kernel, extents: list[Expr], is_fragment: bool) -> Kernel:
    kernel = _Facts(is_fragment).rewrite(_Folds(extents).rewrite(kernel))
    kernel = without_unused_variables(kernel)
    kernel = _Inlining(kernel).rewrite(kernel)
    return dataclasses.replace(
        kernel, body=map_statements(kernel.body, lambda s: _reworded(s, is_fragment))
    )
