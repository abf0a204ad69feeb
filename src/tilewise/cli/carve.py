"""`tilewise carve`."""

from typing import Annotated, Any, Literal

import numpy as np
import typer

import tilewise as tw
from tilewise.cli.options import on_files
from tilewise.files import errors_about
from tilewise.media import alpha
from tilewise.media.effects.filtering import ImageEffect
from tilewise.media.picture import Pixels, full_scale

SizeOption = Annotated[
    int | None, typer.Option(min=1, help="In pixels. By default it stays as it is.")
]


def _mask(name: str | None) -> Pixels | None:
    """Reads a mask: the bright pixels of a picture, or the visible ones if it has transparency."""
    if name is None:
        return None
    pixels = tw.imread(name)
    with errors_about(name):
        if not pixels.size or pixels.ndim not in (2, 3) or pixels.shape[2:] > (4,):
            raise tw.ArgumentError(f"a mask is one picture, not an array of shape {pixels.shape}")
    pixels = np.atleast_3d(pixels)
    has_alpha = pixels.shape[-1] in (2, 4)
    if has_alpha and not alpha.is_opaque(pixels):
        levels = pixels[..., -1]
    else:
        levels = pixels[..., : pixels.shape[-1] - has_alpha].max(axis=-1)
    return np.asarray(levels > levels.max() / 2)


@tw.stencil
def _painted(img: Any, is_seam: Any, level: float) -> Any:
    pixel = list(img[0, 0]) if "C" in img[0, 0].layout else [img[0, 0]]
    pixel = pixel if len(pixel) > 2 else [pixel[0]] * 2 + pixel
    red = [level, 0, 0, *[level] * (len(pixel) - 3)]
    return tw.stored_as(tw.where(is_seam[0, 0], red, pixel), img.dtype)


def _with_seams(img: Any, device: Any = None, layout: Any = None, **options: Any) -> Any:
    """The picture at its original size, red where a pixel would be removed or doubled."""
    _, index = tw.carve(img, return_index=True, device=device, layout=layout, **options)
    pixels, index = np.asarray(img), np.asarray(index)
    letters = layout or "NHWC"[pixels.ndim < 4 :][: pixels.ndim]
    shape = [n for letter, n in zip(letters, pixels.shape, strict=True) if letter != "C"]
    if letters.replace("C", "").lstrip("N") != "HW":
        raise tw.ArgumentError(f"--seams draws on rows and columns, not on the layout {layout}")
    indices = index.reshape(-1, index.shape[-2] * index.shape[-1])
    uses = np.reshape(
        [np.bincount(each, minlength=shape[-2] * shape[-1]) for each in indices], shape
    )
    white = full_scale(pixels.dtype)
    level = float(np.nanmax(pixels, initial=white)) if pixels.dtype.kind == "f" else white
    return _painted(img, uses != 1, level, device=device, layout=layout)


@on_files
def carve(
    width: SizeOption = None,
    height: SizeOption = None,
    energy: Annotated[
        Literal["backward", "forward"],
        typer.Option(help="Backward spares edges; forward avoids making new ones."),
    ] = "backward",
    keep: Annotated[
        str | None, typer.Option(metavar="MASK", help="A picture, white where seams must not go.")
    ] = None,
    drop: Annotated[
        str | None, typer.Option(metavar="MASK", help="A picture, white over what to remove.")
    ] = None,
    seams: Annotated[
        bool, typer.Option("--seams", help="Draw the seams in red, instead of resizing.")
    ] = False,
) -> ImageEffect:
    """Resize by removing or doubling the seams that matter least.

    For example: tilewise carve beach.jpg narrow.jpg --width 800
    """
    if width is None and height is None and drop is None:
        raise typer.BadParameter("give --width, --height or --drop")
    masks = {"keep": _mask(keep), "drop": _mask(drop)}

    def apply(img: Any, **options: Any) -> Any:
        for name, mask in masks.items():
            if (
                mask is not None
                and "layout" not in options
                and img.ndim in (2, 3)
                and mask.shape != img.shape[:2]
            ):
                raise tw.ArgumentError(
                    f"it is {img.shape[1]}x{img.shape[0]}, but the mask for --{name} is "
                    f"{mask.shape[1]}x{mask.shape[0]}"
                )
        carving = _with_seams if seams else tw.carve
        return carving(img, width=width, height=height, energy=energy, **masks, **options)

    def masked_apply(img: Pixels, holes: Pixels, **options: Any) -> tuple[Pixels, Pixels]:
        """Carves the picture, and moves each hole with its pixel."""
        if seams:
            return np.asarray(apply(img, **options)), holes
        result, index = map(np.asarray, apply(img, return_index=True, **options))
        if index.ndim > 2:
            raise tw.ArgumentError("only one picture at a time can be carved around nodata")
        return result, holes.reshape(-1, *holes.shape[2:])[index]

    return ImageEffect(apply, masked_apply=masked_apply)
