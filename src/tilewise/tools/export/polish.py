"""Passes that bind an exported kernel to its host's parameters, and make it easy to read."""

import dataclasses
from collections.abc import Mapping, Sequence

from tilewise.codegen.clike import HELPER_CALL, Helper
from tilewise.codegen.rewrites import Rewriter
from tilewise.codegen.terms import Term
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import Mode
from tilewise.ir.kernel import Atomic, Buffer, Comment, For, If, Kernel, Let, Statement, Store
from tilewise.ir.passes import Pass
from tilewise.ir.statements import map_statements, replaced, substituted
from tilewise.ir.traverse import in_post_order, rewrite, walk
from tilewise.lower.borders import map_border
from tilewise.lower.gpu.tiling import FIRST_GROUP

_MAPPING_MODES: tuple[Mode, ...] = "reflect", "mirror", "wrap"
_MOST_GROUPS = 1 << 25


def _border_helper(mode: Mode) -> Helper:
    def formula(index: Term, size: Term) -> Term:
        return Term(map_border(index.expr, size.expr, mode))

    return Helper(f"{mode}Index", formula, ("index", "size"))


_BORDER_HELPERS = {mode: _border_helper(mode) for mode in _MAPPING_MODES}


class _Propagation(Rewriter):
    """Propagates constants and copies, and drops the branches that they decide."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Expr, Expr] = {}

    def is_copy(self, value: Expr) -> bool:
        return value.op in ("const", "var") and value not in self.mutable

    def statement(self, statement: Statement) -> None:
        match statement:
            case Let(variable, value, False) if self.is_copy(value):
                self.values[variable] = value
            case If(condition, body, otherwise) if condition.op == "const":
                self.body += body if condition.attr else otherwise
            case _:
                self.keep(statement)

    def keep(self, statement: Statement) -> None:
        self.emit(statement)


class _Substitution(_Propagation):
    def rule(self, expr: Expr) -> Expr:
        if expr.op == "load" and expr.attr in self.buffers:
            buffer = self.buffers[expr.attr]
            dtype = buffer.dtype if expr.dtype is expr.attr.dtype else expr.dtype
            loaded = node("load", dtype, expr.args, buffer, expr.lanes)
            return build.cast(loaded, expr.dtype)
        return build.cast(self.values[expr], expr.dtype) if expr in self.values else expr

    def keep(self, statement: Statement) -> None:
        if isinstance(statement, Store | Atomic) and statement.buffer in self.buffers:
            statement = replaced(statement, buffer=self.buffers[statement.buffer])
        self.emit(statement)


@Pass.SUBSTITUTE()
def substitute(
    kernel: Kernel, values: Mapping[Expr, Expr], buffers: Mapping[Buffer, Buffer]
) -> Kernel:
    """Replaces parameters, and assumes that one launch covers the whole grid."""
    rewriter = _Substitution()
    rewriter.values = {**dict.fromkeys(FIRST_GROUP, build.const(0)), **values}
    rewriter.buffers = dict(buffers)
    return rewriter.rewrite(kernel)


class _BorderMaps(Rewriter):
    """Finds border arithmetic by building it again: equal expressions are the same object."""

    def __init__(self, extents: list[Expr]) -> None:
        super().__init__()
        self.extents = extents
        self.expanded: dict[Expr, Expr] = {}

    @staticmethod
    def _joined(expr: Expr, args: tuple[Expr, ...]) -> Expr:
        return build.with_args(expr, args)

    def _expand(self, expr: Expr) -> Expr:
        for each in walk([expr], self.expanded):
            value = self.definitions.get(each)
            if value and each.attr.name == "t" and not self.mutable.intersection(walk([value])):
                self.expanded[each] = self._expand(value)
            else:
                args = tuple(self.expanded[arg] for arg in each.args)
                self.expanded[each] = self._joined(each, args) if args else each
        return self.expanded[expr]

    def _as_written(self, position: Expr, expr: Expr) -> Expr | None:
        """A `position` from the expansion of `expr`, in the form to give a helper."""
        return None if any(each.op == "load" for each in walk([position])) else position

    def rule(self, expr: Expr) -> Expr:
        if expr.op == "border" and expr.attr in _BORDER_HELPERS:
            return node(HELPER_CALL, expr.dtype, expr.args, _BORDER_HELPERS[expr.attr])
        if expr.op not in ("max", "select") or not expr.dtype.is_integer:
            return expr
        whole = self._expand(expr)
        for remainder in (each for each in walk([whole]) if each.op == "rem"):
            dividend = remainder.args[0]
            for position in (dividend, *dividend.args[:1]):
                for extent in (each for each in self.extents if each.dtype is position.dtype):
                    for mode, helper in _BORDER_HELPERS.items():
                        is_same = map_border(position, extent, mode) is whole
                        if is_same and (written := self._as_written(position, expr)):
                            return node(HELPER_CALL, expr.dtype, (written, extent), helper)
        return expr


class _SampledBorderMaps(_BorderMaps):
    """For arrays with extents of their own, which may be read where other pixels say."""

    @staticmethod
    def _joined(expr: Expr, args: tuple[Expr, ...]) -> Expr:
        """Simplifies, as more is known of an extent's range than when the kernel was lowered."""
        is_clamp = expr.op in ("min", "max") and expr.dtype.is_integer
        return build.rebuild(expr, args) if is_clamp else build.with_args(expr, args)

    def _as_written(self, position: Expr, expr: Expr) -> Expr | None:
        def parts(each: Expr) -> Sequence[Expr]:
            is_expanded = each in self.definitions and self.expanded[each] is not each
            return [self.definitions[each]] if is_expanded else each.args

        held = (each for each in in_post_order([expr], parts) if each.op == "var")
        (written,) = rewrite([position], replacements={self.expanded[each]: each for each in held})
        return super()._as_written(written, expr)


@Pass.OUTLINE_BORDERS()
def outline_border_maps(kernel: Kernel, extents: list[Expr], sampled: Sequence[Expr]) -> Kernel:
    """Replaces the arithmetic that maps a position into an extent by a helper's call.

    `extents` are the call's. If its images differ in size, `sampled` has any others.
    """
    finder = _SampledBorderMaps([*extents, *sampled]) if sampled else _BorderMaps(extents)
    return finder.rewrite(kernel)


def _conjuncts(condition: Expr) -> list[Expr]:
    if condition.op != "and":
        return [condition]
    return [each for arg in condition.args for each in _conjuncts(arg)]


class _Simplification(_Propagation):
    def __init__(self, is_fragment: bool) -> None:
        super().__init__()
        self.renamed = {"tile_y": "y", "tile_x": "x"} if is_fragment else {"thread": "thread_index"}
        self.facts: frozenset[Expr] = frozenset()
        self.groups: dict[Expr, Expr] = {}

    def nested(self, owner: Statement, field: str, body: list[Statement]) -> list[Statement]:
        outer = self.facts
        if isinstance(owner, If) and field == "body":
            condition = owner.condition
            known = condition, *_conjuncts(self.definitions.get(condition, condition))
            self.facts |= {each for each in known if self.is_invariant(each)}
        rewritten, self.facts = self.block(body), outer
        return rewritten

    def is_copy(self, value: Expr) -> bool:
        return super().is_copy(value) and value not in self.groups.values()

    def _holds(self, condition: Expr) -> bool:
        return condition is build.TRUE or condition in self.facts

    def rule(self, expr: Expr) -> Expr:
        expr = self.values.get(expr, expr)
        if expr.op == "builtin" and expr.attr[0] == "group" and not expr.attr[2:]:
            return self.groups.setdefault(
                expr, build.variable("group", expr.dtype, bounds=(0, _MOST_GROUPS))
            )
        if len(expr.args) == 2 and expr.args[0].dtype.kind == "i":
            expr = self._simplified(expr, *expr.args)
        return build.TRUE if expr in self.facts else expr

    def _simplified(self, expr: Expr, a: Expr, b: Expr) -> Expr:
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
        if (
            expr.op in (HELPER_CALL, "border")
            and self._holds(build.le(0, a))
            and self._holds(build.lt(a, b))
        ):
            return a
        return expr

    def keep(self, statement: Statement) -> None:
        if isinstance(statement, Let) and not statement.mutable:
            variable, value = statement.variable, statement.value
            name = self.renamed.get(variable.attr.name, variable.attr.name)
            low, high = zip(variable.bounds, value.bounds, strict=True)
            bounds = max(low), min(high)
            self.values[variable] = build.variable(name, value.dtype, value.lanes, bounds)
            statement = Let(self.values[variable], value)
        self.append(statement)


def _is_once_a_thread(start: Expr, stop: Expr, step: Expr) -> bool:
    is_thread = start.op == "var" and start.attr.name == "thread_index"
    return is_thread and stop.bounds == step.bounds == (start.bounds[1] + 1,) * 2


class _ResamplingSimplification(_Simplification):
    """In an export a block is one value, and a tile's width is a constant."""

    def __init__(self, is_fragment: bool) -> None:
        super().__init__(is_fragment)
        self.renamed |= {"top": "y", "left": "x"} if is_fragment else {"number": "column"}

    def _simplified(self, expr: Expr, a: Expr, b: Expr) -> Expr:
        if expr.op == "add" and (value := self.definitions.get(b, b)).op == "neg":
            return build.sub(a, value.args[0]) if self.is_invariant(value) else expr
        if expr.op == "lt" and (end := self.definitions.get(b, b)).op == "min":
            start, width = build.split_constant(end.args[0])
            if start is a and width > 0:  # the tile's first column lies in the tile
                return build.lt(a, end.args[1])
        return super()._simplified(expr, a, b)

    def keep(self, statement: Statement) -> None:
        match statement:
            case For(variable, start, stop, step, body) if _is_once_a_thread(start, stop, step):
                self.body += map_statements(body, lambda e: [substituted(e, {variable: start})])
            case For(variable, body=body) if variable.attr.name == "number":
                column = build.variable("column", variable.dtype, bounds=variable.bounds)
                body = map_statements(body, lambda e: [substituted(e, {variable: column})])
                self.append(replaced(statement, variable=column, body=body))
            case _:
                super().keep(statement)


@Pass.SIMPLIFY()
def simplify(kernel: Kernel, is_fragment: bool, resamples: bool) -> Kernel:
    """Drops the tests and clamps that an enclosing `if`, or a value's range, makes needless."""
    rewriter = (_ResamplingSimplification if resamples else _Simplification)(is_fragment)
    kernel = rewriter.rewrite(kernel)
    builtins = {variable: builtin for builtin, variable in rewriter.groups.items()}
    body = map_statements(kernel.body, lambda each: [substituted(each, builtins)])
    return dataclasses.replace(kernel, body=body)


@Pass.REWORD_COMMENTS()
def reword_comments(kernel: Kernel, is_fragment: bool) -> Kernel:
    """Drops what the comments say of register blocks and, in a fragment shader, of tiles."""

    def reworded(statement: Statement) -> list[Statement]:
        if not isinstance(statement, Comment):
            return [statement]
        text = statement.text.replace(", 1 x 1 at a time for each thread", "")
        text = text.replace("This block reaches", "This window reaches")
        return [] if is_fragment and "tile" in text else [replaced(statement, text=text)]

    return dataclasses.replace(kernel, body=map_statements(kernel.body, reworded))
