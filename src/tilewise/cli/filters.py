"""The commands that apply one of the library's filters."""

import math
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import typer

import tilewise as tw
from tilewise.cli.options import on_files
from tilewise.media import alpha
from tilewise.media.effects import equalizing, nodata
from tilewise.media.effects.filtering import ImageEffect


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value


def _number(meaning: str) -> Any:
    return typer.Option(min=0, callback=_finite, help=meaning)


@on_files
def blur(
    sigma: Annotated[float, _number("The Gaussian's standard deviation, in pixels.")] = 2.0,
) -> ImageEffect:
    """Blur with a Gaussian.

    For example: tilewise blur photo.jpg soft.jpg --sigma 3
    """
    masked_apply = partial(nodata.unsharp, sigma=sigma, amount=-1)
    return ImageEffect(partial(tw.gaussian, sigma=sigma), masked_apply=masked_apply, is_linear=True)


@on_files
def sharpen(
    sigma: Annotated[float, _number("The size of the detail to bring out, in pixels.")] = 1.5,
    amount: Annotated[float, _number("How much of that detail to add.")] = 1.0,
) -> ImageEffect:
    """Sharpen with an unsharp mask.

    For example: tilewise sharpen scans/ sharp/ --amount 0.7
    """
    masked_apply = partial(nodata.unsharp, sigma=sigma, amount=amount)
    return ImageEffect(
        partial(tw.unsharp, sigma=sigma, amount=amount), masked_apply=masked_apply, is_linear=True
    )


@on_files
def denoise(
    radius: Annotated[int, typer.Option(min=0, help="Of the window, in pixels.")] = 1,
    bilateral: Annotated[
        float | None,
        typer.Option(
            metavar="LEVELS",
            help="Instead of the median, average the neighbours that differ by about this much "
            "or less. It suits grain; the median suits specks.",
        ),
    ] = None,
) -> ImageEffect:
    """Remove noise with a median or a bilateral filter.

    For example: tilewise denoise night.jpg calm.jpg --radius 4 --bilateral 40
    """
    if bilateral is None:
        size = 2 * radius + 1
        return ImageEffect(
            partial(tw.median, size=size), masked_apply=partial(nodata.median, size=size)
        )
    if not 0 < bilateral < math.inf:
        raise typer.BadParameter("it must be above 0 and finite.", param_hint="--bilateral")
    arguments: dict[str, Any] = {
        "radius": radius,
        "sigma_color": bilateral,
        "sigma_space": max(radius, 1) / 1.5,
    }
    return ImageEffect(
        partial(tw.bilateral, **arguments), masked_apply=partial(nodata.bilateral, **arguments)
    )


@tw.fuse
def _edges(img: Any, sigma: tw.Const, gain: Any) -> Any:
    # Each smoothing axis of the Sobel filter has a gain of 4.
    smoothing_axes = sum(letter in "DHW" for letter in img.layout) - 1
    steps = tw.sobel(tw.gaussian(img * 1.0, sigma)) * (gain / 4**smoothing_axes)
    return steps > 0.5 if img.dtype.kind == "b" else tw.stored_as(steps, img.dtype)


@on_files
def edges(
    sigma: Annotated[float, _number("Blur by this much first, to pass over noise.")] = 0.0,
    gain: Annotated[float, _number("At 1, a step from black to white comes out white.")] = 1.0,
) -> ImageEffect:
    """Find edges: the magnitude of each channel's Sobel gradient.

    For example: tilewise edges clip.mp4 outline.mp4 --sigma 1 --gain 4
    """
    return ImageEffect(partial(_edges, sigma=sigma, gain=gain), alpha.kept_over_black)


@tw.fuse
def _grade_any(img: Any, cube: tw.Const, interpolation: tw.Const) -> Any:
    """Grades any picture. Grey comes out in colour, since a table can tint it."""
    channels: Any = "C"  # NumPy's own annotations allow no letter
    colour = img.repeat(3, channels) if np.size(img, channels) == 1 else img
    return tw.grade(colour, cube, interpolation)


@on_files
def grade(
    lut: Annotated[str, typer.Option(metavar="FILE.cube", help="A 1-D or 3-D colour table.")],
    interpolation: Annotated[
        Literal["tetrahedral", "trilinear"], typer.Option(help="Between a 3-D table's entries.")
    ] = "tetrahedral",
) -> ImageEffect:
    """Change colours through a .cube lookup table.

    For example: tilewise grade clip.mp4 warm.mp4 --lut film.cube
    """
    cube = tw.read_cube(lut)
    apply = partial(_grade_any, cube=cube, interpolation=interpolation)
    return ImageEffect(apply, alpha.kept, is_tonal=True)


@on_files
def equalize(
    local: Annotated[
        bool, typer.Option("--local", help="Give each tile a curve of its own (CLAHE).")
    ] = False,
    clip_limit: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="Limits the gain in contrast, unless it is 0. Implies --local.  [default: 2]",
        ),
    ] = None,
    grid: Annotated[
        int | None,
        typer.Option(min=1, max=256, help="Tiles along each axis. Implies --local.  [default: 8]"),
    ] = None,
) -> ImageEffect:
    """Raise contrast by spreading brightness evenly. Colours keep their hues.

    For example: tilewise equalize fog.jpg clear.jpg --local --clip-limit 3
    """
    if clip_limit is not None and not math.isfinite(clip_limit):
        raise typer.BadParameter("it must be finite.", param_hint="--clip-limit")
    is_local = local or clip_limit is not None or grid is not None
    tiles = (2.0 if clip_limit is None else clip_limit, grid or 8) if is_local else None
    return ImageEffect(
        partial(equalizing.equalized, tiles=tiles),
        equalizing.without_unseen,
        partial(equalizing.around_holes, tiles=tiles),
        is_tonal=True,
    )
