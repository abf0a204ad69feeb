"""`tilewise count`."""

import contextlib
import csv
import io
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TextIO

import numpy as np
import typer

import tilewise as tw
from tilewise.cli import options
from tilewise.cli.count_objects import Columns, Counter
from tilewise.cli.jobs import run_each
from tilewise.cli.terminal import as_a_cell, check_overwrite
from tilewise.files import (
    FileError,
    check_replaceable,
    errors_about,
    is_same_file,
    real_path,
    replacing,
)
from tilewise.media import formats
from tilewise.media.effects import is_supported
from tilewise.media.effects.samples import Samples
from tilewise.media.formats import image_files
from tilewise.media.output import Losses
from tilewise.media.picture import MAX_PIXELS, Pixels
from tilewise.media.video import is_video

_EXACT = formats.PNG, formats.TIFF, formats.NPY, formats.ZARR

Table = tuple[Path, int, Columns]
"""A file, a page's number, and the objects of that page."""


def _flag(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning)


def count(
    names: Annotated[
        list[str],
        typer.Argument(metavar="IN... [OUT.csv]", help="Pictures, stacks, or folders of them."),
    ],
    threshold: Annotated[
        float | None,
        typer.Option(metavar="LEVEL", help="In the file's own values.  [default: Otsu's]"),
    ] = None,
    dark: Annotated[bool, _flag("--dark", "The objects are darker than the rest.")] = False,
    channel: Annotated[
        int | None, typer.Option(min=0, help="The one to take, from 0.  [default: luma]")
    ] = None,
    sigma: Annotated[float, typer.Option(min=0, help="Blur by this before the threshold.")] = 0,
    fill_holes: Annotated[bool, _flag("--fill-holes", "Count what objects enclose.")] = False,
    split: Annotated[bool, _flag("--split", "Part touching objects at their necks.")] = False,
    tolerance: Annotated[
        float, typer.Option(min=0, help="In pixels of radius. A shallower neck is not split.")
    ] = 1,
    min_area: Annotated[int, typer.Option(min=1, help="Drop objects with fewer pixels.")] = 1,
    connectivity: Annotated[
        int, typer.Option(min=1, max=3, help="On how many axes touching pixels may differ.")
    ] = 1,
    labelled: Annotated[bool, _flag("--labelled", "IN holds labels; measure those.")] = False,
    save_labels: Annotated[
        str | None, typer.Option(metavar="PATH", help="A file for the labels, or a folder.")
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(help="The axes of an array, such as NHW. DHW takes a stack as a volume."),
    ] = None,
    device: options.DeviceOption = "auto",
    overwrite: options.OverwriteOption = False,
    max_pixels: options.MaxPixelsOption = MAX_PIXELS,
) -> None:
    """Find the objects in pictures, and write a CSV with a row for each.

    Without OUT, the table is printed.

    For example: tilewise count cells.tif cells.csv --sigma 2 --fill-holes --split
    """
    if not math.isfinite((threshold or 0) + sigma + tolerance):
        raise typer.BadParameter("--threshold, --sigma and --tolerance must be finite")
    if labelled and (threshold is not None or dark or sigma or fill_holes or split):
        raise typer.BadParameter(
            "--labelled takes the objects as they are, without --threshold, --dark, --sigma, "
            "--fill-holes or --split"
        )
    sources, target = _sources_and_target(names)
    if target:
        with errors_about(target):
            check_replaceable(target)
            if not target.parent.is_dir():
                raise FileError("its folder does not exist")
            if any(is_same_file(target, Path(each)) for each in sources):
                raise tw.ArgumentError("the table would replace an input")
        check_overwrite([target], overwrite)
    finding = threshold, dark, channel, sigma, fill_holes, split, tolerance
    counter = Counter(*finding, min_area, connectivity, labelled, device)
    tables: list[Table] = []

    def work(
        source: Path, saved: Path | None, report: Callable[[float], object], _: Losses
    ) -> None:
        if saved:
            _check_labels_file(saved, [source, *map(Path, sources)])
        found, labels = [], []
        with errors_about(source), contextlib.ExitStack() as files:
            if is_video(source):
                raise tw.ArgumentError("count takes pictures and stacks, not video")
            samples = Samples(source, files, layout, labelled, max_pixels)
            for page, sample in enumerate(samples):
                numbered, columns = counter(sample)
                found.append((source, page, columns))
                labels += [numbered] * bool(saved)
                report((page + 1) / len(samples))
            if saved:
                _save(saved, samples, labels)
        tables.extend(found)

    try:
        run_each(work, device, sources, save_labels, overwrite, suffix=".tif")
    finally:
        if tables and target:  # of the files that were finished
            with errors_about(target, "it cannot be written"), replacing(target) as file:
                text = io.TextIOWrapper(file, "utf-8", newline="")
                _write(text, tables, "\r\n")
                text.detach()
        elif tables:
            _write(sys.stdout, tables, "\n")


def _sources_and_target(names: Sequence[str]) -> tuple[Sequence[str], Path | None]:
    last = Path(names[-1])
    if last.suffix.lower() == ".csv":
        if not names[1:]:
            raise typer.BadParameter("give a picture before the name of the table")
        return names[:-1], last
    if names[1:] and names[-1] and not os.path.exists(last) and not is_supported(last):
        raise typer.BadParameter(f"{names[-1]!r} is no input, and a table's name ends in .csv")
    return names, None


def _check_labels_file(path: Path, inputs: Sequence[Path]) -> None:
    with errors_about(path):
        if formats.of_name(path) not in _EXACT:
            raise FileError("labels need exact values; write .tif, .png, .npy or .zarr")
        if any(is_same_file(path, e) or real_path(path) in real_path(e).parents for e in inputs):
            raise tw.ArgumentError("the labels would replace an input")


def _save(path: Path, samples: Samples, labels: Sequence[Pixels]) -> None:
    dtype, kind = np.result_type(*{each.dtype for each in labels}), formats.of_name(path)
    with image_files.drafting(path) as draft:
        if not kind.holds(dtype):
            raise FileError(f"{kind.name} cannot hold labels above 65,535; write .tif")
        pages = samples.as_pages([each.astype(dtype, copy=False) for each in labels])
        image_files.write_pages(draft, kind, pages)


def _write(file: TextIO, tables: Sequence[Table], ending: str) -> None:
    names = [*max((columns for *_, columns in tables), key=len)]  # a volume has them all
    writer = csv.writer(file, lineterminator=ending)
    writer.writerow(["file", "page", *names])
    for source, page, columns in tables:
        lacking = np.full(len(columns["label"]), "")
        cells = (columns.get(name, lacking).astype(str).tolist() for name in names)
        start = as_a_cell(source), page
        writer.writerows((*start, *row) for row in zip(*cells, strict=True))
