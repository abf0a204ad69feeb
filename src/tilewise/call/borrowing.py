"""A short way to a warm call, for lists and for arrays that kernels cannot read as they are."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewise.call import transfers
from tilewise.call.arguments import is_chunked
from tilewise.language.context import ACTIVE
from tilewise.language.definition import Definition
from tilewise.runtime.interop.frameworks import FRAMEWORKS, is_array, require_plain
from tilewise.runtime.lending import Borrowed, borrow


class Lent(NamedTuple):
    arrays: dict[int, Borrowed]
    """By their places among the positional arguments."""
    lead: Borrowed | None
    """The first image, whose kind the results take, if it is among them."""


def lent_to(definition: Definition, args: Sequence[Any], options: Mapping[str, Any]) -> Lent | None:
    """Only what is read: what is written needs `Operands`."""
    if "out" in options or ACTIVE.get() or any(map(is_chunked, (*args, *options.values()))):
        return None
    roles = map(definition.role, definition.names_of_positional(len(args)))
    arrays, images = {}, []
    for place, (role, each) in enumerate(zip(roles, args, strict=True)):
        if role in ("any", "table") and getattr(each, "shape", None) != () and is_array(each):
            images += [place] * (role == "any")
            if type(each) not in FRAMEWORKS:
                arrays[place] = borrow(each)
    if "state" in definition.roles.values():  # which would carry a gradient to later calls
        require_plain([each.traceable for each in arrays.values()])
    return Lent(arrays, arrays.get(images[0]) if images else None) if arrays else None


def call_with(
    lent: Lent, function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    arrays, lead = lent
    given = [arrays[place].array if place in arrays else each for place, each in enumerate(args)]
    hand_back = transfers.returner(lead, arrays.values())
    results = function(*given, **options)
    transfers.release(arrays.values())
    if results is None:
        return None
    return tuple(map(hand_back, results)) if type(results) is tuple else hand_back(results)
