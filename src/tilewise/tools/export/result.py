"""What `tw.export` returns."""

import dataclasses
import math
import numbers
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tilewise.codegen.graphics import Slot
from tilewise.dtypes import I64, DType, Interval
from tilewise.errors import ArgumentError
from tilewise.files import PathLike, as_path
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.traverse import rewrite, walk
from tilewise.targets.abi import with_bindings

LONGEST_AXIS = 1 << 20
"""The most elements along an axis, unless the example had more."""
MOST_VALUES = 1 << 30
"""The most elements in an array, whose indices have 32 bits."""
SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "quot": "/", "rem": "%", "shl": "<<", "shr": ">>",
    "and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip

_RELATIONS = {
    "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">=": operator.ge
}  # fmt: skip
_OPPOSITES = {"<": ">=", "<=": ">", "==": "!=", "!=": "==", ">=": "<"}


def _text(expr: Expr, inside: str = "") -> str:
    """`expr` as text that reads the same in C, Swift and JavaScript, but for integer division."""
    if expr.op in ("const", "var"):
        return str(expr.attr) if expr.op == "const" else str(expr.attr.name)
    if expr.op == "cast" and expr.args[0].dtype.is_integer:
        return _text(expr.args[0], inside)
    if expr.op in ("min", "max", "abs"):
        return f"{expr.op}({', '.join(map(_text, expr.args))})"
    if expr.op == "add" and (last := expr.args[1]).op == "mul" and last.args[1].bounds == (-1, -1):
        return _text(build.sub(expr.args[0], last.args[0]), inside)
    if expr.op == "mul" and expr.args[1].bounds == (-1, -1):
        return _text(build.neg(expr.args[0]), inside)
    parts = [_text(arg, expr.op) for arg in expr.args]
    if expr.op in SYMBOLS:
        text = f" {SYMBOLS[expr.op]} ".join(parts).replace("+ -", "- ")
    else:
        shape = {"select": "{} ? {} : {}", "cast": "{} ? 1 : 0", "neg": "-{}", "not": "!{}"}
        text = shape[expr.op].format(*parts)
    bare = inside in {"mul": ("", "add", "sub", "mul"), "add": ("", "add")}.get(expr.op, ("",))
    return text if bare else f"({text})"


@dataclass(frozen=True, repr=False)
class Size:
    """A whole number that follows from the parameters. `str()` gives the formula."""

    formula: Expr

    def __repr__(self) -> str:
        return _text(self.formula)

    @property
    def parameters(self) -> list[Expr]:
        return [each for each in walk([self.formula]) if each.op == "var"]

    def __call__(self, /, **values: Any) -> int:
        if missing := [each.attr.name for each in self.parameters if each.attr.name not in values]:
            raise ArgumentError(f"{self} needs a value for {missing[0]}")
        for name in (each.attr.name for each in self.parameters):
            if not isinstance(values[name], numbers.Integral):
                raise ArgumentError(f"{name} is a whole number, not {values[name]!r}")
        known = {each: build.const(values[each.attr.name], each.dtype) for each in self.parameters}
        return int(rewrite([build.cast(self.formula, I64)], replacements=known)[0].attr)


@dataclass(frozen=True, repr=False)
class Condition:
    """A comparison of sizes that must have `outcome`. Called, it says whether it has."""

    left: Size
    relation: str
    right: Size
    outcome: bool = True
    is_decision: bool = False
    """Whether it chose a branch while tracing. The branch taken may serve other sizes too."""

    def __repr__(self) -> str:
        relation = self.relation if self.outcome else _OPPOSITES[self.relation]
        return f"{self.left} {relation} {self.right}"

    def __call__(self, /, **values: Any) -> bool:
        holds = _RELATIONS[self.relation](self.left(**values), self.right(**values))
        return bool(holds) == self.outcome


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array that the host provides, in C order without padding."""

    name: str
    role: Literal["input", "output", "input and output", "temporary"]
    dtype: np.dtype[Any]
    shape: tuple[Size, ...]
    """For a texture: its slices if it has any, its height and its width."""
    format: str | None = None
    """A texture's format, as WebGPU spells it."""
    contents: np.ndarray[Any, Any] | None = None
    """The values of a table that the function made or captured, if too long to be in the source."""
    is_zeroed: bool = False
    """Whether the host must fill it with zeros first, and round its size up to whole words."""
    channels: int = 1
    """How many of a texel's components hold the image."""
    row_stride: Size | None = None
    """The elements from one row to the next, if the host chooses that."""
    row_length: Size | None = None
    """With a `row_stride`, the elements in a row, which is that stride's least and its default."""
    sampler: Mapping[str, str] | None = None
    """If the texture is sampled: WebGPU's description of the sampler that goes with it."""
    is_state: bool = False
    """Whether its contents must be kept from one run to the next. They start as zeros."""
    replaces: str | None = None
    """For an output that is state, the input with which it trades places after each run."""
    stride: int | None = None
    """For HLSL, the bytes in an element of the structured buffer."""
    table_shape: tuple[Size, ...] | None = None
    """For a table that fills a texture row after row, its own shape. The last row is padded."""
    is_read_back: bool = False
    """Whether the host reads it, as a loop's flag."""

    @property
    def is_filtered(self) -> bool:
        """Whether a sampler interpolates between its texels."""
        return "linear" in (self.sampler or {}).values()

    def span(self, /, **values: Any) -> int:
        """Its elements or texels, with the padding of its rows."""
        count = math.prod(size(**values) for size in self.shape)
        if self.row_stride and self.row_length:
            return count // self.row_length(**values) * self.row_stride(**values)
        return count


@dataclass(frozen=True)
class Launch:
    entry: str
    arguments: tuple[str, ...]
    """Its buffers and textures, from binding 1 on. For CUDA, all of the kernel's arguments."""
    groups: tuple[Size, ...]
    """The threadgroups along x, y and z. Empty for a fragment shader."""
    threads: int
    threadgroup_bytes: int
    threadgroup_lengths: tuple[tuple[Size, np.dtype[Any]], ...] = ()
    """The lengths and types of the threadgroup arrays that are sized at launch."""
    reads_parameters: bool = True
    """If not, WebGPU's automatic layout has no binding 0."""
    threadgroup: tuple[int, int, int] = (1, 1, 1)
    """How the `threads` lie along x, y and z."""
    attachments: tuple[str, ...] = ()
    """The arguments that a fragment shader draws to, in the order of its colours."""
    vertex: str = ""
    """The vertex function that goes with a fragment shader."""
    slots: tuple[Slot, ...] = ()
    """For GLSL and HLSL, where each of the `arguments` is bound, and its name in the source."""
    samplers: tuple[str, ...] = ()
    """The buffers whose `sampler` it uses. WGSL binds those in order, after the `arguments`."""
    writes: tuple[str, ...] = ()
    """The arguments that it may change."""

    @property
    def bindings(self) -> list[tuple[str, int]]:
        """Each array that a shader's host binds, and where. An attachment's number goes unused."""
        slots = zip(self.arguments, (each.number for each in self.slots), strict=True)
        numbered = slots if self.slots else with_bindings(self.arguments)
        return [each for each in numbered if each[0] not in self.attachments]

    @property
    def sampler_bindings(self) -> list[tuple[str, int]]:
        """For WGSL, each of the `samplers` and where it is bound."""
        return [*with_bindings((*self.arguments, *self.samplers))][len(self.arguments) :]

    @property
    def threadgroup_sizes(self) -> list[Size]:
        """The bytes in each threadgroup array that is sized at launch, a multiple of 16."""
        sizes = (build.mul(n.formula, kind.itemsize) for n, kind in self.threadgroup_lengths)
        return [Size(build.mul(build.quot(build.add(each, 15), 16), 16)) for each in sizes]


@dataclass(frozen=True)
class Until:
    """After each `every` iterations, the host leaves the loop if the int32 in `flag` is not 0."""

    flag: str
    every: int
    at_first: bool
    """Whether it also reads the flag before the first iteration, and so may run none."""

    def is_set(self, read: "FlagReader", traded: Mapping[str, str]) -> bool:
        return bool(read(traded.get(self.flag, self.flag)))


@dataclass(frozen=True)
class Loop:
    """Its launches run `count` times, with the parameter `counter` set to 0, 1, and so on."""

    count: Size
    counter: str
    launches: tuple["Launch | Loop", ...]
    swaps: tuple[tuple[str, str], ...] = ()
    """Pairs of temporaries that trade names after each iteration, and stay traded at the end."""
    until: Until | None = None
    """What ends it sooner. The flag is read after the swaps."""


FlagReader = Callable[[str], int]
"""Waits for the launches so far, and gives the int32 in the buffer of that name."""


def _cannot_read(flag: str) -> int:
    raise ArgumentError(
        f"this export loops until {flag} is set, so its launches are not known beforehand; "
        "pass in_order a function that reads a buffer's int32, given its name"
    )


def flattened(launches: Iterable[Launch | Loop]) -> Iterator[Launch | Loop]:
    """Every launch and loop, nested ones too."""
    for each in launches:
        yield each
        yield from flattened(each.launches) if isinstance(each, Loop) else ()


def _unrolled(
    launches: Iterable[Launch | Loop],
    values: Mapping[str, Any],
    traded: dict[str, str],
    read: FlagReader,
) -> Iterator[tuple[Launch, Mapping[str, Any]]]:
    for each in launches:
        if isinstance(each, Launch):
            named: dict[str, Any] = {
                part: tuple(traded.get(name, name) for name in getattr(each, part))
                for part in ("arguments", "attachments", "writes")
            }
            yield dataclasses.replace(each, **named), values
            continue
        until = each.until
        if until and until.at_first and until.is_set(read, traded):
            continue
        for iteration in range(each.count(**values)):
            yield from _unrolled(each.launches, {**values, each.counter: iteration}, traded, read)
            for a, b in each.swaps:
                traded[a], traded[b] = traded.get(b, b), traded.get(a, a)
            if until and (iteration + 1) % until.every == 0 and until.is_set(read, traded):
                break


@dataclass(frozen=True, repr=False)
class Export:
    """`str()` of it is the source, which begins by saying how to run it."""

    name: str
    target: str
    source: str
    buffers: tuple[Buffer, ...]
    launches: tuple[Launch | Loop, ...]
    """The launches and loops, to be run in this order."""
    parameters: Mapping[str, Any]
    """The sizes and numbers that the host chooses, with their values in the example."""
    uniforms: Mapping[str, DType]
    """The parameters that the kernels read, in order."""
    packing: str = ""
    """The `struct` format of the uniforms. Empty if nothing is bound at 0."""
    swift: str | None = None
    """For Metal, a function that encodes the launches."""
    conditions: tuple[Condition, ...] = ()
    """What the sizes must satisfy. `in_order` and `pack` check all but the decisions."""
    shaders: Mapping[str, str] = field(default_factory=dict)
    """For GLSL, the complete source of "vertex" and of each launch's `entry`."""
    ranges: Mapping[str, Interval] = field(default_factory=dict)
    """The least and the most that each integer parameter may be."""
    family: str | None = None
    """For Metal, the least Apple GPU family that can run it."""

    def __str__(self) -> str:
        return self.source

    def __repr__(self) -> str:
        return f"<tilewise export of {self.name} for {self.target}>"

    @property
    def kernels(self) -> list[Launch]:
        """Each launch once, those in loops too."""
        return [each for each in flattened(self.launches) if isinstance(each, Launch)]

    @property
    def loops(self) -> list[Loop]:
        return [each for each in flattened(self.launches) if isinstance(each, Loop)]

    @property
    def waits(self) -> bool:
        """Whether the host must wait for the GPU, to learn if a loop has ended."""
        return any(each.until for each in self.loops)

    @property
    def draws(self) -> bool:
        """Whether its launches are fragment shaders."""
        return not self.kernels[0].groups

    @property
    def chosen(self) -> list[str]:
        """The parameters that the caller chooses: all but the loops' counters."""
        counters = {each.counter for each in self.loops}
        return [name for name in self.parameters if name not in counters]

    def buffer(self, name: str) -> Buffer:
        return {each.name: each for each in self.buffers}[name]

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Writes a Swift package for Metal, or else the source and its launches as JSON.

        `folder` is made if need be, and its other files are left alone. If a file of the export's
        is there with other contents, nothing is written, unless `overwrite` is true.
        """
        from tilewise.tools.export import saving  # which imports this module

        saving.write(saving.changed_files(self, as_path(folder)), overwrite)

    def in_order(
        self, read: FlagReader = _cannot_read, /, **values: Any
    ) -> Iterator[tuple[Launch, Mapping[str, Any]]]:
        """Every launch with the loops and their swaps played out, and the parameters for it.

        If the export `waits`, run each launch as it comes, and give `read`, which takes the name
        of a loop's flag and returns the int32 that the launches so far have left in it.
        """
        return _unrolled(self.launches, self._with(values), {}, read)

    def pack(self, /, **values: Any) -> bytes:
        """The uniforms as binding 0 holds them. Those not given keep the example's values."""
        known = self._with(values)
        try:
            return struct.pack(self.packing, *(known[name] for name in self.uniforms))
        except (struct.error, OverflowError) as error:
            raise ArgumentError(f"{self.name}'s uniforms cannot hold {values}: {error}") from None

    def _with(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := values.keys() - self.parameters.keys():
            raise ArgumentError(
                f"{self.name} has no parameter {min(unknown)}; it has {', '.join(self.parameters)}"
            )
        known = {**self.parameters, **values}
        for name in values.keys() & self.ranges.keys():
            self._check_integer(name, values[name])
        for buffer in self.buffers:
            if buffer.row_length and str(buffer.row_stride) not in values:
                known[str(buffer.row_stride)] = buffer.row_length(**known)
        for each in self.conditions:
            if not (each.is_decision or each(**known)):
                raise ArgumentError(f"{self.name} was exported for sizes at which {each}")
        for buffer in self.buffers:
            if (span := buffer.span(**known)) > MOST_VALUES:
                raise ArgumentError(f"{buffer.name} would span {span:,} values; the limit is 2^30")
        return known

    def _check_integer(self, name: str, value: Any) -> None:
        low, high = self.ranges[name]
        if not isinstance(value, numbers.Integral):
            raise ArgumentError(
                f"{name} is a whole number, not {value!r}; a number is a parameter with a "
                "fraction only if its example is a float, such as 1.0"
            )
        if not low <= int(value) <= high:
            raise ArgumentError(f"{self.name} takes {name} from {low:,} to {high:,}, not {value:,}")
