"""Three-address form: each operation has a variable of its own, and equal ones share it."""

from collections import ChainMap

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Atomic, For, Let, Statement, Store, operands
from tilewise.ir.statements import Statements, all_substituted, blocks, replaced, substituted
from tilewise.ir.traverse import walk

UNNAMED = "t"
"""The name of a variable that no one has named."""
_ATOMS = frozenset(("const", "var", "builtin", "lane", "swizzle", "splat"))


def in_three_addresses(body: Statements) -> Statements:
    flattening = _Flattening()
    return all_substituted(flattening.block(body, ChainMap()), flattening.renamed)


class _Flattening:
    def __init__(self) -> None:
        self.copies: dict[Expr, Expr] = {}
        self.renamed: dict[Expr, Expr] = {}
        self.mutable: set[Expr] = set()

    def block(self, body: Statements, outer: ChainMap[Expr, Expr]) -> Statements:
        flat: Statements = []
        lasting, passing = outer.new_child(), dict[Expr, Expr]()
        """The variable for each value: of those that never change, and since the last write."""

        def hold(value: Expr, variable: Expr | None = None) -> Expr:
            changes = value.op == "load" and value.attr.may_change
            changes |= any(each in self.mutable for each in walk([value]))
            known = passing if changes else lasting
            if value not in known:
                new = variable or build.variable(UNNAMED, value.dtype, value.lanes, value.bounds)
                known[value] = new
                flat.append(Let(new, value))
            return known[value]

        def operation(expr: Expr) -> Expr:
            """`expr` with only atoms for operands."""
            args = (atom(each, is_index=expr.op == "load") for each in expr.args)
            return build.with_args(expr, tuple(args)) if expr.args else expr

        def atom(expr: Expr, is_index: bool = False) -> Expr:
            is_kept = expr.op in _ATOMS or (is_index and expr.op in ("indices", "vector"))
            return operation(expr) if is_kept else hold(operation(expr))

        for statement in (substituted(each, self.copies) for each in body):
            is_constant = isinstance(statement, Let) and not statement.mutable
            if isinstance(statement, Let) and is_constant and statement.value.op != "simd":
                variable, value = statement.variable, operation(statement.value)
                if value.op == "const":  # a dialect may have hidden it from its compiler
                    flat.append(statement)
                elif (held := hold(value, variable)) is not variable:
                    self._merge(variable, held)
                continue
            if isinstance(statement, Let) and statement.mutable:
                self.mutable.add(statement.variable)
            fields: dict[str, object] = {
                name: operation(each)
                if each.op == "simd"
                else atom(each, name == "index" and isinstance(statement, Store | Atomic))
                for name, each in operands(statement).items()
                if not isinstance(statement, For)
            }
            fields |= {name: self.block(each, lasting) for name, each in blocks(statement).items()}
            flat.append(_with(statement, fields))
            if not isinstance(statement, Let):
                passing.clear()
        return flat

    def _merge(self, variable: Expr, held: Expr) -> None:
        self.copies[variable] = held
        if held.attr.name == UNNAMED and held not in self.renamed:
            self.renamed[held] = variable


def _with(statement: Statement, fields: dict[str, object]) -> Statement:
    return replaced(statement, **fields) if fields else statement
