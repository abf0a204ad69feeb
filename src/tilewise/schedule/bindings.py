"""Counts a kernel's arguments against a device's limits on bindings and parameter bytes."""

import dataclasses
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from tilewise.ir.expr import Expr
from tilewise.ir.graph import Image, Table, Uniform
from tilewise.ir.int_math import round_up
from tilewise.schedule.groups import Group
from tilewise.targets.limits import GpuLimits, Limits

Argument = Image | Table | Uniform

_WORD = 8
_ARRAY_BYTES = 12 * _WORD
"""The bytes of an address and its strides, at their widest."""
_RESERVED_BYTES = 64 * _WORD
"""The bytes kept for sizes, and any other numbers that a kind of kernel takes."""
_TABLE_ALIGNMENT = 16


@dataclass(frozen=True)
class Usage:
    """The bindings and parameter bytes that some arguments take."""

    bindings: int = 0
    parameter_bytes: int = 0
    destinations: int = 0
    """The number of arrays that are written."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.bindings + other.bindings,
            self.parameter_bytes + other.parameter_bytes,
            self.destinations + other.destinations,
        )


def usage_of_arrays(read: int = 0, written: int = 0) -> Usage:
    return Usage(read + written, (read + written) * _ARRAY_BYTES, written)


@dataclass(frozen=True)
class BindingBudget:
    """The bindings and parameter bytes that one kernel may still take."""

    most: Usage = Usage(sys.maxsize, sys.maxsize, sys.maxsize)
    binds_table_arguments: bool = False

    @classmethod
    def of(cls, limits: Limits) -> "BindingBudget":
        if not isinstance(limits, GpuLimits):
            return cls()
        most = Usage(limits.bindings, limits.parameter_bytes - _RESERVED_BYTES, limits.destinations)
        return cls(most, limits.binds_table_arguments)

    def less(self, taken: Usage) -> "BindingBudget":
        pairs = zip(dataclasses.astuple(self.most), dataclasses.astuple(taken), strict=True)
        return dataclasses.replace(self, most=Usage(*(most - used for most, used in pairs)))

    def holds(self, usage: Usage) -> bool:
        return (
            usage.bindings <= self.most.bindings
            and usage.parameter_bytes <= self.most.parameter_bytes
            and usage.destinations <= self.most.destinations
        )

    def usage_of(self, arguments: Iterable[Argument]) -> Usage:
        """The usage of a kernel that reads `arguments`."""
        return sum(map(self._usage_of, arguments), Usage())

    def after(self, *groups: Group) -> "BindingBudget":
        """The budget that is left in a kernel that also reads whatever `groups` do."""
        read: list[Argument] = []
        for group in groups:
            read += [*group.inputs, *group.tables, *group.uniforms]
        return self.less(self.usage_of(read))

    def _usage_of(self, argument: Argument) -> Usage:
        if isinstance(argument, Uniform):
            return Usage(0, _WORD)
        if isinstance(argument, Image) or not argument.by_value:
            return usage_of_arrays(read=1)
        if self.binds_table_arguments and argument.data is None:
            return usage_of_arrays(read=1)
        size = argument.length * argument.dtype.size
        return Usage(0, round_up(size, _TABLE_ALIGNMENT) + _TABLE_ALIGNMENT)


def argument_of(expr: Expr) -> Argument | None:
    """The image, table or number that a node reads directly."""
    found: Argument | None = None
    if expr.is_read:
        found = expr.attr.image
    elif expr.op in ("table", "uniform"):
        found = expr.attr
    return found


def arguments_in(nodes: Iterable[Expr]) -> set[Argument]:
    return set(filter(None, map(argument_of, nodes)))
