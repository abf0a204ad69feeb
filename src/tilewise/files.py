"""File access: one-line errors that name the file, and atomic replacement."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tilewise.errors import ArgumentTypeError, Error, OutOfMemoryError, error_like

PathLike = str | bytes | os.PathLike[str]


class FileError(Error, OSError, ValueError):
    """A file is damaged or of the wrong kind, or its format cannot hold what it was given."""


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentTypeError(f"expected a file's path, not {type(path).__name__}")
    return Path(os.fsdecode(path))


def printable(text: str) -> str:
    """Escapes line breaks and terminal controls."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@contextlib.contextmanager
def errors_about(path: PathLike, fallback: str | None = None) -> Iterator[None]:
    """Puts the file's name before the message of any error that the block raises.

    Decoders raise anything at all on damaged data; `fallback` is the cause to report for those.
    """
    try:
        yield
    except Exception as error:
        if hasattr(error, "named_file"):
            raise
        kind: type[Exception]
        detail = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if isinstance(error, Error):
            kind = type(error)
        elif isinstance(error, MemoryError):
            kind, detail = OutOfMemoryError, "there is not enough memory for it"
        elif isinstance(error, OSError) and error.errno:
            builtin: Any = type(OSError(error.errno, detail))  # such as FileNotFoundError
            kind = error_like(builtin)
        elif fallback:
            kind, detail = FileError, f"{fallback} ({printable(detail)})"
        else:
            raise
        named = kind(f"{printable(os.fsdecode(path))}: {detail}")
        vars(named)["named_file"] = path
        if isinstance(named, OSError):
            named.errno = getattr(error, "errno", None)
        raise named from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a new file beside `path`, which replaces it if the block ends without an error."""
    target = real_path(path)  # a symbolic link keeps pointing at the result
    check_replaceable(target)
    draft = _beside(target)
    try:
        with open(draft, "x+b") as file:
            if target.exists():
                _inherit(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields a new folder beside `path`, which replaces it if the block ends without an error."""
    target = real_path(path)
    if not target.parent.is_dir():
        raise OSError(errno.ENOENT, "its folder does not exist")
    draft, old = _beside(target), _beside(target)
    try:
        draft.mkdir()
        yield draft
        if target.exists():
            _inherit(target, draft)
            target.rename(old)
        draft.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for each in (draft, old):
            shutil.rmtree(each, ignore_errors=True)


def _inherit(old: Path, new: Path) -> None:
    """Copies owner, permissions and extended attributes, as far as the user and the disk allow."""
    if hasattr(os, "chown"):
        for owner in ((-1, old.stat().st_gid), (old.stat().st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, *owner)
    with contextlib.suppress(OSError):  # FAT and some shares have none
        shutil.copystat(old, new)
        os.utime(new)


def _beside(target: Path) -> Path:
    """A temporary path. It omits the target's name, which may be as long as a name can be."""
    return target.with_name(f".tilewise-{os.urandom(6).hex()}.part")


def check_replaceable(path: Path) -> None:
    if not path.parent.is_dir():
        raise OSError(errno.ENOENT, "its folder does not exist")
    if path.is_dir():
        raise OSError(errno.EISDIR, "it is a folder")
    if path.exists() and not path.is_file():
        raise FileError("it is not an ordinary file")
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")


def real_path(path: Path) -> Path:
    """Resolves links. `Path.resolve` would raise at a cycle of them."""
    return Path(os.path.realpath(path))


def is_same_file(one: Path, other: Path) -> bool:
    """Compares two paths, through links and on a disk that ignores the case of names."""
    try:
        return one.samefile(other)
    except OSError:
        return real_path(one) == real_path(other)
