"""Calls on Dask arrays of a function that has a chunked form of its own."""

from collections.abc import Callable, Mapping
from typing import Any

from tilewise.call.arguments import Keywords
from tilewise.call.chunked.dask import sort_arguments
from tilewise.call.function import Function
from tilewise.call.layouts import implied_layout, spelled_out
from tilewise.errors import ArgumentError


def call_own_form(
    form: Callable[..., Any],
    function: Function,
    arguments: Mapping[str, Any],
    keywords: Keywords,
    options: Mapping[str, Any],
) -> Any:
    """Gives `form` every image as a Dask array without empty chunks, and the layout in full."""
    if keywords.out is not None:
        raise ArgumentError("out= cannot be used with Dask arrays, whose result is lazy")
    role = function.definition.role
    images, *_ = sort_arguments(function, {n: v for n, v in arguments.items() if role(n) == "any"})
    shapes, layout = [each.shape for each in images.values()], keywords.layout
    if layout is None:
        layout, doubt = implied_layout(shapes)
        if doubt:
            raise doubt
    stated = {name: options[name] for name in Keywords._fields if options.get(name) is not None}
    stated |= {"layout": spelled_out(layout, shapes)}
    stated |= {"device": str(keywords.device)} if keywords.device else {}  # which workers can find
    return form(function, **{**arguments, **images}, **stated)
