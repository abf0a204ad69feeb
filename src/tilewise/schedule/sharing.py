"""Computing once, into a tile, dear work that several phases of a group would each repeat."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from tilewise.ir.expr import Expr
from tilewise.ir.graph import Image
from tilewise.ir.traverse import walk
from tilewise.schedule.cost import work_of
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.staging import FREE_TO_REPEAT, stage_values

_COST_OF_A_TILE = 24
"""In operations a pixel: its store and loads, a barrier, and the room that it takes."""


def share_work(group: Group, fits: Callable[[Group], bool]) -> Group:
    """A stencil's result that is only used pixel by pixel is no stage, and so is inlined twice."""
    while len(group.phases) > 1:
        tried = (stage_values(group, values) for values in _common_values(group))
        better = next((each for each in tried if _cost(each) < _cost(group) and fits(each)), None)
        if better is None:
            break
        group = better
    return group


def _cost(group: Group) -> int:
    operations = sum(work_of(phase).operations for phase in group.phases)
    return operations + _COST_OF_A_TILE * len(group.stages)


def _common_values(group: Group) -> Iterator[set[Expr]]:
    """For each set of phases that have much in common, the last values that they all compute."""
    computed_by: dict[Expr, frozenset[Phase]] = defaultdict(frozenset)
    for phase in group.phases:
        for expr in walk(phase.values):
            computed_by[expr] |= {phase}
    common = {
        expr: computed_by[expr.args[0]] if expr.op == "result" else phases
        for expr, phases in computed_by.items()
    }
    last = [value for phase in group.phases for value in phase.values]
    last += [arg for expr in common for arg in expr.args if common[arg] != common[expr]]
    varying: set[Expr] = set()
    for expr in common:  # operands first
        if expr.op in ("read", "read_at", "position") or not varying.isdisjoint(expr.args):
            varying.add(expr)
    values: dict[frozenset[Phase], set[Expr]] = defaultdict(set)
    for expr in last:
        can_stage = expr in varying and not expr.scopes and expr.op not in FREE_TO_REPEAT
        if can_stage and len(common[expr]) > 1:
            values[common[expr]].add(expr)
    for each in values.values():
        if work_of(_phase_for(each)).operations > _COST_OF_A_TILE * len(each):
            yield each


def _phase_for(values: set[Expr]) -> Phase:
    return Phase(tuple(Image("shared", each.dtype, None, (each,)) for each in values), False)
