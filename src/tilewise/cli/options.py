"""The arguments and options that the commands on files share."""

from typing import Annotated, Literal

import typer

Source = Annotated[
    str, typer.Argument(metavar="IN", help="An image, a video, or a folder of them.")
]
Target = Annotated[
    str,
    typer.Argument(
        metavar="OUT", help="A file, whose extension sets its format, or a folder. It may be IN."
    ),
]
Device = Annotated[
    str,
    typer.Option(
        help="One of `tilewise devices`, or auto: the quickest for the job, with start-up counted."
    ),
]
Mode = Annotated[
    Literal["reflect", "mirror", "nearest", "wrap", "constant"] | None,
    typer.Option(help="What lies past the edge.  [default: reflect]", show_default=False),
]
Layout = Annotated[
    str | None, typer.Option(help="The axes of a .npy array, such as NHW, CHW or DHW.")
]
Quality = Annotated[
    int | None,
    typer.Option(
        min=1, max=100, help="Of JPEG (95 by default), WebP (lossless) and video (65) output."
    ),
]
MaxPixels = Annotated[
    int, typer.Option(min=1, help="Refuse larger files, before they are decoded.")
]
