"""Plans the test that ends `tw.iterate`, and how far the host runs ahead of it."""

import dataclasses
from collections.abc import Sequence

from tilewise.dtypes import I32
from tilewise.ir import build, graph
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Access, Image
from tilewise.ir.operations import Iteration, Reduction, Until
from tilewise.ir.traverse import walk
from tilewise.plan.planner import Planner
from tilewise.plan.steps import LoopExit, Swaps
from tilewise.plan.target import not_a_fragment
from tilewise.schedule.halos import stages_behind
from tilewise.targets.limits import GpuLimits

_UNTESTED_ON_A_GPU, _UNTESTED_ON_THE_CPU = 32, 16
"""Steps in time tiles that take a few times as long as a tested step and the wait for it."""
_UNTESTED_LAUNCHES = 3
"""The same for steps that take a launch each."""
_STEPS_TO_A_WAIT = 8
"""How many tested steps a GPU is given before the host waits for it."""


def most_untested(planner: Planner) -> int:
    return _UNTESTED_ON_A_GPU if isinstance(planner.limits, GpuLimits) else _UNTESTED_ON_THE_CPU


def untested_steps(planner: Planner, time_tile: int) -> int:
    """How many steps to take between tests, given how many a launch takes."""
    most = most_untested(planner) // time_tile
    usual = _UNTESTED_LAUNCHES if time_tile == 1 else most
    others = [each * time_tile for each in (most, most // 2, 1, 0)]
    return planner.choices.choose(
        "until", usual * time_tile, lambda: others, "{} untested steps".format
    )


class StepWithTest:
    """One step, in the same launches as its test where fusion allows.

    To wait at every step would leave a GPU idle. So there the flag stays set once it is, and the
    steps that were queued behind it pass the state on unchanged.
    """

    def __init__(
        self, planner: Planner, operation: Iteration, until: Until, first: Sequence[Image]
    ) -> None:
        """Appends what must run before the loop. The arrays `first` hold the state."""
        if planner.target.fragment:
            raise not_a_fragment(
                operation.name, "is repeated until a test of the whole image holds"
            )
        self._updates, self._test = operation.updates, dataclasses.replace(until.test)
        self._written = flag = planner.flat_temporary("stopped", I32, 1)
        self.swaps: Swaps = ()
        every = 1
        if isinstance(planner.limits, GpuLimits) and _can_run_ahead(operation, until):
            every = planner.choices.choose(
                "until", _STEPS_TO_A_WAIT, lambda: (2, 32, 1), "wait every {} steps".format
            )
        if until.first_test:
            before = planner.nested()
            before.shapes.note(until.first_test, planner.shapes(flag))
            for pair in zip((*operation.state, until.first_test), (*first, flag), strict=True):
                before.alias(*pair)
            before.compute_outputs([until.first_test])
        elif every > 1:
            planner.compute_into([Image("going", I32, None, (build.const(0),))], [flag])
        if every > 1:
            self._hold_after(planner, operation.state, flag)
        planner.shapes.note(self._test, planner.shapes(flag))
        self.exit = LoopExit(flag, every, until.has_cap, at_first=bool(until.first_test))

    def _hold_after(self, planner: Planner, state: Sequence[Image], flag: Image) -> None:
        self._written = planner.flat_temporary("next_stopped", I32, 1)
        self.swaps = ((flag, self._written),)
        stopped = graph.read(Access(flag, 0, None), I32)
        self._test = dataclasses.replace(
            self._test, values=(build.bit_or(stopped, self._test.values[0]),)
        )
        pairs = zip(state, self._updates, strict=True)
        self._updates = tuple(_held(build.ne(stopped, 0), *pair) for pair in pairs)

    def launch(self, body: Planner, destinations: Sequence[Image]) -> None:
        """Appends the launches to a planner in which the state has buffers."""
        outputs = *self._updates, self._test
        for output, array in zip(outputs, (*destinations, self._written), strict=True):
            body.alias(output, array)
        body.compute_outputs(outputs)


def _can_run_ahead(operation: Iteration, until: Until) -> bool:
    """Whether a step past the last is cheap, and sure to end: a data-dependent loop might not."""
    if until.is_fixed_point or not all(isinstance(each, Reduction) for each in operation.inner):
        return False
    operands = (image for each in operation.inner for image in each.operands)
    stages = stages_behind([each for each in (*operation.updates, *operands) if each.values])
    nodes = walk(value for stage in (*stages, until.test) for value in stage.values)
    return not any(each.op == "loop" and each.args[1] is not build.TRUE for each in nodes)


def _held(is_stopped: Expr, state: Image, update: Image) -> Image:
    dtype = state.dtype.arithmetic
    values = (
        build.select(
            is_stopped, graph.read(Access(state, channel, None), dtype), build.cast(value, dtype)
        )
        for channel, value in enumerate(update.values)
    )
    return dataclasses.replace(update, values=tuple(values), like=update.like | state.like)
