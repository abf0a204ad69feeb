"""Reading and making DLPack capsules."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from tilewise.dtypes import DType, as_dtype
from tilewise.errors import ArgumentTypeError

HOST, CUDA, PINNED, MANAGED = 1, 2, 3, 13
LEGACY_STREAM = 1
"""How DLPack spells CUDA's default stream."""
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_VERSIONED_HEADER_BYTES = 32
_READ_ONLY = 1
"""Among the flags that end that header."""


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _Tensor:
    name = _capsule_name(capsule)
    header = _VERSIONED_HEADER_BYTES if name == b"dltensor_versioned" else 0
    return _Tensor.from_address(_capsule_pointer(capsule, name) + header)


def _is_writable(capsule: object) -> bool:
    flags = ctypes.addressof(_tensor_in(capsule)) - 8
    is_versioned = _capsule_name(capsule) == b"dltensor_versioned"
    return not (is_versioned and ctypes.c_uint64.from_address(flags).value & _READ_ONLY)


class Contents(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In elements; None for C order."""
    dtype: DType
    writable: bool = True


def contents(capsule: object) -> Contents:
    """Valid while `capsule` lives: left unconsumed, it frees its tensor itself."""
    tensor = _tensor_in(capsule)
    if tensor.lanes != 1:
        raise ArgumentTypeError("arrays of vector elements are not supported")
    name = (
        "bool" if tensor.code == _BOOL else f"{_TYPE_NAMES.get(tensor.code, 'other')}{tensor.bits}"
    )
    return Contents(
        (tensor.data or 0) + tensor.byte_offset,
        tuple(tensor.shape[: tensor.ndim]),
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        as_dtype(name),
        _is_writable(capsule),
    )


class _Described:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def view(held: Contents, owner: object) -> np.ndarray[Any, Any]:
    """A NumPy array at that address, which may be read only if it is the host's."""
    strides = held.strides and tuple(each * held.dtype.size for each in held.strides)
    interface = {
        "version": 3,
        "data": (held.address, not held.writable),
        "shape": held.shape,
        "strides": strides,
        "typestr": held.dtype.numpy.str,
    }
    return np.asarray(_Described(interface, owner))


def capsule(held: Contents, owner: object, device: tuple[int, int], max_version: Any) -> object:
    """NumPy makes it, so that its deleter is C and safe to call at any time from any thread."""
    if not max_version or max_version < (1, 0):  # such a consumer cannot be told
        held = held._replace(writable=True)
    made = view(held, owner).__dlpack__(max_version=max_version)
    tensor = _tensor_in(made)
    tensor.device_type, tensor.device_id = device
    return made
