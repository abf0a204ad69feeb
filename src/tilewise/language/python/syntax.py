"""Finding a function's syntax tree, and rewriting what operator overloading cannot reach.

Python runs the rewritten expressions itself. They call the helpers named here, which the evaluator
supplies. `match` statements are rewritten as `if` statements.
"""

import ast
import copy
import functools
import linecache
import pickle
import warnings
import weakref
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType
from typing import Any

from tilewise.language.python import bytecode

FunctionSyntax = ast.FunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef
_ACCUMULATING = ("sum", "min", "max", "any", "all", "len", "next")
_found: dict[int, FunctionSyntax] = {}
"""Syntax trees by the id of their code, since equal code can come from different files."""


def definition_of(function: FunctionType) -> FunctionSyntax | None:
    """The function's syntax, if its source is at hand, unchanged, and can be evaluated."""
    code = function.__code__
    if found := _found.get(id(code)):
        return found
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    found = _find(code, code.co_filename, source)
    if found is None:  # the file may have been edited and reloaded
        linecache.checkcache(code.co_filename)
        source = "".join(linecache.getlines(code.co_filename, function.__globals__))
        found = _find(code, code.co_filename, source)
    if found:
        _found[id(code)] = found
        weakref.finalize(code, _found.pop, id(code), None).atexit = False
    return found


@functools.lru_cache(maxsize=1024)
def _find(code: CodeType, filename: str, source: str) -> FunctionSyntax | None:
    for candidate in _definitions(source).get(code.co_firstlineno, ()):
        if found := _as_compiled(candidate, code):
            return found if can_evaluate(found, outermost=True) else None
    return None


def _as_compiled(candidate: FunctionSyntax, code: CodeType) -> FunctionSyntax | None:
    """`candidate` if `code` was compiled from it, without its asserts if they were left out."""
    fresh = _compile_alone(candidate, code, optimize=0)
    if bytecode.is_same(fresh, code):
        return candidate
    for level in (1, 2):  # as under -O and -OO
        if bytecode.is_same(_compile_alone(candidate, code, level), code):
            return _Optimized().visit(copy.deepcopy(candidate))  # type: ignore[no-any-return]
    return candidate if bytecode.is_instrumented(fresh, code, candidate) else None


class _Optimized(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.copy_location(ast.Constant(False), node) if node.id == "__debug__" else node


@functools.lru_cache(maxsize=32)
def _definitions(source: str) -> dict[int, list[FunctionSyntax]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    by_line: dict[int, list[FunctionSyntax]] = {}
    for node in ast.walk(tree):
        if isinstance(node, FunctionSyntax):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            by_line.setdefault(first, []).append(node)
    return by_line


def _compile_alone(definition: FunctionSyntax, like: CodeType, optimize: int) -> CodeType:
    outer: Any = ast.parse(f"def outer({', '.join(like.co_freevars)}): pass")
    inner = bare(definition)
    outer.body[0].body = [ast.Expr(inner) if isinstance(inner, ast.Lambda) else inner]
    if like.co_name not in like.co_freevars:  # a recursive function finds itself among the globals
        outer.body[0].body.insert(0, ast.Global([like.co_name]))
    ast.fix_missing_locations(outer)
    try:
        with warnings.catch_warnings(action="ignore"):
            flags = like.co_flags & 0x1000000
            code: CodeType = compile(outer, "", "exec", flags, optimize=optimize)
    except SyntaxError:
        code = compile("", "", "exec")
    for _ in range(2):
        code = next((each for each in code.co_consts[::-1] if isinstance(each, CodeType)), code)
    return code


def bare(definition: FunctionSyntax) -> FunctionSyntax:
    """A shallow copy without decorators."""
    undecorated = copy.copy(definition)
    if isinstance(undecorated, ast.FunctionDef):
        undecorated.decorator_list = []
    return undecorated


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes under `node`, without entering nested functions and classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from own_nodes(child)


def can_evaluate(definition: FunctionSyntax, outermost: bool = False) -> bool:
    for node in own_nodes(definition):
        if isinstance(node, ast.Yield | ast.YieldFrom | ast.Global):
            return False
        if isinstance(node, ast.Nonlocal) and outermost:
            return False
        if isinstance(node, ast.Name) and node.id == "super":
            return False
        native = node.finalbody if isinstance(node, ast.Try) else []
        if isinstance(node, ast.Match) and not as_ifs(node):
            native = [node]
        inside = own_nodes(ast.Module(native, []))
        if any(isinstance(each, ast.Return | ast.Break | ast.Continue) for each in inside):
            return False
    return True


@functools.lru_cache(maxsize=16384)
def compiled(node: ast.expr | ast.stmt, filename: str) -> CodeType:
    """`node`, rewritten, as code for `eval`."""
    rewritten = _Rewriter().visit(pickle.loads(pickle.dumps(node)))  # a quick deep copy
    if isinstance(rewritten, ast.AnnAssign):  # Python never evaluates a local variable's
        rewritten.annotation = ast.Constant(None)
    tree = ast.Expression(rewritten) if isinstance(node, ast.expr) else ast.Module([rewritten], [])
    with warnings.catch_warnings(action="ignore"):
        mode = "eval" if isinstance(node, ast.expr) else "exec"
        code: CodeType = compile(ast.fix_missing_locations(tree), filename, mode)
    return code


def name_of_item(site: Hashable) -> str:
    """What a `for` statement, or a `for` clause inside `sum()`, calls its item."""
    return ast.unparse(site.target) if isinstance(site, ast.For) else site[0]  # type: ignore[index]


def _helper(name: str, like: ast.AST, *args: ast.expr) -> ast.Call:
    return ast.copy_location(ast.Call(ast.Name("$" + name, ast.Load()), list(args), []), like)


def _lambda(body: ast.expr, *names: str) -> ast.expr:
    arguments = ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])
    return ast.copy_location(ast.Lambda(arguments, body), body)


def _assigns(*nodes: ast.AST) -> bool:
    """Whether a `:=` in `nodes` would bind the wrong variable from inside a lambda."""
    return any(isinstance(inner, ast.NamedExpr) for node in nodes for inner in ast.walk(node))


class _Rewriter(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        if _assigns(*node.values[1:]):
            return node
        name = "and" if isinstance(node.op, ast.And) else "or"
        return functools.reduce(lambda a, b: _helper(name, node, a, _lambda(b)), node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _helper("not", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        if _assigns(node.body, node.orelse):
            return node
        return _helper("if", node, node.test, _lambda(node.body), _lambda(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        return node if _assigns(*node.comparators[1:]) else self._chain(node, node.left, 0)

    def _chain(self, node: ast.Compare, left: ast.expr, link: int) -> ast.expr:
        """`a < b < c` as `a < b and b < c`, evaluating `b` once."""
        operator, right = node.ops[link], node.comparators[link]
        last = link == len(node.ops) - 1
        operand = right if last else ast.Name(f"$link{link}", ast.Load())
        comparable = _helper("comparable", node, left)
        test: ast.expr = ast.copy_location(ast.Compare(comparable, [operator], [operand]), node)
        if isinstance(operator, ast.In | ast.NotIn):
            test = _helper("in", node, left, operand)
            test = test if isinstance(operator, ast.In) else _helper("not", node, test)
        if isinstance(operator, ast.Is | ast.IsNot):
            test = _helper("is", node, left, operand)
            test = test if isinstance(operator, ast.Is) else _helper("not", node, test)
        if last:
            return test
        rest = _helper("and", node, test, _lambda(self._chain(node, operand, link + 1)))
        return ast.copy_location(ast.Call(_lambda(rest, f"$link{link}"), [right], []), node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        node.value = _helper("indexable", node, node.value)
        outer: Any = node
        while isinstance(node.ctx, ast.Store) and isinstance(outer, ast.Subscript):
            wrapper: Any = outer.value
            wrapper.func.id, outer = "$assignable", wrapper.args[0]
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store):
            node.value = _helper("settable", node, node.value)
        elif node.attr == "sample":
            node.value = _helper("samplable", node, node.value)
        return node

    def visit_ListComp(self, node: _Comprehension) -> ast.expr:
        self.generic_visit(node)
        for clause in node.generators:
            clause.iter = _helper("counted", clause.iter, clause.iter)
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if (
            isinstance(node.func, ast.Name)
            and node.func.id in _ACCUMULATING
            and node.args
            and isinstance(node.args[0], ast.GeneratorExp | ast.ListComp)
            and not _assigns(node.args[0])
        ):
            return self._accumulate(node, node.args[0])
        node.func = _helper("callable", node, node.func)
        return node

    def _accumulate(self, call: ast.Call, source: ast.GeneratorExp | ast.ListComp) -> ast.expr:
        """`sum(term for ...)` as loops round an accumulator, so that they can stay loops."""
        accumulator = ast.Name("$accumulator", ast.Load())
        inner: ast.expr = _helper("add term", source.elt, accumulator, source.elt)
        for clause in reversed(source.generators):
            for condition in reversed(clause.ifs):
                inner = _helper(
                    "if", condition, condition, _lambda(inner), _lambda(ast.Constant(None))
                )
            item = ast.Tuple([ast.Name("$item", ast.Load())], ast.Load())
            unpacked = ast.ListComp(inner, [ast.comprehension(clause.target, item, [], 0)])
            site = ast.Constant(
                (ast.unparse(clause.target), clause.iter.lineno, clause.iter.col_offset)  # type: ignore[arg-type]
            )
            body = _lambda(ast.copy_location(unpacked, source), "$item")
            counted: Any = clause.iter  # `each` counts for itself, and must see a range as one
            inner = _helper("each", counted, accumulator, site, counted.args[0], body)
        whole = _helper(
            "accumulate", call, call.func, _lambda(inner, "$accumulator"), *call.args[1:]
        )
        whole.keywords = call.keywords
        return whole


def _test(pattern: ast.pattern, subject: ast.expr, bound: list[ast.stmt]) -> ast.expr | None:
    """The condition for `pattern`, if it looks only at numbers. Captures are added to `bound`."""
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
    """The equivalent `if` statements. None if a pattern takes classes, mappings or `*rest`."""
    name = f"$subject {statement.lineno}"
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
