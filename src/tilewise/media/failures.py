"""Errors that name a file and the cause, on one line."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tilewise as tw
from tilewise.errors import error_like

PathLike = str | bytes | os.PathLike[str]


class FileError(tw.Error, OSError, ValueError):
    """A file is damaged or of the wrong kind, or its format cannot hold what it was given."""


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise tw.ArgumentTypeError(f"expected a file's path, not {type(path).__name__}")
    return Path(os.fsdecode(path))


def printable(text: str) -> str:
    """`text` with line breaks and terminal controls spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@contextlib.contextmanager
def naming(path: PathLike, otherwise: str | None = None) -> Iterator[None]:
    """Puts the file's name before the message of an error.

    Decoders raise anything at all on damaged data; with `otherwise`, that is given as the cause.
    """
    try:
        yield
    except Exception as error:
        if hasattr(error, "named_file"):
            raise
        kind: type[Exception]
        detail = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if isinstance(error, tw.Error):
            kind = type(error)
        elif isinstance(error, MemoryError):
            kind, detail = tw.OutOfMemoryError, "there is not enough memory for it"
        elif isinstance(error, OSError) and error.errno:
            builtin: Any = type(OSError(error.errno, detail))  # such as FileNotFoundError
            kind = error_like(builtin)
        elif otherwise:
            kind, detail = FileError, f"{otherwise} ({printable(detail)})"
        else:
            raise
        named = kind(f"{printable(os.fsdecode(path))}: {detail}")
        vars(named)["named_file"] = path
        if isinstance(named, OSError):
            named.errno = getattr(error, "errno", None)
        raise named from error
