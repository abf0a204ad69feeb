"""Liveness analysis, for dead-code elimination and copy coalescing.

Tracing gives every value a variable of its own. Coalescing those that are never live at once turns
`total1 = total + x; total = total1` back into what the user wrote.
"""

from collections import defaultdict

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Atomic, Break, For, Forever, If, Let, Statement, statements
from tilewise.ir.statements import (
    Statements,
    map_statements,
    replaced,
    substituted,
    variables_assigned,
    variables_read,
)


def is_temporary(variable: Expr) -> bool:
    """Whether the compiler named `variable`, rather than the user."""
    name: str = variable.attr.name
    return name.startswith("$")


class _Liveness:
    """A backward walk over the statements, which drops the dead ones."""

    def __init__(self, watched: frozenset[Expr] = frozenset()) -> None:
        self.watched = watched
        self.interference: dict[Expr, set[Expr]] = defaultdict(set)
        """For each watched variable, the watched ones that are live where it is set."""
        self.assigned: set[Expr] = set()
        self.initialised: set[Expr] = set()
        """The variables whose first value is used."""

    def block(self, body: Statements, live: set[Expr], after_loop: set[Expr]) -> Statements:
        """Changes `live` from the variables live after `body` to those live before it."""
        kept = [self.statement(each, live, after_loop) for each in reversed(body)]
        return [each for each in reversed(kept) if each is not None]

    def statement(self, old: Statement, live: set[Expr], after_loop: set[Expr]) -> Statement | None:
        new = old
        match old:
            case Let(variable) if variable not in live:
                zero = build.spread(build.const(0, variable.dtype), variable.lanes)
                blank = Let(variable, zero, mutable=True)
                return blank if variable in self.assigned else None
            case Assign(variable) if variable not in live:
                return None
            case Let(variable, value) | Assign(variable, value):
                live.remove(variable)
                if variable in self.watched:
                    self.interference[variable] |= (live & self.watched) - {value}
                (self.initialised if isinstance(old, Let) else self.assigned).add(variable)
                if isinstance(old, Let):
                    new = Let(variable, value, mutable=variable in self.assigned)
            case Atomic(variable=Expr() as variable):
                new = old if variable in live else replaced(old, variable=None)
                live.discard(variable)
            case Break():
                live.clear()
                live |= after_loop
            case If(condition, body, otherwise):
                other = set(live)
                sides = self.block(body, live, after_loop), self.block(otherwise, other, after_loop)
                if not any(sides):
                    return None
                live |= other
                new = If(condition, *sides)
            case For() | Forever():
                new = replaced(old, body=self._loop(old, live))
                if isinstance(new, For) and not new.body:
                    return None
        live.update(variables_read(new))
        return new

    def _loop(self, loop: For | Forever, live: set[Expr]) -> Statements:
        after = set(live)
        at_top = {*after, *variables_read(loop)} if isinstance(loop, For) else set()
        while True:
            needed = set(at_top)
            body = self.block(loop.body, needed, after)
            if needed <= at_top:
                break
            at_top |= needed
        if body:
            live.clear()
            live |= at_top - {getattr(loop, "variable", None)}
        return body


def without_dead_code(body: Statements) -> Statements:
    return _Liveness().block(body, set(), set())


def with_copies_merged(body: Statements) -> Statements:
    """Coalesces variables that copy each other, unless the user named them differently."""
    order = {
        each.variable: position
        for position, each in enumerate(statements(body))
        if isinstance(each, Let) and each.value.op != "simd"
    }
    copies = [
        (each.variable, each.value)
        for each in statements(body)
        if isinstance(each, Let | Assign) and each.variable in order and each.value in order
    ]
    liveness = _Liveness(frozenset(each for pair in copies for each in pair))
    body = liveness.block(body, set(), set())
    sets = {each: frozenset([each]) for each in liveness.watched}
    for target, source in copies:
        one, other = sets[target], sets[source]
        names = {each.attr.name for each in one | other if not is_temporary(each)}
        interferes = any(
            liveness.interference[a] & b for x, b in ((one, other), (other, one)) for a in x
        )
        if len(names) <= 1 and not interferes:
            sets.update(dict.fromkeys(one | other, one | other))
    merged: dict[Expr, Expr] = {}
    declared_by: dict[Expr, Expr] = {}
    for members in {each for each in sets.values() if len(each) > 1}:
        # Variables that copy each other have nested scopes, so the first has the widest.
        named = min(members, key=lambda each: (is_temporary(each), order[each]))
        shared = build.variable(named.attr.name, named.dtype, named.lanes)
        merged.update(dict.fromkeys(members, shared))
        declared_by[shared] = min(members, key=order.__getitem__)

    def rename(old: Statement) -> list[Statement]:
        new = substituted(old, merged)
        if isinstance(old, Let) and isinstance(new, Let):
            if declared_by.get(new.variable, old.variable) is old.variable:
                return [new]
            if old.variable not in liveness.initialised:
                return []
            new = Assign(new.variable, new.value)
        return [] if isinstance(new, Assign) and new.variable is new.value else [new]

    body = map_statements(body, rename)
    changing = variables_assigned(body)
    return map_statements(
        body, lambda s: [replaced(s, mutable=s.variable in changing) if isinstance(s, Let) else s]
    )
