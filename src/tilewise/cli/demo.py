"""`tilewise demo`: draws a scene with a stencil, filters it, and times each step."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import tilewise as tw
from tilewise.cli.jobs import make_folder
from tilewise.cli.options import OverwriteOption
from tilewise.cli.terminal import check_overwrite
from tilewise.cli.user_functions import load_function
from tilewise.files import printable
from tilewise.media.video import best_device

_SIZE = (1080, 1920)
_REPEATS = 5
_PICTURES = {
    "julia": "a while loop in a stencil",
    "blur": "tw.gaussian, sigma 4",
    "glow": "highlights, blurred and added back",
    "ink": "grey, Gaussian and Sobel, fused",
    "relief": "brightness as height, lit from a corner",
}
_EFFECTS = Path(__file__).with_name("demo_effects.py")


def demo(
    folder: Annotated[Path, typer.Argument(help="Where to put the pictures.")] = Path(
        "tilewise-demo"
    ),
    device: Annotated[
        str, typer.Option(help="One of `tilewise devices`, or auto: a GPU if there is one.")
    ] = "auto",
    overwrite: OverwriteOption = False,
) -> None:
    """Draw and filter some pictures, and print the times."""
    check_overwrite([folder / f"{name}.png" for name in _PICTURES], overwrite)
    if device == "auto":
        device = best_device()
    canvas = tw.asarray(np.zeros((*_SIZE, 3), np.uint8), device=device)
    make_folder(folder)
    julia, glow, ink, relief = (
        load_function(f"{_EFFECTS}:{name}") for name in ("julia", "glow", "ink", "relief")
    )
    print(f"{canvas.device} ({canvas.device.model}), {_SIZE[1]}x{_SIZE[0]} RGB\n")
    print(f"{'picture':13}{'first call':>12}{'then':>12}")
    drawings: dict[str, Callable[[], Any]] = {
        "julia": lambda: julia(-0.8, 0.156, *_SIZE, out=canvas),
        "blur": lambda: tw.gaussian(canvas, 4.0),
        "glow": lambda: glow(canvas),
        "ink": lambda: ink(canvas),
        "relief": lambda: relief(canvas),
    }
    for name, about in _PICTURES.items():
        draw = drawings[name]
        first, picture = _timed(draw)
        later = min(_timed(draw)[0] for _ in range(_REPEATS))
        tw.imwrite(folder / f"{name}.png", picture)
        print(f"{name + '.png':13}{first:9.0f} ms{later:9.2f} ms   {about}", flush=True)
    print("\nA first call compiles its kernels, or loads them from the cache.")
    print(f"The pictures are in {printable(str(folder.absolute()))}")
    print(f"Their source is {printable(str(_EFFECTS))}")


def _timed(draw: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    picture = draw()
    picture.device.wait()
    return (time.perf_counter() - start) * 1e3, picture
