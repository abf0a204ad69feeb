"""Device time on WebGPU, from timestamp queries around a batch of calls.

    python benchmarks/webgpu.py [WORD ...]

Inputs and results rotate through more memory than a GPU's cache holds.
"""

import collections
import time

import numpy as np
import wgpu
from common import ODD, UHD, WORK, chosen, heading, host_microseconds, image, row

import tilewise as tw

ROTATED_BYTES = 200 << 20
CALLS, ROUNDS = 48, 7
DEVICE = tw.asarray([0], "webgpu").device


def timed(calls):
    """Seconds by the device's clock, and by the host's from submission to completion."""
    gpu = DEVICE.queue.gpu
    queries = gpu.create_query_set(type="timestamp", count=2)
    writes = {
        "query_set": queries,
        "beginning_of_pass_write_index": 0,
        "end_of_pass_write_index": 1,
    }
    with DEVICE.queue.batch(writes):
        calls()
    start = time.perf_counter()
    DEVICE.wait()
    waited = time.perf_counter() - start
    usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
    resolved = gpu.create_buffer(size=16, usage=usage)
    encoder = gpu.create_command_encoder()
    encoder.resolve_query_set(queries, 0, 2, resolved, 0)
    gpu.queue.submit([encoder.finish()])
    first, last = np.frombuffer(gpu.queue.read_buffer(resolved), np.uint64).tolist()
    period = wgpu.backends.wgpu_native.lib.wgpuQueueGetTimestampPeriod(gpu.queue._internal)
    return (last - first) * period * 1e-9, waited


def microseconds(call, shape, dtype):
    source = image(shape, dtype)
    count = 2 if DEVICE.is_software else -(-ROTATED_BYTES // source.nbytes)
    inputs = [tw.asarray(source, DEVICE) for _ in range(count)]
    results = collections.deque(maxlen=count)
    repeats = 1 if DEVICE.is_software else CALLS

    def calls():
        results.extend(call(inputs[number % count]) for number in range(repeats))

    calls()
    times = np.median([timed(calls) for _ in range(ROUNDS)], axis=0) / repeats * 1e6
    return f"{times[0]:.1f} ({times[1]:.1f})"


def main():
    print(f"{DEVICE.model}. Microseconds a call: by timestamps (and by the host's clock).")
    heading("call", *(f"{width} x {height}" for height, width in (UHD, ODD)))
    for name in chosen(WORK):
        dtype, channels, call = WORK[name]
        row(name, *(microseconds(call, size + channels, dtype) for size in (UHD, ODD)))
    small = tw.asarray(image((64, 64), "f4"), DEVICE)
    host = host_microseconds(lambda: tw.sobel(small), DEVICE.wait, rounds=5)
    print(f"\nA warm call keeps the host for {host:.1f} microseconds.")


if __name__ == "__main__":
    main()
