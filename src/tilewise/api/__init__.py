"""The language as users see it. The library is written against this and nothing below it."""

from tilewise.api.function import Function, fuse, stencil
from tilewise.api.transfers import asarray
from tilewise.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceError,
    Error,
    LanguageError,
    LimitError,
    OutOfMemoryError,
)
from tilewise.language.definition import Const, Table
from tilewise.language.images import position
from tilewise.language.intrinsics import (
    abs, acos, asin, atan, atan2, border, cast, ceil, clip, cos, dot, exp, exp2, float_type, floor, hypot,
    isfinite, isinf, isnan, lerp, log, log2, log10, maximum, minimum, power, rint, sign, sin, sqrt,
    stored_as, tan, tanh, trunc, where,
)  # fmt: skip
from tilewise.runtime.array import Array
from tilewise.runtime.devices import devices

__all__ = [
    "ArgumentError", "ArgumentTypeError", "Array", "Const", "DeviceError", "Error", "Function",
    "LanguageError", "LimitError", "OutOfMemoryError", "Table", "abs", "acos", "asarray", "asin",
    "atan", "atan2", "border", "cast", "ceil", "clip", "cos", "devices", "dot", "exp", "exp2", "float_type",
    "floor", "fuse", "hypot", "isfinite", "isinf", "isnan", "lerp", "log", "log2", "log10",
    "maximum", "minimum", "position", "power", "rint", "sign", "sin", "sqrt", "stencil",
    "stored_as", "tan", "tanh", "trunc", "where",
]  # fmt: skip
