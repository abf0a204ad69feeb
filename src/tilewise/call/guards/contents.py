"""The state that an object of a compiled class keeps beside its attributes."""

import array
import collections
import contextvars
import datetime
import functools
import gc
import io
import mmap
import operator
import pickle
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.call.guards.conditions import Condition, has_items, still
from tilewise.call.transfers import on_host
from tilewise.errors import Error
from tilewise.language.numpy.random import is_generator
from tilewise.language.python.user_code import package_of
from tilewise.runtime.interop.frameworks import require_plain

_CACHED: Any = type(functools.cache(len))
_FIXED = (
    int, float, complex, str, bytes, range, np.number, np.bool_, np.dtype,
    datetime.date, datetime.time, datetime.timedelta, re.Pattern, types.CodeType,
    type(threading.Lock()), type(threading.RLock()),
)  # fmt: skip
_FIXED_BY_NAME = ("Decimal", "_lru_list_elem")
"""One is slow to import, and the other, a link in an `lru_cache`, cannot be."""
_ATTRIBUTES_ONLY = (types.SimpleNamespace, threading.local)
_HOLDERS: tuple[type, ...] = (
    slice, property, staticmethod, classmethod, operator.itemgetter, types.MethodType,
    types.MappingProxyType, types.GenericAlias, types.UnionType,
    type({}.keys()), type({}.values()), type({}.items()),
)  # fmt: skip
"""What they hold is all that they are, and never changes."""


class Contents(NamedTuple):
    conditions: Sequence[Condition] = ()
    held: Sequence[Any] = ()


def contents_of(thing: Any) -> Contents | None:
    """None if there is no way to tell whether they have changed."""
    kind = type(thing)
    if issubclass(kind, _FIXED + _ATTRIBUTES_ONLY) or kind.__name__ in _FIXED_BY_NAME:
        return Contents()
    if issubclass(kind, tuple | frozenset):
        return Contents(held=[*thing])
    if issubclass(kind, list | set | collections.deque):
        return Contents([has_items(items := [*thing], "{}", thing)], items)
    if issubclass(kind, dict):
        keys, values = [*thing], [*dict.values(thing)]
        checks = has_items(keys, "{}", thing), has_items(values, "dict.values({})", thing)
        return Contents(checks, [*keys, *values])
    if issubclass(kind, _HOLDERS):
        return Contents(held=gc.get_referents(thing))
    if issubclass(kind, functools.partial):
        unchanged = [] if thing.keywords else [Condition("not {}", (thing.keywords,))]
        return Contents(unchanged, [thing.func, thing.args, thing.keywords or None])
    if kind is _CACHED:
        return _of_cached(thing)
    if issubclass(kind, contextvars.ContextVar | weakref.ref):
        read = _variable if kind is contextvars.ContextVar else weakref.ref.__call__
        return Contents([still(value := read(thing), "{}({})", read, thing)], [value])
    if issubclass(kind, np.ndarray) and thing.dtype.kind != "T":  # long strings lie elsewhere
        objects = [np.ndarray.ravel(thing).tolist()] if thing.dtype.hasobject else []
        return Contents([_same(_elements, thing)], objects)
    if issubclass(kind, bytearray | array.array | memoryview | mmap.mmap):
        return _by(bytes, thing)
    if issubclass(kind, io.IOBase):
        is_output = thing in (sys.stdout, sys.stderr) or thing.closed or not thing.readable()
        return Contents() if is_output else None
    if hasattr(kind, "__next__") or is_generator(thing):  # to read one is to change it
        return None
    if hasattr(kind, "__get__") or (callable(thing) and hasattr(thing, "__name__")):
        return _of_routine(thing)
    if hasattr(kind, "__dlpack__"):
        return _of_foreign_array(thing)
    return _by(pickle.dumps, thing) or (_by(tuple, thing) if hasattr(kind, "__len__") else None)


def _of_foreign_array(values: Any) -> Contents | None:
    try:
        require_plain(_detached(values))
    except Error:  # as under `mx.grad`
        return None
    if package_of(type(values).__module__) == "jaxlib":  # they never change
        return Contents()
    return _by(_foreign_elements, values) or _by(pickle.dumps, values)


def _same(read: Callable[[Any], Any], thing: Any) -> Condition:
    return Condition("{}({}) == {}", (read, thing, read(thing)))


def _by(read: Callable[[Any], Any], thing: Any) -> Contents | None:
    try:
        return Contents([_same(read, thing)]) if read(thing) == read(thing) else None
    except Exception:  # each library has its own
        return None


def _elements(values: Any) -> tuple[Any, ...]:
    return values.shape, values.dtype, values.tobytes()


def _foreign_elements(values: Any) -> tuple[Any, ...]:
    return _elements(on_host(_detached(values)))


def _detached(values: Any) -> Any:
    """PyTorch itself refuses to lose a gradient unasked."""
    return values.detach() if hasattr(values, "detach") else values


def _variable(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return contextvars.Token.MISSING


def _of_routine(routine: Any) -> Contents:
    """Compiled code is fixed, but not a method's object or a function made into a ufunc."""
    owner = getattr(routine, "__self__", None)
    if hasattr(type(owner), getattr(routine, "__name__", "")):
        return Contents(held=[owner])
    is_ufunc = isinstance(routine, np.ufunc)
    return Contents(held=[*filter(callable, gc.get_referents(routine))] if is_ufunc else ())


def _of_cached(function: Any) -> Contents:
    """It may learn more answers, but must still have those that it has now."""
    held = [each for each in gc.get_referents(function) if each is not vars(function)]
    answers = next(each for each in held if type(each) is dict)
    kept = Condition("{}({}, {}, {})", (_starts_with, answers, [*answers], [*answers.values()]))
    others = (each for each in held if each is not answers and not isinstance(each, type))
    return Contents([kept], [*others, *answers.values()])


def _starts_with(answers: dict[Any, Any], keys: list[Any], values: list[Any]) -> bool:
    return (
        len(answers) >= len(keys)
        and all(map(operator.is_, answers.values(), values))
        and all(map(operator.is_, answers, keys))
    )
