"""A whole image, such as a reduction's result, as a table. Each sample of a batch reads its own."""

import dataclasses
from typing import Any

from tilewise.dtypes import I32
from tilewise.errors import LanguageError
from tilewise.ir import build
from tilewise.ir.graph import BATCH, CHANNEL, Image, Table
from tilewise.ir.monoids import built_in
from tilewise.ir.operations import Reduction, Scan
from tilewise.language.context import ChannelsMix, current
from tilewise.language.dependencies import SHAPE
from tilewise.language.extents import array_axes
from tilewise.language.images import image_of, value_of
from tilewise.language.operations import record
from tilewise.language.tables import TableView, make_table
from tilewise.language.values import Value, Vector, is_sequence


class _OneEntry(Value):
    """A table without axes. It is a number, which any index is clamped to."""

    def __getitem__(self, index: Any) -> Value:
        return Value(self.scalar, self.sources)


class _SampleTable(TableView):
    """One sample's part of a table, whose batch axes come first."""

    def __init__(self, table: Table, sample: tuple[Value, ...], order: tuple[int, ...]) -> None:
        """`order` has the axes as the image has them."""
        super().__init__(table, SHAPE, sample)
        self._order, self._own = order, table.axes[len(sample) :]
        self._uses: set[str] = set()

    @property
    def shape(self) -> tuple[Any, ...]:
        self._use("shape")
        return super().shape

    def _use(self, how: str) -> None:
        self._uses.add(how)
        if len(self._uses) > 1:
            raise LanguageError(
                f"the shape of {self.table.name} has its channels before its spatial axes, and so "
                "does not go with an index that leaves them out; index the channel too, or pass "
                "the result's .shape from the fused function"
            )

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) == len(self._order):
            by_axis = dict(zip(self._order, indices, strict=True))
            return TableView(self.table, SHAPE)[tuple(by_axis[each] for each in self.table.axes)]
        is_position = len(indices) == len(self._own) - 1 and not any(map(is_sequence, indices))
        if is_position and CHANNEL in self._own[:-1]:  # a pixel, wherever its channels lie
            place, pixel = self._own.index(CHANNEL), super().__getitem__
            channels = range(super().shape[place])
            self._use("position")
            return Vector(pixel((*indices[:place], each, *indices[place:])) for each in channels)
        return super().__getitem__(index)


def computed_table(name: str, operand: Any) -> TableView | Value:
    trace, image, order = current(), image_of(name, operand), array_axes(operand)
    if trace.alike and CHANNEL in order:
        raise ChannelsMix
    if not order:
        return _OneEntry(operand.scalar, operand.sources)
    axes = tuple(sorted(order, key=lambda axis: axis < BATCH))
    if (image, axes) not in trace.made:
        known = dict(enumerate(trace.shapes(image))) if trace.shapes else {CHANNEL: image.planes}
        table = make_table(name, image.dtype, tuple(map(known.get, axes)), on_host=False)
        trace.made[image, axes] = dataclasses.replace(table, image=image, axes=axes)
    sample = tuple(_sample_number(image, order, axis) for axis in axes if axis >= BATCH)
    view = _SampleTable(trace.made[image, axes], sample, order)
    if not view.ndim:
        entry = view[()]
        return _OneEntry(entry.scalar, entry.sources)
    return view


def _sample_number(image: Image, axes: tuple[int, ...], batch: int) -> Value:
    """Each sample's place along a batch axis: the count of those before it."""
    made = current().made
    if (key := ("samples", image, batch)) not in made:
        counting = built_in("sum", I32, 1)
        ones = Image("ones", I32, None, (build.const(1),), image.like or frozenset([image]))
        # Only its shape is used, so it never runs.
        others = {axis: None for axis in axes if axis not in (batch, CHANNEL)}
        line = record(Reduction((ones,), counting, others, 0)).add_result("line", I32, None)
        ones = dataclasses.replace(ones, like=frozenset([line]))
        scan = record(Scan((ones,), counting, batch, True))
        made[key] = value_of(scan.add_result("samples", I32, None))
    number: Value = made[key]
    return number
