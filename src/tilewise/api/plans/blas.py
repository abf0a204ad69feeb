"""A product of matrices on the CPU, by NumPy's BLAS."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tilewise.api.plans.placements import Placement
from tilewise.api.plans.planner import Planner
from tilewise.api.plans.reading import copy_of
from tilewise.api.plans.steps import Step
from tilewise.dtypes import F32, F64, DType
from tilewise.ir import build, stages
from tilewise.ir.products import Matrices, Product
from tilewise.ir.stages import Access, Image
from tilewise.runtime.array import reach
from tilewise.runtime.device import Device, Dispatch, HostArray, Launch, Stream

_WHOLE_NUMBERS = {F32: 1 << 24, F64: 1 << 53}
"""How far each holds them exactly."""


@dataclass(frozen=True, eq=False)
class BlasStep(Step):
    views: tuple[Callable[[int], HostArray], ...]
    """From the addresses of the operands and the result, to arrays."""

    def bind(self, device: Device) -> Launch:
        left, right, product = self.views

        def launch(stream: Stream, addresses: Sequence[Any]) -> None:
            with np.errstate(all="ignore"):
                np.matmul(left(addresses[0]), right(addresses[1]), product(addresses[2]))

        return launch


def _no_kernel() -> NoReturn:
    raise AssertionError("BLAS is called, not compiled")


def _viewer(placement: Placement, axes: Sequence[int], dtype: DType) -> Callable[[int], HostArray]:
    shape, strides = ([each[axis] for axis in axes] for each in placement[:2])
    for place in reversed(range(len(shape))):  # BLAS is given only strides that it could use
        if shape[place] == 1:
            strides[place] = strides[place + 1] * shape[place + 1] if shape[place + 1 :] else 1
    start, stop = (each * dtype.size for each in reach(tuple(shape), tuple(strides)))
    memory: Any = ctypes.c_char * (stop - start)
    kind = dtype.numpy
    steps = [stride * dtype.size for stride in strides]
    return lambda at: np.ndarray(shape, kind, memory.from_address(at + start), -start, steps)


def _suits_blas(placement: Placement, matrices: Matrices) -> bool:
    axes = (axis for axis in matrices[1:] if isinstance(axis, int) and placement.shape[axis] > 1)
    expected = sorted((placement.strides[axis], placement.shape[axis]) for axis in axes)
    if len(expected) < 2:
        return all(stride > 0 for stride, _ in expected)
    (near, length), (far, _) = expected
    return near == 1 and far >= length


def plan(planner: Planner, product: Product, largest: int | None) -> None:
    """No sum of integers gets further than `largest` from 0."""
    (result,) = product.results
    exact = (
        each for each, most in _WHOLE_NUMBERS.items() if largest is not None and largest <= most
    )
    dtype, arrays = next(exact, result.dtype), []
    for operand, matrices in zip(product.operands, (product.left, product.right), strict=True):
        planner.prepare([operand])
        array = planner.stored.get(operand, operand)
        if (
            array.values
            or array.dtype is not dtype
            or not _suits_blas(planner.placement(array), matrices)
        ):
            array = _converted(planner, operand, dtype, matrices)
        arrays.append(array)
    grid = planner.shapes.grid(result)
    if dtype is result.dtype:
        arrays.append(planner.place(result))
    else:
        arrays.append(planner.temporary(result.name, dtype, None, grid, product.product.axes))
    views = tuple(
        _viewer(planner.placement(array), matrices.axes, dtype)
        for array, matrices in zip(
            arrays, (product.left, product.right, product.product), strict=True
        )
    )
    facts = {"product": f"by NumPy{'' if dtype.is_integer else ' and BLAS'}, in {dtype}"}
    dispatch = Dispatch((), (), (1, 1, 1), 1)
    name = planner.graph.name
    planner.add(
        BlasStep(
            name, "BLAS", _no_kernel, tuple(arrays), dispatch, planner.limits, views, facts=facts
        )
    )
    if dtype is not result.dtype:
        whole = build.convert(stages.read(Access(arrays[-1], 0, None), dtype), result.dtype)
        planner.run(planner.tail(result, [whole]), grid)


def _converted(planner: Planner, operand: Image, dtype: DType, matrices: Matrices) -> Image:
    grid = planner.shapes.grid(operand)
    array = planner.temporary(operand.name, dtype, None, grid, matrices.axes)
    (value,) = operand.values or copy_of(operand).values
    planner.store([Image(operand.name, dtype, None, (build.cast(value, dtype),))], [array])
    return array
