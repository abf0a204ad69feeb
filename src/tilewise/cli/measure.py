"""`tilewise explain` and `tilewise tune`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import tilewise as tw
from tilewise.cli import options
from tilewise.cli.functions import load_function, parse_settings
from tilewise.media.devices import best_device

Reference = Annotated[
    str, typer.Argument(metavar="FILE.py:NAME", help="Or a library function, such as gaussian.")
]
Arrays = Annotated[
    list[str] | None,
    typer.Option(
        "--array",
        metavar="FILE|SHAPE:TYPE",
        help="Each array argument in turn: an image file, or noise such as 1080x1920x3:uint8.  "
        "[default: 2160x3840:float32]",
    ),
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Another argument.")
]
Device = Annotated[
    str | None, typer.Option(help="One of `tilewise devices`.  [default: a GPU if there is one]")
]


def _array(described: str) -> Any:
    if Path(described).suffix:
        return tw.imread(described)
    shape, _, name = described.partition(":")
    try:
        dtype, extents = np.dtype(name or "float32"), tuple(map(int, shape.split("x")))
        noise = np.random.default_rng(0).integers(0, 256, extents, np.uint8)
    except (TypeError, ValueError, MemoryError):
        raise tw.ArgumentError(
            f"--array takes a file, or a shape and type like 1080x1920x3:uint8, not {described!r}"
        ) from None
    return (noise / np.float32(255) if dtype.kind == "f" else noise).astype(dtype)


def _call(
    reference: str,
    arrays: list[str] | None,
    settings: list[str] | None,
    device: str | None,
    **stated: Any,
) -> tuple[list[Any], dict[str, Any]]:
    function, device = load_function(reference), device or str(best_device())
    named = {name: value for name, value in stated.items() if value} | parse_settings(settings)
    return [function, *map(_array, arrays or ["2160x3840"])], {"device": device, **named}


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
    """Find a function's quickest schedule, keep it for later calls, and print it."""
    args, named = _call(function, arrays, settings, device, mode=mode, layout=layout)
    print(tw.tune(*args, **{"seconds": seconds, **named}))
