"""Steps of `tw.iterate` as one chain of stages, which fusion then runs through line buffers."""

import dataclasses
from collections.abc import Sequence

from tilewise.ir import build, stages
from tilewise.ir.expr import Expr, node
from tilewise.ir.stages import Access, Border, Graph, Image
from tilewise.ir.traverse import rewrite
from tilewise.schedule.cost import work_of
from tilewise.schedule.groups import Group
from tilewise.schedule.halos import reads_in, stages_behind

_MOST_STEPS = 8
_MOST_PHASES = 8
"""In a kernel. Compile time follows from it."""
_OPERATIONS_PER_BYTE = 8
"""In a launch, for each byte that it moves. Past this, memory is a small part of the time."""
_FEWEST_STEPS = 3
_FEWEST_PIXELS = 1 << 14
"""Below these, a chain saves too little to repay its compilation."""


def steps_on_the_cpu(step: Group, count: int, pixels: int, anyway: bool) -> int:
    """How many steps to a launch it takes for arithmetic to outweigh the memory traffic."""
    moved = sum(each.dtype.size * each.planes for each in (*step.inputs, *step.targets))
    operations = sum(work_of(phase).operations + len(phase.values) for phase in step.phases)
    if not _can_chain(step):
        return 1
    if not anyway and (count < _FEWEST_STEPS or pixels < _FEWEST_PIXELS):
        return 1
    wanted = _OPERATIONS_PER_BYTE * moved / operations
    return max(int(min(wanted, _MOST_STEPS, _MOST_PHASES / len(step.phases))), 1 + anyway)


def _can_chain(step: Group) -> bool:
    """A loop that the pixels end might never end on the states past the last step."""
    return not any(work_of(phase).irregular for phase in step.phases)


def other_steps_on_the_cpu(step: Group) -> list[int]:
    most = _MOST_PHASES // len(step.phases) if _can_chain(step) else 1
    return [each for each in (4, 8, 2, 6, 3, 1) if each <= most]


def unrolled(
    step: Graph, state: Sequence[Image], turn: Expr, turns: Sequence[Expr], end: Expr
) -> Graph:
    """`step` once for each of `turns`, which replace `turn`.

    After the first, a step whose turn is not below `end` passes the state on unchanged, so that
    one kernel serves every count.
    """
    order = [*stages_behind(step.outputs)]
    borders = {read.attr.image: read.attr.border for read in reads_in(order) if read.attr.border}
    wraps = any(border.mode == "wrap" for border in borders.values())
    usual = Border("wrap" if wraps else "nearest") if borders else None
    before: dict[Image, Image] = {}
    names: dict[Expr, str] = {}
    for now in turns:
        became = {turn: now}
        outputs = _again(order, dict(before), became, step.outputs)
        names.update({became[expr]: name for expr, name in step.names.items() if expr in became})
        if before:
            outputs = [
                _unless(build.lt(now, end), output, before[image], borders.get(image, usual))
                for image, output in zip(state, outputs, strict=True)
            ]
        before = {
            image: Image(image.name, output.values[0].dtype, image.channels, output.values)
            for image, output in zip(state, outputs, strict=True)
        }
    return dataclasses.replace(step, outputs=tuple(outputs), names=names)


def _again(
    order: list[Image],
    twins: dict[Image, Image],
    became: dict[Expr, Expr],
    outputs: Sequence[Image],
) -> list[Image]:
    def follow(expr: Expr) -> Expr:
        if expr.op not in ("read", "read_at") or expr.attr.image not in twins:
            return expr
        access = dataclasses.replace(expr.attr, image=twins[expr.attr.image])
        return node(expr.op, expr.dtype, expr.args, access)

    for stage in order:
        twins[stage] = dataclasses.replace(stage, values=rewrite(stage.values, follow, became))
    return [twins[each] for each in outputs]


def _unless(wanted: Expr, output: Image, old: Image, border: Border | None) -> Image:
    """The border has `old` staged: inlined, it would be computed again by every later step."""
    values = (
        build.select(wanted, value, stages.read(Access(old, channel, border), value.dtype))
        for channel, value in enumerate(output.values)
    )
    return dataclasses.replace(output, values=tuple(values))
