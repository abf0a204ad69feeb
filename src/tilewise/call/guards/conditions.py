"""The conditions under which a trace holds, compiled into one function.

Most say that an attribute is unchanged. Objects of compiled classes, such as lists and arrays, also
have hidden state, and each kind has its own test.
"""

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
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from tilewise.call.transfers import on_host
from tilewise.errors import Error
from tilewise.language.python.purity import is_generator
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
"""Immutable types, which are fully described by the objects that they refer to."""


class Condition(NamedTuple):
    text: str
    """A Python expression, with a `{}` for each of the `operands`."""
    operands: tuple[Any, ...]


class Guard:
    """A conjunction of conditions. Every warm call runs `holds`, so it is straight-line code."""

    def __init__(self, conditions: Sequence[Condition] = ()) -> None:
        scope: dict[str, Any] = {"same_number": _same_number, "identical": _identical}
        terms = []
        for text, operands in conditions:
            names = [f"v{len(scope) + index}" for index in range(len(operands))]
            scope.update(zip(names, operands, strict=True))
            terms.append(f"({text.format(*names)})")
        exec(_compiled(" and ".join(terms) or "True"), scope)
        self.holds: Callable[[], bool] = scope.pop("holds")
        self.is_needed = bool(conditions)


@functools.lru_cache(maxsize=256)
def _compiled(test: str) -> CodeType:
    # What has been deleted since raises, each kind of thing in its own way.
    source = f"def holds():\n try: return {test}\n except Exception: return False"
    return compile(source, "<guard>", "exec")


def unchanged(value: Any, text: str, *operands: Any) -> Condition:
    """The condition that the expression `text` gives `value` itself, or the same number."""
    if type(value) in (int, float):
        return Condition(
            f"(now := {text}) is {{}} or same_number(now, {{}})", (*operands, value, value)
        )
    return Condition(f"{text} is {{}}", (*operands, value))


def lacks(names: Iterable[str], text: str, *operands: Any) -> list[Condition]:
    """The conditions that the mapping which `text` gives has none of these keys."""
    names = frozenset(names)
    if len(names) > 3:
        return [Condition(f"{text}.keys().isdisjoint({{}})", (*operands, names))]
    return [Condition(f"{{}} not in {text}", (name, *operands)) for name in names]


def has_items(items: list[Any], text: str, *operands: Any) -> Condition:
    """The condition that the collection `text` holds these very objects, in this order."""
    return Condition(f"identical({text}, {{}})", (*operands, items))


def _identical(now: Any, before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _same_number(now: Any, before: Any) -> bool:
    return type(now) is type(before) and repr(now) == repr(before)


class HiddenState(NamedTuple):
    conditions: Sequence[Condition] = ()
    held: Sequence[Any] = ()


def hidden_state_of(thing: Any) -> HiddenState | None:
    """Returns conditions on an object's state, and what it holds; None if it cannot be checked."""
    kind = type(thing)
    if issubclass(kind, _FIXED + _ATTRIBUTES_ONLY) or kind.__name__ in _FIXED_BY_NAME:
        return HiddenState()
    if issubclass(kind, tuple | frozenset):
        return HiddenState(held=[*thing])
    if issubclass(kind, list | set | collections.deque):
        return HiddenState([has_items(items := [*thing], "{}", thing)], items)
    if issubclass(kind, dict):
        keys, values = [*thing], [*dict.values(thing)]
        checks = has_items(keys, "{}", thing), has_items(values, "dict.values({})", thing)
        return HiddenState(checks, [*keys, *values])
    if issubclass(kind, _HOLDERS):
        return HiddenState(held=gc.get_referents(thing))
    if issubclass(kind, functools.partial):
        no_keywords = [] if thing.keywords else [Condition("not {}", (thing.keywords,))]
        return HiddenState(no_keywords, [thing.func, thing.args, thing.keywords or None])
    if kind is _CACHED:
        return _of_cached(thing)
    if issubclass(kind, contextvars.ContextVar | weakref.ref):
        read = _variable if kind is contextvars.ContextVar else weakref.ref.__call__
        return HiddenState([unchanged(value := read(thing), "{}({})", read, thing)], [value])
    if issubclass(kind, np.ndarray) and thing.dtype.kind != "T":  # long strings lie elsewhere
        objects = [np.ndarray.ravel(thing).tolist()] if thing.dtype.hasobject else []
        return HiddenState([_same(_elements, thing)], objects)
    if issubclass(kind, bytearray | array.array | memoryview | mmap.mmap):
        return _by(bytes, thing)
    if issubclass(kind, io.IOBase):
        is_output = thing in (sys.stdout, sys.stderr) or thing.closed or not thing.readable()
        return HiddenState() if is_output else None
    if hasattr(kind, "__next__") or is_generator(thing):  # to read one is to change it
        return None
    if hasattr(kind, "__get__") or (callable(thing) and hasattr(thing, "__name__")):
        return _of_routine(thing)
    if hasattr(kind, "__dlpack__"):
        return _of_foreign_array(thing)
    return _by(pickle.dumps, thing) or (_by(tuple, thing) if hasattr(kind, "__len__") else None)


def _of_foreign_array(values: Any) -> HiddenState | None:
    try:
        require_plain(_detached(values))
    except Error:  # as under `mx.grad`
        return None
    if package_of(type(values).__module__) == "jaxlib":  # they never change
        return HiddenState()
    return _by(_foreign_elements, values) or _by(pickle.dumps, values)


def _same(read: Callable[[Any], Any], thing: Any) -> Condition:
    return Condition("{}({}) == {}", (read, thing, read(thing)))


def _by(read: Callable[[Any], Any], thing: Any) -> HiddenState | None:
    try:
        return HiddenState([_same(read, thing)]) if read(thing) == read(thing) else None
    except Exception:  # each library has its own
        return None


def _elements(values: Any) -> tuple[Any, ...]:
    return values.shape, values.dtype, values.tobytes()


def _foreign_elements(values: Any) -> tuple[Any, ...]:
    return _elements(on_host(_detached(values)))


def _detached(values: Any) -> Any:
    """Detaches a tensor. PyTorch itself refuses to lose a gradient unasked."""
    return values.detach() if hasattr(values, "detach") else values


def _variable(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return contextvars.Token.MISSING


def _of_routine(routine: Any) -> HiddenState:
    """Compiled code is fixed, but not a method's object or a function made into a ufunc."""
    owner = getattr(routine, "__self__", None)
    if hasattr(type(owner), getattr(routine, "__name__", "")):
        return HiddenState(held=[owner])
    is_ufunc = isinstance(routine, np.ufunc)
    return HiddenState(held=[*filter(callable, gc.get_referents(routine))] if is_ufunc else ())


def _of_cached(function: Any) -> HiddenState:
    """An `lru_cache` may gain entries, but must keep those that it has."""
    held = [each for each in gc.get_referents(function) if each is not vars(function)]
    answers = next(each for each in held if type(each) is dict)
    kept = Condition("{}({}, {}, {})", (_starts_with, answers, [*answers], [*answers.values()]))
    others = (each for each in held if each is not answers and not isinstance(each, type))
    return HiddenState([kept], [*others, *answers.values()])


def _starts_with(answers: dict[Any, Any], keys: list[Any], values: list[Any]) -> bool:
    return (
        len(answers) >= len(keys)
        and all(map(operator.is_, answers.values(), values))
        and all(map(operator.is_, answers, keys))
    )
