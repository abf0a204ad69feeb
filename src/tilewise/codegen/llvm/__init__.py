"""CPU kernels as LLVM IR.

The entry point is `i32 (ptr parameters, ptr scratch, ptr counter, i64 most)`. It takes up to
`most` runs of tasks by advancing the shared counter, and returns whether any may be left. The
parameters end with the number of tasks on each of three axes.

A kernel whose loops may run long finds `i32 (ptr counter, i64 has_overrun)` in the word after the
counter. It calls that now and then, and returns at once unless the answer is 0.
"""

from collections.abc import Sequence

from tilewise.codegen.legalize import legalize
from tilewise.codegen.llvm import polling
from tilewise.codegen.llvm.expressions import Expressions
from tilewise.codegen.llvm.writer import type_of
from tilewise.codegen.names import entry_name
from tilewise.dtypes import I64
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import (
    Assign,
    Atomic,
    Break,
    Buffer,
    Fence,
    For,
    Forever,
    If,
    Kernel,
    Let,
    Overrun,
    Prefetch,
    Statement,
    Store,
    statements,
)
from tilewise.ir.statements import enforced, limit_of
from tilewise.targets.abi import SHOULD_STOP, packing, scratch_offsets
from tilewise.targets.limits import CpuLimits

_GRID = tuple(build.variable(f"tasks_{axis}", I64) for axis in "xyz")
_BUDGET = build.variable("budget", I64)
_RUNS_BITS = 10
"""Tasks are taken in about 2 ** this runs at most, or threads would queue for the counter."""
_LONGEST_BLOCK, _CUT_BLOCK = 4096, 256
"""Lengths in statements. LLVM's time is quadratic in a basic block, so a longer one is cut up."""
_ENTRY_PARAMETERS = "ptr %parameters, ptr %scratch, ptr %counter, i64 %most"


def source(kernel: Kernel, limits: CpuLimits) -> str:
    return _Statements(legalize(kernel, "llvm", limits), limits).module()


class _Statements(Expressions):
    def __init__(self, kernel: Kernel, limits: CpuLimits) -> None:
        super().__init__(limits)
        self.kernel = kernel
        self.slots: list[str] = []
        self.exits: list[str] = []
        self.is_spending = False
        """Whether the current statement lies in a long loop, and has yet to be paid for."""

    def slot(self, variable: Expr, value: str) -> None:
        kind = type_of(variable.dtype, variable.lanes)
        if variable not in self.mutable:
            self.mutable[variable] = f"%slot{next(self.counter)}"
            self.slots.append(f"  {self.mutable[variable]} = alloca {kind}")
        self.lines.append(f"  store {kind} {value}, ptr {self.mutable[variable]}")

    def module(self) -> str:
        parameters = (*self.kernel.parameters, *_GRID)
        for parameter, offset in zip(parameters, packing(parameters)[1], strict=True):
            value = self.emit(f"getelementptr i8, ptr %parameters, i64 {offset}")
            if not isinstance(parameter, Buffer):
                value = self.emit(f"load {type_of(parameter.dtype)}, ptr {value}, align 1")
            elif parameter.space == "device":
                value = self.emit(f"load ptr, ptr {value}, align 1")
            self.named[parameter] = value
        scratch = self.kernel.scratch
        for buffer, offset in zip(scratch, scratch_offsets(scratch), strict=False):
            self.named[buffer] = self.emit(f"getelementptr i8, ptr %scratch, i64 {offset}")
        across, down, layers = (self.named[each] for each in _GRID)
        tasks = self.emit(f"mul i64 {self.emit(f'mul i64 {across}, {down}')}, {layers}")
        run = self.emit(f"add i64 {self.emit(f'lshr i64 {tasks}, {_RUNS_BITS}')}, 1")
        taken, next_task, end = (build.variable(name, I64) for name in ("taken", "task", "end"))
        for each in (taken, next_task, end):
            self.slot(each, "0")
        if any(
            polling.may_run_long(each) or limit_of(each) for each in statements(self.kernel.body)
        ):
            address = self.emit("getelementptr i64, ptr %counter, i64 1")
            self.lines.append(f"  {SHOULD_STOP} = load ptr, ptr {address}")
            self.slot(_BUDGET, str(polling.BUDGET))
        self.jump("next", "next")
        self.branch(self.value(build.le(end, next_task)), "more", "go")
        self.branch(self.emit(f"icmp slt i64 {self.value(taken)}, %most"), "take", "pause")
        self.slot(taken, self.emit(f"add i64 {self.value(taken)}, 1"))
        first = self.emit(f"atomicrmw add ptr %counter, i64 {run} monotonic")
        self.slot(next_task, first)
        self.slot(end, self.emit(f"add i64 {first}, {run}"))
        self.jump("go", "go")
        task = self.emit(f"load i64, ptr {self.mutable[next_task]}")
        self.slot(next_task, self.emit(f"add i64 {task}, 1"))
        self.branch(self.emit(f"icmp slt i64 {task}, {tasks}"), "work", "done")
        for axis, extent in enumerate((across, down, layers)):
            self.named["group", axis] = self.emit(f"urem i64 {task}, {extent}")
            task = self.emit(f"udiv i64 {task}, {extent}")
        self.block(self.kernel.body)
        self.jump("next", "pause")
        self.lines.append("  ret i32 1\ndone:\n  ret i32 0")
        heading = f"define i32 @{entry_name(self.kernel.name)}({_ENTRY_PARAMETERS}) #0 {{"
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
        parts = (*self.declarations.values(), heading, *self.slots, *self.lines, "}", attributes)
        return "\n".join(parts) + "\n"

    def block(self, body: Sequence[Statement]) -> None:
        for number, statement in enumerate(body, 1):
            if len(body) > _LONGEST_BLOCK and number % _CUT_BLOCK == 0:
                # Always true, but LLVM would join the blocks again if it knew.
                (rest,) = self.labels("piece")
                self.branch(self.emit("icmp ne ptr %counter, null"), rest, "done")
            self.values = {}
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Let(variable, value, False):
                if value.op == "add" and value.lanes == 1 and value.dtype.is_integer:
                    self.sums[variable] = self.terms(value)
                self.named[variable] = self.value(value, variable.lanes)
            case Let(variable, value) | Assign(variable, value):
                self.slot(variable, self.value(value, variable.lanes))
            case Store():
                self.store(statement)
            case Atomic():
                self.atomic(statement)
            case Prefetch(buffer, index):
                address = self.address(buffer, index)
                self.call("llvm.prefetch.p0", "void", f"ptr {address}", "i32 0", "i32 2", "i32 1")
            case Fence():
                # A label: the one thing, short of a call, that LLVM's scheduler will not cross.
                self.call("llvm.codeview.annotation", "void", "metadata !{}")
            case If(condition, body, otherwise):
                yes, no, end = self.labels("then", "else", "endif")
                self.branch(self.value(condition), yes, no)
                self.block(body)
                self.jump(end, no)
                self.block(otherwise)
                self.jump(end, end)
            case For() | Forever() if limit_of(statement):
                self.block(enforced(statement))
            case For() | Forever():
                self.metered_loop(statement)
            case Break():
                self.jump(self.exits[-1], *self.labels("unreachable"))
            case Overrun():
                self.emit(f"call i32 {SHOULD_STOP}(ptr %counter, i64 1)")
                self.jump("done", *self.labels("unreachable"))

    def metered_loop(self, loop: For | Forever) -> None:
        was_spending = self.is_spending
        self.is_spending = was_spending or polling.may_run_long(loop)
        if self.is_spending and (price := polling.price(loop)):
            self.spend(self.value(price))
            self.is_spending = False
        self.loop(loop)
        self.is_spending = was_spending

    def spend(self, cost: str) -> None:
        poll, refill, end = self.labels("poll", "refill", "polled")
        budget = self.emit(f"load i64, ptr {self.mutable[_BUDGET]}")
        self.slot(_BUDGET, left := self.emit(f"sub i64 {budget}, {cost}"))
        self.branch(self.emit(f"icmp slt i64 {left}, 0"), poll, end, is_rare=True)
        answer = self.emit(f"call i32 {SHOULD_STOP}(ptr %counter, i64 0)")
        self.branch(self.emit(f"icmp eq i32 {answer}, 0"), refill, "done")
        self.slot(_BUDGET, str(polling.BUDGET))
        self.jump(end, end)

    def loop(self, loop: For | Forever) -> None:
        match loop:
            case For(variable, start, stop, step, body):
                head, inside, end = self.labels("for", "body", "endfor")
                limit, kind = self.value(stop), type_of(variable.dtype)
                self.slot(variable, self.value(start))
                self.jump(head, head)
                count = self.named[variable] = self.emit(
                    f"load {kind}, ptr {self.mutable[variable]}"
                )
                self.branch(self.emit(f"icmp slt {kind} {count}, {limit}"), inside, end)
                self.loop_body(body, end)
                self.slot(variable, self.emit(f"add nsw {kind} {count}, {self.value(step)}"))
                self.jump(head, end)
            case Forever(body):
                head, end = self.labels("loop", "endloop")
                self.jump(head, head)
                self.loop_body(body, end)
                self.jump(head, end)

    def loop_body(self, body: Sequence[Statement], end: str) -> None:
        if self.is_spending:
            self.spend(str(int(polling.cost(body, with_loops=False))))
        self.exits.append(end)
        self.block(body)
        self.exits.pop()

    def atomic(self, update: Atomic) -> None:
        """A load, or a signed integer's update."""
        dtype, address = update.buffer.dtype, f"ptr {self.address(update.buffer, update.index)}"
        if update.operation == "load":
            old = self.emit(
                f"load atomic {type_of(dtype)}, {address} monotonic, align {dtype.size}"
            )
        else:
            operands = f"{address}, {self.typed(update.value)}"
            old = self.emit(f"atomicrmw {update.operation} {operands} monotonic")
        if update.variable:
            self.named[update.variable] = old

    def store(self, store: Store) -> None:
        buffer, value = store.buffer, self.typed(store.value)
        if store.index.lanes == 1 and store.mask is None:
            address = self.address(buffer, store.index)
            # LLVM would make a blend a masked store, for which a later load must wait.
            old = store.value.args[2] if store.value.op == "select" else None
            is_blend = old is not None and old.op == "load" and old.attr is buffer
            value = f"volatile {value}" if is_blend else value
            self.lines.append(f"  store {value}, ptr {address}, align {buffer.dtype.size}")
            return
        suffix, *operands = self.masked(buffer, store.index, store.value, store.mask)
        name = f"llvm.masked.{'store' if store.index.lanes == 1 else 'scatter'}.{suffix}"
        self.call(name, "void", value, *operands)
