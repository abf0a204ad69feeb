"""The filters of NVIDIA's NPP, on CuPy arrays, with replicated borders."""

import ctypes

import cupy
from cuda.pathfinder import load_nvidia_dynamic_lib

_REPLICATE = 2


class _Pair(ctypes.Structure):
    _fields_ = (("x", ctypes.c_int), ("y", ctypes.c_int))


class _Context(ctypes.Structure):
    _fields_ = (
        ("stream", ctypes.c_void_p),
        ("device", ctypes.c_int * 4),
        ("shared_bytes", ctypes.c_size_t),
        ("capability", ctypes.c_int * 4),
    )


def _context():
    has = cupy.cuda.Device().attributes
    limits = ("MultiProcessorCount", "MaxThreadsPerMultiProcessor", "MaxThreadsPerBlock")
    major, minor = map(int, cupy.cuda.Device().compute_capability)
    return _Context(0, (0, *map(has.get, limits)), has["MaxSharedMemoryPerBlock"], (major, minor))


_LIBRARY = ctypes.CDLL(load_nvidia_dynamic_lib("nppif").abs_path)
_STATISTICS = ctypes.CDLL(load_nvidia_dynamic_lib("nppist").abs_path)
_CONTEXT = _context()
_ROOM = cupy.empty(1 << 28, "u1")


def _address(array):
    return ctypes.c_void_p(array.data.ptr)


def _filter(name, img, *settings):
    kind = {"f": "32f", "u": "8u"}[img.dtype.kind] + ("_C3R" if img.ndim == 3 else "_C1R")
    out, size, step = cupy.empty_like(img), _Pair(img.shape[1], img.shape[0]), img.strides[0]
    images = _address(img), step, size, _Pair(0, 0), _address(out), step, size
    status = getattr(_LIBRARY, f"nppi{name}_{kind}_Ctx")(*images, *settings, _REPLICATE, _CONTEXT)
    assert status == 0, f"{name} failed with {status}"
    return out


def gaussian(img, taps):
    return _filter("FilterGaussAdvancedBorder", img, len(taps), _address(taps))


def two_passes(img, taps):
    suffix = "32f" * (img.dtype.kind == "u")
    for axis in ("Column", "Row"):
        img = _filter(f"Filter{axis}Border{suffix}", img, _address(taps), len(taps), len(taps) // 2)
    return img


def correlate(img, weights):
    size = len(weights)
    return _filter(
        "FilterBorder", img, _address(weights), _Pair(size, size), _Pair(size // 2, size // 2)
    )


def bilateral(img, radius, sigma_color, sigma_space):
    squares = (ctypes.c_float(each**2) for each in (sigma_color, sigma_space))
    return _filter("FilterBilateralGaussBorder", img, radius, 1, *squares)


def median(img, size):
    return _filter(
        "FilterMedianBorder", img, _Pair(size, size), _Pair(size // 2, size // 2), _address(_ROOM)
    )


def integral(img):
    out = cupy.empty((img.shape[0] + 1, img.shape[1] + 1), "i4")
    images = _address(img), img.strides[0], _address(out), out.strides[0], _Pair(*img.shape[::-1])
    status = _STATISTICS.nppiIntegral_8u32s_C1R_Ctx(*images, 0, _CONTEXT)
    assert status == 0, f"Integral failed with {status}"
    return out
