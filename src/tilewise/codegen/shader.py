"""What Metal and WGSL share: a struct of parameters, textures, and helpers for what they lack."""

import abc
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from tilewise.codegen.clike import Helper, Printer
from tilewise.codegen.names import entry_name
from tilewise.codegen.terms import Term, TermFunction
from tilewise.dtypes import BOOL, I32
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Buffer, Kernel, Parameter, Store, lane, statements, vector
from tilewise.ir.passes import expansions
from tilewise.ir.statements import expressions
from tilewise.targets.limits import GpuLimits


@dataclass(frozen=True, eq=False, repr=False)
class Texture(Buffer):
    """An image indexed by a vector: x, y and any slice. `dtype` is the type that a shader sees.

    An index of floats samples it, with the texels' centres at whole numbers.
    """

    format: str = ""
    layered: bool = False
    attachment: bool = False
    """Whether a fragment shader draws to it."""
    zeroes_nan: bool = False
    """Whether a normalised format is sure to store NaN as 0, as it is in Metal."""
    sampler: Mapping[str, str] | None = None
    """WebGPU's description of the sampler that serves an index of floats."""


def attachments(kernel: Kernel) -> list[Texture]:
    """A kernel with any attachments is a fragment shader, and has one pixel to a threadgroup."""
    return [each for each in kernel.arrays if isinstance(each, Texture) and each.attachment]


def entry_of(kernel: Kernel) -> str:
    name = entry_name(kernel.name)
    return name.removesuffix("kernel") + "fragment" if attachments(kernel) else name


def vertex_entry(*fragment_entries: str) -> str:
    """The one vertex function of a file's fragment shaders, named by what their names share."""
    words = zip(*(each.split("_")[:-1] for each in fragment_entries), strict=False)
    shared = [each[0] for each in itertools.takewhile(lambda e: len(set(e)) == 1, words)]
    return "_".join((*(shared or ["triangle"]), "vertex"))


def sampled_textures(kernel: Kernel) -> list[Texture]:
    return [each for each in kernel.arrays if isinstance(each, Texture) and each.sampler]


def split_position(index: Expr) -> tuple[Expr, Expr | None]:
    """A texture's index as x and y, and any slice."""
    if index.lanes == 2:
        return index, None
    is_listed = index.op == "vector"
    plane = (
        vector(*index.args[:2]) if is_listed else node("swizzle", index.dtype, (index,), (0, 1), 2)
    )
    return plane, lane(index, 2)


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
    """Whether `texel` takes an index of floats."""
    fixed_names: ClassVar[tuple[str, ...]] = ("Parameters", "Corner", "Colors")

    def __init__(
        self, limits: GpuLimits, *kernels: Kernel, is_export: bool = False, prefix: str = ""
    ) -> None:
        super().__init__(limits, *kernels, is_export=is_export, prefix=prefix)
        self.members = _members(self.kernel)
        self.member_names: dict[Parameter, str] = {}
        for kernel in kernels:
            names = map(super().name, self.members)
            self.member_names.update(zip(_members(kernel), names, strict=True))

    @property
    def entry(self) -> str:
        return entry_of(self.kernel)

    @property
    def attachments(self) -> list[Texture]:
        return attachments(self.kernel)

    @property
    def vertex(self) -> str:
        return vertex_entry(*map(entry_of, self.kernels))

    @property
    def colors(self) -> str:
        """The struct that a fragment shader returns, or "" if it ends by returning one colour."""
        drawn, body = self.attachments, self.kernel.body
        stores = [e for e in statements(body) if isinstance(e, Store) and e.buffer in drawn]
        if len(stores) == 1 and stores[0] is body[-1]:
            return ""
        return "Colors" + str(self.kernels.index(self.kernel) + 1) * (len(self.kernels) > 1)

    def prefixed(self, text: str, helpers: Iterable[str]) -> str:
        numbered = (f"Colors{number}" for number, _ in enumerate(self.kernels, 1))
        return super().prefixed(text, (*helpers, *numbered))

    def sampler_name(self, texture: Texture) -> str:
        """Users' names have no capitals, so none can hide it."""
        return f"{self.name(texture)}Sampler"

    @abc.abstractmethod
    def texel(self, texture: Texture, index: Expr, *written: Expr) -> str:
        """A call that reads or samples a texel, or writes one."""

    def write_texel(self, texture: Texture, index: Expr, value: Expr) -> None:
        if texture.attachment and not self.colors:
            self.line(f"return {self.text(value)};")
        elif texture.attachment:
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
        if self.attachments and self.colors:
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
        types = dict.fromkeys(e.dtype for e in (expr.args[0], expr) if e.dtype is not BOOL)
        name = expr.op + "To".join(each.name.capitalize() for each in types)
        return self.call_helper(Helper(name, formula), expr.args)

    def name(self, thing: Buffer | Expr) -> str:
        member = self.member_names.get(thing)
        return f"params.{member}" if member else super().name(thing)

    def used_builtins(self) -> list[str]:
        used = {each.attr[0] for each in expressions(self.kernel.body) if each.op == "builtin"}
        return [name for name in self.builtins if name in used]
