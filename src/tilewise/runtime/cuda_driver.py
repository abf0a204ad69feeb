"""The NVIDIA driver's C interface.

It is called directly: importing generated bindings takes longer than loading a cached kernel.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from tilewise.errors import DeviceError, OutOfMemoryError

Handle = ctypes.c_void_p
_OUT_OF_MEMORY, _NOT_INITIALISED = 2, 3
_FORKED = (
    "CUDA cannot be used in a process forked after CUDA started; "
    'use the "spawn" start method, or device="cpu"'
)
_started_in: int | None = None


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise DeviceError("no NVIDIA driver was found; CUDA needs version 580 or later") from None


def is_forked() -> bool:
    return _started_in not in (None, os.getpid())


def start() -> None:
    global _started_in
    call("cuInit", 0)
    _started_in = os.getpid()


def failure(name: str, status: int) -> DeviceError:
    if status == _NOT_INITIALISED:
        return DeviceError(_FORKED)
    text = ctypes.c_char_p()
    library().cuGetErrorString(status, ctypes.byref(text))
    kind = OutOfMemoryError if status == _OUT_OF_MEMORY else DeviceError
    return kind(f"CUDA: {(text.value or b'unknown error').decode()} (error {status} in {name})")


def call(name: str, *args: Any) -> None:
    """Plain integers pass as C ints; wrap addresses and sizes in `Handle`."""
    if is_forked():
        raise DeviceError(_FORKED)
    if status := getattr(library(), name)(*args):
        raise failure(name, status)


def fetch(name: str, *args: Any, kind: Callable[[], Any] = Handle) -> int:
    """Calls a function whose first argument receives its result."""
    result = kind()
    call(name, ctypes.byref(result), *args)
    return result.value or 0


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    call("cuStreamIsCapturing", Handle(stream), ctypes.byref(status))
    return bool(status.value)
