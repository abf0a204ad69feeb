"""`carve`: resizing by seams.

Only grey and each pixel's column are carried from seam to seam; the image itself moves once, at the
end. The host steers only the removal of a `drop` mask, whose length the pixels decide.
"""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise import api as tw
from tilewise.library.common import CHANNELS
from tilewise.library.seams import remove_seams

_HEAVIEST = 1 << 14
_LUMA = (0.2125, 0.7154, 0.0721)


class _Carve(tw.Function):
    def bind(self, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        arguments, keywords = super().bind(args, options)
        for name in ("width", "height"):
            _check_size(name, arguments[name])
        return arguments, keywords

    def __call__(self, /, *args: Any, progress: Any = None, **options: Any) -> Any:
        arguments, keywords = self.bind(args, options)
        is_traced = isinstance(getattr(arguments["img"], "layout", None), str)
        if is_traced and progress is not None:
            raise tw.ArgumentError("progress= has no meaning in a fused function; use tw.progress")
        if is_traced:
            return super().__call__(*args, **options)
        with tw.progress(progress):
            if arguments["drop"] is None:
                return super().__call__(*args, **options)
            shared = {"layout": keywords.layout, "device": keywords.device}
            last = {name: options.get(name) for name in ("dtype", "out", "schedule")}
            return _carve_away(shared, last, **arguments)


@functools.partial(_Carve, is_stencil=False, defaults={})
def carve(
    img: Any,
    width: tw.Shape = None,
    height: tw.Shape = None,
    energy: tw.Const = "backward",
    keep: Any = None,
    drop: Any = None,
    *,
    return_index: tw.Const = False,
) -> Any:
    """Resizes by removing or doubling the seams that matter least: width first, then height.

    `energy` is "backward", which spares edges, or "forward", which avoids making new ones. Seams
    avoid the mask `keep`. The mask `drop` is carved away first; a size that is not given is then
    restored. With `return_index` it also gives each pixel's place, `y * width + x`, in `img`.
    `progress=` takes a function, which is told how much is done, up to 1.

    >>> import numpy as np, tilewise as tw
    >>> tw.carve(np.array([[9, 0, 0, 0, 0, 7]] * 2, np.uint8), width=4)
    array([[9, 0, 0, 7],
           [9, 0, 0, 7]], dtype=uint8)
    """
    _check_arguments(img, energy)
    if drop is not None:
        raise tw.ArgumentError(
            "the pixels of drop= decide how many seams it takes, so it cannot be fused or "
            "exported; call tw.carve with it by itself"
        )
    return resized(*sheet_of(img, keep, None, return_index), width, height, energy)


@tw.fuse
def _start(img: Any, keep: Any, drop: Any, indexed: tw.Const, energy: tw.Const) -> Any:
    _check_arguments(img, energy)
    return tuple(part for part in sheet_of(img, keep, drop, indexed)[1:] if part is not None)


@tw.fuse
def _survey(img: Any, marks: Any) -> Any:
    """The most pixels to drop in any row and in any column, their total, and the image's size."""
    axes = [place for place, letter in enumerate(marks.layout) if letter != "N"]
    lines = [tw.reduce(marks < 0, "sum", axis) for axis in reversed(axes)]
    most = [tw.reduce(each, "max") for each in lines]
    return [*most, tw.reduce(lines[0], "sum"), *(most[0] * 0 + extent for extent in img.shape)]


@tw.fuse
def _round(
    img: Any, marks: Any, index: Any, width: tw.Shape, energy: tw.Const, turned: bool, forced: bool
) -> Any:
    """Removes seams that take what they can of `drop`, crossing `keep` only if `forced`."""
    sheet = Sheet(img, marks, index)
    sheet = sheet.each(tw.transpose) if turned else sheet
    heavy = tw.clip((1 << 30) // sheet.img.shape[0], 1, _HEAVIEST)
    weights = sheet.marks * tw.where((sheet.marks < 0) == forced, heavy, 1)
    sheet = narrowed(sheet._replace(marks=tw.cast(weights, np.int16)), _length(width), energy)
    sheet = sheet._replace(marks=tw.cast(tw.sign(sheet.marks), np.int8))
    return tuple(p for p in (sheet.each(tw.transpose) if turned else sheet) if p is not None)


def _carve_away(
    shared: dict[str, Any],
    last: dict[str, Any],
    img: Any,
    width: int | None,
    height: int | None,
    energy: str,
    keep: Any,
    drop: Any,
    return_index: bool,
) -> Any:
    def survey(sheet: Sheet) -> list[int]:
        counts = tw.asarray(_survey(sheet.img, sheet.marks, **shared), "cpu")
        return [int(each) for each in np.asarray(counts)]

    sheet = Sheet(img, *_start(img, keep, drop, return_index, energy, **shared))
    in_a_row, in_a_column, left, rows, columns = survey(sheet)
    width, height = width or columns, height or rows
    done, forced = 0.0, False
    while left:
        turned = in_a_row == columns
        size = rows - in_a_column if turned else columns - in_a_row
        if size == 0:
            raise tw.ArgumentError("drop cannot be carved away: nothing of the image would be left")
        with tw.progress(part=(done, done := done / 2 + 0.25)):
            carved = Sheet(*_round(*sheet, size, energy, turned, forced, **shared))
        if (counts := survey(carved))[2] < left or forced:
            sheet, (in_a_row, in_a_column, left, rows, columns) = carved, counts
            forced = False
        else:
            forced = True
    marks = None if keep is None else sheet.marks
    with tw.progress(part=(done, 1.0)):
        return resized(sheet.img, marks, sheet.index, width, height, energy, **shared, **last)


class Sheet(NamedTuple):
    """An image, and the arrays that move with its pixels."""

    img: Any
    marks: Any = None
    """Above 0 where seams should not go, and below 0 where they should."""
    index: Any = None

    def each(self, change: Any, *args: Any) -> "Sheet":
        return Sheet(*(None if part is None else change(part, *args) for part in self))


def grey_of(img: Any) -> Any:
    """Converts to grey, in a type whose differences cannot wrap. Alpha does not count."""
    if img.dtype.kind != "f" and img.dtype.itemsize > 2:
        img = img * 1.0
    if "C" not in img.layout:
        return img
    channels = np.unstack(img, axis=CHANNELS)
    if len(channels) <= 2:
        return tw.stored_as(channels[0], img.dtype)
    if len(channels) <= 4:
        grey = sum(channel * weight for channel, weight in zip(channels, _LUMA, strict=False))
    else:
        grey = sum(channels) / len(channels)
    return tw.cast(grey, img.dtype) if img.dtype.kind in "iu" else grey


@tw.stencil
def _columns(grey: Any, kind: tw.Const) -> Any:
    return tw.cast(tw.position()[1], kind)


def _survivors(sheet: Sheet, count: Any, energy: str) -> Any:
    """In each row, the columns that `count` seams leave, in order."""
    grey = grey_of(sheet.img)
    kind = np.uint16 if tw.decide(grey.shape[1] <= 1 << 16, checked=True) else np.uint32
    return remove_seams(count, energy, grey, sheet.marks, _columns(grey, kind))[-1]


@tw.stencil(mode="nearest")
def _taken(img: Any, columns: Any) -> Any:
    return tw.stored_as(img.at(tw.position()[0], columns[0, 0]), img.dtype)


def narrowed(sheet: Sheet, width: Any, energy: str) -> Sheet:
    count = sheet.img.shape[1] - width
    if sheet.index is None and grey_of(sheet.img) is sheet.img:
        sheet = Sheet(*remove_seams(count, energy, sheet.img, sheet.marks))
    else:
        sheet = sheet.each(_taken, _survivors(sheet, count, energy))
    return sheet.each(tw.crop, (None, width))


@tw.stencil(mode="nearest")
def _origins(survivors: Any, live: Any) -> Any:
    """Each pixel's source column once the seams are doubled, and whether the pixel is new."""
    y, x = tw.position()
    # Survivor n moves right by the number of pixels doubled before it. Count those left of here.
    low, high = max(x + live - survivors.shape[1], 0), min(x, live)
    while low < high:
        middle = (low + high) // 2
        if 2 * survivors.at(y, middle) - middle < x:
            low = middle + 1
        else:
            high = middle
    column, is_second = divmod(x + low, 2)
    is_doubled = low == live or survivors.at(y, low) != column
    return tw.cast(column, np.int32), is_doubled and not is_second


@tw.stencil(mode="nearest")
def _blended(img: Any, columns: Any, is_new: Any) -> Any:
    """Gathers the widened image. A new pixel is the mean of the seam's and its left neighbour."""
    y, x = tw.position()[0], columns[0, 0]
    left, own = img.at(y, x - 1), img.at(y, x)
    if img.dtype.kind in "iu":  # exactly, and to the nearest even
        mean = (left & own) + ((left ^ own) >> 1)
        mean += (left ^ own) & mean & 1
    else:
        mean = left / 2 + own / 2 if img.dtype.kind == "f" else own
    return tw.stored_as(tw.where(is_new[0, 0], mean, own), img.dtype)


def _widened(sheet: Sheet, width: Any, energy: str) -> Sheet:
    """Doubles the seams that narrowing would remove."""
    before = sheet.img.shape[1]
    survivors = tw.extend(_survivors(sheet, width - before, energy), (None, width))
    columns, is_new = _origins(survivors, 2 * before - survivors.shape[1])
    img, *others = sheet.each(tw.extend, (None, width))
    return Sheet(None, *others).each(_taken, columns)._replace(img=_blended(img, columns, is_new))


def _to_width(sheet: Sheet, width: Any, energy: str) -> Sheet:
    if tw.decide(width == sheet.img.shape[1]):
        return sheet
    if tw.decide(width <= sheet.img.shape[1], checked=True):
        return narrowed(sheet, width, energy)
    while True:
        most = sheet.img.shape[1] + max(sheet.img.shape[1] // 2, 1)
        if tw.decide(width <= most, checked=True):
            return _widened(sheet, width, energy)
        sheet = _widened(sheet, most, energy)


def _length(size: Any) -> Any:
    """The one size in a `tw.Shape`, which is a tuple where it was the argument of a whole call."""
    (size,) = size if isinstance(size, tuple) else (size,)
    if not tw.decide(size >= 1, checked=True):
        raise tw.ArgumentError("carve: width and height must be at least 1")
    return int(size) if isinstance(size, numbers.Integral) else size


def _check_size(name: str, size: Any) -> None:
    if size is None or not getattr(size, "varies", True):  # or it follows from a fused call's sizes
        return
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise tw.ArgumentTypeError(f"{name} must be a whole number, not {size!r}")
    if int(size) < 1:
        raise tw.ArgumentError(f"{name} must be at least 1, not {size}")


def _check_arguments(img: Any, energy: Any) -> None:
    if not hasattr(img, "layout") or len(img.shape) != 2:
        raise tw.ArgumentError("carve takes an image with two spatial axes")
    if not isinstance(energy, str) or energy not in ("backward", "forward"):
        raise tw.ArgumentError(f'energy must be "backward" or "forward", not {energy!r}')


@tw.fuse
def resized(
    img: Any, marks: Any, index: Any, width: tw.Shape, height: tw.Shape, energy: tw.Const
) -> Any:
    """Carves to the width and then the height. Returns the image, and `index` if there is one."""
    sheet = Sheet(img, marks, index)
    if width is not None:
        sheet = _to_width(sheet, _length(width), energy)
    if height is not None:
        sheet = _to_width(sheet.each(tw.transpose), _length(height), energy).each(tw.transpose)
    return sheet.img if index is None else (sheet.img, sheet.index)


@tw.stencil
def _marks(img: Any, keep: Any, drop: Any) -> Any:
    mark = 0 if keep is None else tw.where((keep[0, 0] != 0).any(), 1, 0)
    return tw.cast(mark if drop is None else tw.where((drop[0, 0] != 0).any(), -1, mark), np.int8)


@tw.stencil
def _index(img: Any) -> Any:
    (y, x), (height, width) = tw.position(), img.shape
    return tw.cast(y * width + x, np.int32 if tw.decide(height * width < 1 << 31) else np.int64)


def sheet_of(img: Any, keep: Any, drop: Any, indexed: bool) -> Sheet:
    for name, mask in (("keep", keep), ("drop", drop)):
        if mask is not None and not getattr(mask, "varies", hasattr(mask, "layout")):
            raise tw.ArgumentTypeError(f"{name} must be a mask of the image's size, not a number")
        if mask is not None and len(mask.shape) != 2:
            raise tw.ArgumentError(
                f"{name} must have rows and columns; for one value a column, give shape (1, width)"
            )
    marks = None if keep is None and drop is None else _marks(img, keep, drop)
    return Sheet(img, marks, _index(img) if indexed else None)
