"""Vectorizes one pixel's statements across adjacent pixels, as an SPMD compiler does.

Uniform values stay scalars. Where lanes diverge, both sides of a branch run under masks, and a side
that no lane takes is skipped.
"""

from collections.abc import Container, Mapping

from tilewise.dtypes import BOOL
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import (
    Assign,
    Break,
    Buffer,
    For,
    Forever,
    If,
    Let,
    Prefetch,
    Statement,
    Store,
    operands,
)
from tilewise.ir.passes import Pass
from tilewise.ir.statements import Statements, buffers_accessed, replaced
from tilewise.ir.traverse import walk
from tilewise.lower.cpu.shuffles import load_spaced, ramp, shuffle
from tilewise.targets.limits import CACHE_LINE

_WORTH_SKIPPING = 12
"""The operations that cost as much as testing whether any lane needs them."""


@Pass.VECTORIZE()
def vectorized(
    body: Statements,
    x: Expr,
    active: Expr,
    owned: Container[Buffer],
    ahead: Mapping[Buffer, Expr] | None = None,
) -> Statements:
    """`body` for the lanes `x`, `x + 1` and so on, all in this task, wherever `active` holds.

    In the `owned` buffers, even a store that a lane skips names one of this task's elements, with
    no gaps between lanes but the pixels' other channels. `ahead` gives each buffer's prefetch
    distance: to pixels that will soon run, and are likely to take the same branches.
    """
    return _Vectorizer(_Divergence(body, x), active, owned, ahead or {}).block(body, active, None)


def is_vectorizable(body: Statements, x: Expr) -> bool:
    """Whether adjacent iterations store adjacent elements, and have no strided loads.

    They may also all raise one flag: a store that is idempotent.
    """
    step = _Divergence(body, x).step
    inside = [*kernel.statements(body)]
    loads = [load for each in inside for load in _loads(each)]
    stores = [each for each in inside if isinstance(each, Store)]

    def is_flag(store: Store) -> bool:
        same = [each.value.op for each in stores if each.buffer is store.buffer]
        return (
            set(same) in ({"min"}, {"max"}, {"and"}, {"or"})
            and kernel.load(store.buffer, store.index) in store.value.args
            and sum(load.attr is store.buffer for load in loads) == len(same)  # never tested
            and step(store.index) == step(store.value) == 0
        )

    return all(step(each.args[0]) in (0, 1, None) for each in loads) and all(
        step(each.index) == 1 or is_flag(each) for each in stores
    )


def _loads(statement: Statement) -> list[Expr]:
    return [each for each in walk(operands(statement).values()) if each.op == "load"]


def _breaks(body: Statements) -> bool:
    """Whether `body` can break out of the loop that encloses it."""
    return any(
        isinstance(each, Break) or (isinstance(each, If) and _breaks(each.body + each.otherwise))
        for each in body
    )


class _Divergence:
    """Divergence analysis: which values differ between lanes, and which loops they leave apart."""

    def __init__(self, body: Statements, x: Expr) -> None:
        self._steps: dict[Expr, int | None] = {x: 1}
        self.loops: set[int] = set()
        self.regions: dict[Expr, int] = {}
        """For each mutable variable, the innermost divergent statement round its declaration."""
        self.masked: set[int] = set()
        """The assignments that only some of the lanes which declared the variable execute."""
        known = None
        while known != (known := (dict(self._steps), len(self.loops))):
            self._visit(body, 0, (0, 0))

    def step(self, expr: Expr) -> int | None:
        """The constant difference in `expr` from lane to lane, or None if there is none."""
        steps: dict[Expr, int | None] = {}
        for each in walk([expr]):
            steps[each] = self._step_of(each, [steps[arg] for arg in each.args])
        return steps[expr]

    def _varies(self, *exprs: Expr) -> bool:
        return any(self.step(each) != 0 for each in exprs)

    def _step_of(self, expr: Expr, steps: list[int | None]) -> int | None:
        if expr.op == "var":
            return self._steps.get(expr, 0)
        if all(each == 0 for each in steps):
            return 0
        known = [each for each in steps if each is not None]
        if known != steps or expr.dtype.kind != "i":
            return None
        if expr.op in ("add", "sub"):
            return known[0] + known[1] * (1 if expr.op == "add" else -1)
        if expr.op == "mul" and expr.args[1].op == "const":
            return known[0] * int(expr.args[1].attr)
        return known[0] if expr.op == "cast" and expr.dtype.holds(expr.args[0].bounds) else None

    def _visit(self, body: Statements, region: int, loop: tuple[int, int]) -> None:
        """`region` is the id of the innermost divergent statement.

        `loop` is the id of the innermost loop, and the region of that loop's body.
        """
        for each in body:
            match each:
                case Let(variable, value, False):
                    self._steps[variable] = self.step(value)
                case Let(variable, value) | Assign(variable, value):
                    if isinstance(each, Let):
                        self.regions[variable] = region
                    if self.regions[variable] != region:
                        self.masked.add(id(each))
                    if self.step(value) != 0 or id(each) in self.masked:
                        self._steps[variable] = None
                case If(condition, inner, otherwise):
                    nested = region if self.step(condition) == 0 else id(each)
                    self._visit(inner + otherwise, nested, loop)
                case Break() if region != loop[1]:
                    self.loops.add(loop[0])
                case For() | Forever():
                    if self._varies(*operands(each).values()):
                        self.loops.add(id(each))
                    if isinstance(each, For) and self._varies(each.start, each.step):
                        self._steps[each.variable] = None
                    nested = id(each) if id(each) in self.loops else region
                    self._visit(each.body, nested, (id(each), nested))


class _Vectorizer:
    def __init__(
        self,
        divergence: _Divergence,
        active: Expr,
        owned: Container[Buffer],
        ahead: Mapping[Buffer, Expr],
    ) -> None:
        self.divergence, self.active, self.owned, self.ahead = divergence, active, owned, ahead
        self.lanes = active.lanes
        self._vectors: dict[Expr, Expr] = {}

    def block(self, body: Statements, mask: Expr, looping: Expr | None) -> Statements:
        """`looping` holds the lanes still in the innermost loop, if they leave it one by one."""
        result: Statements = []
        for each in body:
            result += self._prefetches(each)
            result += self._statement(each, mask, looping)
            if looping and _breaks([each]):
                if mask is looping:
                    result.append(If(build.invert(_any(looping)), [Break()]))
                else:
                    mask = self._let(result, build.bit_and(mask, looping))
        return result

    def _prefetches(self, statement: Statement) -> Statements:
        return [
            Prefetch(each.attr, build.add(build.add(each.args[0], self.ahead[each.attr]), line))
            for each in _loads(statement)
            if each.attr in self.ahead and self.divergence.step(each.args[0]) == 1
            for line in range(0, self.lanes, CACHE_LINE // each.dtype.size)
        ]

    def _let(self, body: Statements, value: Expr, mutable: bool = False) -> Expr:
        variable = build.variable("lanes", value.dtype, value.lanes)
        body.append(Let(variable, value, mutable))
        return variable

    def _statement(self, each: Statement, mask: Expr, looping: Expr | None) -> Statements:
        step = self.divergence.step
        match each:
            case Let(variable, value) | Assign(variable, value) if step(variable) is None:
                vector, value = self.vector(variable, mask), self.vector(value, mask)
                if id(each) in self.divergence.masked:
                    value = build.select(mask, value, vector)
                return [replaced(each, variable=vector, value=value)]
            case Store(_, index) if step(index) == 0:
                return [If(_any(mask), [each])]
            case Store():
                return self._store(each, mask)
            case If(condition, body, otherwise) if step(condition) == 0:
                sides = (self.block(side, mask, looping) for side in (body, otherwise))
                return [If(condition, *sides)]
            case If():
                return self._both_sides(each, mask, looping)
            case Break() if looping:
                return [Assign(looping, build.bit_and(looping, build.invert(mask)))]
            case For() | Forever() if id(each) in self.divergence.loops:
                return self._divergent_loop(each, mask)
            case For() | Forever():
                return [replaced(each, body=self.block(each.body, mask, None))]
        return [each]

    def _both_sides(self, branch: If, mask: Expr, looping: Expr | None) -> Statements:
        result: Statements = []
        condition = self._let(result, self.vector(branch.condition, mask))
        sides = (branch.body, condition), (branch.otherwise, build.invert(condition))
        for side, taken in sides:
            if side:
                side_mask = self._let(result, build.bit_and(mask, taken))
                body = self.block(side, side_mask, looping)
                result += [If(_any(side_mask), body)] if _is_expensive(side) else body
        return result

    def _divergent_loop(self, loop: For | Forever, mask: Expr) -> Statements:
        result: Statements = []
        looping, inner = self._let(result, mask, mutable=True), Forever(trips=loop.trips)
        if isinstance(loop, Forever):
            inner.body.append(If(build.invert(_any(looping)), [Break()]))
            inner.body.extend(self.block(loop.body, looping, looping))
            return [*result, inner]
        start, stop, step = (self.vector(e, mask) for e in (loop.start, loop.stop, loop.step))
        variable = self.vector(loop.variable, mask)
        counter = self._let(result, build.spread(start, variable.lanes), mutable=True)
        stop, step = self._let(result, stop), self._let(result, step)
        inner.body.extend(
            [
                Assign(looping, build.bit_and(looping, build.lt(counter, stop))),
                If(build.invert(_any(looping)), [Break()]),
                Let(variable, counter),
                Assign(counter, build.add(counter, step)),
                *self.block(loop.body, looping, looping),
            ]
        )
        return [*result, inner]

    def vector(self, expr: Expr, mask: Expr) -> Expr:
        """The value of `expr` in each lane; still a scalar if it is uniform."""
        step = self.divergence.step(expr)
        if step is not None:
            return build.add(expr, ramp(self.lanes, expr.dtype, step)) if step else expr
        if expr.op == "var":
            if expr not in self._vectors:
                self._vectors[expr] = build.variable(expr.attr.name, expr.dtype, self.lanes)
            return self._vectors[expr]
        if expr.op == "load":
            return self._load(expr, mask)
        return build.with_args(expr, tuple(self.vector(arg, mask) for arg in expr.args))

    def _load(self, load: Expr, mask: Expr) -> Expr:
        buffer, index = load.attr, load.args[0]
        if step := self.divergence.step(index):
            return load_spaced(buffer, index, step, self.lanes)
        return kernel.load(buffer, self.vector(index, mask), mask=mask)

    def _store(self, store: Store, mask: Expr) -> Statements:
        result: Statements = []
        buffer, lanes = store.buffer, self.lanes
        value = self._let(result, build.spread(self.vector(store.value, mask), lanes))
        step = self.divergence.step(store.index)
        if step is None:
            indices = build.spread(self.vector(store.index, mask), lanes)
            return [*result, Store(buffer, indices, value, mask)]
        # A strided store covers `step` vectors of memory, and fills one channel of them.
        channel = build.split_constant(store.index)[1] % step
        starts = [build.add(store.index, run * lanes - channel) for run in range(step)]
        # Not every CPU can store under a mask, so idle lanes write back what they find, if it is
        # the task's. That is so wherever the task has just done this same store.
        writes_back = buffer in self.owned or (mask is self.active and step == 1)
        idle = build.spread(build.FALSE, lanes)
        for run, start in enumerate(starts):
            elements = [divmod(run * lanes + lane, step) for lane in range(lanes)]
            picks = [lane if lane_channel == channel else lanes for lane, lane_channel in elements]
            taken, new = shuffle([mask, idle], picks), shuffle([value, value], picks)
            blend = build.select(taken, new, kernel.load(buffer, start, lanes))
            result.append(
                Store(buffer, start, blend) if writes_back else Store(buffer, start, new, taken)
            )
        return result


def _any(mask: Expr) -> Expr:
    return node("any", BOOL, (mask,), lanes=1)


def _is_expensive(body: Statements) -> bool:
    inside = [*kernel.statements(body)]
    if any(isinstance(each, For | Forever) or buffers_accessed(each) for each in inside):
        return True
    nodes = walk(operand for each in inside for operand in operands(each).values())
    return sum(bool(each.args) for each in nodes) > _WORTH_SKIPPING
