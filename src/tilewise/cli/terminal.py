"""Messages, progress and questions, all on standard error as plain text.

No file is replaced without --overwrite, or a yes at a terminal.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import typer

from tilewise.files import errors_about, printable

UpdateBar = Callable[[str, float], None]
"""Takes the name of what is being worked on, and how much of the whole job is done, 0 to 1."""


def complain(message: str) -> None:
    print("tilewise:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def listed(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    every = list(names)
    return printable(", ".join(every[:3])) + (", ..." if every[3:] else "")


def as_a_cell(path: Path) -> str:
    """A file's name for a CSV: the same path, but never what a spreadsheet takes for a formula."""
    name = printable(str(path))
    return f"./{name}" if name.lstrip().startswith(tuple("=+-@")) else name


@contextlib.contextmanager
def progress() -> Iterator[UpdateBar]:
    """Shows a progress bar on a terminal, and nothing in a pipe."""
    if not sys.stderr.isatty():
        yield lambda name, done: None
        return
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        TaskProgressColumn,
        TextColumn,
        TimeRemainingColumn,
    )

    name = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), name
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=1)
        yield lambda name, done: bar.update(task, description=printable(name), completed=done)


def replaceable(targets: Iterable[Path], overwrite: bool) -> Collection[Path]:
    """The targets that exist and may be replaced. A terminal is asked once, for all of them."""
    existing = [each for each in targets if os.path.exists(each)]
    if existing and not overwrite and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        count = f"{len(existing)} files: " * (len(existing) > 1)
        overwrite = typer.confirm(f"Replace {count}{listed(map(str, existing))}?", err=True)
    return set(existing if overwrite else ())


def check_free(target: Path, allowed: Collection[Path]) -> None:
    if target not in allowed and os.path.exists(target):
        with errors_about(target):
            raise OSError(errno.EEXIST, "it exists; --overwrite replaces it")


def check_overwrite(targets: Collection[Path], overwrite: bool) -> None:
    """Raises unless all the targets may be written."""
    allowed = replaceable(targets, overwrite)
    for each in targets:
        check_free(each, allowed)
