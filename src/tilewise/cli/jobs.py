"""Running an effect on a file, or on every file in a folder."""

import errno
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import typer

import tilewise as tw
from tilewise.cli.terminal import Report, complain, progress
from tilewise.media.atomic import real_path
from tilewise.media.effects import Effect, filter_file, is_supported
from tilewise.media.failures import naming, printable
from tilewise.media.video import is_video

Work = Callable[[Path, Path, Callable[[float], object], Callable[[str], object]], None]
"""Takes a source and a target, and what to tell of its progress and of what could not be kept."""


def run_on(effect: Effect, source_name: str, target_name: str) -> None:
    run_each(functools.partial(filter_file, effect), effect.device, source_name, target_name)


def run_each(
    work: Work, device: str, source_name: str, target_name: str, only_videos: bool = False
) -> None:
    """A file that fails gets one line, the others still run, and the exit status is 1."""
    if not source_name or not target_name:  # an unset shell variable must not mean this folder
        raise tw.ArgumentError("IN and OUT cannot be empty")
    if device != "auto":
        tw.asarray([0], device=device)  # a missing device is said once, not for each file
    source, target = Path(source_name), Path(target_name)
    unreadable: list[OSError] = []
    if os.path.isdir(source):
        jobs = _jobs_in(source, target, unreadable, only_videos)
    elif os.path.isdir(target) or target_name.endswith(("/", os.sep)):
        make_folder(target)
        jobs = [(source, target / source.name)]
    else:
        jobs = [(source, target)]
    for error in unreadable:
        complain(f"{printable(error.filename)}: {error.strerror}")
    failed = bool(unreadable)
    with progress() as report:
        for place, (each, result) in enumerate(jobs):
            try:
                if each != source:
                    make_folder(result.parent)
                _run_one(work, each, result, report, place / len(jobs), 1 / len(jobs))
            except tw.Error as error:
                complain(str(error))
                failed = True
    if failed:
        raise typer.Exit(1)


def _run_one(
    work: Work, source: Path, target: Path, report: Report, before: float, share: float
) -> None:
    remarks: list[str] = []
    report(source.name, before)
    work(
        source,
        target,
        lambda done: report(source.name, before + done * share),
        remarks.append,
    )
    for remark in remarks:
        complain(f"{printable(str(target))}: {remark}")


def make_folder(folder: Path) -> None:
    with naming(folder):
        if folder.exists() and not folder.is_dir():
            raise OSError(errno.ENOTDIR, "it is a file, and a folder is needed here")
        folder.mkdir(parents=True, exist_ok=True)


def _jobs_in(
    source: Path, target: Path, unreadable: list[OSError], only_videos: bool
) -> list[tuple[Path, Path]]:
    files = list(_files_in(source, real_path(target), unreadable))
    is_wanted = is_video if only_videos else is_supported
    jobs = [(each, target / each.relative_to(source)) for each in files if is_wanted(each)]
    with naming(source):
        if not jobs and not unreadable:
            raise tw.ArgumentError(f"it holds no {'images or ' * (not only_videos)}videos")
    with naming(target):
        if is_supported(target) and not target.is_dir():
            raise tw.ArgumentError("IN is a folder, so OUT must be one too")
        inputs = {real_path(each) for each, _ in jobs}
        for each, result in jobs:
            if real_path(result) in inputs and real_path(result) != real_path(each):
                raise tw.ArgumentError(
                    f"a result would replace another input, {printable(str(result))}"
                )
    make_folder(target)
    if others := [each.name for each in files if not is_wanted(each)]:
        shown = printable(", ".join(others[:3])) + (", ..." if others[3:] else "")
        complain(f"skipping {len(others)} file(s) of other kinds: {shown}")
    # In place, a file and a link to it are one job.
    return list({real_path(result): (each, result) for each, result in jobs}.values())


def _files_in(folder: Path, results: Path, unreadable: list[OSError]) -> Iterator[Path]:
    """At any depth, but for hidden files and the folder of results."""
    for parent, folders, files in os.walk(folder, onerror=unreadable.append):
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".") and real_path(Path(parent, name)) != results
        )
        links = [name for name in folders if os.path.islink(Path(parent, name))]  # not followed
        yield from (
            Path(parent, name) for name in sorted(files + links) if not name.startswith(".")
        )
