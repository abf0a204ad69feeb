"""What the CPU's and the GPU's scans share: their parameters, and arithmetic on elements."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Buffer, Let
from tilewise.ir.monoids import Monoid, MonoidElement
from tilewise.lower.blocks import Layer, Planes, enter_layer
from tilewise.lower.builder import Builder
from tilewise.lower.pointwise import VariableValues
from tilewise.lower.signature import Signature
from tilewise.ops.scan.schedule import Division, ScanSchedule
from tilewise.schedule.groups import Group


@dataclass(frozen=True, eq=False)
class FusedScan:
    """A scan, with its pointwise prologue and epilogue."""

    prologue: Group
    monoid: Monoid
    exclusive: bool = False
    epilogue: Group | None = None
    variables: tuple[Expr, ...] = ()
    """The variables that stand in `epilogue` for each channel's running total."""

    @cached_property
    def whole(self) -> Group:
        """The prologue and the epilogue as one group, which lists the kernel's arguments."""
        prologue, epilogue = self.prologue, self.epilogue
        outputs, destinations = (epilogue.outputs, epilogue.destinations) if epilogue else ((), ())
        return Group(prologue.name, prologue.rank, (*prologue.outputs, *outputs), destinations, {})

    @property
    def text(self) -> str:
        names = [each.attr.name for each in self.variables]
        parts = self.whole.text, self.monoid.text, len(self.prologue.outputs), self.exclusive, names
        return "\n".join(map(str, parts))


class BandSums(NamedTuple):
    """An integral's parameters for the sum of each column over all the bands above each band."""

    buffer: Buffer
    band_stride: Expr
    layer_stride: Expr


class ScanParameters(NamedTuple):
    signature: Signature
    division: Division
    """The launch's division, with a variable in each field."""
    links: Buffer | None
    """The buffer of totals, carries or mailboxes, as the schedule's link needs."""
    above: BandSums | None

    @classmethod
    def of(cls, signature: Signature, links: Buffer | None, above: Buffer | None) -> Self:
        sizes: list[Any] = signature.counts(*Division._fields)
        sums = BandSums(above, *signature.counts("band_stride", "layer_stride")) if above else None
        return cls(signature, Division(*sizes), links, sums)


class ScanLowering:
    """The part of a scan's lowering that is the same on every device.

    An *element* is all that a block holds at one position: for each of the chain's values that lie
    side by side, each of the monoid's planes.
    """

    def __init__(self, scan: FusedScan, schedule: ScanSchedule, parameters: ScanParameters) -> None:
        self.scan, self.schedule, self.parameters = scan, schedule, parameters
        self.monoid, self.planes = scan.monoid, len(scan.monoid.identity)
        self.signature = signature = parameters.signature
        self.interleave = signature.variant.interleave
        self.length = signature.height if schedule.down else signature.width
        self.chains, self.across, self.breadth, self.pieces, self.span, self.segment, self.share = (
            map(build.as_expr, parameters.division)
        )
        self.builder = Builder()

    def in_index(self, value: Expr) -> Expr:
        return build.cast(value, self.signature.index)

    def locate(self, chain: Expr, breadth: Expr | int) -> tuple[Layer, Expr]:
        """Returns the layer of `chain`, and its first column or row."""
        number, position = build.floor_divmod(chain, self.across)
        first = self.builder.let("x" if self.schedule.down else "y", build.mul(position, breadth))
        return enter_layer(self.builder, self.signature, number), first

    def extent_of(self, piece: Expr) -> tuple[Expr, Expr]:
        start = self.builder.let("start", build.mul(piece, self.span))
        rest = build.minimum(build.sub(self.length, start), self.span)
        return start, self.builder.let("end", build.add(start, rest))

    def link_start(self, piece: Expr, chain: Expr, plane: int, values: Expr | int) -> Expr:
        """Returns an index into the totals or carries: planar images with a row for each piece."""
        row = build.add(build.mul(self.pieces, plane), piece)
        return build.mul(build.add(build.mul(row, self.chains), chain), values)

    def above_start(self, chain: Expr, plane: int) -> Expr:
        above = self.parameters.above
        assert above is not None
        layer, band = build.floor_divmod(chain, self.across)
        row = build.add(build.mul(self.across, plane), band)
        return build.add(build.mul(row, above.band_stride), build.mul(layer, above.layer_stride))

    def combine(self, left: MonoidElement, right: MonoidElement) -> MonoidElement:
        starts = range(0, len(left), self.planes)
        pairs = ((left[at : at + self.planes], right[at : at + self.planes]) for at in starts)
        return tuple(itertools.chain.from_iterable(itertools.starmap(self.monoid, pairs)))

    def converted(self, planes: Planes) -> Planes:
        return [[build.cast(each, self.monoid.dtype) for each in plane] for plane in planes]

    def bindings(self, planes: Planes) -> VariableValues:
        pairs = zip(self.scan.variables, planes, strict=True)
        return {name: [build.cast(each, name.dtype) for each in plane] for name, plane in pairs}


def held(
    builder: Builder, name: str, element: Sequence[Expr], mutable: bool = False
) -> MonoidElement:
    """Binds `element` to new variables, so that it is all computed at this point."""
    variables = tuple(build.variable(name, each.dtype, each.lanes) for each in element)
    builder.add(*(Let(*pair, mutable) for pair in zip(variables, element, strict=True)))
    return variables


def assign(builder: Builder, variables: MonoidElement, element: MonoidElement) -> None:
    """Assigns in parallel: the new values may read any of the old."""
    new = held(builder, "t", element) if element[1:] else element
    builder.add(*map(Assign, variables, new))


def chosen(condition: Expr, if_true: MonoidElement, if_false: MonoidElement) -> MonoidElement:
    return tuple(build.select(condition, *pair) for pair in zip(if_true, if_false, strict=True))
