"""The base of the passes that rewrite a kernel's statements."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Kernel, Let, Statement, operands
from tilewise.ir.statements import blocks, replaced
from tilewise.ir.traverse import walk

_CHEAP = frozenset(("const", "var", "builtin", "lane", "vector", "indices"))
_DEEPEST_TREE = 12


def _rebuilt(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    truncates = expr.op == "cast" and args[0].dtype.is_float and expr.dtype.is_integer
    return build.with_args(expr, args) if truncates else build.rebuild(expr, args)


class Rewriter:
    """Applies `rule` to each expression from the leaves up, and then `statement` to its owner."""

    def __init__(self) -> None:
        self.body: list[Statement] = []
        self.definitions: dict[Expr, Expr] = {}
        """The values of the variables so far that are never assigned."""
        self.mutable: set[Expr] = set()
        self.buffers: dict[Buffer, Buffer] = {}
        """The buffers that this rewrite replaces, and their replacements."""

    def rule(self, expr: Expr) -> Expr:
        return expr

    def statement(self, statement: Statement) -> None:
        self.emit(statement)

    def rewrite(self, kernel: Kernel) -> Kernel:
        body = self.block(kernel.body)
        parameters = tuple(
            self.buffers.get(each, each) if isinstance(each, Buffer) else each
            for each in kernel.parameters
        )
        scratch = tuple(self.buffers.get(each, each) for each in kernel.scratch)
        return dataclasses.replace(kernel, parameters=parameters, scratch=scratch, body=body)

    def block(self, body: Sequence[Statement]) -> list[Statement]:
        outer, self.body = self.body, []
        for statement in body:
            became: dict[Expr, Expr] = {}
            roots = operands(statement)
            for expr in walk(roots.values()):
                became[expr] = self.rule(_rebuilt(expr, tuple([became[a] for a in expr.args])))
            fields = {
                name: became[each] for name, each in roots.items() if became[each] is not each
            }
            statement = replaced(statement, **fields) if fields else statement
            inner = {name: self.nested(statement, name, b) for name, b in blocks(statement).items()}
            self.statement(replaced(statement, **inner) if inner else statement)
        rewritten, self.body = self.body, outer
        return rewritten

    def nested(self, owner: Statement, field: str, body: list[Statement]) -> list[Statement]:
        return self.block(body)

    def is_invariant(self, value: Expr) -> bool:
        """Whether `value` is the same wherever it is computed."""
        return not any(
            e in self.mutable or e.op == "simd" or (e.op == "load" and e.attr.may_change)
            for e in walk([value])
        )

    def emit(self, statement: Statement) -> None:
        """Appends `statement`, and before it the parts that it would otherwise compute twice."""
        roots = operands(statement)
        nodes = walk(roots.values())
        uses = Counter([*roots.values(), *(arg for expr in nodes for arg in expr.args)])
        placed: dict[Expr, Expr] = {}
        depths: dict[Expr, int] = {}
        for expr in nodes:
            args = tuple([placed[arg] for arg in expr.args])
            placed[expr] = expr if args == expr.args else build.with_args(expr, args)
            depths[expr] = 1 + max([depths[arg] for arg in expr.args], default=0)
            is_short = expr.op in ("add", "sub", "mul") and depths[expr] <= 2
            is_shared = uses[expr] > 1 and not (is_short and expr.dtype.is_integer)
            if expr.op not in _CHEAP and (is_shared or depths[expr] > _DEEPEST_TREE):
                placed[expr], depths[expr] = build.variable("t", expr.dtype, expr.lanes), 0
                self.append(Let(placed[expr], build.with_args(expr, args)))
        fields = {name: placed[each] for name, each in roots.items() if placed[each] is not each}
        self.append(replaced(statement, **fields) if fields else statement)

    def append(self, statement: Statement) -> None:
        if isinstance(statement, Let) and statement.mutable:
            self.mutable.add(statement.variable)
        elif isinstance(statement, Let):
            self.definitions[statement.variable] = statement.value
        self.body.append(statement)

    def let(self, name: str, value: Expr) -> Expr:
        """A constant or an immutable variable that holds the present `value`."""
        if value.op in ("const", "var") and value not in self.mutable:
            return value
        variable = build.variable(name, value.dtype, value.lanes, value.bounds)
        self.emit(Let(variable, value))
        return variable
