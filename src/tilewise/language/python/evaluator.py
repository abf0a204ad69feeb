"""Runs a function's statements on symbolic values. Python itself evaluates the expressions."""

import ast
import builtins
import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np

from tilewise.errors import LanguageError, LimitError
from tilewise.ir.kernel import Line
from tilewise.ir.routine import Name
from tilewise.language.core import limits
from tilewise.language.core.context import Frame, current
from tilewise.language.core.selection import negation
from tilewise.language.core.tables import samplable
from tilewise.language.core.values import Value, Vector, is_symbolic, values_in
from tilewise.language.explicit.arrays import ArrayView
from tilewise.language.numpy.overloads import overload_of
from tilewise.language.python import (
    branches,
    comprehensions,
    containers,
    loops,
    places,
    purity,
    syntax,
)
from tilewise.language.python.branches import BROKE, CONTINUED, EXITS, RESULT, RETURNED
from tilewise.language.python.containers import assignable, indexable
from tilewise.language.python.error_lines import locate
from tilewise.language.python.snapshots import Snapshot, settable
from tilewise.language.python.sourceless import with_overloads
from tilewise.language.python.user_code import captured_variables, is_users

_TAKE_FUNCTIONS = (
    map,
    filter,
    min,
    max,
    sorted,
    functools.reduce,
    itertools.accumulate,
    itertools.starmap,
)


def traceable(function: Any) -> Any:
    """What to call in place of `function`, so that it works on symbolic values."""
    function = _without_numba(function)
    if overload := purity.random_overload_of(function):
        return overload
    if inspect.isroutine(function) and purity.is_impure(function):
        return functools.partial(_refuse, function)
    if isinstance(function, FunctionType):
        rewritten_already = RETURNED in function.__globals__
        if is_traced(function) and not rewritten_already:
            return functools.partial(call, function)
    elif isinstance(function, MethodType):
        return functools.partial(traceable(function.__func__), function.__self__)
    elif isinstance(function, functools.partial):
        return functools.partial(traceable(function.func), *function.args, **function.keywords)
    elif isinstance(function, BuiltinMethodType) and function.__qualname__ == "list.sort":
        return functools.partial(_sort_in_place, function.__self__)
    elif isinstance(function, BuiltinMethodType) and (
        method := containers.method_overload_of(function)
    ):
        return method
    elif hasattr(function, "cache_clear") and is_users(getattr(function, "__module__", None)):
        cached = function  # run-time values are no keys
        return lambda *args, **options: (
            traceable(cached.__wrapped__) if is_symbolic([*args, *options.values()]) else cached
        )(*args, **options)
    elif is_users(type(function).__module__) and callable(function):
        return traceable(function.__call__)
    overload = overload_of(function) or function
    if any(function is each for each in _TAKE_FUNCTIONS):
        return lambda *args, **options: overload(
            *(traceable(each) if callable(each) else each for each in args),
            **{name: traceable(each) for name, each in options.items()},
        )
    return overload


def _refuse(function: Any, /, *args: Any, **options: Any) -> NoReturn:
    raise purity.refusal(function)


def is_traced(function: FunctionType) -> bool:
    module = function.__globals__.get("__name__")
    is_example = function.__code__.co_filename.startswith("<doctest")  # which borrows its module
    return is_users(module) or is_example or str(module).startswith("tilewise.library")


def _without_numba(function: Any) -> Any:
    """The Python function that Numba has compiled, or NumPy's type for one of Numba's."""
    if not type(function).__module__.startswith("numba."):
        return function
    as_type = np.sctypeDict.get(getattr(function, "name", ""), function)
    return getattr(function, "__wrapped__", as_type)


def _sort_in_place(items: Any, **options: Any) -> None:
    items[:] = traceable(sorted)(items, **options)


def call(function: FunctionType, /, *args: Any, **options: Any) -> Any:
    definition, code = syntax.definition_of(function), function.__code__
    if definition is None:
        with _entered(Frame({})), places.Call(code, code.co_filename):
            return with_overloads(function, traceable)(*args, **options)
    simple = not options and len(args) == code.co_argcount and not code.co_kwonlyargcount
    if simple and not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        arguments = dict(zip(code.co_varnames, args, strict=False))
    else:
        bound = _code_signature(function).bind(*args, **options)
        bound.apply_defaults()
        arguments = bound.arguments
    captured = captured_variables(function)
    with _guarding_captures(captured, definition, code.co_filename):
        package = {"__package__": function.__globals__.get("__package__")}  # for relative imports
        return _run(definition, code.co_filename, Frame({**package, **captured, **arguments}))


def _code_signature(function: FunctionType) -> inspect.Signature:
    """The signature of the function's code, whatever a decorator has made it claim."""
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return inspect.signature(bare)


@contextlib.contextmanager
def _guarding_captures(
    captured: dict[str, Any], definition: syntax.FunctionSyntax, filename: str
) -> Iterator[None]:
    """Refuses and undoes any store of a run-time value in an object outside the function."""
    memo = current().memo
    before = None if definition in memo else Snapshot([Frame(captured)])
    memo[definition] = None  # a function's first call shows what it does
    try:
        yield
    finally:
        spoiled = before.undo_symbolic_stores() if before else None
    if spoiled:
        error = LanguageError(
            f"this stores a run-time value in {spoiled}, which lies outside the function, but "
            "pixels share nothing; make it inside the function, or return the value"
        )
        raise locate(error, filename, definition)


@contextlib.contextmanager
def _entered(frame: Frame) -> Iterator[None]:
    frames = current().frames
    limits.CALL_DEPTH.check(len(frames) + 1)
    frame.variables.update(dict.fromkeys(EXITS, False), __builtins__=_BUILTINS)
    frame.variables.pop(RESULT, None)
    frames.append(frame)
    try:
        yield
    finally:
        frames.pop()


def _run(definition: syntax.FunctionSyntax, filename: str, frame: Frame) -> Any:
    frame.parameters = frozenset(each.arg for each in definition.args.args)
    with _entered(frame), places.Call(definition, filename):
        evaluator = _Evaluator(frame, filename)
        if isinstance(definition, ast.Lambda):
            return evaluator.evaluate(definition.body)
        evaluator.block(definition.body)
    result = frame.variables.get(RESULT)
    if frame.variables[RETURNED] is not True and result is not None:
        if not frame.variables[RETURNED].varies:
            frame.variables[RETURNED].concrete("")
        error = LanguageError(
            f"{definition.name} returns a value for some pixels only; end it with a `return`"
        )
        raise locate(error, filename, definition.body[-1])
    return result


class Closure:
    """A function defined inside a function that the evaluator is running."""

    def __init__(self, definition: ast.FunctionDef, filename: str, enclosing: Frame) -> None:
        self.definition, self.filename, self.enclosing = definition, filename, enclosing
        native: dict[str, Any] = {}
        exec(syntax.compiled(_signature_of(definition), filename), enclosing.variables, native)
        self.__wrapped__ = native[definition.name]
        self.__name__, self.__annotations__ = definition.name, self.__wrapped__.__annotations__

    def __call__(self, *args: Any, **options: Any) -> Any:
        nonlocals = (
            each for each in syntax.own_nodes(self.definition) if isinstance(each, ast.Nonlocal)
        )
        shared = frozenset(name for each in nonlocals for name in each.names)
        frame = Frame({**self.enclosing.variables, **self.__wrapped__(*args, **options)}, shared)
        frame.missing.update(self.enclosing.missing)
        result = _run(self.definition, self.filename, frame)
        self.enclosing.variables.update({name: frame.variables[name] for name in shared})
        return result


@functools.lru_cache(maxsize=1024)
def _signature_of(definition: ast.FunctionDef) -> ast.stmt:
    """The same definition, with a body that returns its arguments by name."""
    stub = syntax.bare(definition)
    names = [each.arg for each in syntax.own_nodes(stub.args) if isinstance(each, ast.arg)]
    arguments = ast.Dict(list(map(ast.Constant, names)), [ast.Name(n, ast.Load()) for n in names])
    assert isinstance(stub, ast.FunctionDef)
    stub.body = [ast.Return(arguments)]
    return stub


@functools.lru_cache(maxsize=4096)
def _assignment_to(target: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Assign([target], ast.Name("$item", ast.Load())), target)


@functools.lru_cache(maxsize=1024)
def _failure(assertion: ast.Assert) -> ast.stmt:
    args = [assertion.msg] if assertion.msg else []
    error = ast.Call(ast.Name("AssertionError", ast.Load()), args, [])
    return ast.copy_location(ast.Raise(error), assertion)


class _Evaluator:
    def __init__(self, frame: Frame, filename: str) -> None:
        self.frame, self.variables, self.filename = frame, frame.variables, filename

    def evaluate(self, node: ast.expr | ast.stmt) -> Any:
        try:
            return eval(syntax.compiled(node, self.filename), self.variables)
        except NameError as error:
            if error.name in self.frame.missing:
                raise self.frame.missing[error.name].with_traceback(error.__traceback__) from None
            raise

    def block(self, statements: Sequence[ast.stmt]) -> None:
        trace = current()
        outer = trace.line
        for at, statement in enumerate(statements):
            if branches.has_exited(self.frame) is not False:
                branches.unless_exited(self.frame, functools.partial(self.block, statements[at:]))
                return
            try:
                trace.line = Line(self.filename, statement.lineno)
                trace.count_statement()
                self.statement(statement)
            except Exception as error:
                locate(error, self.filename, statement)
                raise
            finally:
                trace.line = outer

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.If(test, body, orelse):
                condition = self.evaluate(test)
                branches.branch(condition, lambda: self.block(body), lambda: self.block(orelse))
            case ast.For(target, items, body, orelse):

                def iteration(item: Any) -> None:
                    self.assign(target, item)
                    self.block(body)

                otherwise = (lambda: self.block(orelse)) if orelse else None
                loops.run_for(self.frame, node, self.evaluate(items), iteration, otherwise)
            case ast.While(test, body, orelse):
                otherwise = (lambda: self.block(orelse)) if orelse else None
                holds = functools.partial(self.evaluate, test)
                loops.run_while(self.frame, node, holds, lambda: self.block(body), otherwise)
            case ast.Match() if ifs := syntax.as_ifs(node):
                self.block(ifs)
            case ast.With(managers, body):
                with contextlib.ExitStack() as stack:
                    for manager in managers:
                        entered = stack.enter_context(self.evaluate(manager.context_expr))
                        if manager.optional_vars:
                            self.assign(manager.optional_vars, entered)
                    self.block(body)
            case ast.Return(value):
                self.variables.update({RESULT: value and self.evaluate(value), RETURNED: True})
            case ast.Break() | ast.Continue():
                self.variables[BROKE if isinstance(node, ast.Break) else CONTINUED] = True
            case ast.FunctionDef() if syntax.can_evaluate(node):
                function: Any = Closure(node, self.filename, self.frame)
                for decorator in reversed(node.decorator_list):
                    function = self.evaluate(decorator)(function)
                self.variables[node.name] = function
            case ast.Try():
                self.attempt(node)
            case ast.Assert(test):
                failing = [_failure(node)]
                branches.branch(self.evaluate(test), lambda: None, lambda: self.block(failing))
            case ast.Raise() if any(each.varies for each in current().conditions):
                raise LanguageError(
                    "an exception cannot depend on a pixel's value; return a marker such as "
                    "math.nan, and check the result"
                )
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign() if current().effects:
                with naming(node, self.variables):
                    self.evaluate(node)
            case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
                self.evaluate(node)
                _remember_name(name, self.variables[name], name in self.frame.parameters)
            case ast.Nonlocal() | ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case _:
                self.evaluate(node)

    def attempt(self, node: ast.Try) -> None:
        node_count = current().node_count

        def require_plain_python() -> None:
            if node.handlers and current().node_count != node_count:
                refusal = LanguageError(
                    "compiled arithmetic raises no exceptions, so this `except` would never run; "
                    "test with `if` instead, as in `a / b if b else 0`"
                )
                raise locate(refusal, self.filename, node)

        try:
            self.block(node.body)
        except (LanguageError, LimitError):
            raise
        except Exception as error:
            for handler in node.handlers:
                if handler.type is None or isinstance(error, self.evaluate(handler.type)):
                    break
            else:
                raise
            require_plain_python()
            self.variables.update({handler.name: error} if handler.name else {})
            self.block(handler.body)
        else:
            require_plain_python()
            self.block(node.orelse)
        finally:
            for statement in node.finalbody:  # which `block` would skip after a `return`
                self.statement(statement)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        else:
            self.variables["$item"] = value
            self.evaluate(_assignment_to(target))
            del self.variables["$item"]


def _remember_name(name: str, value: Any, is_parameter: bool) -> None:
    trace = current()
    for each in value.held if type(value) is Vector else [value]:
        if isinstance(each, Value):
            trace.names.setdefault(each.expr, name)
            if not (trace.in_stencil or is_parameter):
                trace.image_names[each.expr] = name


def _is(value: Any, other: Any) -> Any:
    is_bool = isinstance(value, Value) and value.dtype.kind == "b" and isinstance(other, bool)
    return value == other if is_bool else value is other


def _accumulate(function: Any, run: Callable[[Any], None], *args: Any, **options: Any) -> Any:
    return comprehensions.accumulate(function, traceable(function), _entered, run, *args, **options)


_BUILTINS = {
    **vars(builtins),
    "$and": branches.both,
    "$or": branches.either,
    "$not": negation,
    "$if": branches.branch,
    "$in": containers.contains,
    "$is": _is,
    "$comparable": containers.comparable,
    "$has length": lambda items, length: isinstance(items, list | tuple) and len(items) == length,
    "$callable": traceable,
    "$indexable": indexable,
    "$assignable": assignable,
    "$samplable": samplable,
    "$settable": settable,
    "$accumulate": _accumulate,
    "$counted": places.counted,
    "$each": loops.run_for,
    "$add term": comprehensions.add_term,
}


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
    """Records the names that a kernel's assignment binds, so that generated code keeps them."""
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
