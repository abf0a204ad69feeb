"""Textures in place of buffers.

An index into an array is a sum of strides times coordinates. With the strides left as unknowns,
their coefficients are the coordinates, whatever the lowering did to compute the sum.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewise.codegen.rewrites import Rewriter
from tilewise.codegen.shader import Texture
from tilewise.codegen.terms import Term, apply
from tilewise.dtypes import BF16, BOOL, F16, F32, I32, U8, U32, DType
from tilewise.errors import ArgumentTypeError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Image
from tilewise.ir.kernel import Assign, Buffer, Kernel, Let, Statement, Store, lane, load, vector
from tilewise.ir.passes import Pass
from tilewise.ir.statements import blocks
from tilewise.ir.traverse import walk

_NORMALISED = (U8, BOOL)
"""The types that are held as 0 to 1, as pictures and render targets are."""
_CHANNEL_NAMES = ("red", "green", "blue", "alpha")
Sum = dict[Expr | None, Expr]
"""The coefficient of each stride, and under None, the rest."""


def texture_for(image: Image, components: int) -> Texture:
    dtype = image.dtype
    if dtype.size == 8 or dtype is BF16:
        raise ArgumentTypeError(f"no texture holds {dtype}, as {image.name} does; ask for 32 bits")
    kind = "unorm" if dtype in _NORMALISED else {"f": "float", "i": "sint", "u": "uint"}[dtype.kind]
    # Every WebGPU device can write these formats.
    channels = "r" if components == 1 and dtype.size == 4 else "rgba"
    seen_as = {"sint": I32, "uint": U32}.get(kind, F32)
    return Texture(
        image.name, seen_as, "device", format=f"{channels}{dtype.bits}{kind}", components=components
    )


class Addressing(NamedTuple):
    """A texture, and the strides by which a lowered kernel indexes its image."""

    texture: Texture
    dtype: DType
    """The type of the image's pixels."""
    column: Expr | None
    row: Expr | None
    channel: Expr | None
    """Each is None if the image has only one of them."""


class _Textures(Rewriter):
    def __init__(self, addressing: Mapping[Buffer, Addressing]) -> None:
        super().__init__()
        self.addressing = addressing
        self.buffers = {buffer: each.texture for buffer, each in addressing.items()}
        strides = (s for each in addressing.values() for s in each[2:] if s and s.op == "var")
        self.sums: dict[Expr, Sum] = {stride: {stride: build.const(1)} for stride in strides}
        self.widened: dict[Expr, Term] = {}
        """For a narrow pixel, the same value as it came from the texture."""
        self.texels: dict[Expr, Expr] = {}
        self.unfinished: dict[tuple[Texture, Expr], dict[int, Expr]] = {}

    def block(self, body: Sequence[Statement]) -> list[Statement]:
        self.texels = {}
        rewritten = super().block(body)
        self.texels = {}
        return rewritten

    def _sum(self, expr: Expr) -> Sum:
        if expr in self.sums:
            return self.sums[expr]
        if not any(each in self.sums for each in walk([expr])):
            return {None: expr}
        a, b = map(self._sum, expr.args)
        if expr.op == "mul":
            whole, factor = (a, b[None]) if b.keys() == {None} else (b, a[None])
            return {stride: build.mul(each, factor) for stride, each in whole.items()}
        assert expr.op in ("add", "sub"), f"an index is not linear in its strides: {expr}"
        return {key: build.operation(expr.op, a.get(key, 0), b.get(key, 0)) for key in {**a, **b}}

    def _locate(self, array: Addressing, index: Expr) -> tuple[Expr, int]:
        """The texel's coordinates, and the component."""
        parts, zero = self._sum(index), build.const(0)
        x, y, component = (parts.get(key, zero) if key else zero for key in array[2:])
        return vector(x, y, *[parts.get(None, zero)] * array.texture.layered), component.attr

    def rule(self, expr: Expr) -> Expr:
        if expr.op == "cast" and expr.args[0] in self.widened:
            wide = self.widened[expr.args[0]]
            return (wide if wide.dtype is expr.dtype else wide.to(expr.dtype)).expr
        if expr.op != "load" or expr.attr not in self.addressing:
            return expr
        array = self.addressing[expr.attr]
        position, component = self._locate(array, expr.args[0])
        read = load(array.texture, position, 4)
        if read not in self.texels:
            self.texels[read] = self.let("texel", read)
        value = Term(lane(self.texels[read], component))
        value = apply("rint", value * 255) if array.dtype in _NORMALISED else value
        if value.dtype is expr.dtype:
            return value.expr
        self.widened[value.to(expr.dtype).expr] = value
        return value.to(expr.dtype).expr

    def statement(self, statement: Statement) -> None:
        if isinstance(statement, Assign) or blocks(statement):
            self.texels = {}
        if isinstance(statement, Let) and (parts := self._sum(statement.value)).keys() != {None}:
            self.sums[statement.variable] = {
                key: self._snapshot(each) for key, each in parts.items()
            }
        elif isinstance(statement, Store) and statement.buffer in self.addressing:
            self._store(self.addressing[statement.buffer], statement.index, statement.value)
        else:
            self.emit(statement)

    def _snapshot(self, value: Expr) -> Expr:
        return self.let("t", value) if self.mutable.intersection(walk([value])) else value

    def _store(self, array: Addressing, index: Expr, value: Expr) -> None:
        texture, (position, component) = array.texture, self._locate(array, index)
        if value.dtype is F16 and value.op == "cast":  # the texture does the rounding
            value = value.args[0]
        value = build.cast(value, texture.dtype)
        value = build.call("div", value, 255) if array.dtype is U8 else value
        known = self.unfinished.setdefault((texture, position), {})
        known[component] = self.let(
            _CHANNEL_NAMES[component] if texture.components > 1 else "grey", value
        )
        if len(known) == texture.components:
            del self.unfinished[texture, position]
            channels = [known[each] for each in sorted(known)] * (3 if len(known) == 1 else 1)
            others = [build.const(each, texture.dtype) for each in (0, 0, 0, 1)][len(channels) :]
            self.emit(Store(texture, position, vector(*channels, *others)))


@Pass.USE_TEXTURES()
def use_textures(kernel: Kernel, addressing: Mapping[Buffer, Addressing]) -> Kernel:
    """Turns the loads and stores of the buffers in `addressing` into texture accesses."""
    if not addressing:
        return kernel
    rewriter = _Textures(addressing)
    rewritten = rewriter.rewrite(kernel)
    assert not rewriter.unfinished, "a texel is written in part"
    return rewritten
