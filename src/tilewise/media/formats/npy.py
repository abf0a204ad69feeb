"""NumPy's own format: one array of any shape, with nothing known about its axes."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np

from tilewise.media.failures import FileError
from tilewise.media.picture import Picture, check_size


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.kind not in "biuf" or not shape:
        raise FileError(f"it holds {dtype} of shape {shape}, not an image of real numbers")
    check_size(math.prod(shape[:-1] if len(shape) > 2 and shape[-1] <= 4 else shape), max_pixels)
    file.seek(0)
    return [Picture(np.load(file, allow_pickle=False))]


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> None:
    if len({(page.pixels.shape, page.pixels.dtype) for page in pages}) > 1:
        raise FileError(".npy cannot hold pages of different sizes or types; write .tif")
    array = np.stack([page.pixels for page in pages]) if pages[1:] else pages[0].pixels
    # Given a real file, NumPy writes through C's buffer and can miss a full disk.
    np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)
