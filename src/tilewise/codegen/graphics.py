"""What GLSL and HLSL share. Both are for exports only, and both are C with vectors of words."""

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from tilewise.codegen.shader import Texture
from tilewise.codegen.words import HELD_AS, WordPrinter
from tilewise.dtypes import BOOL, F32, I32, I64, U32, U64, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Kernel
from tilewise.targets.limits import GpuLimits

_WORDS = {BOOL: "bool", I32: "int", U32: "uint", F32: "float"}


class Slot(NamedTuple):
    """Where a host binds one array for one launch."""

    kind: Literal["texture unit", "SRV", "UAV", "render target"]
    number: int
    name: str
    """What the source calls it."""


class GraphicsPrinter(WordPrinter):
    types = {**_WORDS, **{narrow: _WORDS[word] for narrow, word in HELD_AS.items()}}  # noqa: RUF012
    suffixes = {  # noqa: RUF012
        F32: "",
        **{each: "u" * (HELD_AS.get(each, each) is U32) for each in (*HELD_AS, I32, U32)},
    }
    helpers = {}  # noqa: RUF012
    fixed_names: ClassVar[tuple[str, ...]] = ("Parameters", "Colors")

    def __init__(
        self, limits: GpuLimits, *kernels: Kernel, is_export: bool = True, prefix: str = ""
    ) -> None:
        super().__init__(limits, *kernels, is_export=is_export, prefix=prefix)
        self.slots: dict[str, tuple[Slot, ...]] = {}
        """For each entry, those of its arrays. Printing fills it."""

    def type(self, dtype: DType, lanes: int = 1) -> str:
        return self.type(U32, 2) if dtype in (I64, U64) else super().type(dtype, lanes)

    def helper_heading(self, name: str, parameters: Sequence[Expr], result: Expr) -> str:
        return super().helper_heading(name, parameters, result).removeprefix("inline ")

    def lanewise_name(self, expr: Expr) -> str:
        return "selectEach" if expr.op == "select" else super().lanewise_name(expr)

    def takes_vectors(self, expr: Expr, scalar: Expr) -> bool:
        chooses_by_lane = expr.op == "select" and expr.args[0].lanes > 1
        return not chooses_by_lane and super().takes_vectors(expr, scalar)

    def not_finite(self, value: float, dtype: DType) -> str:
        word = build.const(int(np.float32(value).view(np.uint32)), U32)
        return self.reinterpret(word, F32)

    def store(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        if isinstance(buffer, Texture):
            self.write_texel(buffer, index, value)
        else:
            super().store(buffer, index, value)

    def declare_thread_memory(self) -> None:
        for each in self.kernel.scratch:
            if each.space == "thread":
                self.line(f"{self.array_type(each)} {self.name(each)}{self.axes(each)};")

    def array_type(self, array: Buffer) -> str:
        return self.type(array.dtype, array.lanes)
