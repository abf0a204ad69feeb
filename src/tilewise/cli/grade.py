"""`tilewise grade`."""

from functools import partial
from typing import Annotated, Any, Literal

import typer

import tilewise as tw
from tilewise.cli.options import on_files
from tilewise.media import alpha
from tilewise.media.effects import Effect


@tw.fuse
def _grade_any(img: Any, cube: tw.Const, interpolation: tw.Const) -> Any:
    """A grey picture comes out in colour, since a table can tint it."""
    grey = img[..., 0] if "C" in img.layout and len(img) == 1 else img
    colour = grey if "C" in grey.layout else tw.stored_as([grey] * 3, img.dtype)
    return tw.grade(colour, cube, interpolation)


@on_files
def grade(
    lut: Annotated[str, typer.Option(metavar="FILE.cube", help="A 1-D or 3-D colour table.")],
    interpolation: Annotated[
        Literal["tetrahedral", "trilinear"], typer.Option(help="Between a 3-D table's entries.")
    ] = "tetrahedral",
) -> Effect:
    """Change colours through a .cube lookup table.

    For example: tilewise grade clip.mp4 warm.mp4 --lut film.cube
    """
    cube = tw.read_cube(lut)
    return Effect(partial(_grade_any, cube=cube, interpolation=interpolation), alpha.kept)
