"""Views that move pixels, kept in step with the images that they were taken from.

A view of channels holds the very `Value`s of its base. Any other view is a stage of its own, so a
change to it is written back to its base, and a change to a base is read again by its views.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewise.errors import LanguageError
from tilewise.language.core.context import current
from tilewise.language.core.selection import forget_aliases_of, is_per_pixel
from tilewise.language.core.values import Value, Vector, leaves, stated_type, stating


@dataclass(eq=False)
class _Link:
    base: Any
    read: Callable[[Any], Any]
    """Gives the view of a base."""
    write: Callable[[Any, Any], Any] | None
    """Gives a base with a view's pixels in it. None if the view is read-only."""
    view: weakref.ref[Any]
    values: list[weakref.ref[Value]]
    """The view's. They are held weakly, so that a view that is gone is not read again."""

    def held(self) -> list[Value]:
        return [value for each in self.values if (value := each()) is not None]


def _links() -> list[_Link]:
    """The links of the views that are still in use, each after that of its base."""
    links: list[_Link] = current().memo.get(_Link, [])
    for index in reversed(range(len(links))):
        if not links[index].held():
            del links[index]
    return links


def _overlap(a: Any, b: Any) -> bool:
    return not set(map(id, leaves(a))).isdisjoint(map(id, leaves(b)))


def _link_of(view: Any) -> _Link | None:
    return next((each for each in _links() if _overlap(each.held(), view)), None)


def new_view(base: Any, read: Callable[[Any], Any], write: Callable[[Any, Any], Any] | None) -> Any:
    view = read(base)
    link = _Link(base, read, write, weakref.ref(view), [*map(weakref.ref, leaves(view))])
    current().memo.setdefault(_Link, []).append(link)
    return view


def is_linked(image: Any) -> bool:
    """Whether `image` is such a view, or the base of one."""
    return any(_overlap([each.base, each.held()], image) for each in _links())


def require_changeable(target: Any) -> None:
    """Refuses a change that could not be passed on to `target`'s base."""
    trace, link = current(), _link_of(target)
    if link and any(map(is_per_pixel, trace.conditions)):
        raise LanguageError(
            "a slice cannot change under a condition on each pixel; assign np.where(...) to it"
        )
    if any(map(_link_of, trace.alternatives.get(id(target), ()))):
        raise LanguageError(
            "this is one of several slices, chosen at run time, and so cannot change in place; "
            "assign to each slice in its own branch, or change a copy"
        )
    if link and not link.write:
        raise LanguageError("the result of np.broadcast_to is read-only; change a copy of it")


def pass_on_change(target: Any) -> None:
    """Updates the base of `target`, which has changed, and all the views of that."""
    while link := _link_of(target):
        require_changeable(target)
        assert link.write is not None
        part = link.read(link.base)
        pairs = zip((each() for each in link.values), leaves(part), strict=True)
        values = (fresh if held is None else held for held, fresh in pairs)
        part = Vector(values, part.alike) if isinstance(part, Vector) else next(values)
        target = link.base
        _overwrite(leaves(target), link.write(target, part))
        forget_aliases_of(target)
    changed = leaves(target)
    for link in _links():
        if _overlap(link.base, changed):
            fresh = link.read(link.base)
            _overwrite([each() for each in link.values], fresh)
            changed += link.held()
            if (view := link.view()) is not None:
                view.stated = fresh.stated
                forget_aliases_of(view)


def _overwrite(values: list[Any], image: Any) -> None:
    for old, new in zip(values, leaves(image), strict=True):
        if old is not None:
            old.__dict__ = vars(stating(new, stated_type(image)))
