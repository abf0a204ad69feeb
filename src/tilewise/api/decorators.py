"""The decorators, which say what a Python function stands for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from tilewise.call.function import Function
from tilewise.call.kernels import KernelFunction
from tilewise.call.wrappers import MethodBody, Result, SweepFunction, finish_method
from tilewise.errors import ArgumentTypeError

Params = ParamSpec("Params")
Decorated = TypeVar("Decorated")
Decorator = Callable[[Callable[..., Any]], Decorated]


@overload
def stencil(function: Callable[..., Any], /, **defaults: Any) -> Function: ...
@overload
def stencil(**defaults: Any) -> Decorator[Function]: ...
def stencil(
    function: Callable[..., Any] | None = None, /, **defaults: Any
) -> Function | Decorator[Function]:
    """Compiles a function that says what one pixel is. Keywords become the call's defaults.

    >>> import numpy as np, tilewise as tw
    >>> @tw.stencil(mode="nearest")
    ... def slope(signal):
    ...     return signal[1] - signal[-1]
    >>> slope(np.array([9, 4, 1, 0], np.uint8))
    array([-5, -8, -4, -1], dtype=int32)
    """
    decorate = functools.partial(Function, is_stencil=True, defaults=defaults)
    return decorate if function is None else decorate(function)


@overload
def fuse(function: Callable[..., Any], /, **defaults: Any) -> Function: ...
@overload
def fuse(**defaults: Any) -> Decorator[Function]: ...
def fuse(
    function: Callable[..., Any] | None = None, /, **defaults: Any
) -> Function | Decorator[Function]:
    """Compiles a function of whole images into as few kernels as pays.

    A function that no halo can split may give `chunked=`, which is called in its place on Dask
    arrays: with the function itself, then its arguments and the call's keywords by name.

    >>> import numpy as np, tilewise as tw
    >>> @tw.fuse
    ... def edges(img, level):
    ...     return tw.sobel(tw.gaussian(img, 1.0)) > level
    >>> edges(np.repeat([[0.0, 1.0]], 3, axis=1), 2.0)
    array([[False, False,  True,  True, False, False]])
    """
    decorate = functools.partial(Function, is_stencil=False, defaults=defaults)
    return decorate if function is None else decorate(function)


@overload
def sweep(function: Callable[..., Any], /, **defaults: Any) -> Function: ...
@overload
def sweep(**defaults: Any) -> Decorator[Function]: ...
def sweep(
    function: Callable[..., Any] | None = None, /, **defaults: Any
) -> Function | Decorator[Function]:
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


@overload
def kernel(function: Callable[..., Any], /, *, checked: bool = True) -> KernelFunction: ...
@overload
def kernel(*, checked: bool = True) -> Decorator[KernelFunction]: ...
def kernel(
    function: Callable[..., Any] | None = None, /, *, checked: bool = True
) -> KernelFunction | Decorator[KernelFunction]:
    """Compiles a function that says what one thread does. It writes its results in place.

    Outside an array, a store is dropped and a load gives zero. `checked=False` leaves out the
    tests that this takes, and such an access can then corrupt a GPU's memory.

    >>> import numpy as np, tilewise as tw
    >>> @tw.kernel
    ... def reverse_blocks(values):
    ...     shared = tw.threadgroup(4, values.dtype)
    ...     shared[tw.thread_position()] = values[tw.position()]
    ...     tw.barrier()
    ...     values[tw.position()] = shared[3 - tw.thread_position()]
    >>> values = np.arange(8, dtype=np.int32)
    >>> reverse_blocks[2, 4](values)
    >>> values
    array([3, 2, 1, 0, 7, 6, 5, 4], dtype=int32)
    """
    decorate = functools.partial(KernelFunction, checked=checked)
    return decorate if function is None else decorate(function)


@overload
def method(body: Callable[Params, MethodBody[Result]], /) -> Callable[Params, Result]: ...
@overload
def method(
    *, keeps: Sequence[str]
) -> Callable[[Callable[Params, MethodBody[Result]]], Callable[Params, Result]]: ...
def method(body: Any = None, /, *, keeps: Sequence[str] = ()) -> Any:
    """Lets `tw.export`, `tw.explain`, `tw.tune` and `tw.check` take a method as a function.

    The method yields its call once, as a `functools.partial`, and is sent the result. It should
    change its object only after that: the first three tools stop at the `yield`. If its
    object `keeps` the results, to pass them to the next call, name those parameters in order; an
    export then describes them as state.

    >>> import functools, numpy as np, tilewise as tw
    >>> class Blurring:
    ...     img = np.eye(3)
    ...     @tw.method
    ...     def step(self, sigma):
    ...         self.img = yield functools.partial(tw.gaussian, self.img, sigma)
    >>> len(tw.export(Blurring().step, 1.0, target="cuda").launches)
    1
    """
    if isinstance(keeps, str) or not all(isinstance(each, str) for each in keeps):
        raise ArgumentTypeError(f"keeps= takes a tuple of parameters' names, not {keeps!r}")
    if body is None:
        return functools.partial(method, keeps=keeps)

    @functools.wraps(body)
    def run(*args: Any, **options: Any) -> Any:
        steps = body(*args, **options)
        return finish_method(steps, next(steps)())

    vars(run).update(steps=body, keeps=tuple(keeps))
    return run
