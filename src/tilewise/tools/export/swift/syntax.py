"""Swift's names, types and layout."""

import re
import textwrap
from collections.abc import Iterable, Iterator

from tilewise.codegen.names import comment, identifier
from tilewise.dtypes import DType

RESERVED = frozenset(
    """associatedtype deinit extension fileprivate func import in init inout internal is let nil
    open precedencegroup protocol repeat rethrows self subscript throws typealias defer guard
    encoder pipelines pixel colors swap""".split()
)
"""Users' names are never these, and have no capitals. So the host's own names all have one."""
_COLUMNS = 92
"""The room in a method's body."""


def type_of(dtype: DType) -> str:
    spelt = dtype.numpy.name.capitalize().replace("Ui", "UI")
    return "Float" if spelt == "Float32" else spelt


def camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda found: found[1].upper(), name)


def type_name(name: str) -> str:
    """`name` with a capital for each word. It keeps those that it has."""
    words = camel_case(name if re.fullmatch(r"[A-Za-z](_?[A-Za-z\d])*", name) else identifier(name))
    return words[0].upper() + words[1:]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}".rstrip() for line in lines]


def block(opening: Iterable[str] | str, body: Iterable[str]) -> list[str]:
    *before, last = [opening] if isinstance(opening, str) else opening
    return [*before, f"{last} {{", *indented(body), "}"]


def call(callee: str, *arguments: str) -> list[str]:
    """A call, on as few lines as hold it."""
    if len(line := f"{callee}({', '.join(arguments)})") <= _COLUMNS:
        return [line]
    lines: list[str] = []
    for each in arguments:
        if lines and len(lines[-1]) + len(each) < _COLUMNS - 5:
            lines[-1] += f" {each},"
        else:
            lines.append(f"{each},")
    return [f"{callee}(", *indented([*lines[:-1], lines[-1][:-1] + ")"])]


def declaration(head: str, parameters: Iterable[str], effects: str = "") -> list[str]:
    listed = ",\n".join(parameters).splitlines()
    return [f"{head}(", *indented(listed), f") {effects}".rstrip()]


def array(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def documentation(*paragraphs: str) -> Iterator[str]:
    for each in paragraphs:
        indent = " " * (len(each) - len(each.lstrip(" -")))
        lines = textwrap.wrap(comment(each), _COLUMNS, subsequent_indent=indent) or [""]
        yield from (f"/// {line}".rstrip() for line in lines)
