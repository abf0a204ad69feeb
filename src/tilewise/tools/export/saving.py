"""Writing an export's files into a folder."""

import contextlib
import errno
import os
from collections.abc import Mapping
from pathlib import Path

from tilewise.errors import ArgumentError
from tilewise.files import errors_about, replacing
from tilewise.tools.export import description
from tilewise.tools.export.dialects import DIALECTS
from tilewise.tools.export.result import Export
from tilewise.tools.export.swift import package


def files_of(exported: Export) -> dict[str, bytes]:
    is_metal = exported.target == "metal"
    return package.files_of(exported) if is_metal else description.files_of(exported)


def changed_files(exported: Export, folder: Path) -> dict[Path, bytes]:
    """The files that `folder` lacks, or holds with other contents."""
    if folder.suffix in (each.suffix for each in DIALECTS.values()) and not folder.is_dir():
        raise ArgumentError(
            f"{folder.name} names a source file, but an export is saved to a folder; "
            "for the source alone, write str(exported) to the file"
        )
    changed = {}
    for name, contents in files_of(exported).items():
        with errors_about(path := folder / name):
            if not (path.is_file() and path.read_bytes() == contents):
                changed[path] = contents
    return changed


def write(files: Mapping[Path, bytes], overwrite: bool) -> None:
    """Replaces none of the files until it has written them all."""
    for path in files:
        if os.path.lexists(path) and not overwrite:
            with errors_about(path):
                raise OSError(errno.EEXIST, "it exists, and differs; overwrite=True replaces it")
    with contextlib.ExitStack() as drafts:
        for path, contents in files.items():
            drafts.enter_context(errors_about(path))
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = drafts.enter_context(replacing(path))
            draft.write(contents)
            draft.flush()
