"""What each operation computes, for all threads at once, and how unset values spread.

Reading unset memory is no fault in itself: a block that overhangs the image computes lanes that it
never stores. So each value carries a taint, and only a tainted value that is used is reported.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.dtypes import BOOL, DType
from tilewise.ir.expr import Expr

Numbers = Any
"""A NumPy array with an entry for each thread, or a NumPy scalar that stands for all of them."""

BYTES = 0xFF
"""The bits of a taint that say which bytes are unset. The bits above say where they were read."""


class ThreadValues(NamedTuple):
    """What the threads hold for one expression. A vector is a list of these."""

    data: Numbers
    taint: Numbers | None = None


def _from_math(function: Callable[[float], float], at_pole: Callable[[float], float]) -> Any:
    def total(x: float) -> float:
        try:
            return function(x)
        except OverflowError:
            return math.inf
        except ValueError:
            return at_pole(x)

    return np.vectorize(total, otypes=[np.float64])


def _fma(a: Numbers, b: Numbers, c: Numbers) -> Numbers:
    wider = np.float64 if a.dtype == np.float32 else np.longdouble
    return a.astype(wider) * b + c


_FUNCTIONS: dict[str, Callable[..., Numbers]] = {
    "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "fma": _fma,
    "quot": lambda a, b: (a - np.fmod(a, b)) // b, "rem": np.fmod,
    "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shl": np.left_shift, "shr": np.right_shift,
    "popcount": lambda value: np.bitwise_count(value.astype(f"u{value.itemsize}")),
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "select": np.where, "cast": lambda value: value,
    "funnel": lambda low, high, bits: (low | high.astype(np.uint64) << np.uint64(32)) >> bits,
    "erf": _from_math(math.erf, abs), "erfc": _from_math(math.erfc, abs),
    "lgamma": _from_math(math.lgamma, lambda x: math.inf),
    "tgamma": _from_math(math.gamma, lambda x: math.nan if x else math.copysign(math.inf, x)),
}  # fmt: skip


def function_of(op: str) -> Callable[..., Numbers]:
    return _FUNCTIONS.get(op) or getattr(np, op)


def _saturate(value: Numbers, dtype: DType) -> Numbers:
    low, high = dtype.limits
    whole = np.nan_to_num(np.rint(value.astype(np.float64)))
    too_big = whole >= float(high + 1)  # a power of two, which a float holds exactly
    fitting = np.where(too_big, 0, np.maximum(whole, float(low))).astype(dtype.numpy)
    return np.where(too_big, dtype.numpy.type(high), fitting)


def _data(expr: Expr, args: Sequence[Numbers]) -> Numbers:
    dtype = expr.dtype
    match expr.op:
        case "bitcast":
            return args[0].view(dtype.numpy)
        case "saturate":
            return _saturate(args[0], dtype)
        case "unpack":
            shifted = args[0] >> expr.attr[1] * dtype.bits
            return shifted.astype(dtype.unsigned.numpy).view(dtype.numpy)
        case "pack":
            parts = (each.view(expr.attr.unsigned.numpy).astype(np.uint32) for each in args)
            return sum(part << at * expr.attr.bits for at, part in enumerate(parts))
        case "paired":
            extreme = function_of(expr.attr)
            return sum(extreme(args[0] & half, args[1] & half) for half in (0xFFFF, 0xFFFF0000))
    return function_of(expr.op)(*args).astype(dtype.numpy, copy=False)


def bytes_of(taint: Numbers, first: Numbers, count: int) -> Numbers:
    """The taint of the value that `count` bytes of a word make."""
    return np.where((taint & BYTES) >> first & (1 << count) - 1, taint | BYTES, 0)


def word_of(parts: Sequence[Numbers], size: int) -> Numbers:
    """The taint of a word, from those of its parts of `size` bytes."""
    unset = sum((part != 0) * ((1 << size) - 1 << at * size) for at, part in enumerate(parts))
    return functools.reduce(np.maximum, parts) & ~BYTES | unset


def _taint(expr: Expr, args: Sequence[ThreadValues]) -> Numbers:
    taints = [np.int64(0) if each.taint is None else each.taint for each in args]
    match expr.op:
        case "select":
            return np.maximum(taints[0], np.where(args[0].data, taints[1], taints[2]))
        case "unpack":
            return bytes_of(taints[0], expr.attr[1] * expr.dtype.size, expr.dtype.size)
        case "pack":
            return word_of(taints, expr.attr.size)
        case "paired":
            halves = [np.maximum(*(bytes_of(each, at, 2) for each in taints)) for at in (0, 2)]
            return word_of(halves, 2)
        case "funnel":
            unset = (taints[0] & 0xF | (taints[1] & 0xF) << 4) >> args[2].data // 8 & 0xF
            return np.where(unset, np.maximum(taints[0], taints[1]) & ~BYTES | unset, 0)
    taint = bytes_of(functools.reduce(np.maximum, taints), 0, 8)
    if expr.dtype is BOOL and expr.op in ("and", "or"):  # one known side may decide it
        for arg, arg_taint in zip(args, taints, strict=True):
            taint = np.where((arg.data == (expr.op == "or")) & (arg_taint == 0), 0, taint)
    return taint


def apply(expr: Expr, args: Sequence[ThreadValues]) -> ThreadValues:
    data = _data(expr, [each.data for each in args])
    for each in args:
        if each.taint is not None:
            taint = _taint(expr, args)
            return ThreadValues(data, taint if taint.any() else None)
    return ThreadValues(data)


def _combining(operation: str) -> Callable[[Numbers, Numbers], Numbers]:
    if operation == "exchange":
        return lambda old, new: new
    if operation == "load":
        return lambda old, new: old
    return function_of("add" if operation == "sum" else operation)


def _running(operation: str, values: Numbers, runs: Numbers) -> Numbers:
    """Each value combined with those before it that have the same entry in `runs`."""
    combine, totals, distance = _combining(operation), values.copy(), 1
    while (together := runs[distance:] == runs[:-distance]).any():
        combined = combine(totals[:-distance], totals[distance:])
        totals[distance:] = np.where(together, combined, totals[distance:])
        distance *= 2
    return totals


def ends_of(runs: Numbers) -> tuple[Numbers, Numbers]:
    """Whether each entry is the first of a run of equal ones, and whether it is the last."""
    changes = runs[1:] != runs[:-1]
    return np.r_[True, changes][: len(runs)], np.r_[changes, True][: len(runs)]


def atomic(operation: str, memory: Numbers, addresses: Numbers, values: Numbers) -> Numbers:
    """Applies the values one after another, and gives what each found."""
    order = np.argsort(addresses, kind="stable")
    addresses = addresses[order]
    after = _combining(operation)(memory[addresses], _running(operation, values[order], addresses))
    first, last = ends_of(addresses)
    found = np.empty_like(after)
    found[order] = np.where(first, memory[addresses], np.roll(after, 1))
    memory[addresses[last]] = after[last]
    return found


def across_lanes(operation: str, values: Numbers, groups: Numbers) -> Numbers:
    """Computes a reduction or an exclusive prefix. `groups` numbers each thread's SIMD group."""
    totals = _running(operation.removeprefix("prefix_"), values, groups)
    first, last = ends_of(groups)
    if operation.startswith("prefix_"):
        return np.where(first, values.dtype.type(0), np.roll(totals, 1))
    return totals[last][groups]
