"""Filters from Zarr to Zarr on two worker processes, against dask-image.

The image is eight times the workers' memory limits together. It needs 14 GB of temporary space.

    python benchmarks/chunked.py [WORD ...]
"""

import logging
import math
import shutil
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from common import WEIGHTS, chosen, heading, row
from dask_image import ndfilters
from distributed import Client, LocalCluster

import tilewise as tw

WORKERS, MEMORY_LIMIT, CHUNK = 2, 400_000_000, 2048
SIDE = math.ceil(math.sqrt(8 * WORKERS * MEMORY_LIMIT / 4) / CHUNK) * CHUNK
CELL = "{:.1f} ({:.1f})"
WORK = {
    "Gaussian sigma 5": (5.0, tw.gaussian, ndfilters.gaussian_filter),
    "correlate 15x15": (WEIGHTS[15], tw.correlate, ndfilters.correlate),
}


def store(array, path):
    """Noise does not compress, so the arrays are stored as they are."""
    target = zarr.create_array(
        path, shape=array.shape, chunks=(CHUNK, CHUNK), dtype=array.dtype, compressors=None
    )
    da.store(array, target, lock=False)


def timed(apply, folder, *arguments):
    """Elapsed and CPU seconds on a new cluster, and a patch where four chunks meet."""
    with (
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=MEMORY_LIMIT,
            dashboard_address=None,
            local_directory=folder / "spilled",
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):

        def clocks():
            return np.array([time.perf_counter(), sum(client.run(time.process_time).values())])

        start = clocks()
        store(apply(da.from_zarr(folder / "in"), *arguments), folder / "out")
        seconds = clocks() - start
    patch = zarr.open(folder / "out")[CHUNK - 64 : CHUNK + 64, CHUNK - 64 : CHUNK + 64]
    shutil.rmtree(folder / "out")
    return seconds, patch


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        noise = da.random.default_rng(0).random((SIDE, SIDE), dtype=np.float32, chunks=CHUNK)
        store(noise, folder / "in")
        print(f"{SIDE}x{SIDE} float32, {noise.nbytes / 1e9:.1f} GB, in chunks of {CHUNK}x{CHUNK}")
        print("Seconds elapsed, and in brackets the workers' CPU seconds.")
        heading("work", "tilewise", "dask-image", "ratio")
        row("copying alone", CELL.format(*timed(lambda image: image, folder)[0]), "", "")
        for work in chosen(WORK):
            argument, *functions = WORK[work]
            (ours, patch), (theirs, same) = (timed(f, folder, argument) for f in functions)
            np.testing.assert_allclose(patch, same, rtol=1e-5)
            row(work, *(CELL.format(*each) for each in (ours, theirs, theirs / ours)))


if __name__ == "__main__":
    main()
