"""The libjxl that imagecodecs brings, called as its `decode.h` and `encode.h` declare it.

imagecodecs' functions take no depth or colour space: they decode some lossy files as linear light,
and mark every deep picture as linear.
"""

import ctypes
import functools
import importlib
import os
from ctypes import c_float, c_size_t, c_uint32, c_void_p
from typing import Any, Literal, Self

from tilewise.files import FileError
from tilewise.media.picture import Pixels

_TYPES = {"float32": 0, "uint8": 2, "uint16": 3, "float16": 5}
_CREATORS = "DecoderCreate EncoderCreate EncoderFrameSettingsCreate ThreadParallelRunnerCreate"


def _words(names: str) -> list[tuple[str, Any]]:
    """Declares fields of 32 bits, and padding for the struct's later fields."""
    named = [(name, c_uint32) for name in names.split()]
    return [*named, ("_rest", c_uint32 * 64)]


class BasicInfo(ctypes.Structure):
    _fields_ = _words(
        "_container width height bits exponent _intensity _nits _relative _linear is_original "
        "_preview is_animated _orientation colours extras alpha alpha_exponent _premultiplied "
        "_preview_width _preview_height ticks seconds plays"
    )


class FrameHeader(ctypes.Structure):
    _fields_ = _words("duration")


class BitDepth(ctypes.Structure):
    _fields_ = _words("source")


class ColorEncoding(ctypes.Structure):
    _fields_ = (
        ("space", c_uint32),
        ("_white", c_uint32),
        ("_white_xy", ctypes.c_double * 2),
        ("primaries", c_uint32),
        ("_primaries_xy", ctypes.c_double * 6),
        *_words("transfer"),
    )


class _Cms(ctypes.Structure):
    _fields_ = (("_pointers", c_void_p * 8),)


class _PixelFormat(ctypes.Structure):
    _fields_ = (
        ("channels", c_uint32),
        ("type", c_uint32),
        ("endianness", c_uint32),
        ("align", c_size_t),
    )


def buffer_of(pixels: Pixels) -> tuple[Any, c_void_p, c_size_t]:
    """The three arguments that describe a contiguous HW or HWC array."""
    pixel_format = _PixelFormat(pixels[0, 0].size, _TYPES[pixels.dtype.name])
    return ctypes.pointer(pixel_format), c_void_p(pixels.ctypes.data), c_size_t(pixels.nbytes)


@functools.cache
def library() -> Any:
    found = ctypes.CDLL(importlib.import_module("imagecodecs._jpegxl").__file__)
    if not hasattr(found, "JxlDecoderCreate"):
        raise FileError("JPEG XL needs an imagecodecs whose libjxl is a shared library")
    for name in _CREATORS.split():
        getattr(found, f"Jxl{name}").restype = c_void_p
    found.JxlGetDefaultCms.restype = ctypes.POINTER(_Cms)
    found.JxlEncoderDistanceFromQuality.restype = c_float
    return found


class Coder:
    """A libjxl handle, whose attributes are the `JxlDecoder...` or `JxlEncoder...` functions."""

    def __init__(self, kind: Literal["Decoder", "Encoder"]) -> None:
        self._prefix, threads = f"Jxl{kind}", c_size_t(os.cpu_count() or 1)
        self._handle = c_void_p(getattr(library(), f"Jxl{kind}Create")(None))
        self._runner = c_void_p(library().JxlThreadParallelRunnerCreate(None, threads))
        self.SetParallelRunner(library().JxlThreadParallelRunner, self._runner)

    def __getattr__(self, name: str) -> Any:
        return functools.partial(getattr(library(), self._prefix + name), self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.Destroy()
        library().JxlThreadParallelRunnerDestroy(self._runner)
