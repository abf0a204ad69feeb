"""What an index does to the axes of a whole image, by NumPy's rules."""

from typing import Any, NamedTuple

import numpy as np

from tilewise.errors import ArgumentError, LanguageError
from tilewise.ir.graph import CHANNEL
from tilewise.language.core.axes import array_axes, describe
from tilewise.language.core.context import current
from tilewise.language.core.lengths import (
    as_size,
    in_this_call,
    is_exactly,
    least,
    length_of,
    most,
    range_of,
    require,
)
from tilewise.language.core.rearranging import Run
from tilewise.language.core.values import Value, concrete, is_sequence, is_whole


class OutOfBounds(ArgumentError, IndexError):
    """An integer index lies past the end of its axis."""


class Index(NamedTuple):
    channels: Any
    """What it takes of the channels: `...` for all."""
    runs: list[Run]
    """The result's axes."""
    fixed: dict[int, Any]
    """The positions that integers give on other axes."""


def parse_index(image: Any, index: Any) -> Index:
    axes, parts = array_axes(image), list(index) if isinstance(index, tuple) else [index]
    if any(is_whole(each) and array_axes(each) for each in parts):
        raise LanguageError(
            "an image cannot be indexed by another; write np.where(mask, img, 0) for a mask, "
            'np.unstack(img, axis="C")[index] to pick channels, tw.lookup(table, img) for '
            "a table, or img.at(y, x) in a @tw.stencil"
        )
    if any(isinstance(each, bool | np.bool_) for each in parts):
        raise LanguageError("an image cannot be indexed by True or False; None adds an axis")
    named = sum(part is not None and part is not ... for part in parts)
    gaps = [place for place, part in enumerate(parts) if part is ...]
    if named > len(axes) or gaps[1:]:
        raise LanguageError(f"these are too many indices for {describe(image)}")
    picks = [n for n, each in enumerate(parts) if not isinstance(each, slice | type(...) | None)]
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (len(axes) - named)
    channels, runs, fixed, remaining = ..., [], {}, iter(axes)
    for part in parts:
        axis = None if part is None else next(remaining)
        if axis is None or _is_full(part):
            runs.append(Run(axis))
        elif axis == CHANNEL:
            channels = _of_channels(part)
            runs += [Run(axis)] * (isinstance(part, slice) or is_sequence(part))
        elif isinstance(part, slice):
            runs.append(run_of(axis, length_of(image, axis), part))
        elif is_sequence(part):
            raise LanguageError(
                f"only the channels of {describe(image)} can be indexed by a list or an array; "
                "join slices with np.concatenate, or read img.at(y, x) in a @tw.stencil"
            )
        else:
            fixed[axis] = _position(part, length_of(image, axis), axes.index(axis))
    if is_sequence(channels) and picks[-1] - picks[0] >= len(picks):
        runs.sort(key=lambda run: run.source != CHANNEL)  # NumPy's rule for picks that lie apart
    return Index(channels, runs, fixed)


def _is_full(part: Any) -> bool:
    if not isinstance(part, slice):
        return False
    ends = (part.start, 0), (part.stop, None), (part.step, 1)
    return all(end is None or (type(end) is int and end == usual) for end, usual in ends)


def _of_channels(part: Any) -> Any:
    if isinstance(part, Value) and not all(isinstance(each, str) for each in part.deps):
        return part
    return concrete(part, "a list of channels cannot depend on the pixels")


def _position(index: Any, length: Any, place: int) -> Any:
    def error() -> OutOfBounds:
        return OutOfBounds(
            f"index {in_this_call(index)} is out of bounds for axis {place} with size "
            f"{in_this_call(length)}"
        )

    near = _bound("an index", index)
    low, high = range_of(near)
    if high >= 0:
        require(near < length, error)
    if low < 0:
        require(-near <= length, error)
    return _from_start(near, length)


def run_of(axis: int, length: Any, span: slice) -> Run:
    """The part of an axis that a slice takes."""
    step = 1 if span.step is None else concrete(span.step, "a step cannot depend on the pixels")
    step = _bound("a slice's step", step)
    if not step:
        raise ArgumentError("slice step cannot be zero")
    start, stop = (
        None if each is None else _bound("a slice's bound", each)
        for each in (span.start, span.stop)
    )
    if step < 0:  # it is a forward slice of the reversed axis
        start, stop = (None if each is None else -1 - each for each in (start, stop))
    first, covered = _span(0 if start is None else start, stop, length)
    count = (covered + (abs(step) - 1)) // abs(step)
    is_all = covered is length and abs(step) == 1
    return Run(axis, None if is_all else count, first if step > 0 else length - 1 - first, step)


def _span(start: Any, stop: Any, length: Any) -> tuple[Any, Any]:
    """The first position of `[start:stop]`, and how many it has, in their simplest forms."""
    is_from_end = range_of(start)[1] < 0
    first = start if range_of(start)[0] >= 0 else most(_from_start(start, length), 0)
    if stop is None and is_exactly(start, 0):
        return 0, length
    if stop is None or range_of(stop)[1] < 0:
        cut = 0 if stop is None else -stop
        covered = least(length, -start) - cut if is_from_end else length - (first + cut)
    else:
        covered = least(length, _from_start(stop, length)) - first
    return first, most(covered, 0)


def _bound(name: str, value: Any) -> Any:
    """An index as a size, kept small enough that sums of such cannot overflow."""
    try:
        size, far = as_size(name, value), 4 * current().longest_axis
    except LanguageError as error:
        raise LanguageError(
            f"{error} or on a table's entries; to crop each sample in its own place, read "
            'img.at(y + tops[tw.position("N")], x) in a @tw.stencil'
        ) from None
    low, high = range_of(size)
    size = most(size, -far) if low < -far else size
    return least(size, far) if high > far else size


def _from_start(index: Any, length: Any) -> Any:
    """`index`, plus `length` if it is negative."""
    low, high = range_of(index)
    if low >= 0:
        return index
    return index + (length if high < 0 else length * least(most(-index, 0), 1))
