"""Running a function without its source: the same code, with overloads for its globals."""

import builtins
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tilewise.language.core.tables import samplable
from tilewise.language.python.containers import indexable
from tilewise.language.python.user_code import captured_variables, is_users

Adapter = Callable[[Any], Any]
_OVERLOADED_MODULES = "builtins functools math numpy numpy.linalg numpy.random random".split()
_BUILTINS = "min max sorted any all int float bool map isinstance input open".split()


class _Module:
    def __init__(self, module: ModuleType, adapt: Adapter) -> None:
        self._module, self._adapt = module, adapt

    def __getattr__(self, name: str) -> Any:
        return _substitute(getattr(self._module, name), self._adapt)


class _Function:
    """Calls an overload, and has the attributes that were set on the original function."""

    def __init__(self, original: Any, overload: Callable[..., Any]) -> None:
        self._original, self._overload = original, overload

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self._overload(*args, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)


class _NumberType:
    """Converts symbolic values when called, and is otherwise as like the type as it can be."""

    def __init__(self, original: type, convert: Callable[..., Any]) -> None:
        self._original, self._convert, self.dtype = original, convert, np.dtype(original)

    def __call__(self, *args: Any) -> Any:
        return self._convert(*args)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._original)

    def __eq__(self, other: object) -> bool:
        return bool(self._original == other)

    def __hash__(self) -> int:
        return hash(self._original)


class _Array(np.ndarray[Any, Any]):
    """A captured array that a run-time value can index."""

    def __getitem__(self, index: Any) -> Any:
        return indexable(self.view(np.ndarray))[index]

    def sample(self, *position: Any, method: str = "linear") -> Any:
        return samplable(self.view(np.ndarray)).sample(*position, method=method)


def _substitute(thing: Any, adapt: Adapter) -> Any:
    if isinstance(thing, ModuleType):
        wanted = thing.__name__ in _OVERLOADED_MODULES
        return _Module(thing, adapt) if wanted or is_users(thing.__name__) else thing
    if type(thing) is np.ndarray:
        return thing.view(_Array)
    if is_users(type(thing).__module__) or not callable(thing):  # it must keep its attributes
        return thing
    overload = adapt(thing)
    if isinstance(thing, type):
        is_number = thing in (int, float, bool) or np.sctypeDict.get(thing.__name__) is thing
        return _NumberType(thing, overload) if is_number else overload
    return thing if overload is thing else _Function(thing, overload)


def with_overloads(function: FunctionType, adapt: Adapter) -> FunctionType:
    seen = {name: _substitute(each, adapt) for name, each in captured_variables(function).items()}
    seen.update({name: function.__globals__.get(name) for name in ("__name__", "__package__")})
    seen["__builtins__"] = {
        **vars(builtins),
        **{name: _substitute(getattr(builtins, name), adapt) for name in _BUILTINS},
        "__import__": lambda *args: _substitute(builtins.__import__(*args), adapt),
    }
    code = function.__code__
    cells = tuple(CellType(seen[name]) if name in seen else CellType() for name in code.co_freevars)
    duplicate = FunctionType(code, seen, function.__name__, function.__defaults__, cells)
    duplicate.__kwdefaults__ = function.__kwdefaults__
    return duplicate
