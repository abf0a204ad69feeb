"""Refusing to run where another library is differentiating or tracing.

Such a library does not see a kernel's work, so it would give a wrong gradient or replay garbage.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from tilewise.errors import ArgumentError, ArgumentTypeError

_NO_DERIVATIVE = "tilewise does not differentiate"


def check_tensor(tensor: Any) -> None:
    """Raises if PyTorch is following what is done with `tensor`."""
    torch = sys.modules["torch"]
    if torch._C._are_functorch_transforms_active():
        _refuse_inside("a torch.func transform")
    if torch._C._is_tracing():
        _refuse_inside("torch.jit.trace")
    if torch.utils._python_dispatch.is_in_torch_dispatch_mode():
        if importlib.import_module("torch.fx.experimental.proxy_tensor").get_proxy_mode():
            _refuse_inside("make_fx or torch.export")
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            _refuse_inside("FakeTensorMode, whose tensors have no storage")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            f"this tensor requires grad, and {_NO_DERIVATIVE}; "
            "pass tensor.detach(), or call under torch.no_grad()"
        )
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise ArgumentError(
            f"this tensor has a forward-mode tangent, and {_NO_DERIVATIVE}; pass tensor.detach()"
        )


def _refuse_inside(tracer: str) -> NoReturn:
    raise ArgumentTypeError(
        f"tilewise cannot run inside {tracer}; call it outside, or wrap the call in a "
        "torch.autograd.Function or a torch.library.custom_op"
    )


def check_mlx(array: Any) -> None:
    """Raises if MLX is following what is done with `array`."""
    mx = sys.modules["mlx.core"]
    try:  # MLX has no flag for this, but it will not evaluate such an array in the background
        mx.async_eval(mx.stop_gradient(array))
    except ValueError:
        refuse_mlx()


def refuse_mlx(*_: object) -> NoReturn:
    raise ArgumentTypeError(
        "tilewise cannot take an array that mx.grad, jvp, vmap or compile is tracing; "
        "call it outside them"
    ) from None


def tied_to(result: Any, sources: Sequence[Any]) -> Any:
    """Makes an MLX result refuse a gradient to `sources`, which would otherwise be zero."""
    return _tie()(result, *sources)


@functools.cache
def _tie() -> Any:
    tie = sys.modules["mlx.core"].custom_function(lambda result, *sources: result)
    for rule in (tie.vjp, tie.jvp, tie.vmap):
        rule(refuse_mlx)
    return tie
