"""Saving and restoring everything that the traced code can change.

Both sides of a run-time branch start from the same state, and a run-time loop is traced several
times, so variables and the contents of lists, dicts and objects must be put back in between.
"""

import array
import collections
from collections.abc import Iterator, Sequence
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tilewise.errors import LanguageError
from tilewise.ir.kernel import Line
from tilewise.ir.routine import Branch, Name, steps
from tilewise.language.core.context import Frame, current, need_symbolic_arrays
from tilewise.language.core.iterators import Replayable, make_replayable
from tilewise.language.core.values import Symbolic, Vector, is_symbolic
from tilewise.language.python.user_code import attributes, is_users

ABSENT: Any = object()
"""The value of a variable or dict entry that does not exist."""

_LARGEST_WATCHED_ARRAY = 1 << 16
_ATOMS = (int, float, bool, str, type(None))


class _Slots:
    """The attributes that a user's object keeps in `__slots__`, as a dict. False without any."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._members = {
            name: member
            for kind in type(owner).__mro__
            if "__slots__" in vars(kind) and is_users(kind.__module__)
            for name, member in vars(kind).items()
            if isinstance(member, MemberDescriptorType)
        }

    def __bool__(self) -> bool:
        return bool(self._members)

    def __setitem__(self, name: str, value: Any) -> None:
        self._members[name].__set__(self._owner, value)

    def copy(self) -> dict[str, Any]:
        owner = self._owner
        return {name: getattr(owner, name) for name in self._members if hasattr(owner, name)}

    def clear(self) -> None:
        for name in self.copy():
            self._members[name].__delete__(self._owner)

    def update(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self[name] = value


class SlotId(NamedTuple):
    """A variable, or one item of a list, dict or object."""

    container: int
    key: Any


class Snapshot:
    def __init__(self, frames: Sequence[Frame] | None = None) -> None:
        """Saves all that `frames` reach. By default those are the frames being run."""
        self.steps, self.recorded = current().steps, len(current().steps)
        self.frames = {id(frame.variables): frame for frame in frames or current().frames}
        self.containers: dict[int, Any] = {}
        self._names: dict[int, str] = {}
        pending: list[tuple[Any, Any]] = [("", each.variables) for each in self.frames.values()]
        while pending:
            name, thing = pending.pop()
            if type(thing) in _ATOMS or id(thing) in self.containers:
                continue
            if isinstance(thing, list | dict | set | collections.deque):
                self.containers[id(thing)], self._names[id(thing)] = thing, str(name)
                if id(thing) in self.frames and not frames:
                    make_replayable(self.frames[id(thing)].variables)
                if isinstance(thing, dict):
                    pending.extend(item for item in thing.items() if item[0] != "__builtins__")
                else:
                    pending.extend((name, item) for item in reversed(list(thing)))
            elif isinstance(thing, tuple):
                pending.extend((name, item) for item in thing)
            elif isinstance(thing, Vector | Replayable):
                pending.append((name, thing.storage))
            elif isinstance(thing, np.ndarray | bytearray | array.array):
                elements = np.asarray(thing)
                if elements.flags.writeable and elements.size <= _LARGEST_WATCHED_ARRAY:
                    self.containers[id(thing)] = elements
            elif slots := _Slots(thing):
                self.containers[id(thing)], self._names[id(thing)] = slots, str(name)
                pending.extend((name, item) for item in (*slots.copy().values(), attributes(thing)))
            elif not isinstance(thing, Symbolic):
                enclosing = getattr(thing, "__dict__", {}).get("enclosing")
                inner = enclosing.variables if isinstance(enclosing, Frame) else attributes(thing)
                pending.append((name, inner))
        self.contents = self.now()

    def name_of(self, slot: SlotId) -> str:
        """The name of the variable at `slot`, or of the variable that holds its list."""
        return slot.key if isinstance(slot.key, str) else self._names[slot.container]

    def now(self) -> dict[int, Any]:
        """What the same containers hold at this moment."""
        return {key: container.copy() for key, container in self.containers.items()}

    @property
    def has_effects(self) -> bool:
        """Whether a kernel has done anything but compute since the snapshot."""
        quiet = Name | Line | Branch
        return not all(isinstance(step, quiet) for step in steps(self.steps[self.recorded :]))

    def restore(self) -> None:
        del self.steps[self.recorded :]
        current().restores += 1
        for key in self.containers:
            self._restore_container(key)

    def _restore_container(self, key: int) -> None:
        container = self.containers[key]
        if isinstance(container, np.ndarray):
            container[...] = self.contents[key]
        else:
            container.clear()
            refill = getattr(container, "update", None) or container.extend
            refill(self.contents[key])

    def undo_symbolic_stores(self) -> str | None:
        """Restores the containers that have come to hold run-time values. Returns one's name."""

        def holds_values(contents: Any) -> bool:
            items = contents.values() if isinstance(contents, dict) else contents
            return not isinstance(contents, np.ndarray) and is_symbolic(list(items))

        name = None
        for key, now in self.now().items():
            if holds_values(now) and not holds_values(self.contents[key]):
                self._restore_container(key)
                name = self._names[key]
        return name

    def changes(self, *others: dict[int, Any]) -> Iterator[SlotId]:
        """The slots in which any of `others` holds something new."""
        for key, before in self.contents.items():
            afters = [other[key] for other in others]
            if isinstance(before, dict):
                names = dict.fromkeys(name for each in (before, *afters) for name in each)
                for name in names:
                    old = before.get(name, ABSENT)
                    if any(after.get(name, ABSENT) is not old for after in afters):
                        yield SlotId(key, name)
            elif isinstance(before, list) and all(len(each) == len(before) for each in afters):
                for index, old in enumerate(before):
                    if any(after[index] is not old for after in afters):
                        yield SlotId(key, index)
            elif not all(_same(before, after) for after in afters):
                if isinstance(before, np.ndarray):
                    need_symbolic_arrays()
                raise LanguageError(
                    f"a {type(before).__name__} "
                    f"{'grows or shrinks' if isinstance(before, list) else 'changes'} under a "
                    "condition or loop that is decided at run time; make a list of fixed length "
                    "beforehand and assign to its items"
                )

    def as_it_was(self, value: Any, contents: dict[int, Any]) -> Any:
        """A copy of `value` in which the lists hold what they did at the time of `contents`."""
        if isinstance(value, Vector) and id(value.storage) in contents:
            return value.with_storage(self.as_it_was(value.storage, contents))
        if type(value) is dict:
            return {
                k: self.as_it_was(v, contents) for k, v in contents.get(id(value), value).items()
            }
        if isinstance(value, list | tuple):
            items = [self.as_it_was(item, contents) for item in contents.get(id(value), value)]
            return getattr(type(value), "_make", type(value))(items)
        return value

    def write(self, slot: SlotId, value: Any) -> None:
        container = self.containers[slot.container]
        if value is ABSENT:
            container.pop(slot.key, None)
        else:
            container[slot.key] = value


def settable(owner: Any) -> Any:
    """Checks that an attribute of `owner` may be set here, and returns `owner`."""
    is_shared = isinstance(owner, type | ModuleType | FunctionType)  # no snapshot holds those
    if is_shared and (current().conditions or current().loop_depth):
        raise LanguageError(
            "an attribute of a class, module or function cannot be set under a condition or loop "
            "that is decided at run time; use a variable"
        )
    return owner


def read(contents: dict[int, Any], slot: SlotId) -> Any:
    container = contents[slot.container]
    return container.get(slot.key, ABSENT) if isinstance(container, dict) else container[slot.key]


def _same(before: Any, after: Any) -> bool:
    if isinstance(before, np.ndarray):
        return bool(before.tobytes() == after.tobytes())
    return sorted(map(id, before)) == sorted(map(id, after))
