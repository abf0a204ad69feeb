"""`@tw.sweep` and `tw.backtrack`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, overload

from tilewise.api.function import Decorator, Function, fuse
from tilewise.api.specialize import Specializer
from tilewise.language import sweeps
from tilewise.language.definition import Const


class SweepFunction(Function):
    def __init__(self, function: Callable[..., Any], defaults: Mapping[str, Any]) -> None:
        own = {name: value for name, value in defaults.items() if name in sweeps.OPTIONS}
        super().__init__(function, False, {n: v for n, v in defaults.items() if n not in own})
        self._stated = dict(defaults)
        self.definition = sweeps.SweepDefinition(function, own)
        self._specializer = Specializer(self.definition)
        self.__signature__ = self.definition.signature

    def __repr__(self) -> str:
        return f"<tilewise sweep {self.definition.name}>"

    def made_from(self) -> tuple[Any, ...]:
        return self.__wrapped__, self._stated


@overload
def sweep(function: Callable[..., Any], /, **defaults: Any) -> Function: ...
@overload
def sweep(**defaults: Any) -> Decorator: ...
def sweep(function: Callable[..., Any] | None = None, /, **defaults: Any) -> Function | Decorator:
    """Compiles a row-by-row recurrence: a stencil whose first parameter is its own row before.

    A call gives the other arguments, and may give `first=0.0` (the row before the first),
    `outside=math.inf` (what lies past a row's ends), `axis=` and `reverse=False`. The next row
    sees the first output; if `first` is a tuple, it sees a tuple of that many.

    >>> import numpy as np, tilewise as tw
    >>> @tw.sweep
    ... def cost(above, energy):
    ...     return energy[0, 0] + tw.minimum(tw.minimum(above[-1], above[0]), above[1])
    >>> cost(np.array([[1, 5, 9], [7, 7, 7]], np.uint8))
    array([[ 1.,  5.,  9.],
           [ 8.,  8., 12.]], dtype=float32)
    """
    decorate = functools.partial(SweepFunction, defaults=defaults)
    return decorate if function is None else decorate(function)


@fuse
def backtrack(step: Any, *costs: Any, axis: Const = None, reverse: Const = False) -> Any:
    """The path that a sweep chose: its column in each row, as an image one pixel wide.

    `step` says from how far to the side each pixel was reached. The path ends at the leftmost
    minimum of the last row of the first of `costs`; any others break ties. Give the sweep's `axis`
    and `reverse`.

    >>> import numpy as np, tilewise as tw
    >>> tw.backtrack(np.array([[0, 0, 0], [0, 0, -1]]), np.array([[0, 0, 0], [8, 8, 3]]))
    array([[1],
           [2]], dtype=int32)
    """
    return sweeps.backtrack(step, costs, axis, reverse)
