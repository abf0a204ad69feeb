"""`tilewise resize`."""

import math
import re
from typing import Annotated, Literal

import typer

from tilewise.cli.options import on_files
from tilewise.media.effects.filtering import ImageEffect
from tilewise.media.effects.resizing import Resizing

SideOption = Annotated[
    int | None, typer.Option(min=1, help="In pixels. Given alone, it keeps the aspect.")
]


def _sides(size: str) -> tuple[int | None, int | None]:
    found = re.fullmatch(r"([1-9]\d{0,17})?[xX]([1-9]\d{0,17})?", size)
    if not found or not any(found.groups()):
        raise typer.BadParameter("it takes pixels, as in 1280x720 or x720.", param_hint="--size")
    width, height = (int(each) if each else None for each in found.groups())
    return width, height


@on_files
def resize(
    size: Annotated[
        str | None,
        typer.Option(metavar="WIDTHxHEIGHT", help="Leave one out, as in x720, to keep the aspect."),
    ] = None,
    width: SideOption = None,
    height: SideOption = None,
    scale: Annotated[float | None, typer.Option(help="A factor for both sides.")] = None,
    method: Annotated[
        Literal["nearest", "linear", "cubic", "lanczos", "area", "overlap"] | None,
        typer.Option(help="[default: cubic; nearest for a palette's indices]", show_default=False),
    ] = None,
    no_antialias: Annotated[
        bool, typer.Option("--no-antialias", help="Shrink without smoothing first.")
    ] = False,
) -> ImageEffect:
    """Scale to another size.

    For example: tilewise resize photo.jpg small.jpg --width 800
    """
    if sum(each is not None for each in (size, width or height, scale)) != 1:
        raise typer.BadParameter("give one of --size, --scale, and --width or --height")
    if scale is not None and not 0 < scale < math.inf:
        raise typer.BadParameter("it must be above 0 and finite.", param_hint="--scale")
    sides = (width, height) if size is None else _sides(size)
    resizing = Resizing(*sides, scale, method, not no_antialias)
    return ImageEffect(resizing, masked_apply=resizing.around_holes, is_linear=True)
