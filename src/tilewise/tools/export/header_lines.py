"""The layout of a header's lines, which break between the items of a list."""

import textwrap
from collections.abc import Iterable, Iterator

from tilewise.codegen.names import comment

_GLUE = "\0"
"""A space at which a line may not break."""


def listed(items: Iterable[object]) -> str:
    return ", ".join(str(each).replace(" ", _GLUE) for each in items)


def wrapped(line: str) -> Iterator[str]:
    indent = " " * (len(line) - len(line.lstrip()) + 6)
    parts = textwrap.wrap(line, 96, subsequent_indent=indent, break_long_words=False)
    return (comment(each.replace(_GLUE, " ")) for each in parts or [""])
