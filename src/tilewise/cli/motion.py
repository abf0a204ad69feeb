"""`tilewise motion`: masks of what moves, and the times of motion as CSV."""

import contextlib
import csv
import functools
import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

import tilewise as tw
from tilewise.cli import options
from tilewise.cli.jobs import run_each
from tilewise.cli.terminal import as_a_cell, check_overwrite
from tilewise.files import check_replaceable, errors_about, is_same_file, replacing
from tilewise.media.effects import is_supported
from tilewise.media.output import Encoding, Losses
from tilewise.media.picture import MAX_PIXELS, Pixels, full_scale
from tilewise.media.video import is_video, require_pyav

_FOREGROUND = 255
_LEAST_VARIANCE = 10
"""A codec repeats a still picture exactly, so it looks less noisy than its keyframes are."""
_SHADOW, _CODEC_ERROR = 127, 8


class Event(NamedTuple):
    start: float
    end: float
    peak: float
    """The largest share of the picture that moved at once, in percent."""


@dataclass
class EventDetector:
    """Collects events from each mask in order, with the times at which it appears and goes."""

    least_percent: float
    longest_pause: float
    events: list[Event] = field(default_factory=list)
    has_seen_one: bool = False

    def __call__(self, mask: Pixels, start: float, end: float) -> None:
        is_first, self.has_seen_one = not self.has_seen_one, True  # it has nothing to differ from
        percent = 100 * int(np.count_nonzero(mask == _FOREGROUND)) / mask.size
        if is_first or not percent or percent < self.least_percent:
            return
        if self.events and round(start - self.events[-1].end, 3) <= self.longest_pause:
            before = self.events.pop()
            start, percent = before.start, max(before.peak, percent)
        self.events.append(Event(start, end, percent))


def as_csv(events: Mapping[Path, Sequence[Event]], line_end: str = "\r\n") -> str:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator=line_end)
    rows.writerow(("file", "start_seconds", "end_seconds", "peak_percent"))
    for video, found in events.items():
        name = as_a_cell(video)
        rows.writerows((name, *(f"{number:.3f}" for number in each)) for each in found)
    return text.getvalue()


def write_events(path: Path, events: Mapping[Path, Sequence[Event]]) -> None:
    with errors_about(path, "it cannot be written"), replacing(path) as file:
        file.write(as_csv(events).encode())


@tw.fuse
def _in_8_bit_levels(frame: Any) -> Any:
    """Scales a frame to 0 to 255, so that one threshold serves every depth."""
    return frame * (255 / full_scale(frame.dtype))


@tw.fuse
def _without_specks(mask: Any, width: tw.Const) -> Any:
    """Opens the mask: a keyframe renews a codec's noise, which a settled model takes for motion."""
    return tw.dilate(tw.erode(mask, width), width)


def _spare_recordings(video: Path, masks: Path, is_meant: bool, max_pixels: int) -> None:
    """Refuses to replace a recording with masks.

    `*.mp4` may give just two names, and --overwrite may be meant for the events alone.
    """
    with errors_about(masks):
        if is_same_file(masks, video):
            raise tw.ArgumentError("the masks would replace the video; give OUT another name")
        if not is_meant and masks.is_file() and _is_recording(masks, max_pixels):
            raise tw.ArgumentError(
                "it is taken for OUT, and masks would replace a recording; "
                "remove it first, or to watch several videos, name their folder alone"
            )


def _is_recording(path: Path, max_pixels: int) -> bool:
    """Tells a recording from masks, whose first frame is all shadow or foreground."""
    from tilewise.media.video.reader import VideoReader

    try:
        with contextlib.closing(VideoReader(path, max_pixels)) as video:
            first = video.first.to_ndarray(format="rgb24").astype(np.int16)
    except tw.Error:
        return False
    is_marked = (abs(first - _SHADOW) <= _CODEC_ERROR) | (first >= _FOREGROUND - _CODEC_ERROR)
    return bool(is_marked.mean() < 0.9)


def motion(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="VIDEO... [OUT]",
            help="Videos, or folders of them. OUT is for the masks: a folder, or for one video a "
            "file. The second of two names is always OUT.",
        ),
    ],
    events: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a CSV of when there was motion.")
    ] = None,
    history: Annotated[
        int, typer.Option(min=1, help="About how many frames the background remembers.")
    ] = 500,
    threshold: Annotated[
        float, typer.Option(min=0, help="Squared distance from the background, in variances.")
    ] = 16,
    shadows: Annotated[bool, typer.Option(help="Show shadows in grey, and not as motion.")] = True,
    min_area: Annotated[
        float, typer.Option(min=0, max=100, help="The percentage that must move, for an event.")
    ] = 0.5,
    min_width: Annotated[
        int, typer.Option(min=1, max=99, help="In pixels. What is thinner is taken for noise.")
    ] = 5,
    gap: Annotated[float, typer.Option(min=0, help="Seconds of calm that end an event.")] = 1,
    device: options.DeviceOption = "auto",
    quality: options.QualityOption = None,
    codec: options.CodecOption = None,
    no_audio: options.NoAudioOption = False,
    overwrite: options.OverwriteOption = False,
    max_pixels: options.MaxPixelsOption = MAX_PIXELS,
) -> None:
    """Find what moves before a still camera. It is white in OUT, on black.

    With neither OUT nor --events, the events are printed.

    For example: tilewise motion door.mp4 masks.mp4 --events door.csv
    """
    has_target = len(names) == 2 or (len(names) > 2 and not is_video(Path(names[-1])))
    sources, target = (names[:-1], names[-1]) if has_target else (names, None)
    new_model = functools.partial(tw.MOG2, history, threshold, shadows, var_min=_LEAST_VARIANCE)
    new_model()  # a bad number is said once, not for each file
    if math.isnan(min_area + gap):
        raise tw.ArgumentError("--min-area and --gap must be numbers")
    require_pyav()
    from tilewise.media.video.pipeline import FrameStep, transcode

    is_meant = overwrite and events is None
    if target and is_video(Path(target)):  # before any question of replacing it
        _spare_recordings(Path(sources[0]), Path(target), is_meant, max_pixels)
    if events is not None:
        with errors_about(Path(events)):
            check_replaceable(Path(events))
            is_taken = any(is_same_file(Path(events), Path(each)) for each in names)
            if is_taken or is_supported(Path(events)):
                raise tw.ArgumentError("--events writes text; give it a name such as events.csv")
        check_overwrite([Path(events)], overwrite)
    found: dict[Path, list[Event]] = {}

    def make_step(chosen: str) -> FrameStep:
        model = new_model(chosen)

        def step(frame: Any, seconds: float) -> Any:
            mask = model.apply(frame if frame.dtype.itemsize == 1 else _in_8_bit_levels(frame))
            return _without_specks(mask, min_width)

        return step

    def work(
        video: Path, masks: Path | None, report: Callable[[float], object], losses: Losses
    ) -> None:
        if masks:
            _spare_recordings(video, masks, is_meant, max_pixels)
        detector = EventDetector(min_area, gap)
        transcode(
            video,
            masks,
            make_step,
            purpose="masks",
            device=device,
            encoding=Encoding(quality, codec=codec, audio=not no_audio),
            max_pixels=max_pixels,
            report=report,
            losses=losses,
            watch=None if masks and events is None else detector,
        )
        found[video] = detector.events

    try:
        run_each(work, device, sources, target, overwrite, only_videos=True)
    finally:
        if events is not None and found:  # of the videos that were finished
            write_events(Path(events), found)
        elif target is None and found:
            print(as_csv(found, "\n"), end="")
