"""A WebGPU adapter as a device: WGSL through `wgpu`, on Vulkan, Metal or Direct3D 12."""

import dataclasses
import functools
import itertools
import os
import struct
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import wgpu  # type: ignore[import-untyped]
from wgpu.backends import wgpu_native  # type: ignore[import-untyped]

from tilewise.errors import DeviceError, LimitError, OutOfMemoryError
from tilewise.runtime import cache
from tilewise.runtime.device import (
    Batch,
    Device,
    Dispatch,
    Generate,
    HostArray,
    Launch,
    Loadable,
    Memory,
    Program,
    RunAll,
    Stream,
)
from tilewise.runtime.webgpu.memory import PagedBuffer
from tilewise.runtime.webgpu.queue import Arrays, Pipeline, Queue
from tilewise.runtime.workers import side_by_side
from tilewise.targets.abi import CUT_SHORT, PROBED, uniform_format
from tilewise.targets.limits import WgslLimits, through_metal

_FEATURES = frozenset(("shader-f64", "shader-int64", "subgroup", "timestamp-query"))
_BACK_ENDS = ("Metal", "Vulkan", "D3D12")
_NVIDIA = 0x10DE
"""wgpu does not tell how narrow a subgroup may be, but all of this vendor's have 32 lanes."""
_MOST_TOGETHER = 256
"""A call with more launches starts the GPU while it queues the rest."""


def _cores(adapter: Any) -> int:
    """Guesses the cores from the kind of adapter, since WebGPU does not tell."""
    return {"DiscreteGPU": 96, "CPU": 4}.get(adapter.info["adapter_type"], 16)


def shader_module(gpu: Any, text: str, trusted: bool) -> Any:
    """Compiles WGSL. A trusted module has no clamp on its indices and no counter in its loops."""
    ffi, lib = wgpu_native.ffi, wgpu_native.lib
    checked_calls = getattr(getattr(wgpu_native, "_api", None), "libf", None)
    create = getattr(checked_calls, "wgpuDeviceCreateShaderModuleTrusted", None)
    if not trusted or create is None:
        return gpu.create_shader_module(code=text)
    # wgpu has no Python spelling of this call.
    encoded = ffi.new("char[]", text.encode())
    code = {"data": encoded, "length": len(encoded) - 1}
    source = ffi.new(
        "WGPUShaderSourceWGSL *", {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": code}
    )
    chain = ffi.cast("WGPUChainedStruct *", source)
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": chain})
    return wgpu_native.GPUShaderModule("", create(gpu._internal, descriptor, 0), gpu)


class _Program(Program):
    def __init__(self, device: "WebGpuDevice", key: str, entry: str, generate: Generate) -> None:
        self.device, self.key, self.entry, self.generate = device, key, entry, generate
        self._pipelines: dict[tuple[tuple[int, ...], ...], Pipeline] = {}
        self._source = self._print(device.limits)
        self._seen_to_run: set[Pipeline] = set()

    def _print(self, limits: WgslLimits) -> bytes:
        def print_it() -> bytes:
            source = self.generate() if limits is self.device.limits else self.generate(limits)
            return bytes([source.trusted]) + source.text.encode()

        return cache.fetch(f"{limits}\n{self.key}", print_it)

    def compile(self, dispatch: Dispatch | None) -> "_Program":
        """Makes the pipeline for arrays of one page each, which a launch would otherwise do."""
        if dispatch:
            self._pipeline(dispatch, (1,) * len(dispatch.arrays))
        return self

    def _pipeline(self, dispatch: Dispatch, pages: tuple[int, ...]) -> Pipeline:
        key = pages, dispatch.scratch_lengths
        if key in self._pipelines:
            return self._pipelines[key]
        device, stored = self.device, self._source
        gpu, pool = device.queue.gpu, device.queue.pool
        watched = CUT_SHORT.encode() in stored
        if sum(pages) > (most := pool.most_bindings - watched):
            raise OutOfMemoryError(
                f"{device} binds {most} buffers of {pool.binding_bytes:,} bytes to a "
                f"kernel, and this call needs {sum(pages)}; process its arrays in parts"
            )
        if sum(pages) > len(pages):
            paged = dataclasses.replace(device.limits, pages=pages, page_bytes=pool.page_bytes)
            stored = self._print(paged)
            watched = CUT_SHORT.encode() in stored
        with device.queue.in_use():
            watch = [device.queue.watch.layout] if watched else []
        writable = tuple(each.writable for each in dispatch.arrays.values())
        kinds: list[dict[str, Any]] = [{"type": "uniform", "has_dynamic_offset": True}]
        for written, count in zip(writable, pages, strict=True):
            kinds += [{"type": "storage" if written else "read-only-storage"}] * count
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind}
            for number, kind in enumerate(kinds)
        ]
        with device.queue.in_use(alone=False):
            layout = gpu.create_bind_group_layout(entries=entries)
            layouts = [layout, *watch]
            stage = {
                "module": shader_module(gpu, stored[1:].decode(), trusted=bool(stored[0])),
                "entry_point": self.entry,
                "constants": {
                    str(n): max(size, 1) for n, size in enumerate(dispatch.scratch_lengths)
                },
            }
            pipeline = gpu.create_compute_pipeline(
                layout=gpu.create_pipeline_layout(bind_group_layouts=layouts), compute=stage
            )
        return self._pipelines.setdefault(key, Pipeline(pipeline, layout, writable, watched))

    def _probe(
        self, dispatch: Dispatch, pipeline: Pipeline, arrays: Arrays, values: Sequence[Any]
    ) -> None:
        """Metal skips, in silence, a dispatch whose threadgroup needs too many registers."""
        uniforms = struct.pack(uniform_format(dispatch.parameters, zero="I"), *values, PROBED)
        if not self.device.queue.answers_probe(pipeline, arrays, uniforms):
            raise LimitError(
                f"{self.entry} has {dispatch.threads:,} threads in a threadgroup, and needs too "
                f"many registers for this GPU to run them; use at most {self.device.limits.threads}"
            )
        self._seen_to_run.add(pipeline)

    def bind(self, dispatch: Dispatch) -> Launch:
        pack, queue = struct.Struct(uniform_format(dispatch.parameters)).pack, self.device.queue
        indices = dispatch.arrays
        leading = len(dispatch.parameters) - len(dispatch.fixed) - len(dispatch.groups)
        numbers = [index for index in range(leading) if index not in indices]
        subgrids = [*dispatch.subgrids([self.device.most_groups] * 3)]
        is_unsure = dispatch.threads > self.device.limits.threads

        def launch(stream: Stream, values: Sequence[Any]) -> None:
            arrays = tuple([values[index] for index in indices])
            pipeline = self._pipeline(dispatch, tuple([len(each.pages) for each in arrays]))
            scalars = [values[index] for index in numbers]
            if is_unsure and pipeline not in self._seen_to_run:
                self._probe(dispatch, pipeline, arrays, (*scalars, *dispatch.fixed, 0, 0, 0))
            for first, groups in subgrids:
                queue.launch(pipeline, arrays, pack(*scalars, *dispatch.fixed, *first), groups)

        return launch


class WebGpuDevice(Device):
    language = "wgsl"
    limits: WgslLimits

    def __init__(self, name: str, adapter: Any, features: Collection[str] = _FEATURES) -> None:
        """The device uses those of `features` that the adapter has."""
        self.name, self.adapter = name, adapter
        self.features = sorted(set(features) & set(adapter.features))
        info, limits = adapter.info, adapter.limits
        self.model = f"{info['device']}, through {info['backend_type']}"
        self.is_software = info["adapter_type"] == "CPU"
        self.most_groups: int = limits["max-compute-workgroups-per-dimension"]
        has_int64 = "shader-int64" in self.features
        self.limits = WgslLimits(
            threadgroup_bytes=limits["max-compute-workgroup-storage-size"],
            threads=min(
                limits["max-compute-invocations-per-workgroup"],
                limits["max-compute-workgroup-size-x"],
            ),
            simd_width=32,
            cores=_cores(adapter),
            has_float64=has_int64 and "shader-f64" in self.features,
            has_simd_operations="subgroup" in self.features,
            least_simd_width=32 if info["vendor_id"] == _NVIDIA else WgslLimits.least_simd_width,
            bindings=limits["max-storage-buffers-per-shader-stage"] - 1,  # one for `CUT_SHORT`
            parameter_bytes=min(limits["max-uniform-buffer-binding-size"], 1 << 16),
            has_int64=has_int64,
            has_lane_stores=info["backend_type"] == "Vulkan",
            has_fma=not self.is_software and info["backend_type"] != "D3D12",
            most_iterations=65535 * info["device"].startswith("llvmpipe"),
        )
        if info["backend_type"] == "Metal":
            self.limits = through_metal(self.limits)

    @functools.cached_property
    def queue(self) -> Queue:
        try:
            gpu = self.adapter.request_device_sync(required_features=self.features)
            return Queue(gpu, cuts_loops=self.limits.most_iterations > 0)
        except (RuntimeError, wgpu.GPUError) as error:
            raise DeviceError(f"{self} ({self.model}) did not start: {error}") from None

    def load_all(self, kernels: Sequence[Loadable], threads: int) -> list[Program]:
        def prepare(each: Loadable) -> Callable[[], Program]:
            program = _Program(self, each.key, each.entry, each.generate)
            return functools.partial(program.compile, each.dispatch)

        if threads == 1 or len(kernels) == 1:
            return [_Program(self, each.key, each.entry, each.generate) for each in kernels]
        _ = self.queue  # which two threads must not both start
        return side_by_side([functools.partial(prepare, each) for each in kernels], threads)

    def joined(self, batch: Batch) -> RunAll | None:
        together = functools.partial(self.queue.run_together, batch.one_by_one)
        return together if batch.length <= _MOST_TOGETHER else None

    def allocate(self, size: int, stream: Stream = 0) -> Memory:
        return self.queue.allocate(size)

    def write(self, address: PagedBuffer, source: HostArray, stream: Stream = 0) -> None:
        self.queue.write(address, source)

    def read(self, address: PagedBuffer, target: HostArray, stream: Stream = 0) -> None:
        self.queue.read(address, target)

    def wait(self, stream: Stream = 0) -> None:
        self.queue.wait()


def _every_adapter() -> list[Any]:
    # Mesa looks for a Wayland display, and complains on stderr if it is not told where.
    headless = sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ
    if headless:
        os.environ["XDG_RUNTIME_DIR"] = os.devnull
    try:
        return list(wgpu.gpu.enumerate_adapters_sync())
    finally:
        if headless:
            del os.environ["XDG_RUNTIME_DIR"]


@functools.cache
def adapters() -> list[Any]:
    """Lists the adapters, best first. A GPU that several APIs reach is listed under one."""
    apis: dict[tuple[int, int], str] = {}
    found = []
    for api, adapter in itertools.product(_BACK_ENDS, _every_adapter()):
        info = adapter.info
        model = info["vendor_id"], info["device_id"]
        if api == info["backend_type"] and api == apis.setdefault(model, api):
            found.append(adapter)
    return sorted(found, key=lambda each: -_cores(each))
