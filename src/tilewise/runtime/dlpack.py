"""Reading and making DLPack capsules."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from tilewise.dtypes import BF16, U16, DType, as_dtype
from tilewise.errors import ArgumentTypeError

HOST, CUDA, PINNED, MANAGED = 1, 2, 3, 13
LEGACY_STREAM = 1
"""How DLPack spells CUDA's default stream."""
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BFLOAT, _BOOL = 4, 6
VERSION = (1, 0)
_READ_ONLY, _IS_COPIED = 1, 2


class _Header(ctypes.Structure):
    """What comes before the tensor in a capsule that has a version."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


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


def _opened(capsule: object) -> tuple[_Header, _Tensor]:
    name = _capsule_name(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise ArgumentTypeError(f"__dlpack__ gave a capsule called {name!r}, which holds no array")
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Header(), _Tensor.from_address(address)
    header = _Header.from_address(address)
    if header.major != VERSION[0]:  # the rest is then laid out in some other way
        raise ArgumentTypeError(
            f"this array is in DLPack {header.major}.{header.minor}, "
            f"and tilewise reads version {VERSION[0]}"
        )
    return header, _Tensor.from_address(address + ctypes.sizeof(header))


class Contents(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In elements; None for C order."""
    dtype: DType
    writable: bool = True


def contents(capsule: object) -> Contents:
    """Reads a capsule. The result is valid while the capsule lives, since that frees the tensor."""
    header, tensor = _opened(capsule)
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
        not header.flags & (_READ_ONLY | _IS_COPIED),  # what is written to a copy would be lost
    )


class Described:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def interface(held: Contents) -> dict[str, Any]:
    """Describes an array for NumPy's array interface, or for CUDA's."""
    return {
        "version": 3,
        "data": (held.address, not held.writable),
        "shape": held.shape,
        "strides": held.strides and tuple(each * held.dtype.size for each in held.strides),
        "typestr": held.dtype.numpy.str,
    }


def view(held: Contents, owner: object) -> np.ndarray[Any, Any]:
    """A NumPy array at that address, which may be read only if it is the host's."""
    if held.dtype is BF16:  # which the interface cannot spell
        return view(held._replace(dtype=U16), owner).view(BF16.host)
    return np.asarray(Described(interface(held), owner))


def capsule(
    held: Contents, owner: object, device: tuple[int, int], max_version: Any, is_copy: bool
) -> object:
    """Makes a capsule through NumPy, whose deleter is C, and safe at any time on any thread."""
    if not max_version or max_version < VERSION:  # such a consumer cannot be told
        held = held._replace(writable=True)
    known = held._replace(dtype=U16) if held.dtype is BF16 else held
    result = view(known, owner).__dlpack__(max_version=max_version)
    header, tensor = _opened(result)
    if held.dtype is BF16:
        tensor.code = _BFLOAT
    header.flags |= _IS_COPIED * is_copy
    tensor.device_type, tensor.device_id = device
    return result
