"""A stage graph as the tasks that fusion deals out to kernels, in an order that keeps few alive."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewise.dtypes import DType
from tilewise.ir import graph as stages
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Access, Graph, Image, Uniform
from tilewise.ir.passes.sorting_networks import expand_ranks
from tilewise.ir.traverse import redirected, rewrite, walk, walk_stages
from tilewise.schedule.bindings import (
    Argument,
    BindingBudget,
    argument_of,
    arguments_in,
    usage_of_arrays,
)
from tilewise.schedule.cost import weight_of
from tilewise.schedule.halos import Halo, halo_of, union
from tilewise.schedule.staging import FREE_TO_REPEAT

Task = Image | Expr
"""An output, a stage that its neighbours read, or a value that is too costly to compute twice."""

_MOST_REPEATED = 16
"""The operations on one image that each kernel may do again, rather than read their result."""
_MOST_SOURCES = 2
"""The images and tables behind such a value. Any one operation on three must fit every device."""


class Needs(NamedTuple):
    """What a task reads, itself or through values that are no tasks."""

    tasks: dict[Task, Halo]
    neighbours_of: set[Image]
    """The stages that it reads elsewhere than at its own pixel."""
    arguments: set[Argument]
    work: int


class Stages:
    """A graph without the stages that are only read at the pixel being computed.

    A value that is a channel of one of the others is read from that stage, and not computed again.
    """

    def __init__(self, graph: Graph, budget: BindingBudget, last_budget: BindingBudget) -> None:
        self.names: dict[Expr, str] = {}
        self.bundles: set[Image] = set()
        """Stages that are there to be stored, so that many channels take one binding."""
        self._room = budget
        parts = walk_stages(graph.outputs)
        nodes = [each for each in parts if isinstance(each, Expr)]
        kept = {each.attr.image for each in nodes if each.is_read and each.attr.border}
        has_ranks, wanted = any(each.op == "rank" for each in nodes), set(graph.outputs)
        twins: dict[Image, Image] = {}
        became: dict[Expr, Expr] = {}

        def redirect(expr: Expr) -> Expr:
            if not expr.is_read or expr.attr.image not in twins:
                return expr
            access: Access = expr.attr
            twin = twins[access.image]
            if access.image not in kept:
                return twin.values[access.channel]
            return redirected(expr, twin)

        for image in (each for each in parts if isinstance(each, Image)):
            values = rewrite(image.values, redirect, became)
            values = expand_ranks(values) if has_ranks else values
            if image in kept or image in wanted:
                values = self._bundled(
                    image.name, values, last_budget if image in wanted else budget
                )
            twin = twins[image] = Image(image.name, image.dtype, image.channels, values)
            for channel, value in enumerate(image.values if image in kept else ()):
                if value in graph.names:
                    self.names[became[value]] = graph.names[value]
                if value.op not in FREE_TO_REPEAT:
                    became[value] = stages.read(Access(twin, channel, None), value.dtype)
        self.names.update({became[e]: name for e, name in graph.names.items() if e in became})
        self.outputs = tuple(twins[each] for each in graph.outputs)

    def _bundled(
        self, name: str, values: tuple[Expr, ...], budget: BindingBudget
    ) -> tuple[Expr, ...]:
        """Channels that one kernel cannot compute together are gathered by several."""
        left, arguments = budget.less(usage_of_arrays(written=1)), arguments_in(walk(values))
        while len(values) > 1 and not left.holds(left.usage_of(arguments)):
            read = {}
            for run in self._runs(values):
                bundle = Image(name, run[0].dtype, len(run), tuple(run))
                self.bundles.add(bundle)
                for channel, value in enumerate(run):
                    read[value] = stages.read(Access(bundle, channel, None), value.dtype)
            gathered = tuple(read.get(each, each) for each in values)
            before, arguments = arguments, arguments_in(walk(gathered))
            if len(arguments) >= len(before) and all(argument_of(v) in self.bundles for v in read):
                break  # what is left cannot be gathered
            values = gathered
        return values

    def _runs(self, values: Sequence[Expr]) -> Iterator[list[Expr]]:
        """Of values that have one type, and that one kernel can compute."""
        budget = self._room.less(usage_of_arrays(written=1))
        runs: dict[DType, tuple[list[Expr], set[Argument]]] = {}
        for value in dict.fromkeys(values):
            nodes = walk([value])
            if value.op != "const" and not any(map(is_given_by_kernel, nodes)):
                own = arguments_in(nodes)
                run, taken = runs.get(value.dtype, ([], set()))
                if run and not budget.holds(budget.usage_of(taken | own)):
                    yield run
                    run, taken = [], set()
                runs[value.dtype] = [*run, value], taken | own
        yield from (run for run, _ in runs.values())


def is_given_by_kernel(expr: Expr) -> bool:
    """Whether it is a variable to which only an operation's own kernel gives a value."""
    return expr.op == "var" and not expr.scopes


class Dataflow:
    def __init__(self, outputs: Sequence[Image], last: Sequence[Image]) -> None:
        """`last` are the outputs that only the last kernel can compute."""
        self.needs: dict[Task, Needs] = {}
        self.users: dict[Task, list[Task]] = defaultdict(list)
        self.reads: dict[Image, list[Expr]] = defaultdict(list)
        """Those of each stage."""
        self.pinned: set[Task] = set(last)
        """The tasks that only the last kernel can do."""
        self._cheap: dict[Expr, tuple[frozenset[Argument], int]] = {}
        """Values that may be repeated, each with its images and tables, and its operations."""
        self._loops: dict[Expr, tuple[Needs, bool]] = {}
        for part in walk_stages(outputs):
            if isinstance(part, Image):
                self._add(part, *self._needs_of(part.values))
                continue
            if part.is_read and part.attr.image.values:
                self.reads[part.attr.image].append(part)
            if part.op == "loop" and not part.scopes:
                self._loops[part] = self._needs_of([part])
            elif part.op == "result" and not part.scopes:  # its siblings share the loop's work
                needs, is_pinned = self._loops[part.args[0]]
                share = needs.work // len(part.args[0].attr.carried)
                self._add(part, needs._replace(work=share), is_pinned)
            elif not (part.scopes or self._is_cheap(part)) and part.dtype is part.dtype.arithmetic:
                self._add(part, *self._needs_of([part]))
        self.order = sorted(self._ordered(outputs), key=self.pinned.__contains__)
        """Producers first."""

    def _is_cheap(self, expr: Expr) -> bool:
        if not all(arg in self._cheap for arg in expr.args):
            return False
        own = argument_of(expr)
        sources = frozenset[Argument]([] if own is None or isinstance(own, Uniform) else [own])
        sources = sources.union(*(self._cheap[arg][0] for arg in expr.args))
        work = sum(self._cheap[arg][1] for arg in expr.args)
        images = sum(isinstance(each, Image) for each in sources)
        work += weight_of(expr) if images or work else expr.op == "position"
        if images > 1 or len(sources) > _MOST_SOURCES or work > _MOST_REPEATED:
            return False
        self._cheap[expr] = sources, work
        return True

    def _needs_of(self, values: Sequence[Expr]) -> tuple[Needs, bool]:
        """Also whether they depend on what only the last kernel knows."""
        nodes = walk(values, self.needs)
        used = (*values, *(arg for each in nodes for arg in each.args))
        tasks: dict[Task, Halo] = {each: Halo() for each in used if each in self.needs}
        reads = [each for each in nodes if each.is_read and each.attr.image.values]
        for read in reads:
            halo = Halo() if read.op == "read_at" else halo_of(read)
            tasks[read.attr.image] = union((halo, tasks.get(read.attr.image, halo)))
        needs = Needs(
            tasks,
            {read.attr.image for read in reads if read.attr.border},
            arguments_in(nodes).difference(tasks),
            sum(max(weight_of(each), 1) for each in nodes),
        )
        return needs, any(map(is_given_by_kernel, nodes)) or not self.pinned.isdisjoint(tasks)

    def _add(self, task: Task, needs: Needs, is_pinned: bool) -> None:
        self.needs[task] = needs
        for each in needs.tasks:
            self.users[each].append(task)
        if is_pinned:
            self.pinned.add(task)

    def _ordered(self, outputs: Sequence[Image]) -> list[Task]:
        """The longest chain first; but a task that is the last to need a value goes at once.

        So a running total takes each term as it is made, and the terms do not pile up.
        """
        depths: dict[Task, int] = {}
        for task, needs in self.needs.items():
            depths[task] = 1 + max(map(depths.__getitem__, needs.tasks), default=0)
        waits_for = {task: len(needs.tasks) for task, needs in self.needs.items()}
        users_left = {task: len(self.users[task]) for task in self.needs}
        frees: set[Task] = set()
        done: dict[Task, None] = {}
        pending: list[Task] = sorted(outputs, key=depths.__getitem__)
        while pending:
            task = pending[-1]
            if task in done:
                pending.pop()
            elif waits_for[task]:
                pending += sorted(self.needs[task].tasks, key=depths.__getitem__)
            else:
                done[pending.pop()] = None
                last_users = []
                for each in self.needs[task].tasks:
                    users_left[each] -= 1
                    if users_left[each] == 1:
                        last_users += [user for user in self.users[each] if user not in done]
                if users_left[task] == 1:
                    last_users += self.users[task]
                frees.update(last_users)
                for user in self.users[task]:
                    waits_for[user] -= 1
                ready = (each for each in (*last_users, *self.users[task]) if not waits_for[each])
                pending += [each for each in ready if each in frees]
        return list(done)
