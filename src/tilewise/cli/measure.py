"""`tilewise explain` and `tilewise tune`."""

from typing import Annotated, Any

import typer

import tilewise as tw
from tilewise.cli import options
from tilewise.cli.functions import (
    Arrays,
    Reference,
    Settings,
    load_function,
    parse_arrays,
    parse_keywords,
)
from tilewise.media.devices import best_device

Device = Annotated[
    str | None, typer.Option(help="One of `tilewise devices`.  [default: a GPU if there is one]")
]


def _call(
    reference: str,
    arrays: list[str] | None,
    settings: list[str] | None,
    device: str | None,
    **stated: Any,
) -> tuple[list[Any], dict[str, Any]]:
    given = [load_function(reference), *parse_arrays(arrays)]
    return given, parse_keywords(settings, device=device or best_device(), **stated)


def explain(
    function: Reference,
    arrays: Arrays = None,
    settings: Settings = None,
    device: Device = None,
    mode: options.Mode = None,
    layout: options.Layout = None,
) -> None:
    """Show how a function runs, how long it takes, and what limits it."""
    args, named = _call(function, arrays, settings, device, mode=mode, layout=layout)
    print(tw.explain(*args, **named))


def tune(
    function: Reference,
    arrays: Arrays = None,
    settings: Settings = None,
    device: Device = None,
    mode: options.Mode = None,
    layout: options.Layout = None,
    seconds: Annotated[float, typer.Option(help="How long to search.")] = 10,
) -> None:
    """Find a function's quickest schedule. It is printed, and kept for later calls."""
    args, named = _call(function, arrays, settings, device, mode=mode, layout=layout)
    print(tw.tune(*args, **{"seconds": seconds, **named}))
