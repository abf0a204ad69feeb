"""What makes a symbolic value pass for a NumPy array.

Each method is the NumPy function of its name, which NumPy hands back to be traced. The modules
that do that build on the values, and so are imported late.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.errors import LanguageError

_METHODS_OF_IMAGES = (
    "argmax argmin argsort copy cumprod cumsum dot prod repeat squeeze take".split()
)


class _Missing(LanguageError, AttributeError):
    """For `hasattr`, too."""


def refusal(name: str, kind: type[LanguageError] = LanguageError) -> LanguageError:
    return kind(
        f"{name} cannot be compiled for a whole image; apply it before or after the call, or "
        "write it with arithmetic, reductions, tw.transpose and stencils"
    )


@functools.cache
def whole_images() -> Any:
    """The module that indexes whole images."""
    from tilewise.language import whole_images as module

    return module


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
        """With `__array__`, NumPy is stopped from taking a whole image for one object."""
        is_of_arrays = name == "__array__" or (hasattr(np.ndarray, name) and name[0] != "_")
        if not (is_of_arrays and self.is_whole):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name in _METHODS_OF_IMAGES:
            return functools.partial(getattr(np, name), self)
        raise refusal("this function") if name == "__array__" else refusal(f".{name}", _Missing)

    def __matmul__(self, other: Any) -> Any:
        return self.__array_ufunc__(np.matmul, "__call__", self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return self.__array_ufunc__(np.matmul, "__call__", other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        from tilewise.language.numpy.ufunc_calls import call_ufunc

        if method != "__call__":
            raise LanguageError(f"np.{ufunc.__name__}.{method} cannot be compiled; use a loop")
        return call_ufunc(ufunc.__name__, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        from tilewise.language.numpy.builtins import call_numpy

        return call_numpy(function, args, options)

    @property
    def layout(self) -> str:
        """The axes of a whole image, such as `"HWC"`."""
        from tilewise.language.extents import layout_of

        return layout_of(self)

    @property
    def ndim(self) -> int:
        return len(self.layout if self.is_whole else self.shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Of a pixel's channels, or the spatial size of a whole image."""
        from tilewise.language.extents import extents_like, like_of
        from tilewise.language.numpy.small_arrays import as_objects

        return extents_like(like_of(self)) if self.is_whole else as_objects(self).shape

    @property
    def size(self) -> Any:
        if self.is_whole:
            raise LanguageError("a whole image has no size; img.shape is its spatial size")
        return math.prod(self.shape)
