"""Reachability analysis: from a function to everything outside it that its code can read."""

import builtins
import collections
import contextlib
import enum
import importlib.util
import operator
import os
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tilewise.call.guards.conditions import Condition, Guard, hidden_state_of, lacks, unchanged
from tilewise.call.guards.coverage import CodeLine, Coverage, is_installed
from tilewise.call.guards.name_uses import NameUse, UseKind, names_used_in
from tilewise.errors import LanguageError
from tilewise.language.definition import Definition
from tilewise.language.python import purity
from tilewise.language.python.error_lines import SourceLine
from tilewise.language.python.purity import is_generator, makes_generators
from tilewise.language.python.user_code import (
    LOGGING,
    NUMERICAL,
    defaults_of,
    is_compiled,
    is_frozen,
    is_users,
    package_of,
    slots_of,
)

_PLAIN = {
    int, float, bool, str, bytes, type(None), type(...), type(NotImplemented),
    *(each for each in np.sctypeDict.values() if each is not np.void),
}  # fmt: skip
_TORCH_ATTRIBUTES = ("_parameters", "_buffers", "_modules")
"""Where a `torch.nn.Module` keeps what looks like its attributes."""
_BY_THE_USER, _BY_A_PACKAGE = "user", "package"
_IMMUTABLE_CLASS = 1 << 8
_MARKERS = ("builtins", "abc", "typing", "enum", "types", "argparse")
"""Classes of these modules give no methods that read an instance's attributes."""

NamesByKind = dict[UseKind, dict[str, CodeLine]]


class NeedsCoverage(Exception):
    """What to check, or whether to refuse, depends on which lines run."""


class _Path(NamedTuple):
    """How the analysis reached an object."""

    location: CodeLine | None
    """The line that names the object or its holder. None if no line does."""
    whole: bool = False
    """Whether a library's code had its holder, and may have read any attribute."""
    name: str = ""


_UNNAMED = _Path(None)


def build_guard(
    definition: Definition, constants: Sequence[tuple[str, Any]], coverage: Coverage | None
) -> Guard:
    """Builds a guard on what a function can reach. Only attributes that code names matter."""
    names: NamesByKind = collections.defaultdict(dict)
    start = definition.line.filename, definition.line.number
    while True:  # methods that come into reach bring names of their own
        walk = _Walk(names, coverage)
        walk.add(definition.function, _Path(start))
        for name, value in constants:
            walk.add(value, _Path(names["variable"].get(name, start)))
        walk.finish()
        if not walk.is_stale():
            break
    for thing, location in walk.unchecked[:1]:
        line = f"\n{SourceLine(*location)}" if location[0] else ""
        raise LanguageError(f"{purity.refusal(thing)}{line}")
    return Guard([*walk.conditions.values()])


class _Walk:
    def __init__(self, names: NamesByKind, coverage: Coverage | None) -> None:
        self.conditions: dict[Hashable, Condition] = {}
        self.unchecked: list[tuple[Any, CodeLine]] = []
        self._names, self._coverage = names, coverage
        self._known = sum(map(len, names.values()))
        self._pending: collections.deque[tuple[Any, _Path]] = collections.deque()
        self._seen: dict[Hashable, Any] = {}

    def is_stale(self) -> bool:
        """Whether the walk found names that it did not have from the start."""
        return sum(map(len, self._names.values())) > self._known

    def add(self, thing: Any, path: _Path) -> None:
        """Queues `thing`. Named objects go first, so that they are not visited as unnamed."""
        if type(thing) not in _PLAIN:
            (self._pending.appendleft if path.location else self._pending.append)((thing, path))

    def finish(self) -> None:
        while self._pending:
            thing, path = self._pending.popleft()
            kind = type(thing)
            narrow = path._replace(whole=False)
            if issubclass(kind, ModuleType):
                if self._is_new(thing, narrow, path.name):
                    self._module(thing, narrow)
            elif callable(thing) and not path.whole and self._is_unrepeatable(thing, path.name):
                self._uncheckable(thing, path)
            elif issubclass(kind, type):
                self._class(thing, narrow)
            elif kind is FunctionType:
                if self._is_new(thing, narrow):
                    self._function(thing, narrow)
            elif self._is_new(thing, path):
                self._object(thing, path)

    def _is_unrepeatable(self, function: Any, name: str) -> bool:
        names = self._names
        if makes_generators(function):
            return name in names["bare call"]
        if purity.draws_random_numbers(function):
            return not any(
                each in names["text"] or each in names["attribute"] for each in purity.SEEDS
            )
        return purity.is_impure(function)

    def _is_new(self, thing: Any, path: _Path, name: str = "") -> bool:
        """Whether this visit could find more than earlier ones."""
        key = id(thing), path.whole, name
        if (key, True) in self._seen or (key, bool(path.location)) in self._seen:
            return False
        self._seen[key, bool(path.location)] = thing
        return True

    def _needed_coverage(self) -> Coverage:
        if self._coverage is None:
            raise NeedsCoverage
        return self._coverage

    def _uncheckable(self, thing: Any, path: _Path) -> None:
        self._needed_coverage()
        if path.location:
            self.unchecked.append((thing, path.location))

    def _require(self, *conditions: Condition) -> None:
        for each in conditions:
            self.conditions.setdefault((each.text, *map(id, each.operands)), each)

    def _function(self, function: FunctionType, path: _Path) -> None:
        self._attributes(function, path, may_gain=bool(self._names["probe"]))
        self.add(vars(function).get("__wrapped__"), path)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if is_users(function.__globals__.get("__name__")):
            self._code(function, cells)
        elif function is os.getenv:
            self.add(os.environ, path)
        elif function is importlib.import_module:
            for name in self._names["text"].keys() & sys.modules.keys():
                self._entry(sys.modules, name, path)
        elif package_of(function.__module__) != "tilewise":  # it may wrap the user's functions
            inside = [*map(_held_by, cells.values()), *vars(function).get("registry", {}).values()]
            for each in filter(callable, inside):
                self.add(each, _UNNAMED)

    def _code(self, function: FunctionType, cells: Mapping[str, Any]) -> None:
        code, coverage = function.__code__, self._coverage
        locations = {line: (code.co_filename, line) for _, _, line in code.co_lines() if line}
        if coverage and coverage.lines.keys().isdisjoint(locations.values()):
            return
        self._require(unchanged(code, "{}.__code__", function))  # autoreload swaps it
        variables: dict[str, _Path] = {}
        for use in names_used_in(code):
            here = code.co_filename, use.line
            if location := coverage.lines.get(here) if coverage else here:
                self._name_use(function, use, location)
                if use.kind == "variable":
                    variables.setdefault(use.name, _Path(location, name=use.name))
        for name in cells.keys() & variables.keys():
            if (value := _held_by(cells[name])) is not NotImplemented:
                self._require(unchanged(value, "{}.cell_contents", cells[name]))
                self.add(value, variables[name])
        if function.__defaults__:
            self._require(unchanged(function.__defaults__, "{}.__defaults__", function))
        for name, value in (function.__kwdefaults__ or {}).items():
            self._require(unchanged(value, "{}.__kwdefaults__[{}]", function, name))
        for name, value in defaults_of(function).items():
            self.add(value, variables.get(name, _UNNAMED))

    def _name_use(self, function: FunctionType, use: NameUse, location: CodeLine) -> None:
        kind, name, _ = use
        scope = function.__globals__
        if kind == "global" and name.isidentifier():  # or else an import hook made it up
            self._global(function, name, _Path(location))
        elif kind == "import":
            full = importlib.util.resolve_name(name, scope.get("__package__") or "__main__")
            for module in {full, package_of(full)} & sys.modules.keys():
                self._entry(sys.modules, module, _Path(location))
        elif kind == "reflection":
            self._needed_coverage()
            for each in [*scope] if name in ("globals", "eval", "exec") else ():
                if not each.startswith("__"):
                    self._entry(scope, each, _UNNAMED)
            name = _BY_A_PACKAGE if is_installed(function.__code__.co_filename) else _BY_THE_USER
        if kind not in ("global", "import"):
            self._names[kind].setdefault(name, location)

    def _global(self, function: FunctionType, name: str, path: _Path) -> None:
        scope = function.__globals__
        if name in scope:
            self._entry(scope, name, path)
        else:
            self._require(*lacks([name], "{}", scope))
            if name in vars(builtins):
                self._entry(vars(builtins), name, path)

    def _entry(self, mapping: Mapping[str, Any], name: str, path: _Path) -> None:
        self._require(unchanged(mapping[name], "{}[{}]", mapping, name))
        self.add(mapping[name], path._replace(name=name))

    def _is_reflected(self, owner: Any) -> bool:
        """Whether some code may have asked `owner` for an attribute by a computed name."""
        by = self._names["reflection"]
        return _BY_THE_USER in by or (
            _BY_A_PACKAGE in by
            and (id(owner) in self._needed_coverage().passed or _is_from_a_package(owner))
        )

    def _wanted(self, present: Iterable[str], path: _Path, reflects: bool) -> dict[str, _Path]:
        """Which of an object's attributes may have been read, and the path to each."""
        named, texts = self._names["attribute"], self._names["text"]
        wanted = {}
        for name in present:
            if name in named:
                wanted[name] = path._replace(location=path.location and named[name])
            elif not isinstance(name, str) or name.startswith("__"):
                continue
            elif path.whole:
                wanted[name] = path
            elif reflects:
                wanted[name] = _Path(path.location and texts.get(name))
        return wanted

    def _attributes(self, owner: Any, path: _Path, may_gain: bool, reflects: bool = True) -> None:
        """Guards the attributes in `__dict__`, fetched each time: a thread may have its own."""
        attrs, reflects = vars(owner), reflects and self._is_reflected(owner)
        for name, inner in self._wanted([*attrs], path, reflects).items():
            self._require(unchanged(attrs[name], "{}.__dict__[{}]", owner, name))
            self.add(attrs[name], inner._replace(name=name))
        if path.whole or (may_gain and reflects):
            self._require(Condition("{}.__dict__.keys() == {}", (owner, {*attrs})))
        elif may_gain:
            self._require(*lacks(self._names["attribute"].keys() - attrs, "{}.__dict__", owner))

    def _module(self, module: ModuleType, path: _Path) -> None:
        attrs = vars(module)
        by_user, pairs = is_users(attrs.get("__name__")), self._names["pair"]
        known_as = path.name, str(attrs.get("__name__")).rpartition(".")[2]
        reflects = by_user and self._is_reflected(module)
        for name, inner in self._wanted([*attrs], path, reflects).items():
            if not by_user:  # `beam.load` is no use of `np.load`
                locations = (pairs.get(f"{each}.{name}") for each in known_as)
                inner = _Path(path.location and next(filter(None, locations), None))
            self._entry(attrs, name, inner)
        for name in self._names["attribute"].keys() - attrs if "__getattr__" in attrs else ():
            for pair in {f"{each}.{name}" for each in known_as} & pairs.keys():
                with contextlib.suppress(AttributeError, ImportError):  # loaded when asked for
                    self.add(getattr(module, name), _Path(path.location and pairs[pair], name=name))
        if by_user:
            self._require(*lacks(self._names["attribute"].keys() - attrs, "{}", attrs))
            self.add(attrs.get("__getattr__"), path)
            self._class(type(module), path)

    def _class(self, kind: type, path: _Path) -> None:
        if not self._is_new(kind, path):
            return
        # Python calls special methods unasked, and a library's base class may call any.
        is_called = bool if _has_library_base(kind) else _is_special
        for base in kind.__mro__[:-1]:
            attrs, by_user = vars(base), _is_users_class(base)
            wanted = self._wanted([*attrs], path, by_user and bool(self._names["reflection"]))
            if by_user:
                called = (n for n in attrs if is_called(n) and _is_method(attrs[n]))
                wanted |= dict.fromkeys(called, path)
                parents = filter(_is_users_class, base.__mro__[1:])
                inherited = (name for each in parents for name in vars(each) if _is_special(name))
                self._require(
                    unchanged(base.__mro__, "{}.__mro__", base),
                    *lacks({*self._names["attribute"], *inherited} - attrs.keys(), "{}", attrs),
                    *(unchanged(attrs[name], "{}[{}]", attrs, name) for name in wanted),
                )
            for name, inner in wanted.items():
                self.add(attrs[name], inner)
        for member in kind.__members__.values() if issubclass(kind, enum.Enum) else ():
            self.add(member, path)
        if is_users(type(kind).__module__):
            self.add(type(kind), path)

    def _object(self, thing: Any, path: _Path) -> None:
        kind = type(thing)
        if path.whole and is_generator(thing):  # to draw from it is refused by name
            return
        if kind.__module__ != "builtins":
            self._class(kind, path._replace(whole=False))
        if _is_part_of_a_library(thing):
            return
        has_dict = kind.__dictoffset__ or is_compiled(kind)
        attrs = getattr(thing, "__dict__", None) if has_dict else None
        attrs = attrs if isinstance(attrs, dict) else None
        is_wrapper = bool(attrs and "__wrapped__" in attrs)  # a stencil, or what a decorator made
        path = path._replace(whole=not is_wrapper and self._is_read_whole(thing, path))
        if issubclass(kind, operator.attrgetter | operator.methodcaller):
            self._needed_coverage()
            self._names["reflection"].setdefault(_BY_THE_USER, ("", 0))
        elif is_compiled(kind) or _is_array(kind):
            self._contents(thing, path)
        is_settled = issubclass(kind, enum.Enum) or (is_wrapper and not is_users(kind.__module__))
        if attrs is not None:
            self._attributes(thing, path, may_gain=not is_settled, reflects=not is_settled)
            self.add(attrs.get("__wrapped__"), path)
            self.add(attrs.get("_value_"), path)
        if attrs and any(base.__module__ == "torch.nn.modules.module" for base in kind.__mro__):
            for store in _TORCH_ATTRIBUTES:
                held = attrs[store]
                for name, inner in self._wanted([*held], path, self._is_reflected(thing)).items():
                    self._require(unchanged(held[name], "{}.__dict__[{}][{}]", thing, store, name))
                    self.add(held[name], inner)
        slots = slots_of(kind)
        for name, inner in self._wanted(slots, path, self._is_reflected(thing)).items():
            value = _in_slot(slots[name], thing)
            self._require(unchanged(value, "{}({}, {})", _in_slot, slots[name], thing))
            self.add(value, inner)
        if is_users(kind.__module__) and not is_settled:
            self._require(unchanged(kind, "type({})", thing))

    def _is_read_whole(self, thing: Any, path: _Path) -> bool:
        kind = type(thing)
        package = package_of(kind.__module__)
        if package in LOGGING or issubclass(kind, enum.Enum) or _is_array(kind):
            return False
        if package == "tilewise" or kind is type(os.environ):  # their code is not recorded
            return True
        if _has_library_base(kind) and id(thing) in self._needed_coverage().handed:
            if purity.is_impure(kind):
                self._uncheckable(thing, path)
            return True
        if self._coverage and id(thing) in self._coverage.handed and not is_compiled(kind):
            self.add(thing, _Path(None, whole=True))
        return path.whole

    def _contents(self, thing: Any, path: _Path) -> None:
        contents = hidden_state_of(thing)
        if contents is None:
            self._uncheckable(thing, path)
            return
        self._require(*contents.conditions)
        texts = self._names["text"]
        if issubclass(type(thing), dict) and not path.whole and not texts.keys().isdisjoint(thing):
            for key, value in dict.items(thing):  # a table of settings, of which it names some
                self.add(value, _Path(path.location and texts.get(key)))
            path = _UNNAMED
        for each in contents.held:
            self.add(each, path)


def _held_by(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return NotImplemented


def _in_slot(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return NotImplemented


def _is_special(name: str) -> bool:
    return name.startswith("__") and name not in ("__module__", "__doc__")


def _is_users_class(kind: type) -> bool:
    return is_users(kind.__module__) and not kind.__flags__ & _IMMUTABLE_CLASS


def _is_method(value: Any) -> bool:
    """Whether `value` is a method that the user wrote, however it is decorated."""
    inner = getattr(value, "__func__", None) or getattr(value, "fget", None) or value
    is_python = hasattr(inner, "__globals__") or hasattr(inner, "__wrapped__")
    return is_python and is_users(getattr(inner, "__module__", None))


def _is_array(kind: type) -> bool:
    return hasattr(kind, "__dlpack__") and (is_compiled(kind) or not is_users(kind.__module__))


def _has_library_base(kind: type) -> bool:
    """Whether a class inherits Python methods from a library."""
    return any(
        not is_users(base.__module__)
        and base.__module__ not in _MARKERS
        and not base.__flags__ & _IMMUTABLE_CLASS
        for base in kind.__mro__
    )


def _is_part_of_a_library(thing: Any) -> bool:
    """Whether `thing` is a library's constant, as `np.mgrid` is, or a frozen value of ours."""
    kind: Any = type(thing)
    if package_of(kind.__module__) == "tilewise" and is_frozen(kind):
        return True
    if package_of(kind.__module__) not in NUMERICAL or _is_array(kind) or is_generator(thing):
        return False
    return any(thing is each for each in [*vars(sys.modules.get(kind.__module__, sys)).values()])


def _is_from_a_package(owner: Any) -> bool:
    """Whether this module, class or object belongs to something installed."""
    is_module = issubclass(type(owner), ModuleType)
    module = owner if is_module else sys.modules.get(getattr(owner, "__module__", ""))
    return is_installed(str(vars(module or sys).get("__file__")))
