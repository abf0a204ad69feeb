"""What a kernel's source said and its statements no longer show. Only the simulator reads it."""

from dataclasses import dataclass

from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Comment, Kernel


@dataclass(frozen=True)
class Subscript(Comment):
    """The access before the next `Line` has this index on one axis, and it must be in range."""

    buffer: Buffer
    axis: int
    index: Expr
    extent: Expr


@dataclass(frozen=True)
class LaunchShape(Comment):
    """The axes on which the user counts threadgroups and threads."""

    group_axes: int
    threads: tuple[int, ...]


class Unprinted(str):
    """What stands for source text where a device executes the statements themselves."""

    kernel: Kernel
