"""The arguments and options that the commands on files share."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

from tilewise.cli.jobs import run_on
from tilewise.media.effects.filtering import ImageEffect
from tilewise.media.output import Encoding
from tilewise.media.picture import MAX_PIXELS

SourcesArgument = Annotated[
    list[str], typer.Argument(metavar="IN...", help="Images, videos, or folders of them.")
]
TargetArgument = Annotated[
    str,
    typer.Argument(
        metavar="OUT",
        help="A file, whose extension sets its format, or a folder, as several inputs need.",
    ),
]
DeviceOption = Annotated[
    str,
    typer.Option(
        help="One of `tilewise devices`, or auto: the quickest for the job, with start-up counted."
    ),
]
ModeOption = Annotated[
    Literal["reflect", "mirror", "nearest", "wrap", "constant"] | None,
    typer.Option(help="What lies past the edge.  [default: reflect]", show_default=False),
]
LayoutOption = Annotated[
    str | None,
    typer.Option(help="The axes of an array, such as NHW or CHW. DHW filters a stack in 3-D."),
]
QualityOption = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=100,
        help="Of lossy output.  [default: JPEG 95, AVIF 90, HEIC 80, video 65; others lossless]",
    ),
]
DepthOption = Annotated[
    Literal["8", "10", "12", "16", "32"] | None,
    typer.Option(help="Bits in OUT's samples; 32 is floating point.  [default: as in IN]"),
]
RangeOption = Annotated[
    tuple[float, float] | None,
    typer.Option(
        "--range", metavar="LOW HIGH", help="The result's values to store as black and white."
    ),
]
IndicesOption = Annotated[
    bool, typer.Option("--indices", help="Filter a palette picture's indices, not its colours.")
]
CodecOption = Annotated[
    str | None, typer.Option(help="For video, such as h264, hevc or ffv1.  [default: as in IN]")
]
NoAudioOption = Annotated[bool, typer.Option("--no-audio", help="Leave out a video's sound.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]
MaxPixelsOption = Annotated[
    int, typer.Option(min=1, help="Refuse larger files, before they are decoded.")
]


def on_files(make_effect: Callable[..., ImageEffect]) -> Callable[..., None]:
    """Makes a command from a function that takes the effect's options and returns the effect."""

    def command(
        sources: SourcesArgument,
        target: TargetArgument,
        mode: ModeOption = None,
        layout: LayoutOption = None,
        device: DeviceOption = "auto",
        quality: QualityOption = None,
        depth: DepthOption = None,
        span: RangeOption = None,
        indices: IndicesOption = False,
        codec: CodecOption = None,
        no_audio: NoAudioOption = False,
        overwrite: OverwriteOption = False,
        max_pixels: MaxPixelsOption = MAX_PIXELS,
        **effect_options: Any,
    ) -> None:
        if span and not 0 < abs(span[1] - span[0]) < math.inf:
            raise typer.BadParameter("it takes two different numbers.", param_hint="--range")
        effect = make_effect(**effect_options)
        encoding = Encoding(quality, int(depth) if depth else None, codec, not no_audio)
        effect = dataclasses.replace(
            effect,
            mode=mode,
            layout=layout or effect.layout,
            span=span,
            keeps_indices=indices,
            device=device,
            encoding=encoding,
            max_pixels=max_pixels,
        )
        run_on(effect.resizing_with(max_pixels=max_pixels), sources, target, overwrite)

    *shared, _ = inspect.signature(command).parameters.values()
    parameters = [*inspect.signature(make_effect).parameters.values(), *shared]
    parameters.sort(key=lambda each: each.default is not each.empty)
    functools.update_wrapper(command, make_effect, ("__name__", "__doc__"))
    vars(command)["__signature__"] = inspect.Signature(parameters)  # typer reads this
    return command
