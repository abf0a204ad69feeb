"""Orders a graph of expressions as a sequence of statements.

Loads come in the order of their ranks, and each operation follows as soon as its operands are
there. A block of outputs thus streams over its input, and holds few values at a time.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilewise.dtypes import BOOL
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import (
    Assign,
    Break,
    Fence,
    For,
    Forever,
    If,
    Let,
    Statement,
    Store,
    operands,
)
from tilewise.ir.statements import trip_count_of
from tilewise.ir.traverse import loop_parts, walk

Rank = tuple[float, ...]
_DEEPEST_TREE = 4
_ALWAYS_INLINE = ("const", "var", "builtin")


def linearize(
    statements: Sequence[Statement],
    ranks: Mapping[Expr, Rank],
    names: Mapping[Expr, str],
    fenced: bool,
) -> list[Statement]:
    roots = [operand for statement in statements for operand in operands(statement).values()]
    return _Linearizer(roots, ranks, names, fenced).emit(statements, frozenset())


def _is_register_part(expr: Expr) -> bool:
    """Whether `expr` is part of a register: free to repeat, and a printer can see its origin."""
    narrow_cast = expr.op == "cast" and expr.dtype.is_integer and expr.dtype.size < 4
    return (expr.args[0] if narrow_cast else expr).op in ("lane", "unpack", "indices")


class _Linearizer:
    def __init__(
        self, roots: list[Expr], ranks: Mapping[Expr, Rank], names: Mapping[Expr, str], fenced: bool
    ) -> None:
        self.names, self.fenced = names, fenced
        self.ranks: dict[Expr, Rank] = {}
        self.users: dict[Expr, list[Expr | None]] = defaultdict(list)
        for expr in walk(roots):
            known = [self.ranks[arg] for arg in expr.args if arg in self.ranks]
            if expr in ranks:
                known.append(ranks[expr])
            if known:
                self.ranks[expr] = max(known)
            for arg in expr.args:
                self.users[arg].append(expr)
        for root in roots:
            self.users[root].append(None)
        self.placed: dict[Expr, Expr] = {}
        """What to write for each node: a variable, or a short tree of them."""
        self.depths: dict[Expr, int] = {}

    def emit(self, statements: Sequence[Statement], scopes: frozenset[object]) -> list[Statement]:
        body: list[Statement] = []
        roots = [each for statement in statements for each in operands(statement).values()]
        agenda: list[tuple[Rank, Expr | Statement]] = [
            (self.ranks[expr], expr)
            for expr in walk(roots, self.placed)
            if expr in self.ranks and expr.scopes <= scopes
        ]
        for statement in statements:
            ranks = [self.ranks.get(each, ()) for each in operands(statement).values()]
            agenda.append((max(ranks, default=()), statement))
        previous = None
        for rank, item in sorted(agenda, key=lambda entry: entry[0]):
            if self.fenced and isinstance(item, Expr) and rank != previous:
                body.append(Fence())
                previous = rank
            if isinstance(item, Expr):
                self._ensure(item, body, scopes)
            else:
                fields = {k: self._ensure(v, body, scopes) for k, v in operands(item).items()}
                placed = dataclasses.replace(item, **fields)  # type: ignore[arg-type]
                if isinstance(placed, Store) and placed.mask and placed.value.lanes == 1:
                    placed = If(placed.mask, [dataclasses.replace(placed, mask=None)])
                body.append(placed)
        return body

    def _ensure(self, root: Expr, body: list[Statement], scopes: frozenset[object]) -> Expr:
        if root not in self.placed:
            for expr in walk([root], self.placed):
                if expr.scopes <= scopes:
                    self.placed[expr] = self._place(expr, body, scopes)
        return self.placed[root]

    def _place(self, expr: Expr, body: list[Statement], scopes: frozenset[object]) -> Expr:
        if expr.op in _ALWAYS_INLINE:
            return expr
        if expr.op == "result":
            carried: Expr = expr.args[0].attr.carried[expr.attr]
            return carried
        if expr.op == "loop":
            self._place_loop(expr, body, scopes)
            return expr
        args = tuple([self.placed[arg] for arg in expr.args])
        tree = build.with_args(expr, args)
        depth = 1 + max([self.depths.get(arg, 0) for arg in args], default=0)
        if _is_register_part(expr) or (
            depth <= _DEEPEST_TREE + (expr.op == "max") and self._can_inline(expr)
        ):
            self.depths[tree] = depth
            return tree
        name = self.names.get(expr) or (expr.attr.name if expr.op == "load" else "t")
        variable = build.variable(name, expr.dtype, expr.lanes, expr.bounds)
        body.append(Let(variable, tree))
        return variable

    def _can_inline(self, expr: Expr) -> bool:
        """Whether inlining `expr` into its only user computes it at about the same time."""
        users = self.users[expr]
        if len(users) != 1 or expr in self.names:
            return False
        user, rank = users[0], self.ranks.get(expr)
        if user is None:
            return True
        if user.op == expr.op == "paired" and user.attr == expr.attr and user.scopes == expr.scopes:
            return True  # the two are one instruction
        return (
            user.op != "loop"
            and user.scopes == expr.scopes
            and rank in (None, self.ranks.get(user))
        )

    def _place_loop(self, loop: Expr, body: list[Statement], scopes: frozenset[object]) -> None:
        count, condition, initials, updates = loop_parts(loop)
        carried = loop.attr.carried
        body.extend(
            Let(variable, self.placed[initial], mutable=True)
            for variable, initial in zip(carried, initials, strict=True)
        )
        outside, scopes = dict(self.placed), scopes | {loop.attr.scope}
        inner: list[Statement] = []
        if condition is not build.TRUE:
            going = self._ensure(condition, inner, scopes)
            going = node("any", BOOL, (going,), lanes=1) if going.lanes > 1 else going
            inner.append(If(build.invert(going), [Break()]))
        # Every update is computed from the old values before any is assigned.
        changed = [pair for pair in zip(carried, updates, strict=True) if pair[0] is not pair[1]]
        assignments = self.emit([Assign(*pair) for pair in changed], scopes)
        last: list[Statement] = []
        for statement in assignments:
            if not isinstance(statement, Assign):
                inner.append(statement)
            elif statement.value in carried:
                old = build.variable("old", statement.value.dtype, statement.value.lanes)
                inner.append(Let(old, statement.value))
                last.append(Assign(statement.variable, old))
            else:
                last.append(statement)
        inner.extend(last)
        self.placed = outside
        start, stop, step = build.const(0), self.placed[count], build.const(1)
        if loop.attr.endless:
            body.append(Forever(inner, trip_count_of(loop)))
        else:
            body.append(For(loop.attr.index, start, stop, step, inner, trips=trip_count_of(loop)))
