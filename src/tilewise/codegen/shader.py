"""What Metal and WGSL share: a struct of parameters, textures, and helpers for what they lack."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from tilewise.codegen.clike import Helper, Printer
from tilewise.codegen.names import entry_name
from tilewise.codegen.terms import Term, TermFunction
from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Kernel, Parameter
from tilewise.ir.passes import expansions
from tilewise.ir.statements import expressions
from tilewise.targets.limits import GpuLimits


@dataclass(frozen=True, eq=False, repr=False)
class Texture(Buffer):
    """An image indexed by a vector: x, y and any slice. `dtype` is the type that a shader sees."""

    format: str = ""
    components: int = 1
    layered: bool = False
    attachment: bool = False
    """Whether a fragment shader draws to it."""


def attachments(kernel: Kernel) -> list[Texture]:
    """A kernel with any attachments is a fragment shader, and has one pixel to a threadgroup."""
    return [each for each in kernel.arrays if isinstance(each, Texture) and each.attachment]


def entry_of(kernel: Kernel) -> str:
    name = entry_name(kernel.name)
    return name.removesuffix("kernel") + "fragment" if attachments(kernel) else name


def vertex_entry(fragment_entry: str) -> str:
    return fragment_entry.removesuffix("fragment") + "vertex"


def _members(kernel: Kernel) -> list[Parameter]:
    arrays = set(kernel.arrays)
    return [each for each in kernel.parameters if each not in arrays]


def from_expansion(expand: Callable[[Expr], Expr], model: Expr) -> TermFunction:
    return lambda *args: Term(expand(build.with_args(model, tuple(each.expr for each in args))))


def _funnel(low: Term, high: Term, bits: Term) -> Term:
    return (low >> bits) | ((high << 1) << (31 - bits))


class ShaderPrinter(Printer):
    """Prints kernels that have the same numbers and small tables, and so share one struct."""

    reserved_in_exports = frozenset(("pixel", "colors"))
    fixed_names: ClassVar[tuple[str, ...]] = ("Parameters", "Corner", "Colors")

    def __init__(
        self, limits: GpuLimits, *kernels: Kernel, is_export: bool = False, prefix: str = ""
    ) -> None:
        super().__init__(limits, *kernels, is_export=is_export, prefix=prefix)
        self.attachments = attachments(self.kernel)
        self.members = _members(self.kernel)
        self.member_names: dict[Parameter, str] = {}
        for kernel in kernels:
            names = map(super().name, self.members)
            self.member_names.update(zip(_members(kernel), names, strict=True))

    @property
    def entry(self) -> str:
        return entry_of(self.kernel)

    @abc.abstractmethod
    def texel(self, texture: Texture, index: Expr, *written: Expr) -> str:
        """A call that reads a texel, or writes one."""

    def write_texel(self, texture: Texture, index: Expr, value: Expr) -> None:
        if texture.attachment:
            self.line(f"colors.{self.name(texture)} = {self.text(value)};")
        else:
            self.line(f"{self.texel(texture, index, value)};")

    def builtin(self, name: str, axis: int) -> str:
        if not self.attachments:
            return super().builtin(name, axis)
        return self.call(self.type(I32), f"pixel.{'xy'[axis]}") if axis < 2 else "0"

    @property
    def may_return(self) -> bool:
        return not self.attachments

    def footer(self) -> None:
        if self.attachments:
            self.line("return colors;")

    def formula(self, expr: Expr) -> TermFunction | None:
        """A formula for `expr`, if the language lacks the operation."""
        if expr.op == "saturate":
            return from_expansion(expansions.saturate, expr)
        return _funnel if expr.op == "funnel" else None

    def special(self, expr: Expr) -> str | None:
        formula = None if expr.attr == "native" or not expr.args else self.formula(expr)
        if formula is None:
            return None
        # Users' names have no capitals, so these cannot be hidden by them.
        types = dict.fromkeys(each.dtype for each in (expr.args[0], expr))
        name = expr.op + "To".join(each.name.capitalize() for each in types)
        return self.call_helper(Helper(name, formula), expr.args)

    def name(self, thing: Buffer | Expr) -> str:
        member = self.member_names.get(thing)
        return f"params.{member}" if member else super().name(thing)

    def used_builtins(self) -> list[str]:
        used = {each.attr[0] for each in expressions(self.kernel.body) if each.op == "builtin"}
        return [name for name in self.builtins if name in used]
