"""Running an effect on files, and on every file in a folder."""

import errno
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

import tilewise as tw
from tilewise.cli.terminal import UpdateBar, check_free, complain, listed, progress, replaceable
from tilewise.files import errors_about, printable, real_path
from tilewise.media.effects import filter_file, is_supported
from tilewise.media.effects.filtering import ImageEffect
from tilewise.media.formats import ZARR, is_store
from tilewise.media.output import Losses
from tilewise.media.video import is_video

FileJob = Callable[[Path, Any, Callable[[float], object], Losses], None]
"""Takes a source, its target (None without an OUT), a progress callback, and the losses."""


def run_on(
    effect: ImageEffect, source_names: Sequence[str], target_name: str, overwrite: bool
) -> None:
    named = {real_path(Path(each)) for each in source_names}

    def is_input(path: Path) -> bool:
        return not named.isdisjoint((real_path(path), *real_path(path).parents))

    work = functools.partial(filter_file, effect, is_input)
    run_each(work, effect.device, source_names, target_name, overwrite)


def run_each(
    work: FileJob,
    device: str,
    source_names: Sequence[str],
    target_name: str | None,
    overwrite: bool,
    only_videos: bool = False,
    suffix: str | None = None,
) -> None:
    """Runs a job on each file. A failure gets one line and exit status 1; the rest still run.

    Results in a folder have their inputs' names, with any `suffix` as the extension.
    """
    if "" in (*source_names, target_name):  # an unset shell variable must not mean this folder
        raise tw.ArgumentError("IN and OUT cannot be empty")
    if device != "auto":
        tw.asarray([0], device=device)  # a missing device is said once, not for each file
    sources, target = [*map(Path, source_names)], Path(target_name) if target_name else None
    unreadable: list[OSError] = []
    inputs = list(_inputs(sources, target, unreadable, only_videos))
    folder = _folder(sources, target_name) if target_name else None
    if folder and suffix:
        inputs = [(each, name.with_suffix(suffix)) for each, name in inputs]
    jobs: Sequence[tuple[Path, Path | None]]
    jobs = _jobs_into(folder, inputs) if folder else [(each, target) for each, _ in inputs]
    allowed = replaceable((result for _, result in jobs if result), overwrite)
    for error in unreadable:
        complain(f"{printable(error.filename)}: {error.strerror}")
    failed = bool(unreadable)
    with progress() as report:
        for index, (each, result) in enumerate(jobs):
            try:
                if result:
                    check_free(result, allowed)
                if result and folder:
                    make_folder(result.parent)
                _run_one(work, each, result, report, index / len(jobs), 1 / len(jobs))
            except tw.Error as error:
                complain(str(error))
                failed = True
    if failed:
        raise typer.Exit(1)


def _run_one(
    work: FileJob, source: Path, target: Path | None, report: UpdateBar, before: float, share: float
) -> None:
    losses = Losses(source, target)
    report(source.name, before)
    work(source, target, lambda done: report(source.name, before + done * share), losses)
    if losses:
        complain(f"{printable(str(target or source))}: not carried over: {losses}")


def make_folder(folder: Path) -> None:
    with errors_about(folder):
        if folder.exists() and not folder.is_dir():
            raise OSError(errno.ENOTDIR, "it is a file, and a folder is needed here")
        folder.mkdir(parents=True, exist_ok=True)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not is_store(path)


def _folder(sources: Sequence[Path], target_name: str) -> Path | None:
    """The folder that the results go into, unless OUT names the one result."""
    target = Path(target_name)
    is_image = is_store(target) or target.suffix.lower() in ZARR.extensions
    if not is_image and (os.path.isdir(target) or target_name.endswith(("/", os.sep))):
        return target
    if len(sources) == 1 and not _is_folder(sources[0]):
        return None
    with errors_about(target):
        if is_supported(target):
            cause = "there are several inputs" if sources[1:] else "IN is a folder"
            raise tw.ArgumentError(f"{cause}, so OUT must be a folder")
    return target


def _inputs(
    sources: Sequence[Path], results: Path | None, unreadable: list[OSError], only_videos: bool
) -> Iterator[tuple[Path, Path]]:
    """Each file to read, and its name within a folder of results."""
    is_wanted = is_video if only_videos else is_supported
    for source in sources:
        if not _is_folder(source):
            yield source, Path(source.name)
            continue
        files = list(_files_in(source, results and real_path(results), unreadable))
        with errors_about(source):
            if not any(map(is_wanted, files)) and not unreadable:
                raise tw.ArgumentError(f"it holds no {'images or ' * (not only_videos)}videos")
        if others := [each.name for each in files if not is_wanted(each)]:
            complain(f"skipping {len(others)} file(s) of other kinds: {listed(others)}")
        within = Path(os.path.basename(os.path.abspath(source)) if sources[1:] else "")
        yield from ((each, within / each.relative_to(source)) for each in filter(is_wanted, files))


def _jobs_into(folder: Path, inputs: Sequence[tuple[Path, Path]]) -> list[tuple[Path, Path]]:
    read = {real_path(each) for each, _ in inputs}
    jobs: dict[Path, tuple[Path, Path]] = {}  # in place, a file and a link to it are one job
    for each, name in inputs:
        result = folder / name
        written = real_path(result)
        other, _ = jobs.setdefault(written, (each, result))
        with errors_about(result):
            if written in read and written != real_path(each):
                raise tw.ArgumentError("a result would replace this, which is another input")
            if real_path(other) != real_path(each):
                both = listed(map(str, (other, each)))
                raise tw.ArgumentError(f"two inputs would have this name: {both}")
    make_folder(folder)
    return list(jobs.values())


def _files_in(folder: Path, results: Path | None, unreadable: list[OSError]) -> Iterator[Path]:
    """Yields the files at any depth, except hidden ones and the folder of results."""
    for parent, folders, files in os.walk(folder, onerror=unreadable.append):
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".") and real_path(Path(parent, name)) != results
        )
        stores = [name for name in folders if is_store(Path(parent, name))]
        folders[:] = [name for name in folders if name not in stores]
        links = [name for name in folders if os.path.islink(Path(parent, name))]  # not followed
        yield from (
            Path(parent, name)
            for name in sorted(files + stores + links)
            if not name.startswith(".")
        )
