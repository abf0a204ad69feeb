"""`tilewise run`."""

from typing import Annotated, Any

import typer

import tilewise as tw
from tilewise.cli.functions import load_function, parse_settings
from tilewise.cli.jobs import run_on
from tilewise.cli.options import Device, Layout, MaxPixels, Mode, Quality, Source, Target
from tilewise.media import alpha
from tilewise.media.effects import Effect
from tilewise.media.picture import MAX_PIXELS


def run(
    function: Annotated[
        str, typer.Argument(metavar="FILE.py:NAME", help="A @tw.stencil or @tw.fuse function.")
    ],
    source: Source,
    target: Target,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="An argument after the image; repeatable."
        ),
    ] = None,
    keep_alpha: Annotated[
        bool,
        typer.Option("--keep-alpha", help="Pass only the colours; leave transparency as it is."),
    ] = False,
    mode: Mode = None,
    layout: Layout = None,
    device: Device = "auto",
    quality: Quality = None,
    max_pixels: MaxPixels = MAX_PIXELS,
) -> None:
    """Apply your own function to an image, a folder or a video.

    For example: tilewise run effects.py:glow photo.jpg glowing.jpg --set level=200
    """
    arguments: dict[str, Any] = {"mode": mode, "layout": layout} | parse_settings(settings)
    device = arguments.pop("device", device)
    loaded = load_function(function)
    if not isinstance(loaded, tw.Function):
        raise tw.ArgumentTypeError(f"{function} needs @tw.stencil or @tw.fuse above it")
    loaded.bind([None], arguments)  # a wrong name is said once, not for each file

    def apply(pixels: Any, **keywords: Any) -> Any:
        return loaded(pixels, **arguments | keywords)

    transparency = alpha.kept if keep_alpha else alpha.filtered
    run_on(Effect(apply, transparency, device, quality, max_pixels), source, target)
