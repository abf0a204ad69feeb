"""Which axes a stage sees in images that have lost, gained or moved some."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tilewise.errors import LanguageError
from tilewise.ir.graph import AXES, BATCH, CHANNEL, SPARE_AXES, order_of
from tilewise.ir.shapes import axes_of
from tilewise.language.core.axes import (
    array_axes,
    axes_like,
    describe,
    is_in_order,
    layout_of,
    like_of,
)
from tilewise.language.core.context import current
from tilewise.language.core.rearranging import (
    Arrangement,
    Run,
    in_usual_order,
    order_for,
    rearranged,
)

_NAMED = "named order"
"""The key in `Trace.memo` of the order that the innermost stage's `layout=` has set."""
_PLAIN = re.compile(r"N*[DHW]{2,}C?|N*CN*[DHW]{2,}")
"""The layouts in which nobody would take other axes for the spatial ones."""


def has_moved_axes(image: Any) -> bool:
    return any(each.order or (each.domain and each.dropped) for each in like_of(image))


@contextlib.contextmanager
def under_layout(name: str, images: Mapping[str, Any], layout: str) -> Iterator[dict[str, Any]]:
    """Gives `images` with the axes that `layout` names, as a call of their own would see them."""
    trace, flat = current(), axes_of(layout, False)
    if sum(axis in AXES for axis in flat) != trace.rank:
        raise LanguageError(
            f"{name} has layout {layout} in a call whose layout is {trace.layout}; stages with "
            "other numbers of spatial axes cannot share a call, so call them one after the other"
        )
    if layout.count("N") > trace.layout.count("N") + SPARE_AXES:
        raise LanguageError(f"{name}: layout {layout} has too many batch axes for this call")
    order = order_for(axes_of(layout, True))
    choices = axes_of(layout, "C" in layout), flat, tuple(a for a in flat if a < BATCH)

    def fitted(image: Any) -> Any:
        own = array_axes(image)
        axes = next((each for each in choices if len(each) == len(own)), None)
        if axes is None:
            raise LanguageError(f"{name}: {describe(image)} does not fit the layout {layout}")
        if axes == own and order_of(like_of(image)) == order:
            return image
        runs = dict(zip(axes, map(Run, own), strict=True))
        return rearranged(name, image, Arrangement(runs), order)

    outer, trace.memo[_NAMED] = trace.memo.get(_NAMED), order
    try:
        yield {key: fitted(image) for key, image in images.items()}
    finally:
        trace.memo[_NAMED] = outer


def for_stencil(name: str, images: Mapping[str, Any]) -> dict[str, Any]:
    """`images`, in orders that a stencil can take together."""
    trace = current()
    named = trace.memo.get(_NAMED)
    found = {
        key: image if order_of(like_of(image)) == named else in_usual_order(image)
        for key, image in images.items()
    }
    shared = axes_like(like_of([*found.values()]), True)
    batch = [axis for axis in shared if axis >= BATCH]
    for key, image in found.items():
        axes = array_axes(image)
        if has_moved_axes(image) and not set(AXES[-trace.rank :]) <= set(axes):
            raise LanguageError(
                f"{name}: {key} is {describe(image)}, which lacks a spatial axis of the call; "
                "keep that with a slice, as in img[:1], or annotate the parameter as tw.Table"
            )
        if order_of(like_of(image)) not in ((), named) and not _PLAIN.fullmatch(layout_of(image)):
            raise LanguageError(
                f"{name}: {key} is {describe(image)}, whose axes could mean several things; say "
                "which with layout=, or move them after the stage"
            )
        own_batch = [axis for axis in axes if axis >= BATCH]
        if not is_in_order(axes, shared) or own_batch != batch[len(batch) - len(own_batch) :]:
            layouts = " and ".join(layout_of(each) for each in found.values())
            raise LanguageError(
                f"{name} takes images whose axes are in one order, not of layouts {layouts}; move "
                "them alike first, or after the stage"
            )
    return found


def for_table(name: str, image: Any) -> Any:
    """`image`, unless its batch axes are not the call's: each sample reads its own table."""
    image = in_usual_order(image)
    axes = [axis for axis in array_axes(image) if axis != CHANNEL]
    if not is_in_order(axes, axes_of(current().layout, False)):
        raise LanguageError(
            f"{name} is a tw.Table, and cannot have a batch axis that was added or moved; pass "
            "its parts as separate tables, or join them with np.concatenate"
        )
    return image
