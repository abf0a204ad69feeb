"""The last passes of an export, which choose what has a name and what stands on one line."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping

from tilewise.codegen.clike import HELPER_CALL, Helper, Printer
from tilewise.codegen.legalize import as_declared, legalize
from tilewise.codegen.rewrites import Rewriter
from tilewise.codegen.shader import Texture
from tilewise.codegen.terms import where
from tilewise.dtypes import BOOL, F32, U8, U16
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import (
    Assign,
    Atomic,
    For,
    Forever,
    Kernel,
    Let,
    Statement,
    operands,
    statements,
)
from tilewise.ir.passes import Pass
from tilewise.ir.passes.channel_packing import pack_channels
from tilewise.ir.passes.jamming import jam_pixel_loops
from tilewise.ir.passes.liveness import is_temporary, with_copies_merged
from tilewise.ir.passes.narrow_extremes import narrow_extremes
from tilewise.ir.passes.three_address import UNNAMED
from tilewise.ir.passes.tidy import count_uses, inlinable, without_unused_variables
from tilewise.ir.statements import (
    Statements,
    Storage,
    all_substituted,
    blocks,
    expressions,
    is_fence,
    map_blocks,
    map_statements,
    replaced,
    storage_read,
    storage_written,
    substituted,
    variables_assigned,
    variables_read,
)
from tilewise.ir.traverse import walk
from tilewise.targets.limits import GpuLimits

_MAKESHIFT = (UNNAMED, "result", "old", "texel", "red", "green", "blue", "alpha", "grey")
_SHORT, _PART, _LINE = 17, 40, 88
"""About the most characters in a value that is repeated, one that moves into a branch, a line."""
_NAMES = {
    "min": "least", "max": "most", "add": "sum", "fma": "sum", "sub": "difference",
    "mul": "product", "div": "ratio", "floor": "whole", "rint": "rounded", "saturate": "rounded",
}  # fmt: skip
_EXTREMES = {
    "min": Helper("minOrNan", lambda a, b: where(a.is_nan | (a < b), a, b), "ab"),
    "max": Helper("maxOrNan", lambda a, b: where(a.is_nan | (a > b), a, b), "ab"),
}
_FEW_EXTREMES = 24
_EXCHANGED = {"min": "low", "max": "high"}
_ALONG = {"width": "column", "height": "row", "depth": "slice"}


def finished(kernel: Kernel, printer: type[Printer], limits: GpuLimits) -> Kernel:
    """Makes a kernel legal for `printer`, and then gives it vectors and fewer variables."""
    extremes = sum(map(_is_float_extreme, expressions(kernel.body)))
    if 0 < extremes <= _FEW_EXTREMES and not printer.has_saturation:
        kernel = _Extremes().rewrite(kernel)
    kernel = legalize(kernel, printer.language, limits)
    kernel = kernel if printer.has_saturation else _Saturation().rewrite(kernel)
    kernel = dataclasses.replace(kernel, body=map_statements(kernel.body, _with_clamps))
    body = _without_copies(with_copies_merged(kernel.body))
    body = pack_channels(body)
    body = narrow_extremes(body) if limits.has_narrow_types else body
    body = map_blocks(_without_copies(body), _with_exchanges)
    kernel = without_unused_variables(dataclasses.replace(kernel, body=body))
    return as_declared(jam_pixel_loops(inline_temporaries(kernel)), printer.language, limits)


def _is_float_extreme(expr: Expr) -> bool:
    return expr.op in _EXTREMES and expr.dtype is F32


class _Extremes(Rewriter):
    """Calls functions that pass NaN on. In a network of many, one test for NaN is quicker."""

    def rule(self, expr: Expr) -> Expr:
        if not _is_float_extreme(expr) or expr.attr == "native":
            return expr
        return node(HELPER_CALL, F32, expr.args, _EXTREMES[expr.op])


class _Saturation(Rewriter):
    """Spells out the commonest rounding, which then needs no function."""

    def rule(self, expr: Expr) -> Expr:
        if expr.op != "saturate" or expr.dtype not in (U8, U16):
            return expr
        value, most = expr.args[0], expr.dtype.limits[1]
        clamped = build.select(build.lt(0, value), build.minimum(value, most), 0)
        return node("cast", expr.dtype, (build.call("rint", clamped),))


def _with_clamps(statement: Statement) -> Statements:
    """Spells out the `nearest` border in full, whatever is known of the position."""
    while border := next((e for e in walk(operands(statement).values()) if e.op == "border"), None):
        position, extent = border.args
        above = node("max", border.dtype, (position, build.const(0, border.dtype)))
        clamped = node("min", border.dtype, (above, build.sub(extent, 1)))
        statement = substituted(statement, {border: clamped})
    return [statement]


def _with_exchanges(block: Statements) -> Statements:
    """Puts the minimum and the maximum of the same two values side by side."""
    found = {
        (each.value.op, each.value.args): each
        for each in block
        if isinstance(each, Let) and each.value.op in ("min", "max") and not each.mutable
    }
    assigned, placed, ordered = variables_assigned(block), set(), Statements()
    for statement in block:
        args = statement.value.args if isinstance(statement, Let) else ()
        pair = [found[op, args] for op in ("min", "max") if (op, args) in found]
        is_plain = all(each.op == "var" and each not in assigned for each in args)
        is_exchange = len(pair) == 2 and is_plain and any(each is statement for each in pair)
        if not is_exchange:
            ordered.append(statement)
        elif args not in placed:
            placed.add(args)
            ordered += pair
    return ordered


def _is_unnamed(statement: Let) -> bool:
    name, value = statement.variable.attr.name, statement.value
    is_loaded = any(e.op == "load" and name in e.attr.name for e in (value, *value.args))
    return name in _MAKESHIFT or is_temporary(statement.variable) or is_loaded


def _without_copies(body: Statements) -> Statements:
    """Drops each copy of a variable that keeps its value for as long as the copy is in scope."""

    def in_block(block: Statements) -> Statements:
        for number in reversed(range(len(block))):
            copy = block[number]
            if not (isinstance(copy, Let) and not copy.mutable and copy.value.op == "var"):
                continue
            source = next((e for e in block if getattr(e, "variable", None) is copy.value), None)
            rest = block[number + 1 :]
            if copy.value in variables_assigned(rest):
                continue
            if isinstance(source, Let) and _is_unnamed(source) and not _is_unnamed(copy):
                block = all_substituted([*block[:number], *rest], {copy.value: copy.variable})
            else:
                block = [*block[:number], *all_substituted(rest, {copy.variable: copy.value})]
        return block

    return map_blocks(body, in_block)


def _width(expr: Expr, widths: Mapping[Expr, int] = {}) -> int:
    """About how many characters `expr` takes, with `widths` for some variables."""
    inside = sum(_width(each, widths) for each in expr.args)
    match expr.op:
        case "var":
            return widths.get(expr, max(len(expr.attr.name), 5 * (expr.attr.name == UNNAMED)))
        case "const":
            return len(f"{expr.attr:.8g}") + 2 * expr.dtype.is_float
        case "builtin":
            return 14
        case "load":
            return inside + len(expr.attr.name) + 2 + 6 * isinstance(expr.attr, Texture)
        case "lane" | "indices":
            return inside + 2
        case "add" | "sub" | "mul" | "div" | "quot" | "rem" | "lt" | "le" | "eq" | "ne":
            return inside + 3
    name = expr.attr.name if expr.op == HELPER_CALL else expr.op
    return inside + len(name) + 2 * len(expr.args) + 14 * (expr.op == "saturate")


class _Inlining:
    def __init__(self, body: Statements) -> None:
        self.uses, self.mutable = count_uses(body), variables_assigned(body)
        self.inlined: dict[Expr, Expr] = {}
        self.renamed: dict[Expr, Expr] = {}
        extremes = (e.value for e in statements(body) if isinstance(e, Let))
        self.extremes = Counter(each.args for each in extremes if each.op in ("min", "max"))
        self.data: set[Expr] = set()
        """The variables that follow from what is loaded."""

    def _changing(self, statement: Statement) -> set[Storage]:
        read = storage_read(statement)
        return {e for e in read if (e in self.mutable if isinstance(e, Expr) else e.may_change)}

    def block(self, body: Statements, outer: dict[Expr, Let], depth: int) -> Statements:
        """`outer` has the temporaries round this block that may still move into it."""
        kept: Statements = []
        movable: dict[Expr, Let] = {}
        for statement in body:
            statement = self._with_operands(statement, movable, outer, depth)
            is_loop = isinstance(statement, For | Forever)
            passed = {
                variable: each
                for variable, each in (outer | movable).items()
                if blocks(statement) and not is_loop and _width(each.value) <= _PART
                if not self._changing(each)
            }
            inner = {k: self.block(v, passed, depth + 1) for k, v in blocks(statement).items()}
            statement = replaced(statement, **inner) if inner else statement
            if not isinstance(statement, Let) or statement.value.op == "simd":
                written, is_past = storage_written(statement), is_fence(statement)
                for variable, each in [*movable.items()]:
                    if (changing := self._changing(each)) and (is_past or changing & written):
                        del movable[variable]
            if isinstance(statement, Let):
                self._declare(statement, movable)
            kept.append(statement)
        return [e for e in kept if not (isinstance(e, Let) and e.variable in self.inlined)]

    def _with_operands(
        self, statement: Statement, movable: dict[Expr, Let], outer: dict[Expr, Let], depth: int
    ) -> Statement:
        """`statement`, with as many of its temporaries written out as fit on its line."""
        statement = substituted(statement, self.inlined)
        if isinstance(statement, For | Atomic):  # these may evaluate an operand more than once
            return statement
        offered = {
            v: e.value for v in variables_read(statement) if (e := movable.get(v) or outer.get(v))
        }
        widths = {variable: _width(value) for variable, value in offered.items()}
        target = getattr(statement, "variable", None) or getattr(statement, "buffer", None)
        name = target.attr.name if isinstance(target, Expr) else getattr(target, "name", "")
        room = _LINE - 2 * depth - len(name) - 10 * isinstance(statement, Let)
        is_copy = isinstance(statement, Let | Assign) and statement.value in offered
        roots = operands(statement).values()
        while widths and not is_copy and sum(_width(each, widths) for each in roots) > room:
            del widths[max(widths, key=widths.__getitem__)]
        self.inlined |= {variable: offered[variable] for variable in widths}
        for variable in offered:
            movable.pop(variable, None)
        return substituted(statement, self.inlined)

    def with_simd_results_copied(self, block: Statements) -> Statements:
        """All lanes must reach a SIMD-group operation, so it moves only into a copy right after."""
        kept: Statements = []
        for statement in block:
            last = inlinable(kept, statement, self.uses)
            is_copy = (
                last and isinstance(statement, Let | Assign) and statement.value is last.variable
            )
            if last and is_copy and last.value.op == "simd":
                kept.pop()
                statement = replaced(statement, value=last.value)
            kept.append(statement)
        return kept

    def _declare(self, statement: Let, movable: dict[Expr, Let]) -> None:
        variable, value = statement.variable, statement.value
        parts = walk([value])
        if any(each.op in ("load", "simd") or each in self.data for each in parts):
            self.data.add(variable)
        if statement.mutable or not _is_unnamed(statement):
            return
        is_index = value.dtype.is_integer and variable not in self.data
        is_exchange = value.op in _EXCHANGED and self.extremes[value.args] > 1
        name = _EXCHANGED[value.op] if is_exchange else _name_for(statement, is_index)
        self.renamed[variable] = build.variable(name, value.dtype, value.lanes, variable.bounds)
        if value.op in ("simd", "const"):  # a dialect may have hidden a constant from its compiler
            return
        is_cheap = is_index or value.op in ("lane", "swizzle")
        if is_cheap and _width(value) <= _SHORT and not self._changing(statement):
            self.inlined[variable] = value
        elif self.uses[variable] == 1 and not is_exchange:
            movable[variable] = statement


def _name_for(statement: Let, is_index: bool) -> str:
    """What to call a value that no one has named."""
    value, name = statement.value, statement.variable.attr.name
    if value.op in ("min", HELPER_CALL) and value.dtype.is_integer:
        limits = (e.attr.name.rpartition("_")[2] for e in walk(value.args[1:]) if e.op == "var")
        if along := _ALONG.get(next(limits, "")):
            return along
    if value.dtype is BOOL or (is_index and value.lanes == 1):
        return "index" if is_index else "test"
    while value.op in ("cast", "rint", "lane", "swizzle", "bitcast") or _is_scaling(value):
        value = value.args[0]
    if value.op == "load" and isinstance(value.attr, Texture):
        return "texel"
    if value.op == "load" and (plural := re.fullmatch(r"(.*[^siu])s(_table)?", value.attr.name)):
        return plural[1]
    if statement.value.op == "div" and statement.value.args[1].op in ("const", "splat"):
        return "scaled"
    return "old" if name == "old" else _NAMES.get(statement.value.op, "value")


def _is_scaling(value: Expr) -> bool:
    return value.op == "mul" and value.args[1].op == "const"


@Pass.INLINE()
def inline_temporaries(kernel: Kernel) -> Kernel:
    """Writes unnamed values where they are used, as far as lines allow, and names the rest."""
    inlining = _Inlining(kernel.body)
    body = inlining.block(kernel.body, {}, 1)
    body = map_blocks(body, inlining.with_simd_results_copied)
    return dataclasses.replace(kernel, body=all_substituted(body, inlining.renamed))
