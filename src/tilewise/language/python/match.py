"""`match` statements, rewritten as `if` statements."""

import ast
import functools

_SUBJECT = "$subject"


def _test(pattern: ast.pattern, subject: ast.expr, bound: list[ast.stmt]) -> ast.expr | None:
    """None for a pattern that looks at more than numbers. Captures are added to `bound`."""
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(subject, [ast.Eq()], [value])
        case ast.MatchSingleton(value):
            return ast.Call(ast.Name("$is", ast.Load()), [subject, ast.Constant(value)], [])
        case ast.MatchAs(inner, name):
            bound += [ast.Assign([ast.Name(name, ast.Store())], subject)] if name else []
            return ast.Constant(True) if inner is None else _test(inner, subject, bound)
        case ast.MatchOr(patterns):
            captures: list[ast.stmt] = []
            tests = [_test(each, subject, captures) for each in patterns]
            return None if captures else _joined(ast.Or(), tests)
        case ast.MatchSequence(patterns):
            length = ast.Constant(len(patterns))
            fits = ast.Call(ast.Name("$has length", ast.Load()), [subject, length], [])
            items = [
                ast.Subscript(subject, ast.Constant(at), ast.Load()) for at in range(len(patterns))
            ]
            tests = [_test(*pair, bound) for pair in zip(patterns, items, strict=True)]
            return _joined(ast.And(), [fits, *tests])
    return None


def _joined(operator: ast.boolop, tests: list[ast.expr | None]) -> ast.expr | None:
    present = [each for each in tests if each]
    if len(present) < len(tests):
        return None
    return ast.BoolOp(operator, present) if present[1:] else present[0]


@functools.lru_cache(maxsize=1024)
def as_ifs(statement: ast.Match) -> list[ast.stmt] | None:
    """None if some pattern takes classes, mappings or `*rest`, which Python must match itself."""
    name = f"{_SUBJECT} {statement.lineno}"
    rest: list[ast.stmt] = []
    for case in reversed(statement.cases):
        bound: list[ast.stmt] = []
        test = _test(case.pattern, ast.Name(name, ast.Load()), bound)
        if test is None:
            return None
        guarded = [ast.If(case.guard, case.body, rest)] if case.guard else case.body
        rest = [_located(ast.If(test, [*bound, *guarded], rest), case.pattern)]
    first = ast.Assign([ast.Name(name, ast.Store())], statement.subject)
    return [_located(first, statement.subject), *rest]


def _located(statement: ast.stmt, like: ast.AST) -> ast.stmt:
    return ast.fix_missing_locations(ast.copy_location(statement, like))
