"""Whether a function's code was compiled from the source that is at hand."""

import ast
import dis
import re
from collections.abc import Iterator
from types import CodeType

from tilewise.language.python.user_code import nested_code

SourceSpan = tuple[int, ...]
"""The first and last line, and the first and last column."""
Mark = tuple[str, str, SourceSpan]
"""An instruction that does part of the work, with its operand and its span in the source."""
Edge = tuple[Mark | None, bool | None, Mark | None]
"""A mark, the outcome of any test of it, and the mark that can come next. None is the start."""

# These differ between a function compiled alone and in its module.
_INCIDENTAL = ("PUSH_NULL", "EXTENDED_ARG", "NOP", "RESUME", "COPY_FREE_VARS")
_WORK = (
    "LOAD_", "STORE_", "DELETE_", "BINARY_", "UNARY_", "BUILD_", "CALL", "IMPORT_", "COMPARE_OP",
    "IS_OP", "CONTAINS_OP", "RETURN_CONST",
)  # fmt: skip
_OF_ASSERTS = ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ONWARD = ("JUMP_FORWARD", "JUMP_BACKWARD")


def is_same(fresh: CodeType, code: CodeType) -> bool:
    return _raw(fresh) == _raw(code) or _fingerprint(fresh) == _fingerprint(code)


def _raw(code: CodeType) -> tuple[object, ...]:
    """A quicker key than `_fingerprint`, which differs for some functions that are the same."""
    constants = [
        _raw(each) if isinstance(each, CodeType) else repr(each) for each in code.co_consts
    ]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


def _fingerprint(code: CodeType) -> list[object]:
    marks: list[object] = []
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            marks.append(_fingerprint(step.argval))
        elif step.opcode in dis.hasjrel:
            marks.append((step.opname, step.positions and step.positions[:2]))
        elif step.opname not in _INCIDENTAL:
            marks.append((step.opname.replace("METHOD", "ATTR"), repr(step.argval)))
    return marks


def is_instrumented(fresh: CodeType, code: CodeType, definition: ast.AST) -> bool:
    """Whether `code` is `fresh` with what an import hook adds, as pytest and type checkers do.

    It must do all the same work, from the same spans and in the same order, but inside asserts,
    which may be rewritten. Whatever else it does must belong to a statement as a whole: work from
    a part of a line, or from no statement, is what an edit has since taken away.
    """
    nodes = [*ast.walk(definition)]
    asserts = [_span(each) for each in nodes if isinstance(each, ast.Assert)]
    spare = [*asserts, *map(_span, _annotations(nodes))]
    whole = {
        _span(n) for n in nodes if isinstance(n, ast.stmt | ast.arg) and type(n) is not ast.Pass
    }
    expected, found = _marks(fresh), _marks(code)
    kept = {mark for mark, span in expected.items() if not _is_within(span, spare)}
    added = (span for mark, span in found.items() if mark not in expected)
    return (
        _parameters(fresh) == _parameters(code)
        and all(s in whole or _is_within(s, spare) or s[1] < code.co_firstlineno for s in added)
        and all(_same_assertion(expected, found, each) for each in asserts)
        and set(_edges(fresh, kept)) == set(_edges(code, kept))
    )


def is_synthetic(step: dis.Instruction) -> bool:
    """Whether the instruction comes from no source text at all."""
    first, last, start, stop = step.positions or dis.Positions()
    return start is not None and (first, start) == (last, stop)


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _annotations(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    for node in nodes:
        if annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
            yield annotation


def _span(node: ast.stmt | ast.expr | ast.arg) -> SourceSpan:
    return node.lineno, node.end_lineno or 0, node.col_offset, node.end_col_offset or 0


def _is_within(span: SourceSpan, others: list[SourceSpan]) -> bool:
    first, last, start, stop = span
    return any((a, c) <= (first, start) and (last, stop) <= (b, d) for a, b, c, d in others)


def _same_assertion(
    expected: dict[Mark, SourceSpan], found: dict[Mark, SourceSpan], assertion: SourceSpan
) -> bool:
    """Compares an assert loosely: names and comparisons may move, and constants stay unfolded."""
    before, after = (
        {(*mark[:2], span) for mark, span in each.items() if _is_within(span, [assertion])}
        for each in (expected, found)
    )
    moved = {mark[:2] for mark in before if mark[0] in ("LOAD", "COMPARE_OP")}
    replaced = {mark[2] for mark in before - after if mark[0] == "CONST"}
    return moved <= {mark[:2] for mark in after} and not any(
        operation == "CONST" and span in replaced for operation, _, span in after - before
    )


def _steps(code: CodeType) -> Iterator[tuple[dis.Instruction, Mark | None]]:
    """Each instruction with its mark. A superinstruction comes once for each of its halves."""
    for step in dis.get_instructions(code):
        name, operand, span = step.opname, step.argval, _span_of(step)
        if not name.startswith(_WORK) or name in _OF_ASSERTS or is_synthetic(step):
            yield step, None
        elif "FAST" in name or "DEREF" in name:
            variables = operand if isinstance(operand, tuple) else (operand,)
            for verb, variable in zip(
                re.findall("LOAD|STORE|DELETE", name), variables, strict=True
            ):
                yield step, (verb, variable, span[:1])
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST"):
            is_value = operand is not None and not isinstance(operand, CodeType)
            where = span[:1] if isinstance(operand, tuple) else span  # such as a call's keywords
            yield step, ("CONST", repr(operand), where) if is_value else None
        else:
            yield step, ("LOAD" if name.startswith("LOAD") else name, str(operand), span)


def _span_of(step: dis.Instruction) -> SourceSpan:
    return tuple(each or 0 for each in step.positions or dis.Positions())


def _marks(code: CodeType) -> dict[Mark, SourceSpan]:
    return {
        mark: _span_of(step) for each in nested_code(code) for step, mark in _steps(each) if mark
    }


def _edges(outermost: CodeType, kept: set[Mark]) -> Iterator[Edge]:
    """How control passes among the marks that are `kept`."""
    for code in nested_code(outermost):
        steps = [*_steps(code)]
        index_of = {step.offset: index for index, (step, _) in reversed([*enumerate(steps)])}
        origins = [
            (index + 1, mark)
            for index, (step, mark) in enumerate(steps)
            if mark in kept and step.opname not in _ENDS
        ]
        for start, origin in ((0, None), *origins):
            # A test counts as the mark's only if no other work lies between them.
            pending: set[tuple[int, bool | None, bool]] = {(start, None, True)}
            seen = set(pending)
            while pending:
                index, outcome, is_direct = pending.pop()
                step, mark = steps[index]
                if mark in kept:
                    yield origin, outcome, mark
                    continue
                is_direct = is_direct and outcome is None and mark is None
                following = {
                    (index_of.get(offset, index + 1), test if is_direct else outcome, is_direct)
                    for offset, test in _exits(step)
                }
                pending |= following - seen
                seen |= following


def _exits(step: dis.Instruction) -> list[tuple[int, bool | None]]:
    """The offsets that can come next, -1 for the one after, each with its test's outcome."""
    if step.opname in _ENDS:
        return []
    if step.opcode not in dis.hasjrel:
        return [(-1, None)]
    if step.opname.startswith(_ONWARD):
        return [(step.argval, None)]
    jumps_if = "TRUE" in step.opname or "NOT_NONE" in step.opname
    return [(step.argval, jumps_if), (-1, not jumps_if)]
