"""Tidies lowered statements, so that they read as a person would have written them."""

import dataclasses
from collections import Counter

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Atomic, Break, For, If, Kernel, Let, Statement, statements
from tilewise.ir.passes import Pass
from tilewise.ir.passes.liveness import is_temporary, with_copies_merged, without_dead_code
from tilewise.ir.statements import (
    Statements,
    blocks,
    map_blocks,
    map_statements,
    replaced,
    substituted,
    variable_declared,
    variable_set,
    variables_assigned,
    variables_read,
)

_DEEPEST_INLINED = 6


@Pass.TIDY()
def tidy(body: Statements) -> Statements:
    body = with_wide_scopes(body)
    body = with_copies_merged(without_dead_code(body))
    body = without_dead_code(map_blocks(body, _with_branches_joined))
    uses = count_uses(body)
    body = map_blocks(body, lambda block: _with_temporaries_inlined(block, uses))
    return map_statements(body, _without_empty_then)


def with_wide_scopes(body: Statements) -> Statements:
    """In Python a variable outlives the branch that set it, so it is declared before that."""
    return map_blocks(body, _with_wide_scopes)


def _with_wide_scopes(block: Statements) -> Statements:
    widened: Statements = []
    needed: set[Expr | None] = set()
    for statement in reversed(block):
        inside = list(statements([statement]))
        escaping = [v for each in inside[1:] if (v := variable_declared(each)) and v in needed]
        needed.update(variable for each in inside for variable in variables_read(each))
        needed.update(variable_set(each) for each in inside if isinstance(each, Assign))
        widened.append(_assigning(statement, set(escaping)) if escaping else statement)
        widened += [Let(each, _initial_value(each), mutable=True) for each in escaping]
    return widened[::-1]


def _initial_value(variable: Expr) -> Expr:
    """A value in `variable`'s range, so that code simplified for that range cannot trap."""
    return build.const(min(max(0, variable.bounds[0]), variable.bounds[1]), variable.dtype)


def _assigning(outer: Statement, declared: set[Expr]) -> Statement:
    def assign(statement: Statement) -> Statements:
        variable = variable_declared(statement)
        if variable is None or variable not in declared:
            return [statement]
        if isinstance(statement, Let) and statement.value.op != "simd":
            return [Assign(variable, statement.value)]
        result = build.variable("$result", variable.dtype)  # these two must declare their own
        return [replaced(statement, variable=result), Assign(variable, result)]

    return replaced(outer, **{k: map_statements(v, assign) for k, v in blocks(outer).items()})


def _breaks(block: Statements) -> bool:
    return bool(block) and isinstance(block[-1], Break)


def _with_branches_joined(block: Statements) -> Statements:
    """Merges adjacent branches on one variable, and moves what follows a `break` out of them."""
    joined: Statements = []
    for statement in block:
        if isinstance(statement, If) and statement.condition.op == "not":
            statement = If(statement.condition.args[0], statement.otherwise, statement.body)
        last = joined[-1] if joined else None
        if (
            isinstance(statement, If)
            and isinstance(last, If)
            and last.condition is statement.condition
            and last.condition.op == "var"
            and last.condition not in variables_assigned([last])
            and not (_breaks(last.body) or _breaks(last.otherwise))
        ):
            sides = last.body + statement.body, last.otherwise + statement.otherwise
            joined[-1] = If(last.condition, *map(_with_branches_joined, sides))
        else:
            joined.append(statement)
    flat: Statements = []
    for statement in joined:
        if isinstance(statement, If) and _breaks(statement.body):
            flat += [If(statement.condition, statement.body), *statement.otherwise]
        elif isinstance(statement, If) and _breaks(statement.otherwise):
            flat += [If(statement.condition, [], statement.otherwise), *statement.body]
        else:
            flat.append(statement)
    return flat


def count_uses(body: Statements) -> Counter[Expr]:
    return Counter(each for statement in statements(body) for each in variables_read(statement))


def inlinable(before: Statements, statement: Statement, uses: Counter[Expr]) -> Let | None:
    """The last of `before`, if it declares a constant that `statement` alone reads, and once."""
    if not before or isinstance(statement, For):  # which evaluates its end many times
        return None
    last = before[-1]
    if isinstance(last, Let) and not last.mutable and uses[last.variable] == 1:
        return last if last.variable in variables_read(statement) else None
    return None


def _with_temporaries_inlined(block: Statements, uses: Counter[Expr]) -> Statements:
    """Inlines each temporary whose only use is in the very next statement."""
    inlined: Statements = []
    depths: dict[Expr | None, int] = {}
    for statement in block:
        depth = 0
        while (
            (last := inlinable(inlined, statement, uses))
            and is_temporary(last.variable)
            and last.value.op != "simd"
            and depth + depths[last.variable] < _DEEPEST_INLINED
            and not isinstance(statement, Atomic)  # some targets print its operands twice
        ):
            statement = substituted(statement, {last.variable: last.value})
            depth += depths[last.variable] + 1
            inlined.pop()
        depths[variable_set(statement)] = depth
        inlined.append(statement)
    return inlined


def negated(condition: Expr) -> Expr:
    if condition.op in ("and", "or"):
        return (build.bit_or if condition.op == "and" else build.bit_and)(
            *map(negated, condition.args)
        )
    if condition.op in ("eq", "ne"):
        return (build.ne if condition.op == "eq" else build.eq)(*condition.args)
    if condition.op in ("lt", "le") and not condition.args[0].dtype.is_float:
        return (build.le if condition.op == "lt" else build.lt)(*reversed(condition.args))
    return build.invert(condition)


def _without_empty_then(statement: Statement) -> Statements:
    if isinstance(statement, If) and not statement.body:
        return [If(negated(statement.condition), statement.otherwise)]
    return [statement]


@Pass.DROP_UNUSED()
def without_unused_variables(kernel: Kernel) -> Kernel:
    """Drops the immutable variables that nothing reads. Unlike `without_dead_code`, only those."""

    def kept(statement: Statement) -> Statements:
        is_constant = isinstance(statement, Let) and not statement.mutable
        return [] if is_constant and variable_set(statement) not in uses else [statement]

    while True:
        uses = count_uses(kernel.body)
        if all(map(kept, statements(kernel.body))):
            return kernel
        kernel = dataclasses.replace(kernel, body=map_statements(kernel.body, kept))
