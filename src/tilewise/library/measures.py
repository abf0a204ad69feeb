"""`regions` and `argwhere`: tables whose number of rows the pixels decide."""

import contextlib
import functools
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.bits import packed, up_to_set_bit
from tilewise.library.chunk_graphs import is_lazy
from tilewise.library.chunked_regions import AVERAGED, regions_in_chunks
from tilewise.library.common import CHANNELS, checked_number, spatial_axes

OF_SHAPE = "area", "centroid", "bbox"
OF_VALUES = "sum", "mean", "min", "max"
_FEWEST_ROWS, _FEWEST_IN_A_BATCH = 4096, 16
_MOST_CHANNELS_AT_ONCE = 4


@tw.method
def regions(
    labels: Any, img: Any = None, *, count: Any = None, measures: Any = None, **options: Any
) -> Generator[functools.partial[Any], Any, dict[str, Any]]:
    """Measures each region: a dict of arrays, with a row for each label from 1.

    It has "area", "centroid" and "bbox" (the least positions, then one past the greatest), and with
    `img`, "sum", "mean", "min" and "max", which have a column for each channel. `measures` names
    those that are wanted. An absent label has a centroid and mean of NaN, and otherwise zeros.
    Each sample of a batch has its own table, and all have as many rows.

    `count` is the number of rows; greater labels are left out. Without it, the greatest label is
    read back from the device. A fused function must give it.

    >>> import numpy as np, tilewise as tw
    >>> labels = np.array([[1, 1, 0], [0, 2, 2]], np.int32)
    >>> table = tw.regions(labels, np.array([[4, 6, 9], [9, 1, 2]], np.uint8))
    >>> table["area"].tolist(), table["bbox"].tolist(), table["mean"].tolist()
    ([2, 2], [[0, 0, 1, 2], [1, 1, 2, 3]], [5.0, 1.5])
    """
    if isinstance(labels, tuple) and len(labels) == 2 and np.ndim(labels[0]) > np.ndim(labels[1]):
        raise tw.ArgumentTypeError(
            "tw.label returns (labels, count); write regions(labels, count=count)"
        )
    names = _chosen(measures, img is not None)
    _require_axes("regions", labels, labels if img is None else img)
    rows = count
    if is_lazy(labels) or is_lazy(img):
        if count is not None and not is_lazy(count):
            rows = count = _rows_for("count", count)
    else:
        if count is None:
            _require_untraced("count", labels, img)
            count = _greatest("labels", labels, options.get("device"))
        rows = count = _rows_for("count", count)
        if not (_is_traced(labels) or _is_traced(img) or options.get("out") is not None):
            layout = str(options.get("layout") or "N" * (np.ndim(img) > 3))
            fewest = _FEWEST_IN_A_BATCH if "N" in layout or "..." in layout else _FEWEST_ROWS
            rows = _capacity(count, fewest, (*np.shape(labels), *np.shape(img)))
    table = yield functools.partial(_regions, labels, img, count=rows, measures=names, **options)
    if rows is not count:
        table = [_cut(column, rows, count) for column in table]
    return dict(zip(names, table, strict=True))


def _rows_for(name: str, count: Any) -> Any:
    count = count.compute() if is_lazy(count) else count
    is_stored = _is_array(count) and not _is_traced(count)
    return _checked_rows(name, _greatest(name, count) if is_stored else count)


def _chosen(measures: Any, has_values: bool) -> tuple[str, ...]:
    known = OF_SHAPE + OF_VALUES
    if measures is None:
        return known if has_values else OF_SHAPE
    names = tuple(measures) if isinstance(measures, list | tuple) else (measures,)
    if not names or not all(isinstance(each, str) and each in known for each in names):
        raise tw.ArgumentError(f"measures takes some of {', '.join(known)}, not {measures!r}")
    if not has_values and (lacking := [each for each in names if each in OF_VALUES]):
        raise tw.ArgumentError(f'"{lacking[0]}" is a measure of an image; give regions an img')
    return tuple(dict.fromkeys(names))


@tw.stencil
def _position(img: Any, axis: tw.Const) -> Any:
    return tw.position()[axis]


@tw.fuse(chunked=regions_in_chunks)
def _regions(labels: Any, img: Any, count: tw.Shape, measures: tw.Const) -> Any:
    """It also gives the totals that are averaged, by their names in `AVERAGED`."""
    space = _space(labels)
    if labels.dtype.kind not in "biu":
        raise _not_integers("labels")
    if "C" in labels.layout:
        raise tw.ArgumentError(
            'labels cannot have channels; for a volume give layout="DHW", or for a batch "NHW"'
        )
    needed = {"area", *(AVERAGED.get(name, name) for name in measures)}
    places = [_position(labels, axis) for axis in range(len(space))]
    terms: dict[str, list[tuple[Any, str]]] = {
        "area": [(1, "sum")],
        "places": [(place, "sum") for place in places],
        "bbox": [(place, "min") for place in places] + [(place + 1, "max") for place in places],
    }
    terms = {name: each for name, each in terms.items() if name in needed}
    found: dict[str, Any] = {}
    of_values, has_channels = {}, False
    if needed - terms.keys():
        sizes = zip(labels.shape, img.shape, strict=True) if _space(img) == space else [(0, 1)]
        if not all(tw.decide(a == b) for a, b in sizes):
            raise tw.ArgumentError("labels and img must have one size")
        of_values, has_channels = _terms_of(img, needed), "C" in img.layout
    if has_channels and np.size(img, CHANNELS) > _MOST_CHANNELS_AT_ONCE:
        found = _of_each_channel(labels, img, count, of_values)
    else:
        for name, (values, op) in of_values.items():
            planes = np.unstack(values, axis=CHANNELS) if has_channels else [values]
            terms[name] = [(plane, op) for plane in planes]
    values, ops = zip(*(term for each in terms.values() for term in each), strict=True)
    totals = iter(tw.scatter(values, labels - 1, count, ops, axis=space))
    for name, each in terms.items():
        columns = [next(totals) for _ in each]
        is_one = name == "area" or (name in of_values and not has_channels)
        found[name] = columns[0] if is_one else np.stack(columns, -1)
    found.setdefault("values", found.get("sum"))
    return tuple(_finished(name, found, has_channels or name in OF_SHAPE) for name in measures)


def _terms_of(img: Any, needed: set[str]) -> dict[str, tuple[Any, str]]:
    """By total, what is combined and how. "values" is left out if it equals "sum"."""
    is_integer, size = img.dtype.kind in "biu", img.dtype.itemsize
    wide = img if is_integer or size > 2 else img.astype(np.float32)
    terms = {"sum": (wide, "sum"), "min": (img, "min"), "max": (img, "max")}
    if is_integer and size == 8:  # whose sum may wrap
        terms["values"] = img * 1.0, "sum"
    elif "values" in needed:
        needed = needed | {"sum"}
    return {name: each for name, each in terms.items() if name in needed}


def _space(img: Any) -> str:
    return "".join(img.layout[axis] for axis in spatial_axes(img))


def _of_each_channel(
    labels: Any, img: Any, count: Any, terms: dict[str, tuple[Any, str]]
) -> dict[str, Any]:
    index = np.expand_dims(labels - 1, img.layout.index("C") - len(img.layout))
    place = [each for each in img.layout if each in "NC"].index("C")
    values, ops = zip(*terms.values(), strict=True)
    totals = tw.scatter(values, index, count, ops, axis=_space(img))
    return {name: np.moveaxis(each, place, -1) for name, each in zip(terms, totals, strict=True)}


def _finished(name: str, totals: dict[str, Any], has_columns: bool) -> Any:
    if name in ("area", "sum", *AVERAGED.values()):
        return totals[name]
    area = totals["area"][..., None] if has_columns else totals["area"]
    if name in AVERAGED:
        return totals[AVERAGED[name]] / area
    return np.where(area > 0, totals[name], 0).astype(totals[name].dtype)


@tw.method
def argwhere(
    mask: Any, *, size: Any = None, fill_value: Any = 0, **options: Any
) -> Generator[functools.partial[Any], Any, Any]:
    """The index of each element that is not zero, in C order: NumPy's `argwhere`.

    `size` is the number of rows: later elements are left out, and spare rows hold `fill_value`.
    Without it, the elements are counted and that is read back. A fused function must give it.

    >>> import numpy as np, tilewise as tw
    >>> tw.argwhere(np.array([[0, 7], [3, 0]])).tolist()
    [[0, 1], [1, 0]]
    >>> tw.argwhere(np.array([False, True]), size=2, fill_value=-1).tolist()
    [[1], [-1]]
    """
    if not _is_traced(fill_value):
        fill_value = checked_number("fill_value", fill_value, -(2**63), 2**63 - 1, whole=True)
    _require_axes("argwhere", mask)
    if is_lazy(mask):
        raise tw.ArgumentError("argwhere cannot be run in chunks; use dask.array.argwhere")
    if size is None:
        _require_untraced("size", mask)
        size = int(_count(mask, dtype=np.int32, device=options.get("device")))
    rows = size = _rows_for("size", size)
    if not (_is_traced(mask) or options.get("out") is not None):
        rows = _capacity(size, _FEWEST_ROWS, ())
    found = yield functools.partial(_argwhere, mask, size=rows, fill_value=fill_value, **options)
    return found if rows is size else _cut(found, rows, size)


@tw.fuse(layout="...HW")
def _count(mask: Any) -> Any:
    return np.count_nonzero(mask)


@tw.fuse(layout="...HW")
def _argwhere(mask: Any, size: tw.Shape, fill_value: Any) -> Any:
    rank, words = len(mask.layout), _in_words(mask != 0)
    counts = mask != 0 if words is None else np.bitwise_count(words)
    before, totals = 0, counts
    for axis in reversed(range(rank)):
        before = (before + tw.scan(totals, "sum", axis, exclusive=True)).astype(np.int64)
        totals = totals.sum(axis=axis, keepdims=True)
    *rows, column = (_indices(counts, axis) for axis in range(rank))

    def place(number: Any) -> Any:
        bit = np.bitwise_count(up_to_set_bit(words, number)) - 1
        return (column * 32 + bit).astype(np.int32)

    if words is None:
        found = tw.scatter((*rows, column), np.where(counts, before, -1), size, "max")
    else:
        found = tw.scatter((*rows, place), lambda n: before + n, size, "max", repeats=counts)
    return np.stack([np.where(each < 0, fill_value, each) for each in found], -1).astype(np.int64)


def _in_words(mask: Any) -> Any:
    """Rows as bits; or None if the mask has channels, or lacks a spatial axis of the call."""
    if "C" not in mask.layout and mask.layout[-1] != "N":
        with contextlib.suppress(tw.LanguageError):
            return packed(mask)
    return None


def _indices(img: Any, axis: int) -> Any:
    """Each element's index along any one axis."""
    others = range(len(img.layout))
    line = img[tuple(slice(None if each == axis else 1) for each in others)]
    return tw.scan(np.ones_like(line, np.int32), "sum", axis, exclusive=True, dtype=np.int32)


def _is_traced(value: Any) -> bool:
    return isinstance(getattr(value, "layout", None), str)


def _is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and not isinstance(value, np.generic)


def _require_axes(function: str, *images: Any) -> None:
    for each in images:
        if not np.ndim(each):
            raise tw.ArgumentTypeError(
                f"{function} takes images with at least one axis, not {each!r}"
            )


def _require_untraced(keyword: str, *operands: Any) -> None:
    if any(map(_is_traced, operands)):
        raise _undecided(keyword)


def _undecided(keyword: str) -> tw.Error:
    return tw.ArgumentError(
        "in a fused function, pixels cannot decide how many rows a table has; "
        f"give {keyword}= a number with room for them all"
    )


def _greatest(name: str, values: Any, device: Any = None) -> int:
    if 0 in np.shape(values):
        return 0
    is_one = _is_array(values) and not values.shape
    greatest = (values if is_one else tw.reduce(values, "max", device=device)).item()
    if not isinstance(greatest, int):
        raise _not_integers(name)
    return max(int(greatest), 0)


def _not_integers(name: str) -> tw.Error:
    return tw.ArgumentTypeError(f"{name} must hold integers; convert it with .astype()")


def _checked_rows(name: str, rows: Any) -> Any:
    if not _is_traced(rows):
        return checked_number(name, rows, whole=True)
    try:
        tw.decide(rows >= 0)
    except tw.LanguageError:
        raise _undecided(name) from None
    return rows


def _capacity(rows: int, fewest: int, taken: Sequence[int]) -> int:
    """Rows to plan for, so that most counts share a plan. No other axis has as many."""
    step = max(1 << int(rows).bit_length() >> 3, fewest)
    capacity = max(-(-int(rows) // step), 1) * step
    while capacity in taken:
        capacity += 1
    return capacity


def _cut(table: Any, capacity: int, rows: int) -> Any:
    shape = [rows if each == capacity else each for each in table.shape]
    return table.cropped(shape) if isinstance(table, tw.Array) else table[tuple(map(slice, shape))]
