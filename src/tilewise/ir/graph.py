"""The stage graph: what a traced function computes, with nothing said about how."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import numpy as np

from tilewise.dtypes import DType, Interval
from tilewise.errors import ArgumentError
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr, node

Mode = Literal["reflect", "mirror", "nearest", "wrap", "constant"]
MODES: tuple[Mode, ...] = get_args(Mode)
Modes = Mode | tuple[Mode, ...]
"""One mode for every axis, or one for each of the last spatial axes."""

DEPTH, ROW, COLUMN = AXES = (0, 1, 2)
"""Every image has all three spatial axes; one of lower rank is 1 long on the first ones."""
CHANNEL, BATCH = 3, 4
"""The numbers of the other axes. A second batch axis is `BATCH + 1`."""
SPARE_AXES = 2
"""How many batch axes, beyond those of the call's layout, a function may give to its images."""
Shape = tuple[int, ...]
"""An extent for each axis, by its number. An axis that an image lacks is 1 long."""


class Axis(NamedTuple):
    """The axis that a `position` or `extent` node refers to."""

    number: int
    bounds: Interval
    """The range of the position or extent."""
    like: frozenset["Image"] = frozenset()
    """The images whose extent is meant, if they may differ in size from the one being computed."""


@dataclass(frozen=True)
class Border:
    mode: Modes = "reflect"
    cval: Any = 0
    """A number, or the `Uniform` that holds it."""

    def along(self, axis: int) -> Mode:
        """An axis that has no mode of its own, such as a batch axis, is `nearest`."""
        if isinstance(self.mode, str):
            return self.mode
        return self.mode[axis - len(AXES)] if axis in AXES[-len(self.mode) :] else "nearest"

    @property
    def has_constant(self) -> bool:
        return any(self.along(axis) == "constant" for axis in AXES)

    @property
    def periodic(self) -> frozenset[int]:
        """The axes of the plane that wrap."""
        return frozenset(axis for axis in (ROW, COLUMN) if self.along(axis) == "wrap")

    def value(self, dtype: DType) -> Expr:
        """What lies past a constant edge."""
        if isinstance(self.cval, Uniform):
            return build.cast(node("uniform", self.cval.dtype, attr=self.cval), dtype)
        return build.const(self.cval, dtype)

    def for_rank(self, rank: int) -> "Border":
        """The border of an image with `rank` spatial axes, with one mode if they are all alike."""
        if isinstance(self.mode, str):
            return self
        if len(self.mode) != rank:
            raise ArgumentError(
                f"mode must be one name, or one for each of the {rank} spatial axes, not "
                f"{self.mode}; channels and batches have none, and layout= says which axes are "
                "spatial"
            )
        return Border(self.mode[0], self.cval) if len(set(self.mode)) == 1 else self

    def permuted(self, order: Sequence[int]) -> "Border":
        """The border with axis `order[n]` as its axis `n`."""
        return Border(tuple(map(self.along, order)), self.cval).for_rank(len(order))


class Domain(NamedTuple):
    """A shape that no array has: that of some images, with other extents on some axes."""

    like: frozenset["Image"]
    """Without any, the other axes are 1 long."""
    extents: Mapping[int, Expr]
    """Size expressions, by axis."""
    longest: int
    """The bound on positions that the trace assumes."""
    line: object = None
    """For messages: the user's code that made it, if any."""


@dataclass(frozen=True, eq=False)
class Image:
    """An array in memory, or a stage: one expression for each channel of a pixel.

    An image with a `domain` is neither. It has no pixels, and only gives stages their shape.
    """

    name: str
    dtype: DType
    """The element type in memory, if the image is stored."""
    channels: int | None
    """None without a channel axis. 1 for any count in a graph whose channels are alike."""
    values: tuple[Expr, ...] = ()
    """A stage's expressions. An array has none."""
    like: frozenset["Image"] = frozenset()
    """The arrays whose shapes broadcast to this image's, unless it is an argument or a result."""
    dropped: frozenset[int] = frozenset()
    """The batch and spatial axes of the call that this image lacks."""
    producer: "Operation | None" = None
    """The operation that has this array as a result."""
    domain: Domain | None = None
    order: tuple[int, ...] = ()
    """All the axes in the array's order, before any are dropped, unless the layout gives that."""

    def __post_init__(self) -> None:
        if not self.order:
            object.__setattr__(self, "order", order_of(self.like))

    @property
    def planes(self) -> int:
        return self.channels or 1

    def __repr__(self) -> str:
        return self.name


def order_of(like: Iterable[Image]) -> tuple[int, ...]:
    """The `order` of an image with the broadcast shape of `like`."""
    return max((each.order for each in like), key=lambda order: (len(order), order), default=())


@dataclass(frozen=True, eq=False)
class Operation:
    """Work on whole images that no stencil can do. Its results are arrays."""

    kind: ClassVar[str]
    """The operation's name in messages and generated code."""
    has_effects: ClassVar[bool] = False
    """Whether the operation must run, in the order traced, even if nothing reads its results."""
    takes_any_shapes: ClassVar[bool] = False
    """Whether a call with this operation may be given arrays that do not fit its layout."""

    operands: tuple[Image, ...]
    """Every image that the operation evaluates."""
    results: list[Image] = field(default_factory=list, init=False)

    def add_result(
        self, name: str, dtype: DType, channels: int | None, dropped: Iterable[int] = ()
    ) -> Image:
        lacked, order = frozenset(dropped), order_of(self.operands)
        self.results.append(
            Image(name, dtype, channels, dropped=lacked, producer=self, order=order)
        )
        return self.results[-1]

    @property
    def size_limit(self) -> str | None:
        """A sentence on the size limit that `shape_of` checks, and an export's host must keep."""
        return None

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        """The shape of `result`. Raises `ArgumentError` if the operands' shapes do not suit."""
        return shapes(self.operands[0])


Indexing = Literal[
    "grid",  # in a graph of one size, where only an operation's result can have another
    "own",  # the image has extents of its own
    "inside",  # as "own", and no pixel of the reader looks past them
    "mapped",  # planned: the positions hold their border mapping. A fourth is an element offset.
]


@dataclass(frozen=True)
class Access:
    """Which channel of which image is read, and what lies past its edge."""

    image: Image
    channel: int
    border: Border | None
    """None for a read of the pixel being computed."""
    indexing: Indexing = "grid"
    """What a `read_at` knows of its positions."""
    batch: tuple[int, ...] = ()
    """The batch axes whose positions follow the three spatial ones. On the others, each sample
    reads its own."""

    @property
    def axes(self) -> tuple[int, ...]:
        """The axis of each position of a `read_at`."""
        return *AXES, *self.batch

    @property
    def bounds(self) -> Interval:
        values = self.image.values
        inside = values[self.channel].bounds if values else self.image.dtype.limits
        cval = self.border.cval if self.border and self.border.has_constant else None
        if isinstance(cval, Uniform):
            return bounds.hull(inside, cval.bounds or inside)
        return bounds.hull(inside, (cval, cval)) if isinstance(cval, int) else inside


@dataclass(frozen=True, eq=False)
class Uniform:
    """A number that is the same for every pixel and may change from call to call."""

    name: str
    dtype: DType
    bounds: Interval | None = None


@dataclass(frozen=True, eq=False)
class Table:
    """An array read by absolute index."""

    name: str
    dtype: DType
    """The type of the elements as the kernel receives them."""
    shape: tuple[Expr, ...]
    """Constants for a small table, uniforms for a large one. Elements lie in C order."""
    by_value: bool
    """Whether the table is small and on the host, and so is passed as a kernel parameter."""
    data: np.ndarray[Any, Any] | None = None
    """The contents, if the function created or captured the table."""
    image: Image | None = None
    """The contents, if an earlier launch computes them."""
    axes: tuple[int, ...] = ()
    """The axes of `image`, in the table's order."""
    is_by_position: bool = False
    """Whether the table has a row for each position on an axis of the stage that reads it."""

    @property
    def bounds(self) -> Interval:
        return self.dtype.limits

    @property
    def length(self) -> int:
        """The number of elements of a table passed by value."""
        return int(np.prod([extent.attr for extent in self.shape]))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    rank: int
    outputs: tuple[Image, ...]
    channels_alike: bool
    """Whether every channel is treated alike, so that one expression stands for all."""
    names: dict[Expr, str] = field(default_factory=dict)
    """The user's variable names for expressions."""
    operations: tuple[Operation, ...] = ()
    tables: tuple[Table, ...] = ()
    """The tables that launches compute."""
    domains: tuple[Image, ...] = ()
    any_shapes: bool = False
    """Whether the arguments, and the stages computed from them, may differ in size."""
    has_samples: bool = False
    """Whether a stage uses its position in the batch."""

    @property
    def is_plain(self) -> bool:
        """Whether the graph is only stencils, on images that have the call's spatial size."""
        sized = self.domains or self.any_shapes
        return not (self.operations or self.tables or sized or self.has_samples)


CENTRE = (build.const(0),) * 3


def read(access: Access, dtype: DType, offsets: tuple[Expr, ...] = CENTRE) -> Expr:
    return node("read", dtype, offsets, access)


def copy_of(array: Image) -> Image:
    """A stage that copies `array`."""
    dtype = array.dtype
    reads = (read(Access(array, c, None), dtype.arithmetic) for c in range(array.planes))
    values = tuple(build.convert(each, dtype) for each in reads)
    return Image(array.name, dtype, array.channels, values, frozenset([array]), array.dropped)
