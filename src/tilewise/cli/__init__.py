"""The `tilewise` command."""

import atexit
import gc
import logging
import signal
import sys
import warnings

import typer

import tilewise as tw
from tilewise.cli import (
    carve,
    count,
    demo,
    diagnostics,
    filters,
    fluid,
    motion,
    resize,
    user_functions,
)
from tilewise.cli.terminal import complain

app = typer.Typer(
    help="Filter images and video with kernels compiled from plain Python.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # file names and users' text are not markup
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (
    demo.demo,
    filters.blur,
    filters.sharpen,
    filters.denoise,
    filters.edges,
    filters.grade,
    filters.equalize,
    resize.resize,
    carve.carve,
    count.count,
    motion.motion,
    fluid.fluid,
    user_functions.run,
    user_functions.explain,
    user_functions.tune,
    user_functions.export,
    diagnostics.devices,
    diagnostics.selftest,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tilewise {tw.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Show the version."
    ),
) -> None:
    pass


def main(words: list[str] | None = None) -> None:
    # Unwinding, as for Ctrl-C, removes a half-written file.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    atexit.register(gc.freeze)  # collecting what is about to end takes a tenth of a short run
    # Decoders remark on harmless oddities; what matters is raised.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    logging.getLogger("imagecodecs").setLevel(logging.ERROR)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    try:
        app(words, prog_name="tilewise")
    except tw.Error as error:
        complain(str(error))
        sys.exit(1)
