"""Python's operators, as the NumPy ufuncs that they stand for."""

import operator
from collections.abc import Callable
from typing import Any


def _forward(ufunc: str) -> Callable[..., Any]:
    return lambda self, *others: self._apply(ufunc, self, *others)


def _reflected(ufunc: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._apply(ufunc, other, self)


def _equality(ufunc: str) -> Callable[..., Any]:
    """A number is simply unequal to None or a string."""
    return lambda a, b: NotImplemented if isinstance(b, str | None) else a._apply(ufunc, a, b)


def _augmented(combine: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._in_place(combine(self, other))


class Operators:
    """All but `*`, `**` and `@`, whose meaning depends on their operands."""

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
