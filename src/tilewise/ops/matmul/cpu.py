"""A product of matrices on the CPU, by NumPy's BLAS."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tilewise.dtypes import F32, F64, DType
from tilewise.ir import build, graph
from tilewise.ir.graph import Access, Image, copy_of
from tilewise.ir.operations import Matrices, Product
from tilewise.plan.placements import Placement
from tilewise.plan.planner import Planner
from tilewise.plan.steps import KernelLaunch
from tilewise.runtime.array import reach
from tilewise.runtime.cpu.threads import thread_cap
from tilewise.runtime.device import Device, Dispatch, HostArray, Launch, Stream

_WHOLE_NUMBERS = {F32: 1 << 24, F64: 1 << 53}
"""How far each holds them exactly."""
_LEAST_REUSE = 8
"""The multiplications for each integer that repay a look at its size."""

Axes = list[tuple[int, int]]
"""An extent and a stride for each."""


@dataclass(frozen=True, eq=False)
class BlasLaunch(KernelLaunch):
    dtype: DType
    axes: tuple[Axes, Axes, Axes]
    """Of the operands and the product."""

    def bind(self, device: Device) -> Launch:
        left, right, product = (_viewer(each, self.dtype) for each in self.axes)
        multiply: Callable[..., object] = np.matmul if self.dtype.is_float else _multiply_integers
        if most := thread_cap():
            from tilewise.runtime.cpu.threads import capped

            multiply = capped(multiply, most)

        def launch(stream: Stream, addresses: Sequence[Any]) -> None:
            with np.errstate(all="ignore"):
                multiply(left(addresses[0]), right(addresses[1]), product(addresses[2]))

        return launch


def _multiply_integers(left: HostArray, right: HostArray, product: HostArray) -> None:
    """BLAS has none, but wide integers mostly hold numbers that are exact as floats."""
    inner = left.shape[-1]
    if inner * product.size >= _LEAST_REUSE * (left.size + right.size + product.size):
        sizes = (max(-int(each.min()), int(each.max()), 1) for each in (left, right))
        if inner * math.prod(sizes) <= _WHOLE_NUMBERS[F64]:
            exact = left.astype(np.float64) @ right.astype(np.float64)
            product[...] = exact.astype(np.int64)
            return
    np.matmul(left, right, product)


def _no_kernel() -> NoReturn:
    raise AssertionError("BLAS is called, not compiled")


def _axes(placement: Placement, matrices: Matrices) -> Axes:
    axes: Axes = []
    for axis in reversed(matrices.axes):
        extent, packed = placement.shape[axis], math.prod(axes[0]) if axes else 1
        axes.insert(0, (extent, packed if extent == 1 else placement.strides[axis]))
    return axes


def _viewer(axes: Axes, dtype: DType) -> Callable[[int], HostArray]:
    """From an address to an array."""
    shape, strides = tuple(n for n, _ in axes), tuple(stride for _, stride in axes)
    start, stop = (each * dtype.size for each in reach(shape, strides))
    memory: Any = ctypes.c_char * (stop - start)
    kind, steps = dtype.numpy, [stride * dtype.size for stride in strides]
    return lambda at: np.ndarray(shape, kind, memory.from_address(at + start), -start, steps)


def _suits_blas(placement: Placement, matrices: Matrices) -> bool:
    axes = _axes(placement, matrices._replace(batch=()))
    steps = sorted((stride, extent) for extent, stride in axes if extent > 1)
    if len(steps) < 2:
        return all(stride > 0 for stride, _ in steps)
    (near, length), (far, _) = steps
    return near == 1 and far >= length


def _operand(planner: Planner, operand: Image, dtype: DType, matrices: Matrices) -> Image:
    planner.prepare([operand])
    array = planner.stored.get(operand)
    if (
        not array.values
        and array.dtype is dtype
        and _suits_blas(planner.placement(array), matrices)
    ):
        return array
    array = planner.temporary(
        operand.name, dtype, None, planner.shapes.grid(operand), matrices.axes
    )
    (value,) = operand.values or copy_of(operand).values
    planner.store([Image(operand.name, dtype, None, (build.cast(value, dtype),))], [array])
    return array


def _stack(left: Axes, product: Axes) -> None:
    """Matrices that share their second operand, and follow each other, are one tall matrix."""
    while len(left) > 2 and all(each[-3][1] == math.prod(each[-2]) for each in (left, product)):
        for each in (left, product):
            each[-3:-1] = [(each[-3][0] * each[-2][0], each[-2][1])]


def plan(planner: Planner, product: Product, largest: int | None) -> None:
    """No sum of integers gets further than `largest` from 0."""
    (result,), stacks = product.results, (product.left, product.right, product.product)
    exact = (each for each, most in _WHOLE_NUMBERS.items() if largest and largest <= most)
    dtype, grid = next(exact, result.dtype), planner.shapes.grid(result)
    arrays = (
        *(_operand(planner, a, dtype, m) for a, m in zip(product.operands, stacks, strict=False)),
        planner.place(result)
        if dtype is result.dtype
        else planner.temporary(result.name, dtype, None, grid, product.product.axes),
    )
    a, b, c = map(_axes, map(planner.placement, arrays), stacks)
    if len(b) == 2:
        _stack(a, c)
    facts = {"product": f"by NumPy's BLAS, with its own threads, in {dtype}"}
    launch = planner.graph.name, "BLAS", _no_kernel, arrays, Dispatch((), (), (1, 1, 1), 1)
    planner.add(BlasLaunch(*launch, planner.limits, dtype, (a, b, c), facts=facts))
    if dtype is not result.dtype:
        whole = build.convert(graph.read(Access(arrays[-1], 0, None), dtype), result.dtype)
        planner.run(planner.epilogue(result, [whole]), grid)
