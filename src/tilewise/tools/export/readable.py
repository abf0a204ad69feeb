"""Planning with schedules that are chosen to be read, and that suit images of every size."""

import dataclasses

from tilewise.call.specialize import Specialization
from tilewise.dtypes import I32
from tilewise.errors import ArgumentError, LimitError
from tilewise.ops import plan_operation
from tilewise.plan.planner import Planner
from tilewise.plan.stencil import StencilStep, on_a_gpu, step_for
from tilewise.schedule import gpu
from tilewise.schedule.geometry import CHUNK, Form, Geometry, variant_of
from tilewise.schedule.groups import Group
from tilewise.schedule.reductions import plainest
from tilewise.schedule.schedules import Block, GpuSchedule, KernelSchedule, Request
from tilewise.targets.limits import NO_LIMIT, GpuLimits
from tilewise.targets.verify import threadgroup_bytes
from tilewise.targets.wgsl import STORAGE_TEXTURES, WgslLimits
from tilewise.tools.export.tile_flags import check_sink

_THREADS = 256
_TILES = (Block(8, 32), Block(4, 32), Block(2, 32))
"""One value for each thread, or fewer if threadgroup memory is short."""


def not_a_fragment(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} shares stages between neighbouring pixels, which a fragment "
        'shader cannot; export each stencil by itself, or use stage="compute"'
    )


class ReadablePlanner(Planner):
    general = True
    limits: GpuLimits

    def __init__(
        self,
        made: Specialization,
        limits: GpuLimits,
        request: Request,
        textures: bool,
        fragment: bool,
    ) -> None:
        limits = dataclasses.replace(limits, binds_given_tables=True)
        if fragment:  # one draw cannot be split, so its host must ask for larger limits
            limits = dataclasses.replace(limits, bindings=NO_LIMIT)
        elif textures and isinstance(limits, WgslLimits):
            limits = dataclasses.replace(limits, targets=STORAGE_TEXTURES)
        super().__init__(
            made.traced.graph, made.placements, made.shapes(), limits, request, plan_operation
        )
        self.textures, self.fragment = textures, fragment

    def stencil_step(
        self, group: Group, geometry: Geometry, wanted: KernelSchedule | str | None
    ) -> StencilStep:
        if self.fragment and len(group.phases) > 1:
            raise not_a_fragment(self.graph.name)
        if self.fragment and group.sink:
            check_sink(group)
        if isinstance(wanted, GpuSchedule) and not self.textures:
            step = step_for(group, geometry, self.limits, wanted)
            assert isinstance(step.schedule, GpuSchedule)
            schedule = dataclasses.replace(step.schedule, folds_often=True)
            return on_a_gpu(step.group, geometry, self.limits, schedule, step.signature.variant)
        staged = wanted == "staged" and not self.fragment and self._can_stage(group, geometry)
        group = gpu.prepare(group, staged, False)
        variant = variant_of(group, geometry, True)
        forms = tuple(
            Form(None if self.textures else f.step, False, f.period) for f in variant.forms
        )
        variant = variant._replace(index_type=I32, forms=forms)
        blocks = (Block(1, 1),) * len(group.phases)
        tiles: tuple[Block, ...] = (Block(1, _THREADS), *_TILES) if group.rank == 1 else _TILES
        if group.sink and not self.fragment:
            tile, last = plainest(group.sink)
            tiles, blocks = (tile,), (*blocks[1:], last)
        for tile in (Block(1, 1),) if self.fragment else tiles:
            threads = CHUNK if self.fragment else _THREADS  # a tile is whole chunks
            schedule = GpuSchedule(threads, tile, blocks, staged, folds_often=True)
            step = on_a_gpu(group, geometry, self.limits, schedule, variant)
            if threadgroup_bytes(step.lower()) <= self.limits.threadgroup_bytes:
                return step
        raise LimitError(f"{group.name} does not fit in the target's threadgroup memory")

    def _can_stage(self, group: Group, geometry: Geometry) -> bool:
        schedule = step_for(group, geometry, self.limits, "staged").schedule
        if not (isinstance(schedule, GpuSchedule) and schedule.stage_inputs):
            return False
        staged = gpu.prepare(group, True, False)
        return not group.sink or gpu.fits(staged, geometry.interleave, self.limits)
