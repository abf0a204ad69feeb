"""A host for exported CUDA, which knows only what the export tells it."""

import ctypes
import functools

import numpy as np

import tilewise as tw
from tests.support import hosts
from tilewise.runtime.cuda import driver, nvrtc
from tilewise.runtime.devices import find_device


@functools.lru_cache(64)
def _module(device, source):
    cubin = nvrtc.compile_cubin(source, device.architecture, device.release)
    return driver.Handle(driver.fetch("cuModuleLoadData", cubin))


class CudaHost:
    """Holds an export's arrays and launches on the GPU, so that it can be run many times."""

    def __init__(self, exported, inputs, changed=None):
        self.device, self.exported = find_device("cuda"), exported
        self.values = hosts._values(exported, changed or {})
        arrays = hosts._arrays(exported, inputs, self.values)
        self.held = {name: tw.asarray(each, self.device) for name, each in arrays.items()}
        self._changed = changed or {}
        with self.device.current():
            self._module = _module(self.device, str(exported))
            self.launches = None if exported.waits else [*self._in_order()]

    def _in_order(self):
        launches = self.exported.in_order(lambda n: np.asarray(self.held[n])[0], **self._changed)
        return (self._bound(self._module, *each) for each in launches)

    def _bound(self, module, launch, now):
        function = driver.Handle(driver.fetch("cuModuleGetFunction", module, launch.entry.encode()))
        sizes = [size(**now) for size in launch.threadgroup_sizes]
        named = launch.arguments[: len(launch.arguments) - len(sizes)]
        offsets = (np.array(sum(sizes[:count]), "i4") for count in range(len(sizes)))
        held = [*(self._argument(name, now) for name in named), *offsets]
        addresses = (ctypes.c_void_p * len(held))(*(each.ctypes.data for each in held))
        groups = (size(**now) for size in launch.groups)
        return held, (function, *groups, *launch.threadgroup, sum(sizes), None, addresses, None)

    def _argument(self, name, now):
        if name in self.held:
            return np.array(self.held[name].__cuda_array_interface__["data"][0], "u8")
        return np.array(now[name], self.exported.uniforms[name].numpy)

    def launch(self):
        launch_kernel = driver.library().cuLaunchKernel
        for _, arguments in self.launches or self._in_order():
            if status := launch_kernel(*arguments):
                raise driver.failure("cuLaunchKernel", status)

    def run(self):
        with self.device.current():
            self.launch()
        arrays = {name: np.asarray(each) for name, each in self.held.items()}
        return hosts._without_gaps(self.exported, arrays, self.values)


def run_cuda(exported, inputs, **changed):
    return CudaHost(exported, inputs, changed).run()
