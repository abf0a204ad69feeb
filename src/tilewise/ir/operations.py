"""The operations of the stage graph: work on whole images that no stencil can do.

Each class holds what tracing recorded, and gives its results' shapes. `tilewise.ops` traces, plans
and lowers them.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewise.dtypes import BOOL, I32, DType, Interval
from tilewise.errors import ArgumentError, LimitError
from tilewise.ir.expr import Expr
from tilewise.ir.graph import CHANNEL, Border, Image, Operation, Shape, Uniform
from tilewise.ir.int_math import ceiling
from tilewise.ir.monoids import Monoid
from tilewise.ir.printer import describe
from tilewise.ir.routine import RoutineArray, Step, expressions, outline, steps
from tilewise.ir.shapes import ShapeMismatch, Shapes, changed
from tilewise.ir.symbolic_int import Formula, most

TileSizes = Mapping[int, int | None]
"""For each axis that is reduced, how many pixels along it are combined; None for all of them."""


def reduced(shape: Shape, tiles: TileSizes) -> Shape:
    return changed(shape, {a: ceiling(shape[a], tile) if tile else 1 for a, tile in tiles.items()})


@dataclass(frozen=True, eq=False)
class Reduction(Operation):
    """Combines the pixels of each tile, or of whole axes, into one."""

    kind = "reduction"

    monoid: Monoid
    tiles: TileSizes
    averages: int = 0
    """For a mean, how many values each pixel of the operand is already the sum of."""

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        return reduced(shapes(self.operands[0]), self.tiles)


@dataclass(frozen=True, eq=False)
class Scatter(Operation):
    """A reduction whose destination is computed: each pixel's values are combined into a bin.

    The first operand is the bin's place among a result's elements in C order, or -1 for none. The
    next have the values for each result. Every plane is a contribution of its own. One more operand
    says how often each pixel contributes; a variable in the others then counts those times.
    """

    kind = "scatter"

    ops: tuple[str, ...]
    """For each result, a built-in monoid. Or only `union`, whose values are the places of other
    bins to join, and which leaves in each bin the first place of its set."""
    bins: Image
    """A domain with the results' shape."""
    tiles: TileSizes
    """Pixels share no bin unless they lie in one tile."""

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        shape = shapes(self.bins)
        if (count := math.prod(map(int, shape)) * result.planes) > I32.limits[1]:
            raise LimitError(f"scatter: there are {count:,} bins; the limit is {I32.limits[1]:,}")
        return shape


@dataclass(frozen=True, eq=False)
class Scan(Operation):
    """Running totals along one axis.

    The operand is cast to the monoid's type, and the totals to the result's.
    """

    kind = "scan"
    monoid: Monoid
    axis: int
    exclusive: bool


@dataclass(frozen=True, eq=False)
class Integral(Operation):
    """A summed-area table: running totals over all the spatial axes."""

    kind = "integral"
    monoid: Monoid
    guarded: tuple[str, Interval, Interval] | None
    """An integer type that must not overflow: its name, its limits, and those of a pixel."""

    @property
    def size_limit(self) -> str | None:
        if not self.guarded or not any(self.guarded[2]):
            return None
        name, limits, pixel = self.guarded
        ends = zip(limits, pixel, strict=True)
        most = min(limit // each for limit, each in ends if limit * each > 0)
        return f"It is for images of at most {most} pixels, whose sums fit {name}."

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        shape = shapes(self.operands[0])
        if self.guarded:
            name, (low, high), (darkest, brightest) = self.guarded
            count = math.prod(map(int, shape[:CHANNEL]))
            if count * darkest < low or count * brightest > high:
                reach = count * (darkest if count * darkest < low else brightest)
                raise ArgumentError(
                    f"integral: the sum of {count:,} pixels could reach {reach:,}, which overflows "
                    f"{name}; leave dtype= out for 64 bits, or ask for a float"
                )
        return shape


class Matrices(NamedTuple):
    """Which of an image's axes make it a stack of matrices. A vector lacks rows or columns."""

    batch: tuple[int, ...]
    rows: int | None
    columns: int | None

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in (*self.batch, self.rows, self.columns) if axis is not None)


@dataclass(frozen=True, eq=False)
class Product(Operation):
    """A matrix product. Both operands are cast to the result's type, in which it accumulates."""

    kind = "matmul"
    takes_any_shapes = True
    left: Matrices
    right: Matrices
    product: Matrices

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        a, b = map(shapes, self.operands)
        left, right = tuple(a[n] for n in self.left.axes), tuple(b[n] for n in self.right.axes)
        complaint = f"matmul: shapes {left} and {right} do not fit"
        inner = left[-1], right[len(self.right.batch)]
        if inner[0] != inner[1]:
            raise ShapeMismatch(
                f"{complaint}: the first has {inner[0]} columns, and the second {inner[1]} rows",
                *inner,
            )
        stacks = left[: len(self.left.batch)][::-1], right[: len(self.right.batch)][::-1]
        extents: list[int] = []
        for m, n in itertools.zip_longest(*stacks, fillvalue=1):
            if 1 != m != n != 1:
                raise ShapeMismatch(f"{complaint}: batches of {m} and {n} do not broadcast", m, n)
            extents.insert(0, n if m == 1 else m)
        extents += [
            s[n] for s, n in ((a, self.left.rows), (b, self.right.columns)) if n is not None
        ]
        return changed((1,) * len(a), dict(zip(self.product.axes, extents, strict=True)))


class SweepDirection(NamedTuple):
    """The order in which a sweep visits rows. Axes are by number."""

    along: int
    across: int
    reverse: bool


class Neighbour(NamedTuple):
    """A value in a sweep's previous row."""

    plane: int
    """An index over every channel of every carried output."""
    offset: int


@dataclass(frozen=True, eq=False)
class Sweep(Operation):
    """A row-by-row recurrence. The results are the outputs, then each carried one's last row.

    The operands are the outputs as they are stored; the carried ones as the next row sees them;
    then, for each carried output, the row before the first; and what lies past a row's ends.
    """

    kind = "sweep"

    name: str
    direction: SweepDirection
    carries: int
    previous_row: dict[Expr, Neighbour]
    """The variables that stand, in the operands, for the previous row."""
    first_lengths: tuple[int, ...]
    """The lengths of any arrays that were passed as the row before the first."""

    @property
    def outputs(self) -> list[Image]:
        return self.results[: -self.carries]

    @property
    def last_rows(self) -> list[Image]:
        return self.results[-self.carries :]

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        shape = shapes(self.operands[self.results.index(result)])
        width = shape[self.direction.across]
        for length in (each for each in self.first_lengths if each != width):
            message = f"{self.name}: first= has {length} values, but a row has {width}"
            raise ShapeMismatch(message, length, width)
        return changed(shape, {self.direction.along: 1}) if result in self.last_rows else shape


@dataclass(frozen=True, eq=False)
class Backtrack(Operation):
    """Follows a sweep's recorded steps back from the last row, to find a path.

    The operands are the steps, then the costs, of which only the last row is read.
    """

    kind = "backtrack"

    direction: SweepDirection

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        step_shape, *costs = map(shapes, self.operands)
        for cost in costs:
            for axis, (extent, wanted) in enumerate(zip(cost, step_shape, strict=True)):
                if extent != wanted and not (extent == 1 and axis == self.direction.along):
                    message = f"backtrack: cost and step differ in size, with {extent} and {wanted}"
                    raise ShapeMismatch(message, extent, wanted)
        if step_shape[self.direction.across] == 0:
            raise ShapeMismatch("backtrack: there is no path through empty rows", 0, 1)
        return changed(step_shape, {self.direction.across: 1})


MOST_ITERATIONS = I32.limits[1] // 2


def new_counter(name: str = "turn") -> Uniform:
    return Uniform(name, I32, (0, MOST_ITERATIONS))


class Until(NamedTuple):
    """What ends an iteration before its count."""

    test: Image
    """One integer, from the state and its updates, which is not 0 if this step is the last."""
    first_test: Image | None
    """For a test of the state alone, the same before any step."""
    inner: tuple[Operation, ...]
    """The operations inside the tests."""
    is_fixed_point: bool
    """Whether steps after the last would change nothing."""
    has_cap: bool
    """If not, the count is `MOST_ITERATIONS`, and to reach it is an error."""

    @property
    def tests(self) -> tuple[Image, ...]:
        return (self.test, self.first_test) if self.first_test else (self.test,)


@dataclass(frozen=True, eq=False)
class Iteration(Operation):
    """Applies a step repeatedly to its own results. The results are the final state."""

    kind = "iterate"

    name: str
    """The name of the step's function."""
    count: Expr
    counter: Uniform
    """The index of the current iteration."""
    initial: tuple[Image, ...]
    state: tuple[Image, ...]
    """The arrays that stand for the state before a step."""
    updates: tuple[Image, ...]
    """The state after a step."""
    fixed: tuple[Image, ...]
    inner: tuple[Operation, ...]
    """The operations inside the step and its test."""
    until: Until | None = None

    @property
    def in_step(self) -> tuple[Operation, ...]:
        """The operations inside the step alone."""
        return tuple(each for each in self.inner if not (self.until and each in self.until.inner))

    def trip_count(self, shapes: Shapes) -> int:
        count = shapes.size(self.count)
        if count < 0:
            raise ArgumentError(f"n counts steps, and cannot be {count}")
        if count > MOST_ITERATIONS:
            raise LimitError(f"n is {count:,}; the limit is {MOST_ITERATIONS:,} steps")
        return most(count, 0) if isinstance(count, Formula) else count

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        index = self.results.index(result)
        before, after = shapes(self.state[index]), shapes(self.updates[index])
        for extent, other in zip(before, after, strict=True):
            if extent != other:
                raise ShapeMismatch(
                    f"{self.name} must keep the shape of {result.name}, but makes an axis of "
                    f"length {extent} into one of {other}",
                    extent,
                    other,
                )
        test = self.until.test if self.until else None
        if test and test.like and any(extent != 1 for extent in shapes(test)):
            raise ArgumentError("until must give one bool, not many; end it with .all() or .any()")
        return before


@dataclass(frozen=True, eq=False)
class StateUpdate(Operation):
    """A stencil with state: a routine that runs once for each pixel.

    The first operand has a value for each of `leaves`; the others are the states.
    """

    kind = "state"
    has_effects = True

    name: str
    body: list[Step]
    leaves: Mapping[Expr, Expr]
    """The nodes of `body` that only a stage can have, such as reads of images. Each maps to itself
    with variables for its run-time operands."""
    arrays: dict[RoutineArray, Image]
    """The states and results. Each routine array is one pixel's channels."""

    @cached_property
    def text(self) -> str:
        """The routine as a cache key: equal texts mean equal routines, in any process."""
        labels = {
            array: f"{number}{[each.attr for each in array.shape]}{image.dtype}"
            for number, (array, image) in enumerate(self.arrays.items())
        }
        values = (*self.leaves, *expressions(self.body))
        return f"{outline(self.body, labels)}\n{describe([Image(self.name, BOOL, None, values)])}"


Extents = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class TileMap(Operation):
    """`tw.map_tiles`: a routine that runs once for each tile, in arrays local to the tile.

    The first operand has one plane. A second has a value for each of `leaves`.
    """

    kind = "tile_map"

    name: str
    tile: Extents
    """The tile's depth, rows and columns."""
    halo: tuple[tuple[int, int], ...]
    """The halo before and after the tile, on the same axes."""
    border: Border
    input: RoutineArray
    """The array that starts with the tile and its halo. Every array of the routine is flat."""
    returned: RoutineArray
    body: list[Step]
    leaves: dict[Expr, Expr]
    """As for `StateUpdate`: the numbers and tables that the function captured."""

    @property
    def padded(self) -> Extents:
        return tuple(size + sum(halo) for size, halo in zip(self.tile, self.halo, strict=True))

    @cached_property
    def lifetimes(self) -> dict[RoutineArray, range]:
        """Each array's live range, in outermost steps."""
        found = {self.input: range(-1, 0)}
        for index, outer in enumerate(self.body):
            for step in steps([outer]):
                if element := getattr(step, "element", None):
                    first = found.get(element.array, range(index, index)).start
                    found[element.array] = range(first, index + 1)
        end = len(self.body)
        found[self.returned] = range(found.get(self.returned, range(end, end)).start, end + 1)
        return found

    @cached_property
    def text(self) -> str:
        """The routine as a cache key: equal texts mean equal routines, in any process."""
        labels = {a: f"{n}[{a.length}]{a.dtype}" for n, a in enumerate(self.lifetimes)}
        values = (*self.leaves, *expressions(self.body))
        heading = f"{self.tile} {self.halo} {self.border} {labels[self.returned]}"
        body = outline([self.input, self.body], labels)
        return f"{heading}\n{body}\n{describe([Image(self.name, BOOL, None, values)])}"


class CorrelationProblem(NamedTuple):
    """All that the cost of a correlation depends on, but for the image's shape."""

    window: Extents
    """The weights' depth, rows and columns."""
    dtype: DType
    """The float type of the sums."""
    is_whole: bool
    """Whether the pixels, and their border, are integers."""
    skips_zeros: bool
    """Whether the direct sum tests each weight, so that a NaN under a zero is left out."""


FftChooser = Callable[[CorrelationProblem, Shapes, Image], bool]
"""Tells whether a call should take an FFT for a correlation of one of its images."""


@dataclass(frozen=True, eq=False)
class Correlation(Operation):
    """`tw.fft_correlation`.

    The operands are the image; a stage that gives the weight at each position of the window; and
    the result, as a stage that reads `estimate` and `threshold`.
    """

    kind = "correlation"

    problem: CorrelationProblem
    anchor: Extents
    border: Border
    estimate: Image
    threshold: Image
