"""How a GPU kernel's work is divided among threadgroups and threads, and a stencil's tiles."""

import contextlib
from collections.abc import Iterator

from tilewise.dtypes import I32, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Buffer, Let
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder, task_position
from tilewise.lower.signature import Signature
from tilewise.schedule.groups import Group
from tilewise.schedule.regions import regions_of, tile_type
from tilewise.schedule.schedules import GpuSchedule
from tilewise.targets.limits import GpuLimits

FIRST_GROUP = tuple(build.variable(f"first_group_{axis}", I32) for axis in "xyz")
"""The last parameters of every GPU kernel. A grid past the device's limit is split up."""


def group_position(index: DType) -> list[Expr]:
    numbers = task_position(I32)
    return [build.cast(build.add(*pair), index) for pair in zip(numbers, FIRST_GROUP, strict=True)]


def thread_number(builder: Builder, threads: int) -> Expr:
    thread = build.variable("thread", I32, bounds=(0, threads - 1))
    builder.add(Let(thread, node("builtin", I32, attr=("thread", 0))))
    return thread


def thread_divmod(number: Expr, each: int) -> tuple[Expr, Expr]:
    """`divmod` of a thread's number, which is often known to be less than `each`."""
    if number.bounds[1] < each:
        return build.const(0, number.dtype), number
    return build.floor_divmod(number, each)


@contextlib.contextmanager
def distributed(builder: Builder, name: str, thread: Expr, count: int) -> Iterator[Expr]:
    """Runs the enclosed code `count` times, spread over the threads that `thread` ranges over."""
    threads = thread.bounds[1] + 1
    if count > threads:
        with builder.loop(name, thread, count, threads) as number:
            yield number
    else:
        with builder.when(build.lt(thread, count)):
            yield thread


class Tiling:
    """What every part of a GPU stencil kernel shares: its tile, its memory and its threads."""

    def __init__(
        self, group: Group, schedule: GpuSchedule, signature: Signature, limits: GpuLimits
    ) -> None:
        self.group, self.schedule, self.signature, self.limits = group, schedule, signature, limits
        self.interleave = signature.variant.interleave
        self.regions = regions_of(group, schedule.tile, schedule.blocks, self.interleave)
        self.inlined = tuple(phase for phase in group.phases if phase not in self.regions)
        """The phases computed in registers, inside the blocks of the first that has a region."""
        self.tiles = {
            image: Buffer(
                f"{image.name}_tile",
                tile_type(image.dtype),
                "threadgroup",
                self.regions[phase].height * self.regions[phase].pitch,
            )
            for phase in group.phases[len(self.inlined) : -1]
            for image in phase.images
        }
        self.builder = builder = Builder()
        self.across, self.down, layer = group_position(signature.index)
        self.thread = thread_number(builder, schedule.threads)
        self.top = builder.let("tile_y", build.mul(self.down, schedule.tile.rows))
        self.left = builder.let("tile_x", build.mul(self.across, schedule.tile.columns))
        self.layer = enter_layer(builder, signature, layer)

    def distributed(self, name: str, count: int) -> contextlib.AbstractContextManager[Expr]:
        return distributed(self.builder, name, self.thread, count)
