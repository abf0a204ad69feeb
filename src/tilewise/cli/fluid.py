"""`tilewise fluid`, and writing its frames as a video or an animated picture."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import tilewise as tw
from tilewise.cli import fluid_scene
from tilewise.cli.options import CodecOption, OverwriteOption, QualityOption
from tilewise.cli.terminal import check_overwrite, progress
from tilewise.files import FileError, errors_about, replacing
from tilewise.media import formats
from tilewise.media.output import Encoding
from tilewise.media.picture import Picture, Pixels
from tilewise.media.video import MUXERS, best_device, is_video, require_pyav

_LONGEST_SIDE = 8192
_GPU_PAYS_FROM = 10**10
"""Jacobi updates of a cell, in the whole animation, from which a GPU is worth starting."""
_GIF_TICK = 10
"""GIF's unit of time in milliseconds. Viewers slow down a frame that lasts less than two."""
_PICTURES = {".gif": formats.GIF, ".webp": formats.WEBP, ".png": formats.PNG, ".apng": formats.PNG}
_MOST_HELD = 1 << 29
"""Pixels in an animated picture, all of whose frames are in memory at once."""


def fluid(
    target: Annotated[
        Path, typer.Argument(metavar="OUT", help="A video such as .mp4, or a .gif, .webp or .png.")
    ],
    width: Annotated[int, typer.Option(min=16, max=_LONGEST_SIDE, help="In cells.")] = 640,
    height: Annotated[int, typer.Option(min=16, max=_LONGEST_SIDE, help="In cells.")] = 360,
    seconds: Annotated[float, typer.Option(help="The animation's length.")] = 6,
    fps: Annotated[int, typer.Option(min=1, max=240, help="Frames a second.")] = 25,
    viscosity: Annotated[float, typer.Option(min=0, help="In cells squared a second.")] = 0,
    swirl: Annotated[float, typer.Option(min=0, max=10, help="How lively eddies stay.")] = 1,
    iterations: Annotated[int, typer.Option(min=1, help="Jacobi sweeps in each solve.")] = 40,
    periodic: Annotated[
        bool, typer.Option("--periodic", help="Wrap round, without walls.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, help="Another gives other colours and paths.")] = 0,
    device: Annotated[
        str, typer.Option(help="One of `tilewise devices`, or auto: a GPU for a long job.")
    ] = "auto",
    quality: QualityOption = None,
    codec: CodecOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Simulate jets of ink in a tank, and write the animation.

    For example: tilewise fluid ink.mp4 --width 1280 --height 720 --seconds 20
    """
    if not 0 < seconds * fps < math.inf or math.isnan(swirl):
        raise tw.ArgumentError("--seconds must be a positive number, and --swirl a number")
    check_overwrite([target], overwrite)
    count = max(round(seconds * fps), 1)
    if device == "auto":
        is_long = width * height * fluid_scene.steps_in(seconds) * iterations > _GPU_PAYS_FROM
        device = best_device() if is_long else "cpu"
    tank = tw.Fluid(
        (height, width), viscosity, iterations, device, periodic=periodic, fade=fluid_scene.FADE
    )
    scene = fluid_scene.frames(tank, fps, swirl, seed, "wrap" if periodic else "nearest")
    with progress() as report:

        def frames() -> Iterator[Any]:
            for number in range(count):
                yield next(scene)
                report(target.name, (number + 1) / count)

        write_animation(
            target, frames(), (count, height, width), fps, Encoding(quality, codec=codec)
        )


def write_animation(
    path: Path,
    frames: Iterable[Pixels],
    shape: tuple[int, int, int],
    rate: int,
    encoding: Encoding,
) -> None:
    """Writes 8-bit RGB `frames`, `rate` to a second. `shape` is their count, height and width.

    Whatever can be refused is refused before a frame is asked for.
    """
    suffix, (count, height, width) = path.suffix.lower(), shape
    with errors_about(path, "it cannot be written"):
        if is_video(path):
            require_pyav()
        elif suffix not in _PICTURES:
            choices = ", ".join((*_PICTURES, *MUXERS))
            raise FileError(f"an animation's name must end in one of {choices}")
        elif count * height * width > _MOST_HELD:
            raise tw.LimitError(
                f"an animated picture may have {_MOST_HELD:,} pixels in all, and this would have "
                f"{count * height * width:,}; write a video, such as .mp4"
            )
        elif suffix == ".gif" and rate * 2 * _GIF_TICK > 1000:
            raise FileError("GIF cannot hold more than 50 frames a second; write .webp or .mp4")
        with replacing(path) as file:
            if is_video(path):
                from tilewise.media.video.writer import write_frames

                write_frames(file.name, suffix, frames, rate, encoding)
            else:
                durations = _durations(count, rate, _GIF_TICK if suffix == ".gif" else 1)
                pages = [
                    Picture(f, milliseconds=ms) for f, ms in zip(frames, durations, strict=True)
                ]
                _PICTURES[suffix].codec.write(file, pages, encoding.quality)


def _durations(count: int, rate: int, tick: int) -> Iterator[int]:
    """Yields each frame's milliseconds, as whole ticks and without drift."""
    for frame in range(count):
        start, stop = (round(each * 1000 / rate / tick) for each in (frame, frame + 1))
        yield (stop - start) * tick
