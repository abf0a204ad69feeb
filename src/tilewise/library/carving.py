"""`carve`. The host steers only the removal of a `drop` mask, whose length the pixels decide."""

import functools
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.resizing import Sheet, check, narrowed, resized, sheet_of

_HEAVIEST = 1 << 14


class _Carve(tw.Function):
    def __call__(self, /, *args: Any, progress: Any = None, **options: Any) -> Any:
        given, keywords = self.bind(args, options)
        is_traced = isinstance(getattr(given["img"], "layout", None), str)
        if is_traced and progress is not None:
            raise tw.ArgumentError("progress= has no meaning in a fused function; use tw.progress")
        if is_traced:
            return super().__call__(*args, **options)
        with tw.progress(progress):
            if given["drop"] is None:
                return super().__call__(*args, **options)
            shared = {"layout": keywords.layout, "device": keywords.device}
            last = {name: options.get(name) for name in ("dtype", "out", "schedule")}
            return _carve_away(shared, last, **given)


@functools.partial(_Carve, is_stencil=False, defaults={})
def carve(
    img: Any,
    width: tw.Const = None,
    height: tw.Const = None,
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
    check(img, energy, width=width, height=height)
    if drop is not None:
        raise tw.ArgumentError(
            "the pixels of drop= decide how many seams it takes, so it cannot be fused or "
            "exported; call tw.carve with it by itself"
        )
    return resized(*sheet_of(img, keep, None, return_index), width, height, energy)


@tw.fuse
def _start(img: Any, keep: Any, drop: Any, indexed: tw.Const, request: tw.Const) -> Any:
    check(img, **dict(request))
    return tuple(part for part in sheet_of(img, keep, drop, indexed)[1:] if part is not None)


@tw.fuse
def _survey(img: Any, marks: Any) -> Any:
    """The most pixels to drop in any row and in any column, and in all; and the size."""
    axes = [place for place, letter in enumerate(marks.layout) if letter != "N"]
    lines = [tw.reduce(marks < 0, "sum", axis) for axis in reversed(axes)]
    most = [tw.reduce(each, "max") for each in lines]
    return [*most, tw.reduce(lines[0], "sum"), *(most[0] * 0 + extent for extent in img.shape)]


@tw.fuse
def _round(
    img: Any, marks: Any, index: Any, width: tw.Const, energy: tw.Const, turned: bool, forced: bool
) -> Any:
    """Seams take what they can of `drop` without crossing `keep`; or, if `forced`, across it."""
    sheet = Sheet(img, marks, index)
    sheet = sheet.each(tw.transpose) if turned else sheet
    heavy = tw.clip((1 << 30) // sheet.img.shape[0], 1, _HEAVIEST)
    weights = sheet.marks * tw.where((sheet.marks < 0) == forced, heavy, 1)
    sheet = narrowed(sheet._replace(marks=tw.cast(weights, np.int16)), width, energy)
    sheet = sheet._replace(marks=tw.cast(tw.sign(sheet.marks), np.int8))
    return tuple(p for p in (sheet.each(tw.transpose) if turned else sheet) if p is not None)


def _carve_away(
    shared: dict[str, Any],
    last: dict[str, Any],
    img: Any,
    keep: Any,
    drop: Any,
    return_index: bool,
    **request: Any,
) -> Any:
    def survey(sheet: Sheet) -> list[int]:
        counts = tw.asarray(_survey(sheet.img, sheet.marks, **shared), "cpu")
        return [int(each) for each in np.asarray(counts)]

    sheet = Sheet(img, *_start(img, keep, drop, return_index, (*request.items(),), **shared))
    in_a_row, in_a_column, left, rows, columns = survey(sheet)
    width, height, energy = (
        request["width"] or columns,
        request["height"] or rows,
        request["energy"],
    )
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
