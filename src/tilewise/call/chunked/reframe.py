"""Rewriting a graph so that each frame holds only a region, and still sees the whole's positions.

Origins and lengths are uniforms, so chunks share kernels, and adding and subtracting them keeps a
position an index map. A plan knows the lengths. It knows the origins only if it has tables to
make, since chunks can otherwise share plans too.
"""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple

from tilewise.call.chunked.footprints import Form, Region
from tilewise.call.chunked.frames import Frame, Frames, is_gather, mode_of, position_on
from tilewise.call.chunked.spans import Span
from tilewise.dtypes import BOOL, I32, I64, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import AXES, CHANNEL, Domain, Graph, Image, Table, Uniform
from tilewise.ir.index_maps import instance_of
from tilewise.ir.traverse import redirected, renamed
from tilewise.lower.borders import map_border
from tilewise.plan.inlining import positions_of

Quantity = Literal["origin", "length", "seam", "gap", "extent", "zero"]


class Measure(NamedTuple):
    """A number that describes a frame's region along one axis."""

    quantity: Quantity
    frame: Frame
    axis: int

    def value(self, regions: Mapping[Frame, Region]) -> int:
        span = regions.get(self.frame, {}).get(self.axis, Span(range(1)))
        return {
            "origin": span.first.start,
            "length": span.length,
            "seam": len(span.first),
            "gap": span.gap,
            "zero": 0,
            "extent": self.frame.shape[self.axis],
        }[self.quantity]


class Reframing:
    def __init__(self, graph: Graph, frames: Frames, form: Form) -> None:
        self._frames, self._form, self._shapes = frames, form, frames.knowns.shapes
        self.planned: dict[Uniform, Measure] = {}
        self.passed: dict[Uniform, Measure] = {}
        """The numbers that differ between chunks: those that a plan knows, and the others."""
        has_formulas = any(map(self._is_formula, frames.expressions))
        self._tabulates = has_formulas and bool(graph.domains or graph.any_shapes)
        # The host rounds a sine its own way, so it may compute only what it does for the whole.
        self._hides_positions = has_formulas and not self._tabulates
        self.sizes = dict(frames.knowns.sizes)
        """The sizes that are the same for every chunk."""
        self.copies: dict[tuple[Frame, Image], Image] = {}
        self._uniforms: dict[object, Expr] = {}
        self._domains: dict[object, Image] = {}
        self._tables: dict[Table, Table] = {}
        names: dict[Expr, str] = {}
        for frame in reversed([*frames]):
            by_axes: dict[frozenset[int], dict[Expr, Expr]] = {}
            for image in frame.images:
                broadcast = frames.broadcast_axes(frame, image)
                became = by_axes.setdefault(broadcast, {})
                self.copies[frame, image] = self._copy(image, frame, broadcast, became)
            for became in by_axes.values():
                names |= renamed(graph.names, became)
        self.graph = dataclasses.replace(
            graph,
            outputs=tuple(self.copies[frames.result, each] for each in frames.result.roots),
            names=names,
            operations=(),
            tables=tuple(self._tables.values()),
            domains=tuple(self._domains.values()),
            any_shapes=True,
        )

    def _is_formula(self, expr: Expr) -> bool:
        """Whether `expr` follows from one position, by more than an index map."""
        divides = expr.op in ("quot", "rem") and expr.args[1].op != "const"
        axes = self._frames.knowns.axes_of(expr) if expr.dtype.is_float or divides else None
        return axes is not None and len(axes.intersection(AXES)) == 1

    def _copy(
        self, image: Image, frame: Frame, broadcast: frozenset[int], became: dict[Expr, Expr]
    ) -> Image:
        if not image.values:
            return dataclasses.replace(image, producer=None, like=frozenset())
        values = instance_of(image.values, lambda e: self._moved(e, frame, broadcast), became)
        like = frozenset([self._domain(image, frame, broadcast)])
        return dataclasses.replace(image, values=values, like=like)

    def _domain(self, stage: Image, frame: Frame, broadcast: frozenset[int]) -> Image:
        grid = self._shapes.grid(stage)
        key = frame, grid, stage.dropped, stage.order
        if key not in self._domains:
            extents = {axis: build.const(extent, I64) for axis, extent in enumerate(grid)}
            for axis in set(frame.axes) - broadcast:
                extents[axis] = self._measure("length", frame, axis, I64)
            domain = Domain(frozenset(), extents, max(grid))
            self._domains[key] = Image(
                stage.name, BOOL, 1, dropped=stage.dropped, domain=domain, order=stage.order
            )
        return self._domains[key]

    def _moved(self, expr: Expr, frame: Frame, broadcast: frozenset[int]) -> Expr:
        if expr.op == "position":
            return self._in_whole(expr, frame, broadcast)
        if expr.op == "extent":
            if expr not in self._uniforms:
                whole = Uniform("extent", expr.dtype, expr.bounds)
                self.sizes[whole] = self._frames.knowns.number(expr)
                self._uniforms[expr] = node("uniform", expr.dtype, attr=whole)
            return self._uniforms[expr]
        if expr.op == "read":
            return redirected(expr, self.copies[frame, expr.attr.image])
        if not is_gather(expr):
            return expr
        source = self._frames.sources[expr.attr.image]
        positions = positions_of(expr)
        for axis in source.axes:
            if axis not in positions and (source, axis) in self._form.unaligned:
                own = position_on(axis, frame.shape[axis])
                positions[axis] = self._in_whole(own, frame, broadcast)
        args = tuple(self._in_region(expr, positions[a], source, a) for a in positions)
        image = self.copies[source, expr.attr.image]
        if expr.op == "table":
            table = self._table(expr.attr, image)
            indices = tuple(build.convert(each, table.shape[0].dtype) for each in args)
            return node("table", expr.dtype, indices, table)
        # The margins of a region may read anywhere, so no read is known to stay inside.
        by_axis, batch = dict(zip(positions, args, strict=True)), sorted(positions.keys() - AXES)
        access = dataclasses.replace(expr.attr, image=image, indexing="own", batch=tuple(batch))
        return node("read_at", expr.dtype, tuple(by_axis[a] for a in access.axes), access)

    def _table(self, table: Table, image: Image) -> Table:
        if table not in self._tables:
            shape = tuple(
                extent
                if axis == CHANNEL and extent.op == "const"
                else node(
                    "uniform", extent.dtype, attr=Uniform(f"{table.name}_extent", extent.dtype)
                )
                for axis, extent in zip(table.axes, table.shape, strict=True)
            )
            self._tables[table] = dataclasses.replace(table, image=image, shape=shape)
        return self._tables[table]

    def _measure(self, quantity: Quantity, frame: Frame, axis: int, dtype: DType) -> Expr:
        measure = Measure(quantity, frame, axis)
        if measure not in self._uniforms:
            like = position_on(axis, frame.shape[axis])
            bounds = int(quantity in ("length", "extent")), like.bounds[1]
            uniform = Uniform(f"{quantity}{axis}", like.dtype, bounds)
            is_planned = quantity == "length" or self._tabulates
            (self.planned if is_planned else self.passed)[uniform] = measure
            self._uniforms[measure] = node("uniform", like.dtype, attr=uniform)
        return build.cast(self._uniforms[measure], dtype)

    def _in_whole(self, position: Expr, frame: Frame, broadcast: frozenset[int]) -> Expr:
        axis, dtype = position.attr.number, position.dtype
        if axis not in AXES and (axis in broadcast or frame.shape[axis] == 1):
            return build.const(0, dtype)
        if axis in broadcast or (frame, axis) not in self._form.cut:
            if self._hides_positions:
                return build.add(position, self._measure("zero", frame, axis, dtype))
            return position
        moved = build.add(position, self._measure("origin", frame, axis, dtype))
        if (frame, axis) not in self._form.mapped:
            return moved
        before_seam = build.lt(position, self._measure("seam", frame, axis, dtype))
        return build.add(
            moved, build.select(before_seam, 0, self._measure("gap", frame, axis, dtype))
        )

    def _in_region(self, gather: Expr, position: Expr, source: Frame, axis: int) -> Expr:
        if (source, axis) not in self._form.cut:
            return position
        if position.dtype is I32:
            position = build.cast(position, position_on(axis, source.shape[axis]).dtype)
        dtype, mode = position.dtype, mode_of(gather, axis)
        origin = self._measure("origin", source, axis, dtype)
        is_mapped = (source, axis) in self._form.mapped
        if is_mapped and mode not in ("nearest", "constant"):
            position = map_border(position, self._measure("extent", source, axis, dtype), mode)
        position = build.maximum(position, dtype.limits[0] + 2 * origin.bounds[1])  # no overflow
        moved = build.sub(position, origin)
        if not is_mapped:
            return moved
        before_seam = build.lt(moved, self._measure("seam", source, axis, dtype))
        return build.sub(
            moved, build.select(before_seam, 0, self._measure("gap", source, axis, dtype))
        )
