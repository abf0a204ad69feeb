"""Device time on WebGPU, beside CUDA's if there is any: python benchmarks/webgpu.py [words]

Inputs and results rotate through more memory than a GPU's cache holds. Each batch of calls queues
up behind a long blur, which keeps the GPU's clock high and hides the host.
"""

import collections
import contextlib
import ctypes
import functools
import math

import numpy as np
import wgpu
from common import ODD, UHD, WORK, chosen, heading, host_microseconds, image, row

import tilewise as tw
from tilewise.runtime.cuda import driver

SETS, CALLS, ROUNDS, BALLAST = 6, 24, 5, 12


def between_timestamps(gpu, submit):
    """The microseconds of the one pass that `submit` makes with the given timestamp writes."""
    queue = gpu.queue
    queries = gpu.create_query_set(type="timestamp", count=2)
    ends = {"beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
    submit({"query_set": queries, **ends})
    resolved = gpu.create_buffer(size=16, usage="QUERY_RESOLVE|COPY_SRC")
    encoder = gpu.create_command_encoder()
    encoder.resolve_query_set(queries, 0, 2, resolved, 0)
    queue.submit([encoder.finish()])
    first, last = np.frombuffer(queue.read_buffer(resolved), np.uint64).tolist()
    period = wgpu.backends.wgpu_native.lib.wgpuQueueGetTimestampPeriod(queue._internal)
    return (last - first) * period / 1e3


def on_webgpu(device, calls):
    def submit(timestamps):
        with device.queue.batch(timestamps):
            calls()

    return between_timestamps(device.queue.gpu, submit)


def on_cuda(device, calls):
    with device.current():
        start, end = (driver.Handle(driver.fetch("cuEventCreate", 0)) for _ in "ab")
        driver.call("cuEventRecord", start, None)
        calls()
        driver.call("cuEventRecord", end, None)
        device.wait()
        return driver.fetch("cuEventElapsedTime_v2", start, end, kind=ctypes.c_float) * 1e3


@functools.cache
def inputs(device, shape, dtype):
    source = image(shape, dtype)
    return [tw.asarray(source, device) for _ in range(SETS)]


def microseconds(device, call, shape, dtype):
    """The best round's time for one call."""
    images, results = inputs(device, shape, dtype), collections.deque(maxlen=SETS)

    def calls():
        results.extend(call(images[number % SETS]) for number in range(CALLS))

    calls()
    best = math.inf
    for _ in range(ROUNDS):
        for _ in range(BALLAST):
            tw.gaussian(inputs(device, UHD, "f4")[0], 40.0)
        best = min(best, (on_cuda if device.language == "cuda" else on_webgpu)(device, calls))
    return best / CALLS


def main():
    devices = [tw.asarray([0], "webgpu").device]
    if devices[0].is_software:
        raise SystemExit(f"{devices[0].model} is no GPU")
    with contextlib.suppress(tw.DeviceError):
        devices.append(tw.asarray([0], "cuda").device)
    print(f"{devices[0].model}. Microseconds a call, then on CUDA, and the ratio.")
    heading("call", *(f"{width} x {height}" for height, width in (UHD, ODD)))
    for name in chosen(WORK):
        dtype, channels, call = WORK[name]
        cells = []
        for size in (UHD, ODD):
            ours, *cuda = (microseconds(each, call, size + channels, dtype) for each in devices)
            cells.append(f"{ours:.1f}" + "".join(f" / {t:.1f} = {ours / t:.2f}" for t in cuda))
        row(name, *cells)
    small = tw.asarray(image((64, 64), "f4"), devices[0])
    host = host_microseconds(lambda: tw.sobel(small), devices[0].wait, rounds=5)
    print(f"\nA warm call keeps the host for {host:.1f} microseconds.")


if __name__ == "__main__":
    main()
