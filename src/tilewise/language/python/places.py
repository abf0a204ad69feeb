"""The place in a stencil's code that is being traced: which calls lead to it, in which iterations.

A place follows from the syntax alone. It does not depend on line numbers, on what encloses the
stencil, on which branches are traced, or on how often a loop is retraced or whether it is
unrolled. Calls are read off Python's stack on demand, so other code pays next to nothing.
"""

import ast
import collections
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tilewise.errors import LanguageError
from tilewise.language.core.context import current
from tilewise.language.python.syntax import FunctionSyntax
from tilewise.language.python.user_code import nested_code

Source = FunctionSyntax | CodeType
"""A function's syntax, or its code if it runs without its source."""
_Span = tuple[int | None, ...]
_Calls = tuple[Any, ...]


class Place(NamedTuple):
    name: str
    """All that is known while compiling, as the same text in every process."""
    iterations: tuple[Any, ...]
    """The iteration of each enclosing loop: an integer, perhaps a run-time one."""


@dataclass(eq=False)
class _Scope:
    """A block that is being traced. It is a context manager."""

    visits: collections.Counter[_Calls] = field(default_factory=collections.Counter, init=False)
    """Tells apart what a loop that Python runs itself repeats, as `map` does."""

    def __enter__(self) -> None:
        _scopes().append(self)

    def __exit__(self, *_: object) -> None:
        _scopes().pop()

    def visit(self, calls: _Calls) -> int:
        self.visits[calls] += 1
        return self.visits[calls]


@dataclass(eq=False)
class Call(_Scope):
    source: Source
    filename: str
    frame: FrameType = field(default_factory=lambda: sys._getframe(2))
    stencil_depth: int = field(default_factory=lambda: current().stencil_depth)


@dataclass(eq=False)
class Iteration(_Scope):
    loop: dict[_Calls, int]
    """Which visit this run of the loop is. Its iterations share that, however often traced."""
    number: Any
    """An integer, or the signal to raise so that the loop is retraced with a counter."""


def _scopes() -> list[_Scope]:
    return current().memo.setdefault(_Scope, [])  # type: ignore[no-any-return]


def _comprehensions() -> dict[FrameType, list[int]]:
    """For each frame that is in a comprehension, how far each of its `for` clauses has got."""
    return current().memo.setdefault(_comprehensions, {})  # type: ignore[no-any-return]


def counted(items: Iterable[Any]) -> Iterator[Any]:
    """Counts a comprehension's iterations, also against the limits, since Python runs it itself."""
    trace, running, frame = current(), _comprehensions(), sys._getframe(1)
    clauses = running.setdefault(frame, [])
    clauses.append(0)
    for item in items:
        trace.count_statement()
        yield item
        clauses[-1] += 1
    clauses.pop()
    if not clauses:
        del running[frame]


def here() -> Place:
    """The caller's place within the innermost stencil. No two calls give the same."""
    depth, scopes = current().stencil_depth, _scopes()
    functions = [each for each in scopes if isinstance(each, Call) and each.stencil_depth == depth]
    if not functions:
        raise LanguageError("call tw.random or tw.normal from a function, as in a lambda")
    calls, visits, iterations = tuple(_calls(functions)), [], []
    outer: _Scope = functions[0]
    for scope in scopes[scopes.index(outer) :]:
        if isinstance(scope, Iteration):
            if isinstance(scope.number, BaseException):
                raise scope.number
            visits.append(scope.loop.get(calls) or scope.loop.setdefault(calls, outer.visit(calls)))
            iterations.append(scope.number)
            outer = scope
    return Place(repr((calls, visits, outer.visit(calls))), tuple(iterations))


def _calls(functions: list[Call]) -> Iterator[Any]:
    """The texts of `functions`, then their calls and comprehensions that are under way."""
    yield from (_outline(each.source)[0] for each in functions)
    frame: FrameType | None = sys._getframe()
    while frame and frame is not functions[0].frame:
        code = frame.f_code
        if sources := [each.source for each in functions if each.filename == code.co_filename]:
            span = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
            numbers = (_outline(each)[1].get(span) for each in reversed(sources))
            if number := next(filter(None, numbers), None):
                yield number
        yield from ((count,) for count in reversed(_comprehensions().get(frame, [])))
        frame = frame.f_back


@functools.lru_cache(maxsize=256)
def _outline(source: Source) -> tuple[str, dict[_Span, int]]:
    """A function's text without layout or docstring, and a number for each call in it."""
    spans: Iterable[_Span]
    if isinstance(source, CodeType):
        parts = list(nested_code(source))
        numbers = [n for each in parts for n in each.co_consts if isinstance(n, int | float)]
        text = repr([*((each.co_name, each.co_code, each.co_names) for each in parts), numbers])
        spans = (span for each in parts for span in each.co_positions() if None not in span)
    else:
        body: list[Any] = [source.body] if isinstance(source, ast.Lambda) else source.body
        body = [each for each in body if not _is_comment(each)]
        text = "\n".join([getattr(source, "name", ""), *map(ast.unparse, body)])
        calls = (node for each in body for node in ast.walk(each) if isinstance(node, ast.Call))
        spans = ((n.lineno, n.end_lineno, n.col_offset, n.end_col_offset) for n in calls)
    return text, {span: number for number, span in enumerate(dict.fromkeys(spans), 1)}


def _is_comment(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
