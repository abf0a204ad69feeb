"""Source is trusted when an import hook has added to the code, and not when it has been edited."""

import ast
import linecache
import subprocess
import sys

import numpy as np
import pytest
from _pytest.assertion.rewrite import rewrite_asserts

import tilewise as tw
from tilewise.language.python.syntax import definition_of

SIGNAL = np.array([1, 5, 9], np.int32)
PROGRAM = '''
def body(a, level: int = 4):
    """Says nothing."""
    assert level > 0 and len(a.shape) == 1, "too low"
    total = 0
    for step in range(3):
        assert all(each < 5 for each in (step, 1))

        if a[0] > level and step:
            total += a[0] - step

        else:
            total -= 1
    if not total > 0:
        return 0
    total = total * 2
    return total + 1
'''


class Counting(ast.NodeTransformer):
    """Puts a call before each statement, as profilers and type checkers do."""

    def visit(self, node):
        self.generic_visit(node)
        if not isinstance(node, ast.stmt) or isinstance(node, ast.FunctionDef | ast.Expr):
            return node
        call = ast.Expr(ast.Call(ast.Name("id", ast.Load()), [ast.Constant(0)], []))
        return [ast.fix_missing_locations(ast.copy_location(call, node)), node]


class Doubling(ast.NodeTransformer):
    def visit_Subscript(self, node):
        doubled = ast.BinOp(node, ast.Mult(), ast.Constant(2))
        return ast.fix_missing_locations(ast.copy_location(doubled, node))


HOOKS = {
    "pytest": lambda tree: rewrite_asserts(tree, PROGRAM.encode()),
    "counting": Counting().visit,
}


def imported(path, hook=lambda tree: None, optimize=0):
    path.write_text(PROGRAM)
    tree, scope = ast.parse(PROGRAM), {}
    hook(tree)
    exec(compile(tree, str(path), "exec", optimize=optimize), scope)
    return scope["body"]


def in_python(body, level=4):
    return [body(np.array([each]), level) for each in SIGNAL]


def test_a_stencil_in_a_test_may_assert_and_branch(device):
    @tw.stencil
    def clipped(a, level: tw.Const):
        assert level > 0, "the level is positive"
        if a[0] > level:
            return level
        return a[0]

    assert clipped(SIGNAL, 4, device=device).tolist() == [1, 4, 4]
    with pytest.raises(AssertionError, match="the level is positive"):
        clipped(SIGNAL, -4, device=device)


@pytest.mark.parametrize("hook", HOOKS)
def test_instrumented_code_may_branch(hook, tmp_path):
    body = imported(tmp_path / "program.py", HOOKS[hook])
    assert tw.stencil(body)(SIGNAL).tolist() == in_python(body)


@pytest.mark.parametrize("level", [1, 2])
def test_asserts_that_were_left_out_stay_out(level, tmp_path):
    body = imported(tmp_path / "program.py", optimize=level)
    assert tw.stencil(body)(SIGNAL, -1).tolist() == in_python(body, -1)


def test_an_optimizing_interpreter_may_branch(tmp_path):
    path = tmp_path / "program.py"
    path.write_text(f"import tilewise as tw{PROGRAM}print(tw.stencil(body)([1, 5, 9], -1))")
    assert subprocess.check_output([sys.executable, "-OO", path], text=True) == "[ 0 13 29]\n"


def test_a_hook_that_changes_expressions_is_not_passed_over(tmp_path):
    assert definition_of(imported(tmp_path / "program.py", Doubling().visit)) is None


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* 2", "* 3"),
        ("total + 1", "total"),
        ("total + 1", "total - 1"),
        ("return total + 1", ""),
        ("total = total * 2", ""),
        ("total = total * 2", "pass" + " " * 13),
        ("total = total * 2", "'a string as long'"[:16] + "'"),
        ("    total = total * 2", "        total = total * 2"),
        ("level and step", "level or  step"),
        ("not total", "    total"),
        ("return 0", "return 1"),
        ("return 0", "return  "),
        ("else:", ""),
        ("step\n\n", "step\n            break\n"),
        ("1))\n\n", "1))\n        total += 1\n"),
        ("1))\n\n", "1))\n        assert step\n"),
        ("level > 0", "level < 0"),
        ("each < 5", "each < 1"),
        ("a, level", "level, a"),
    ],
)
def test_instrumented_code_is_not_taken_for_edited_source(hook, old, new, tmp_path):
    path = tmp_path / "program.py"
    body = imported(path, HOOKS[hook])
    edited = PROGRAM.replace(old, new)
    assert ast.dump(ast.parse(edited)) != ast.dump(ast.parse(PROGRAM))
    path.write_text(edited)
    linecache.checkcache(str(path))
    assert definition_of(body) is None
