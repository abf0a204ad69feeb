"""Metal for `mx.fast.metal_kernel`, which takes a header and a body, and writes the signature."""

import math

from tilewise.codegen.legalize import legalize
from tilewise.codegen.metal import ATTRIBUTES, MetalPrinter
from tilewise.dtypes import DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Kernel
from tilewise.targets.abi import MLX_BODY, MLX_PARAMETERS, mlx_array_name
from tilewise.targets.limits import GpuLimits

_ADDED_WHEN_NAMED = """dispatch_quadgroups_per_threadgroup dispatch_simdgroups_per_threadgroup
    dispatch_threads_per_threadgroup grid_origin grid_size quadgroup_index_in_threadgroup
    quadgroups_per_threadgroup simdgroup_index_in_threadgroup simdgroups_per_threadgroup
    thread_execution_width thread_index_in_quadgroup thread_index_in_simdgroup
    thread_index_in_threadgroup thread_position_in_grid thread_position_in_threadgroup
    threadgroup_position_in_grid threadgroups_per_grid threads_per_grid threads_per_simdgroup
    threads_per_threadgroup""".split()


class _MlxPrinter(MetalPrinter):
    reserved = MetalPrinter.reserved | set(_ADDED_WHEN_NAMED)

    def heading(self) -> None:
        # MLX puts its signature straight after the header, and states no limit of its own.
        self.line(f"[[max_total_threads_per_threadgroup({math.prod(self.kernel.threads)})]]")
        self.line(MLX_BODY)
        self.depth = 1
        for name, attribute, kind in (ATTRIBUTES[each] for each in self.used_builtins()):
            self.line(f"const {kind} {name} = {attribute};")
        self.line(f"const device Parameters& params = *(const device Parameters*){MLX_PARAMETERS};")
        for number, buffer in enumerate(self.kernel.arrays):
            cast = f"({self.pointer_type(buffer, self.element_type(buffer))})" * buffer.atomic
            self.line(f"const auto {self.name(buffer)} = {cast}{mlx_array_name(number)};")
        self.declare_scratch()

    def element(self, buffer: Buffer, index: Expr, dtype: DType, lanes: int) -> str:
        """Reads inputs by single elements: MLX promises no alignment and no address space."""
        per_lane = dtype.size // buffer.dtype.size
        if buffer.space != "device" or buffer.writable or lanes * per_lane == 1:
            return super().element(buffer, index, dtype, lanes)
        parts = [
            MetalPrinter.element(self, buffer, build.add(index, each), buffer.dtype, 1)
            for each in range(lanes * per_lane)
        ]
        if per_lane > 1:
            narrow = self.type(buffer.dtype, per_lane)
            words = (parts[at : at + per_lane] for at in range(0, len(parts), per_lane))
            parts = [self.call("as_type<uint>", self.call(narrow, *word)) for word in words]
        return self.call(self.type(dtype, lanes), *parts) if lanes > 1 else parts[0]


def source(kernel: Kernel, limits: GpuLimits) -> str:
    return _MlxPrinter(limits, legalize(kernel, "metal", limits)).source().removesuffix("}\n")
