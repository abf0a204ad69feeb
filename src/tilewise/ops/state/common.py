"""Lowers one pixel of a stencil with state to scalar statements, for the CPU and the GPU."""

import functools
from collections.abc import Iterable

from tilewise.dtypes import I32, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import ROW, Access, Image
from tilewise.ir.kernel import Buffer, Let
from tilewise.ir.operations import StateUpdate
from tilewise.ir.passes.reassociation import BlockPosition
from tilewise.ir.routine import Element
from tilewise.ir.statements import Statements
from tilewise.ir.traverse import rewrite, walk
from tilewise.lower.blocks import BlockEvaluator, Layer
from tilewise.lower.borders import map_border
from tilewise.lower.routines import RoutineLowering
from tilewise.lower.signature import Signature
from tilewise.schedule.groups import Group, Phase


def pixel(
    update: StateUpdate,
    group: Group,
    signature: Signature,
    layer: Layer,
    y: Expr,
    x: Expr,
    is_readable: bool = False,
) -> Statements:
    """Lowers the pixel at `y`, `x`, which is in the image. `group` computes the first operand."""
    lowering = _Lowering(
        update, _Pixel(group, group.phases[0], signature, layer, y, x), is_readable
    )
    lowering.block(update.body)
    return lowering.tidied(lowering.builder.body)


class _Pixel(BlockEvaluator):
    def read(self, access: Access, dtype: DType, depth: Expr, row: Expr, element: Expr) -> Expr:
        if access.border is None:
            return self.load_element(access, dtype, self.layer.depth, self.y, self.x)
        if element.bounds != (0, 0):
            return self.load_with_border(access, dtype, depth, row, element)
        z, inside = self.depth_at(access, depth)
        y, height = self.row_at(row), self.signature.height
        value = self.load_element(
            access, dtype, z, map_border(y, height, access.border.along(ROW)), self.x
        )
        return self.padded(access, value, {**inside, ROW: build.within(y, 0, height)})

    def is_needed(self, position: BlockPosition) -> Expr:
        return build.TRUE

    def value_of(self, expr: Expr) -> Expr:
        self.phase = Phase((Image("", expr.dtype, None, (expr,)),))
        return self.evaluate([(0, 0)])[0][0]


class _Lowering(RoutineLowering):
    def __init__(self, update: StateUpdate, at: _Pixel, is_readable: bool) -> None:
        super().__init__(update.body, is_readable)
        self._update, self._at = update, at
        self._sources = dict(zip(update.leaves, at.group.outputs[0].values, strict=False))
        self._starts: dict[Image, Expr] = {}
        """Where the pixel's first value lies in each array."""
        self._planes: dict[Image, Expr] = {}
        """How far apart its values lie."""
        for image in update.arrays.values():
            array, name = at.signature.arrays[image], image.name
            start = build.add(at.plane_start(image, 0, at.layer.depth), build.mul(at.y, array.row))
            start = build.add(start, build.mul(at.x, array.column))
            self._starts[image] = self.builder.let(f"{name}_pixel", start)
            self._planes[image] = array.channel
            if is_readable and image in update.operands and image.planes > 1:
                self._planes[image] = build.variable("plane", start.dtype)
                self.builder.add(Let(self._planes[image], array.channel))

    def value(self, expr: Expr) -> Expr:
        for leaf in walk([expr], self.placed):
            if leaf in self._sources:
                operands = map(super().value, leaf.args)
                arguments = dict(zip(self._update.leaves[leaf].args, operands, strict=True))
                (source,) = rewrite([self._sources[leaf]], replacements=arguments)
                value = self._at.value_of(source)
                is_kept = self.builder.is_readable and value.op != "const"
                self.placed[leaf] = self.builder.let("$value", value) if is_kept else value
        return super().value(expr)

    def locate(self, element: Element) -> tuple[Buffer, Expr]:
        image = self._update.arrays[element.array]
        start, axes = (
            self._starts[image],
            [*zip(element.indices, element.array.strides, strict=True)],
        )

        def offset(axes: Iterable[tuple[Expr, Expr]]) -> Expr:
            terms = (build.mul(build.cast(self.value(i), I32), stride) for i, stride in axes)
            flat = functools.reduce(build.add, terms, build.const(0))
            return build.mul(build.cast(flat, start.dtype), self._planes[image])

        if self.builder.is_readable and axes[1:]:
            start, axes = self.name("row", build.add(start, offset(axes[:-1]))), axes[-1:]
        return self._at.signature.arrays[image].buffer, build.add(start, offset(axes))
