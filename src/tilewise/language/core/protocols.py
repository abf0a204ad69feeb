"""The operators and NumPy protocols by which a symbolic value passes for an array.

Each operator is the ufunc that it stands for. Each method is the NumPy function of its name, which
NumPy hands back through `__array_function__` to be traced.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.language.core import hooks

ADVICE_FOR_IMAGES = {
    "at": "read img.at(y, x) in a @tw.stencil, or slice the image",
    "sample": "read img.sample(y, x) in a @tw.stencil, or use tw.resize, tw.warp or tw.remap",
    "permute": "write np.transpose(img, axes)",
    "unsqueeze": "write np.expand_dims(img, axis)",
}
"""For the methods of a stencil's images, and of PyTorch's tensors."""


def _forward(ufunc: str) -> Callable[..., Any]:
    return lambda self, *others: self._apply(ufunc, self, *others)


def _reflected(ufunc: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._apply(ufunc, other, self)


def _equality(ufunc: str) -> Callable[..., Any]:
    """Builds `==` or `!=`, under which a number is simply unequal to None or a string."""
    return lambda a, b: NotImplemented if isinstance(b, str | None) else a._apply(ufunc, a, b)


def _augmented(combine: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._in_place(combine(self, other))


class Operators:
    """Python's operators except `*`, `**` and `@`, whose meaning depends on their operands."""

    def _apply(self, ufunc: str, *operands: Any) -> Any:
        raise NotImplementedError

    def _in_place(self, result: Any) -> Any:
        """What an augmented assignment leaves in its variable."""
        return result

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _forward("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _forward("remainder"), _reflected("remainder")
    __and__, __rand__ = _forward("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _forward("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _forward("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _forward("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _forward("right_shift"), _reflected("right_shift")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    __neg__, __pos__ = _forward("negative"), _forward("positive")
    __abs__, __invert__ = _forward("absolute"), _forward("invert")
    bit_count = _forward("bitwise_count")

    __iadd__, __isub__, __imul__ = map(_augmented, (operator.add, operator.sub, operator.mul))
    __itruediv__, __ifloordiv__ = map(_augmented, (operator.truediv, operator.floordiv))
    __imod__, __ipow__, __imatmul__ = map(_augmented, (operator.mod, operator.pow, operator.matmul))
    __iand__, __ior__, __ixor__ = map(_augmented, (operator.and_, operator.or_, operator.xor))
    __ilshift__, __irshift__ = map(_augmented, (operator.lshift, operator.rshift))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return self.__rfloordiv__(other), self.__rmod__(other)


_METHODS_OF_IMAGES = (
    "argmax argmin argsort copy cumprod cumsum dot prod repeat squeeze swapaxes take".split()
)


class _Missing(LanguageError, AttributeError):
    """A refusal that `hasattr` takes for a missing attribute."""


def refusal(name: str, kind: type[LanguageError] = LanguageError) -> LanguageError:
    return kind(
        f"{name} cannot be compiled for a whole image; apply it before or after the call, or "
        "write it with arithmetic, slices, reductions and stencils"
    )


def _transpose(image: Any, *axes: Any) -> Any:
    return np.transpose(image, axes[0] if len(axes) == 1 else axes or None)


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **options: function(self, *args, **options)


class ArrayMethods:
    sum, mean, var, std = map(_method, (np.sum, np.mean, np.var, np.std))
    min, max, any, all = map(_method, (np.min, np.max, np.any, np.all))
    clip, round = map(_method, (np.clip, np.round))

    @property
    def is_whole(self) -> bool:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        """Refuses `__array__` too, or NumPy would take a whole image for one object."""
        if name in ADVICE_FOR_IMAGES and self.is_whole:
            raise AttributeError(f"a whole image has no .{name}; {ADVICE_FOR_IMAGES[name]}")
        is_of_arrays = name == "__array__" or (hasattr(np.ndarray, name) and name[0] != "_")
        if not (is_of_arrays and self.is_whole):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name in _METHODS_OF_IMAGES:
            return functools.partial(getattr(np, name), self)
        if name in ("T", "mT"):
            return (np.transpose if name == "T" else np.matrix_transpose)(self)
        if name == "transpose":
            return functools.partial(_transpose, self)
        raise refusal("this function") if name == "__array__" else refusal(f".{name}", _Missing)

    def __matmul__(self, other: Any) -> Any:
        return self.__array_ufunc__(np.matmul, "__call__", self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return self.__array_ufunc__(np.matmul, "__call__", other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__":
            raise LanguageError(f"np.{ufunc.__name__}.{method} cannot be compiled; use a loop")
        return hooks.call_ufunc(ufunc.__name__, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return hooks.call_numpy(function, args, options)

    @property
    def layout(self) -> str:
        """The axes of a whole image, such as `"HWC"`."""
        return hooks.layout_of(self)

    @property
    def ndim(self) -> int:
        return len(self.layout if self.is_whole else self.shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @property
    def size(self) -> Any:
        if self.is_whole:
            raise LanguageError("a whole image has no size; img.shape is its spatial size")
        return math.prod(self.shape)
