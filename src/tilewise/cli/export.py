"""`tilewise export`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer

import tilewise as tw
from tilewise.cli import options
from tilewise.cli.functions import load_function, parse_settings
from tilewise.media.atomic import replacing
from tilewise.media.failures import naming

_TARGETS = {".metal": "metal", ".cu": "cuda", ".wgsl": "wgsl"}


def _example(described: str) -> Any:
    """An array that takes no memory, from words such as `1080x1920x3:uint8`."""
    shape, _, dtype = described.partition(":")
    try:
        return np.broadcast_to(np.zeros((), dtype or "float32"), tuple(map(int, shape.split("x"))))
    except (TypeError, ValueError):
        raise tw.ArgumentError(
            f"--array takes a shape and a type, such as 1080x1920x3:uint8, not {described!r}"
        ) from None


def _counts(described: str) -> Any:
    try:
        counts = tuple(map(int, described.split("x")))
    except ValueError:
        raise tw.ArgumentError(f"expected counts such as 256 or 16x16, not {described!r}") from None
    return counts if counts[1:] else counts[0]


def export(
    function: Annotated[
        str, typer.Argument(metavar="FILE.py:NAME", help="Or a library function, such as gaussian.")
    ],
    out: Annotated[
        str | None, typer.Argument(metavar="[OUT]", help="A file; by default it is printed.")
    ] = None,
    target: Annotated[
        Literal["metal", "cuda", "wgsl"] | None,
        typer.Option(help="By default, what OUT's extension says, or metal."),
    ] = None,
    array: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SHAPE:TYPE",
            help="An example of each array argument in turn, such as 1080x1920x3:uint8.  "
            "[default: 1080x1920:float32]",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Another argument.")
    ] = None,
    textures: Annotated[bool, typer.Option(help="Take textures in place of buffers.")] = False,
    stage: Literal["compute", "fragment"] = "compute",
    schedule: Annotated[
        Literal["direct", "staged"] | None, typer.Option(help="staged shows the tile and its halo.")
    ] = None,
    mode: options.Mode = None,
    layout: options.Layout = None,
    threads: Annotated[
        str, typer.Option(help="For an explicit kernel: a threadgroup's shape, such as 16x16.")
    ] = "16x16",
) -> None:
    """Write a function or kernel as Metal, CUDA or WGSL source."""
    loaded = load_function(function)
    given = {"schedule": schedule, "mode": mode, "layout": layout}
    named = {name: value for name, value in given.items() if value} | parse_settings(settings)
    if not isinstance(loaded, tw.Function) and hasattr(loaded, "__getitem__"):
        shape = _counts(threads)
        loaded = loaded[(1,) * len(shape) if isinstance(shape, tuple) else 1, shape]
    if clash := named.keys() & {"target", "textures", "stage"}:
        raise tw.ArgumentError(f"{min(clash)} is an option of the export: write --{min(clash)}")
    exported = tw.export(
        loaded,
        *map(_example, array or ["1080x1920"]),
        target=target or _TARGETS.get(Path(out or "").suffix.lower(), "metal"),
        textures=textures,
        stage=stage,
        **named,
    )
    if out is None:
        print(exported, end="")
        return
    with naming(out), replacing(Path(out)) as file:
        file.write(str(exported).encode())
