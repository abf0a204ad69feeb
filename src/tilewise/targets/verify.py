"""Checks that a GPU kernel is well formed, and within a device's limits."""

import math
from collections.abc import Sequence

from tilewise.dtypes import BOOL, F64, I32, I64, U32
from tilewise.errors import DeviceError, LimitError
from tilewise.ir.expr import MATHS, Expr
from tilewise.ir.int_math import round_up
from tilewise.ir.kernel import (
    Assign,
    Atomic,
    Break,
    Buffer,
    For,
    Forever,
    If,
    Kernel,
    Let,
    Statement,
    Store,
    operands,
)
from tilewise.ir.passes import Pass
from tilewise.ir.statements import blocks, expressions, variable_declared
from tilewise.ir.traverse import walk
from tilewise.targets.limits import GpuLimits

_ALIGNMENT = 16
_ON_FLOATS = MATHS | {"div", "fma", "fmod"}
_ON_INTEGERS = frozenset("quot rem and or xor not shl shr popcount".split())
_KEEP_TYPE = _ON_FLOATS | _ON_INTEGERS | {"add", "sub", "mul", "neg", "abs", "min", "max"}
_COMPARE = frozenset(("lt", "le", "eq", "ne"))
_OTHERS = frozenset(
    "const builtin cast saturate bitcast isnan lane vector unpack pack paired funnel".split()
)


class InvalidKernel(AssertionError):
    """A fault of the compiler's, not of the user's."""


def threadgroup_bytes(kernel: Kernel, launch_lengths: Sequence[int] = ()) -> int:
    """The memory that `kernel` declares. Buffers sized at launch take `launch_lengths`, or 0."""
    lengths = iter(launch_lengths)
    shared = [each for each in kernel.scratch if each.space == "threadgroup"]
    sizes = ((each.length or next(lengths, 0)) * each.dtype.size for each in shared)
    return sum(round_up(size, _ALIGNMENT) for size in sizes)


def check_limits(kernel: Kernel, limits: GpuLimits, launch_lengths: Sequence[int] = ()) -> None:
    most = max(limits.threads, limits.unsure_threads)
    if (threads := math.prod(kernel.threads)) > most:
        raise LimitError(
            f"{kernel.name} has {threads:,} threads in a threadgroup, "
            f"and this device allows {most:,}"
        )
    if (size := threadgroup_bytes(kernel, launch_lengths)) > limits.threadgroup_bytes:
        names = ", ".join(each.name for each in kernel.scratch if each.space == "threadgroup")
        raise LimitError(
            f"{kernel.name} needs {size:,} bytes of threadgroup memory ({names}), and this device "
            f"allows {limits.threadgroup_bytes:,}; use smaller tiles or a narrower type"
        )


@Pass.CHECK_LIMITS()
def check_shader(kernel: Kernel, limits: GpuLimits) -> Kernel:
    """Returns `kernel`, unless it needs float64, threads or memory that the target lacks."""
    parts = (*kernel.parameters, *kernel.scratch, *expressions(kernel.body))
    if not limits.has_float64 and any(each.dtype is F64 for each in parts):
        raise DeviceError(
            f"{kernel.name} computes in float64, which this target does not have. That happens "
            "when an array is float64, as NumPy's are by default, or holds 64-bit integers; "
            "convert it with astype(np.float32) or astype(np.int32). An integer result that "
            "may pass 64 bits is a float64 too; give it a dtype="
        )
    check_limits(kernel, limits)
    return kernel


def verify(kernel: Kernel, limits: GpuLimits) -> None:
    check_limits(kernel, limits)
    _Verifier(kernel, limits).block(kernel.body, in_loop=False)


class _Verifier:
    def __init__(self, kernel: Kernel, limits: GpuLimits) -> None:
        self.name, self.limits = kernel.name, limits
        self.visible: set[Buffer | Expr] = {*kernel.parameters, *kernel.scratch}
        self.mutable: set[Expr] = set()

    def require(self, holds: object, complaint: str, culprit: object) -> None:
        if not holds:
            raise InvalidKernel(f"in {self.name}, {complaint}: {culprit}")

    def block(self, body: Sequence[Statement], in_loop: bool) -> None:
        declared = []
        for statement in body:
            self.statement(statement, in_loop)
            if variable := variable_declared(statement):
                self.require(variable not in self.visible, "a variable is declared twice", variable)
                self.visible.add(variable)
                declared.append(variable)
            for inner in blocks(statement).values():
                self.block(inner, in_loop or isinstance(statement, For | Forever))
            if isinstance(statement, For):
                self.visible.remove(declared.pop())
        self.visible.difference_update(declared)

    def statement(self, statement: Statement, in_loop: bool) -> None:
        whole_value = statement.value if isinstance(statement, Let) else None
        for expr in walk(operands(statement).values()):
            self.require(expr.op != "simd" or expr is whole_value, "SIMD outside a Let", statement)
            self.expression(expr)
        agree: object = True
        match statement:
            case Let(variable, value) | Assign(variable, value):
                agree = (variable.dtype, variable.lanes) == (value.dtype, value.lanes)
                if isinstance(statement, Assign):
                    assignable = variable in self.mutable and variable in self.visible
                    self.require(assignable, "no mutable variable is in scope", statement)
                elif statement.mutable:
                    self.mutable.add(variable)
            case Store(buffer, index, value):
                agree = self.access(buffer, index, value, writes=True)
            case Atomic(_, buffer, index, value, old):
                self.require(buffer.atomic, "a buffer is not declared atomic", buffer)
                agree = self.access(buffer, index, value, writes=True)
                types = (I32, U32, I64, F64) if self.limits.has_wide_atomics else (I32, U32)
                agree = agree and (old or value).dtype is buffer.dtype in types
            case If(condition):
                agree = condition.dtype is BOOL and condition.lanes == 1
            case For(variable, start, stop, step):
                agree = variable.dtype.is_integer and (
                    variable.dtype is start.dtype is stop.dtype is step.dtype
                )
            case Break():
                self.require(in_loop, "there is no loop to leave", statement)
        self.require(agree, "types disagree", operands(statement))

    def access(self, buffer: Buffer, index: Expr, value: Expr, writes: bool) -> bool:
        self.require(buffer in self.visible, "a buffer is not declared", buffer)
        self.require(buffer.may_change or not writes, "a buffer is read-only", buffer)
        as_words = value.dtype is U32 and buffer.dtype.size < 4
        return index.dtype.is_integer and (value.dtype is buffer.dtype or as_words)

    def expression(self, expr: Expr) -> None:
        op, types = expr.op, [arg.dtype for arg in expr.args]
        if expr.dtype is F64 and not self.limits.has_float64:
            raise DeviceError(
                f"{self.name} computes in float64, which this device lacks; "
                "pass float32 arrays, and integer arrays of at most 32 bits"
            )
        agree = True
        if op == "var":
            self.require(expr in self.visible, "a variable is used outside its scope", expr)
        elif op == "load":
            agree = self.access(expr.attr, expr.args[0], expr, writes=False)
        elif op == "simd":
            self.require(self.limits.has_simd_operations, "the device has no SIMD operations", expr)
            agree = types[0] is expr.dtype and expr.dtype.size == 4
        elif op == "select":
            agree = types == [BOOL, expr.dtype, expr.dtype]
        elif op in _COMPARE:
            agree = types[0] is types[1] and expr.dtype is BOOL
        elif op in _KEEP_TYPE:
            excluded = _ON_INTEGERS if expr.dtype.is_float else _ON_FLOATS
            agree = set(types) == {expr.dtype} and op not in excluded
        else:
            self.require(op in _OTHERS, "an operation has no meaning on a GPU", expr)
        self.require(agree, "types disagree", (expr, *expr.args))
