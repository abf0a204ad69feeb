"""Keeping the user's names: each assignment in a kernel says what its values are called."""

import ast
import contextlib
from collections.abc import Iterator
from typing import Any

from tilewise.errors import LanguageError
from tilewise.ir.routine import Name
from tilewise.language.context import current
from tilewise.language.explicit.arrays import ArrayView
from tilewise.language.values import values_in


def _assigned(target: ast.expr) -> Iterator[str]:
    match target:
        case ast.Name(name):
            yield name
        case ast.Tuple(items) | ast.List(items):
            for item in items:
                yield from _assigned(item)
        case ast.Subscript(container) | ast.Starred(container):
            yield from _assigned(container)


@contextlib.contextmanager
def naming(
    statement: ast.Assign | ast.AugAssign | ast.AnnAssign, variables: dict[str, Any]
) -> Iterator[None]:
    """Encloses the evaluation of `statement`."""
    match statement:
        case ast.AugAssign(ast.Name(name)) if isinstance(variables.get(name), ArrayView):
            raise LanguageError(
                f"{name} is a view of an array. To change the array, index it, as in "
                f"{name}[i] += 1; to leave it alone, take {name} with .copy()"
            )
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    names = [name for target in targets for name in _assigned(target)]
    before = {value.expr for name in names for value in values_in(variables.get(name))}
    yield
    for name in names:
        held = variables.get(name)
        if isinstance(held, ArrayView):
            held.element.array.name = held.element.array.name or name
        for value in values_in(held):
            if value.expr not in before:
                current().record(Name(name, value.expr))
