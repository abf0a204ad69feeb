"""The element types. Each exists once, so they compare by identity."""

from typing import Any, Literal, cast

import numpy as np

from tilewise import bfloat16
from tilewise.errors import ArgumentTypeError

Interval = tuple[int, int]
"""The least and greatest value, both included."""


class DType:
    __slots__ = ("bits", "code", "is_float", "is_integer", "kind", "limits", "name", "size")

    def __init__(self, name: str, kind: Literal["b", "i", "u", "f"], size: int, code: str) -> None:
        self.name = name
        self.kind = kind
        self.size = size
        self.bits = 8 * size
        self.code = code  # as the `struct` module spells it
        self.is_float = kind == "f"
        self.is_integer = kind in "iu"
        half = 1 << (self.bits - 1)
        self.limits: Interval = {"b": (0, 1), "u": (0, 2 * half - 1)}.get(kind, (-half, half - 1))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    @property
    def numpy(self) -> np.dtype[Any]:
        """The type as traced code sees it."""
        return np.dtype(self.name)

    @property
    def host(self) -> np.dtype[Any]:
        """The type of a NumPy array of these elements."""
        return np.dtype(self.name)

    @property
    def arithmetic(self) -> "DType":
        """The type in which a value stored as this one is computed."""
        if self.size >= 4 or self is BOOL:
            return self
        return F32 if self.is_float else I32

    @property
    def unsigned(self) -> "DType":
        return _BY_KIND_AND_SIZE["u", self.size]

    def holds(self, interval: Interval) -> bool:
        return self.limits[0] <= interval[0] and interval[1] <= self.limits[1]

    def wrap(self, value: int) -> int:
        """`value` modulo this integer type's range."""
        return (value - self.limits[0]) % (1 << self.bits) + self.limits[0]


class _BFloat16(DType):
    __slots__ = ()
    _described = cast("np.dtype[Any]", bfloat16.Description())

    @property
    def numpy(self) -> np.dtype[Any]:
        return self._described

    @property
    def host(self) -> np.dtype[Any]:
        return bfloat16.host_type()


BOOL = DType("bool", "b", 1, "?")
I8 = DType("int8", "i", 1, "b")
I16 = DType("int16", "i", 2, "h")
I32 = DType("int32", "i", 4, "i")
I64 = DType("int64", "i", 8, "q")
U8 = DType("uint8", "u", 1, "B")
U16 = DType("uint16", "u", 2, "H")
U32 = DType("uint32", "u", 4, "I")
U64 = DType("uint64", "u", 8, "Q")
F16 = DType("float16", "f", 2, "e")
BF16 = _BFloat16(bfloat16.NAME, "f", 2, "H")
F32 = DType("float32", "f", 4, "f")
F64 = DType("float64", "f", 8, "d")

ALL = (BOOL, U8, I8, U16, I16, I32, U32, I64, U64, F16, F32, F64)
"""The types that NumPy has of its own."""
_BY_KIND_AND_SIZE: dict[tuple[str, int], DType] = {(each.kind, each.size): each for each in ALL}


def as_dtype(given: Any) -> DType:
    """The type meant by a NumPy, PyTorch, CuPy or JAX type, or by its name."""
    if isinstance(given, DType):
        return given
    if type(given).__module__.startswith(("torch", "mlx")):
        given = str(given).rpartition(".")[2]
    try:
        described = np.dtype(given)
        return _BY_KIND_AND_SIZE[described.kind, described.itemsize]
    except (KeyError, TypeError, ValueError):
        if bfloat16.is_meant_by(given):
            return BF16
        raise ArgumentTypeError(
            f"{given} is not a supported type; use bool, an integer type, "
            "float16, bfloat16, float32 or float64"
        ) from None


def promoted(*types: DType) -> DType:
    """NumPy's result type. bfloat16 promotes as float16 does, and with that to float32."""
    half = F32 if F16 in types else F16
    common = as_dtype(np.result_type(*((half if each is BF16 else each).numpy for each in types)))
    return BF16 if common is F16 and BF16 in types else common


def narrowest(interval: Interval) -> DType:
    """The smallest integer type that holds `interval`."""
    return next(each for each in ALL if each.is_integer and each.holds(interval))
