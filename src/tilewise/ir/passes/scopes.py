"""Undoes what tracing does to a user's branches, for source that people read."""

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Break, If, Let, Statement, statements
from tilewise.ir.passes.tidy import negated
from tilewise.ir.statements import (
    Statements,
    blocks,
    replaced,
    variable_set,
    variables_assigned,
    variables_read,
)


def with_narrow_scopes(block: Statements) -> Statements:
    """Sinks the placeholders that let a variable outlive a branch, where it no longer does."""
    block = list(block)
    for at in reversed(range(len(block))):
        first = block[at]
        if isinstance(first, Let) and first.mutable and first.value.op == "const":
            block[at:] = _sunk(first, block[at + 1 :]) or block[at:]
    return [
        replaced(each, **{name: with_narrow_scopes(inner) for name, inner in blocks(each).items()})
        for each in block
    ]


def _mentions(body: Statements, variable: Expr) -> bool:
    return any(variable in (variable_set(s), *variables_read(s)) for s in statements(body))


def _sunk(declaration: Let, rest: Statements) -> Statements | None:
    """`rest` with `declaration` merged into an assignment or moved into a branch, if it can be."""
    variable = declaration.variable
    at = next((at for at, each in enumerate(rest) if _mentions([each], variable)), None)
    if at is None or variable in variables_read(rest[at]):
        return None
    user, later = rest[at], rest[at + 1 :]
    merged: Statement
    if isinstance(user, Assign):
        merged = Let(variable, user.value, mutable=variable in variables_assigned(later))
    elif isinstance(user, If) and not _mentions(later, variable):
        sides = {name: side for name, side in blocks(user).items() if _mentions(side, variable)}
        if len(sides) > 1:
            return None
        merged = replaced(user, **{name: [declaration, *side] for name, side in sides.items()})
    else:
        return None
    return [*rest[:at], merged, *later]


def with_early_breaks(block: Statements) -> Statements:
    """Turns `stop = true; if (c) { ... } if (stop) break;` into `if (!c) break; ...` and so on."""
    match block:
        case [*before, If(condition, body, []), If(leave, [Break()], []) as last]:
            for flag in _alternatives(leave):
                setter = next((e for e in before[::-1] if _sets(e, flag)), None)
                if isinstance(setter, Let | Assign) and setter.value is build.TRUE:
                    rest = with_early_breaks([*body, last])
                    return [*before, If(negated(condition), [Break()]), *rest]
    return block


def _alternatives(condition: Expr) -> list[Expr]:
    is_either = condition.op == "or"
    return [e for each in condition.args for e in _alternatives(each)] if is_either else [condition]


def _sets(statement: Statement, variable: Expr) -> bool:
    return any(variable_set(each) is variable for each in statements([statement]))
