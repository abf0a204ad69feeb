"""Lowers a routine's steps to statements, keeping the branches and loops that the user wrote."""

import abc
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tilewise.dtypes import BOOL, DType
from tilewise.ir import build, kernel, routine
from tilewise.ir.expr import Expr
from tilewise.ir.inequalities import Facts
from tilewise.ir.kernel import Assign, Break, Buffer, For, Forever, If, Let, Line, Statement, Store
from tilewise.ir.passes.liveness import is_temporary
from tilewise.ir.passes.scopes import with_early_breaks, with_narrow_scopes
from tilewise.ir.passes.sorting_networks import expand_ranks
from tilewise.ir.passes.tidy import tidy
from tilewise.ir.routine import Branch, Element, Name, Read, Repeat, Step, Write
from tilewise.ir.statements import (
    Statements,
    blocks,
    map_blocks,
    map_statements,
    substituted,
    trip_count_of,
    variable_set,
)
from tilewise.ir.traverse import loop_parts, loop_result, rewrite
from tilewise.lower.blocks import loaded_as
from tilewise.lower.builder import Builder


class _Builder(Builder):
    """A builder that marks the variables for common subexpressions as compiler temporaries."""

    def add(self, *statements: Statement, **options: Any) -> None:
        start, declared = len(self.body), set(map(variable_set, statements))
        super().add(*statements, **options)
        temporaries = {
            each: build.variable(f"${each.attr.name}", each.dtype, each.lanes, each.bounds)
            for each in map(variable_set, self.body[start:])
            if each and each not in declared
        }

        def renamed(statement: Statement) -> Statements:
            return [substituted(statement, temporaries) if temporaries else statement]

        added, self.body[start:] = self.body[start:], []
        for each in added:  # the caller is yet to fill an empty body, which must stay the same list
            self.body += (
                map_statements([each], renamed) if any(blocks(each).values()) else renamed(each)
            )


class RoutineLowering(abc.ABC):
    """The lowering that all routines share. A subclass says where array elements lie."""

    def __init__(self, body: Sequence[Step], is_readable: bool = False) -> None:
        self.builder = _Builder(is_readable=is_readable)
        self.placed: dict[Expr, Expr] = {}
        """What to write for each expression, in the block being built."""
        self.lasting: dict[Expr, Expr] = {}
        """The entries of `placed` that are effects' results, and cannot be recomputed elsewhere."""
        self.facts = Facts()
        """The inequalities that the enclosing branches and loops imply."""
        self.in_loop = False
        self.first_names = {
            step.value: step.name
            for step in reversed(list(routine.steps(body)))
            if isinstance(step, Name)
        }

    @abc.abstractmethod
    def locate(self, element: Element) -> tuple[Buffer, Expr]: ...

    def tidied(self, body: Statements) -> Statements:
        body = tidy(body)
        if not self.builder.is_readable:
            return body
        return tidy(with_narrow_scopes(tidy(map_blocks(body, with_early_breaks))))

    def read(self, element: Element) -> Expr:
        return kernel.load(*self.locate(element))

    def write(self, element: Element, value: Expr) -> None:
        buffer, index = self.locate(element)
        self.builder.add(Store(buffer, index, build.cast(value, buffer.dtype)))

    def value(self, expr: Expr) -> Expr:
        return rewrite([expr], self.expanded, self.placed)[0]

    def expanded(self, expr: Expr) -> Expr:
        return expand_ranks([expr])[0] if expr.op == "rank" else expr

    @contextlib.contextmanager
    def _inside(self, body: Statements, facts: Facts) -> Iterator[None]:
        outside, self.placed = self.placed, dict(self.placed)
        known, self.facts = self.facts, facts
        with self.builder.inside(body):
            yield
        self.placed, self.facts = {**self.lasting, **outside}, known

    def _declare(self, name: str, expr: Expr, lasting: bool = False) -> Expr:
        """A new variable, which stands for `expr` from here on."""
        variable = build.variable(name, expr.dtype, bounds=expr.bounds)
        self.placed[expr] = variable
        if lasting:
            self.lasting[expr] = variable
        return variable

    def result(self, variable: Expr) -> Expr:
        return self._declare(self.first_names.get(variable, variable.attr.name), variable, True)

    def name(self, name: str, expr: Expr) -> Expr:
        value = self.value(expr)
        if value.op == "const" or (
            value.op == "var" and (name.startswith("$") or not is_temporary(value))
        ):
            return value
        variable = self._declare(name, expr)
        self.builder.add(Let(variable, value))
        part, constant = build.split_constant(expr) if expr.dtype.is_integer else (None, 0)
        if part and constant and self.placed[part].op != "var":
            # `x + 1` was constant-folded into `x`'s sum, but should still be written with `x`.
            self.placed[part] = build.add(variable, -constant)
        return variable

    def block(self, body: Sequence[Step]) -> None:
        if not self.builder.is_readable:
            for step in body:
                self.step(step)
            return
        reads: dict[tuple[Element, DType], Expr] = {}
        for step, following in itertools.zip_longest(body, body[1:]):
            if isinstance(step, Read):
                first = reads.setdefault((step.element, step.variable.dtype), step.variable)
                if first is not step.variable:
                    self.placed[step.variable] = self.lasting[step.variable] = self.placed[first]
                    continue
            elif not isinstance(step, Name | Line):
                reads.clear()
            match step, following:  # in `array[i] = name = value`, the name should come first
                case Write(_, value), Name(name, named) if named in (value, *value.args):
                    self.name(name, named)
            self.step(step)

    def step(self, step: Step) -> None:
        add = self.builder.add
        match step:
            case Name("$place", value) if self.builder.is_readable:
                self.placed[value] = self.name("$place", self._unclamped(value))
            case Name(name, value):
                self.name(name, value)
            case Read(variable, element):
                loaded = loaded_as(self.read(element), element.array.dtype, variable.dtype)
                add(Let(self.result(variable), loaded))
            case Write(element, value):
                self.write(element, self.value(value))
            case Branch():
                self._branch(step)
            case Repeat():
                self._repeat(step)

    def _unclamped(self, index: Expr) -> Expr:
        """`index`, without the clamps and wrapping that the loops round it make needless."""
        is_at_most = self.facts.prove_at_most
        if index.op == "select" and index.args[0].op == "lt":
            (low, high), otherwise = index.args[0].args, index.args[2]
            return otherwise if low.dtype.is_integer and is_at_most(high, low) else index
        if index.op not in ("min", "max") or index.args[1].op != "const":
            return index
        inner, limit = self._unclamped(index.args[0]), index.args[1]
        is_within = is_at_most(inner, limit) if index.op == "min" else is_at_most(limit, inner)
        return inner if is_within else build.rebuild(index, (inner, limit))

    def _branch(self, branch: Branch) -> None:
        condition, sides = branch.condition, (branch.body, branch.otherwise)
        if condition.op == "not":
            condition, sides = condition.args[0], sides[::-1]
        joins = {each.value: each.name for each in reversed(branch.joins)}
        if any(map(_does_something, sides)):
            statement = If(self.name("$condition", condition))
            choices = {each: found for each in joins if (found := _sides_of(each, condition))}
            variables = {e: build.variable(joins[e], e.dtype, bounds=e.bounds) for e in choices}
            unchanged: dict[Expr, int | None] = {}
            for choice, values in choices.items():
                # Where one side leaves a variable alone, the variable starts with that value.
                side = unchanged[choice] = next(
                    (s for s in (1, 0) if self._is_at_hand(values[s])), None
                )
                first = build.const(0, choice.dtype) if side is None else self.value(values[side])
                self.builder.add(Let(variables[choice], first, mutable=True))
            self.builder.add(statement)
            for side, block in enumerate((statement.body, statement.otherwise)):
                with self._inside(block, self.facts.given(condition, holds=not side)):
                    self.block(sides[side])
                    for choice, values in choices.items():
                        if side != unchanged[choice]:
                            self.builder.add(Assign(variables[choice], self.value(values[side])))
            self.placed.update(variables)
        for join in branch.joins:
            self.name(join.name, join.value)

    def _is_at_hand(self, expr: Expr) -> bool:
        return expr.op == "const" or (expr in self.placed and self.placed[expr].op == "var")

    def _repeat(self, repeat: Repeat) -> None:
        builder, counter, loop = self.builder, repeat.counter, repeat.carrying
        _, _, initials, updates = loop_parts(loop)
        variables = []
        for which, (carried, initial) in enumerate(zip(loop.attr.carried, initials, strict=True)):
            variables.append(self._declare(carried.attr.name, carried))
            builder.add(Let(variables[-1], self.value(initial), mutable=True))
            result = loop_result(loop, which)
            self.placed[result] = self.lasting[result] = variables[-1]
        statement: For | Forever = Forever(trips=trip_count_of(loop))
        facts = self.facts
        if counter:
            facts = facts.with_at_most(counter.start, counter.variable)
            facts = facts.with_at_most(counter.variable, counter.stop, less=1)
            start, stop, step = map(self.value, counter[1:])
            statement = For(counter.variable, start, stop, step, trips=trip_count_of(loop))
        builder.add(statement)
        in_loop, self.in_loop = self.in_loop, True
        with self._inside(statement.body, facts):
            self.block(repeat.body)
            # Everything is computed from the old values before any is replaced.
            negated = repeat.leave.op == "not"
            leave, *latest = map(
                self._copy, (repeat.leave.args[0] if negated else repeat.leave, *updates)
            )
            builder.body += map(Assign, variables, latest)
            with builder.when(build.invert(leave) if negated else leave):
                builder.add(Break())
        self.in_loop = in_loop

    def _copy(self, expr: Expr) -> Expr:
        value = self.value(expr)
        if value.op == "const":
            return value
        variable = build.variable("$next", value.dtype)
        self.builder.add(Let(variable, value))
        return variable


def _sides_of(join: Expr, condition: Expr) -> tuple[Expr, Expr] | None:
    """The values of `join` where `condition` holds and where not, if it selects by that."""
    if join.op == "select" and join.args[0] is condition:
        return join.args[1], join.args[2]
    for operand, other in (join.args, join.args[::-1]) if join.op in ("and", "or") else ():
        decided = build.FALSE if join.op == "and" else build.TRUE
        if join.dtype is BOOL and operand in (condition, build.invert(condition)):
            return (
                (other, decided)
                if (operand is condition) == (join.op == "and")
                else (decided, other)
            )
    return None


def _does_something(body: Sequence[Step]) -> bool:
    """Whether `body` has an effect or an assignment. If neither side has, a branch is a select."""
    return any(
        not isinstance(step, Line | Branch)
        and not (isinstance(step, Name) and step.value.op == "const")
        for step in routine.steps(body)
    )
