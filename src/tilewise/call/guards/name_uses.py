"""The names that a function's bytecode uses, and on which lines."""

import dis
import functools
import re
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Literal, NamedTuple

from tilewise.language.python.bytecode import is_synthetic

UseKind = Literal[
    "global", "variable", "attribute", "pair", "bare call", "text", "import", "probe", "reflection"
]

_KINDS: dict[str, UseKind] = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), "global"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"), "attribute"),
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"), "attribute"),
}
_REFLECTIVE = """
    getattr hasattr vars dir globals eval exec __dict__ __getattribute__ __getstate__ attrgetter
    methodcaller asdict astuple getmembers getattr_static
""".split()
_LITERAL_ARGUMENTS = re.compile(
    r"(PUSH_NULL )?LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (LOAD_(CONST|FAST\w*|SMALL_INT) )?(PRE)?CALL\b"
)
_LONGEST_CALL = 12


class NameUse(NamedTuple):
    """One use of a name, in one of these ways, on one line.

    A pair is an attribute with the name before it, as in `np.load`. A bare call has no arguments. A
    probe asks for an attribute that may be missing, and reflection for one of any name.
    """

    kind: UseKind
    name: str
    line: int


@functools.lru_cache(maxsize=4096)
def names_used_in(code: CodeType) -> tuple[NameUse, ...]:
    """The uses of names in `code`, and in the functions inside it."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    found = [
        NameUse(kind, name, (step.positions and step.positions.lineno) or code.co_firstlineno)
        for index, step in enumerate(steps)
        if not is_synthetic(step)
        for kind, name in _names_used_at(code, steps, index)
    ]
    inner = (names_used_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return sum(inner, tuple(found))


def _names_used_at(
    code: CodeType, steps: Sequence[dis.Instruction], index: int
) -> Iterator[tuple[UseKind, str]]:
    operation, operand = steps[index].opname, steps[index].argval
    if operation in _KINDS:
        yield _KINDS[operation], operand
        if _KINDS[operation] == "attribute":
            yield "pair", f"{_owner(steps[:index], operation)}.{operand}"
        after = (each for each in steps[index + 1 : index + 3] if each.opname != "PUSH_NULL")
        if (call := next(after, None)) and call.opname in ("PRECALL", "CALL") and not call.arg:
            yield "bare call", operand
        if operand in ("getattr", "hasattr") and (
            name := _literal_name(steps[index + 1 : index + _LONGEST_CALL])
        ):
            yield from (("attribute", name), ("probe", name))
        elif operand in _REFLECTIVE:
            yield "reflection", operand
        elif operand == "AttributeError":
            yield "probe", operand
    elif operation == "MATCH_CLASS":
        yield "reflection", "match"
    elif operation == "KW_NAMES":
        yield from (("text", name) for name in code.co_consts[steps[index].arg or 0])
    elif operation == "IMPORT_NAME":
        yield "import", "." * steps[index - 2].argval + operand
    elif "LOAD" in operation:
        kind: UseKind = "text" if "CONST" in operation else "variable"
        names = operand if isinstance(operand, tuple) else (operand,)
        yield from ((kind, name) for name in names if isinstance(name, str))


def _owner(before: Sequence[dis.Instruction], operation: str) -> str:
    if operation == "IMPORT_FROM":
        before = [each for each in before if each.opname == "IMPORT_NAME"]
    operand = before[-1].argval
    return str(operand[-1] if operand and type(operand) is tuple else operand).rpartition(".")[2]


def _literal_name(steps: Sequence[dis.Instruction]) -> str | None:
    """The attribute in a call such as `getattr(self.options, "gain", 1)`, from its arguments on."""
    if not _LITERAL_ARGUMENTS.match(" ".join(each.opname for each in steps)):
        return None
    name = next(each.argval for each in steps if each.opname == "LOAD_CONST")
    return name if isinstance(name, str) else None
