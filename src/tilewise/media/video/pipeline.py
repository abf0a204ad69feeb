"""From one video to another: decoding, transfers, computing and encoding all run at once."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av

from tilewise.call.streaming import Ferry, as_a_task, overlap
from tilewise.media.files import FileError, naming, replacing
from tilewise.media.output import Encoding, Losses
from tilewise.media.picture import MAX_PIXELS, Pixels
from tilewise.media.video import MUXERS, best_device, codecs, is_video
from tilewise.media.video.frames import Part, Pictures, Purpose
from tilewise.media.video.reader import Reader
from tilewise.media.video.writer import Writer

Step = Callable[[Any, float], Any]
"""From an upright RGB frame on the device, and its time in seconds, to a grey or RGB one.

A frame with alpha is RGBA on the host, and a result may have alpha too. Each field of interlaced
video is a frame of full height. It is called for each in turn, on one thread, so it may keep state.
"""

_UNDER_WAY = 12
_GPU_START_SECONDS = 1.0
_GPU_SECONDS_A_FRAME = 0.002
"""Of one core's time, to send and fetch it. The codecs keep the others busy meanwhile."""


class _Frame(NamedTuple):
    decoded: av.VideoFrame
    start: float
    seconds: float
    parts: Sequence[Part] = ()
    result: av.VideoFrame | None = None


def transcode(
    source: Path,
    target: Path | None,
    make_step: Callable[[str], Step],
    *,
    purpose: Purpose = "any",
    device: str = "auto",
    encoding: Encoding | None = None,
    max_pixels: int = MAX_PIXELS,
    report: Callable[[float], object] = lambda done: None,
    losses: Losses | None = None,
    watch: Callable[[Pixels, float, float], object] | None = None,
    approve: Callable[[], object] = lambda: None,
) -> None:
    """Writes what a step makes of each frame. `make_step` is given the device's name.

    To choose a device, another step may be made, tried on the first frame, and dropped. `watch` is
    shown each result on the host, in order, with the times at which it appears and goes.
    `approve` is called after the last frame, and leaves `target` as it was if it raises.
    """
    encoding = encoding or Encoding()
    losses = Losses(source, target) if losses is None else losses
    with contextlib.ExitStack() as stack:
        if target:
            stack.enter_context(naming(target, "it cannot be written"))
            if not is_video(target):
                raise FileError(f"a video's name must end in one of {', '.join(MUXERS)}")
            codecs.check(encoding)
            draft = Path(stack.enter_context(replacing(target)).name)
        reader = stack.enter_context(contextlib.closing(Reader(source, max_pixels)))
        with naming(source):
            pictures = Pictures(reader, purpose, encoding.depth, losses)
            device = _quickest_device(pictures, make_step) if device == "auto" else device
            step, ferry = make_step(device), Ferry(device)
        writer = target and Writer(draft, target.suffix.lower(), pictures, encoding, losses)
        if writer:
            stack.callback(writer.close)

        @_on_frames
        def send(frame: _Frame) -> _Frame:
            decoded = pictures.planar(frame.decoded)
            parts = pictures.parts_of(decoded)
            if not pictures.have_alpha:
                parts = [Part(ferry.send(pixels), parity) for pixels, parity in parts]
            return frame._replace(decoded=decoded, parts=parts)

        @_on_frames
        def compute(frame: _Frame) -> _Frame:
            with naming(source):
                parts = [
                    Part(step(pixels, frame.start + place * frame.seconds / 2), parity)
                    for place, (pixels, parity) in enumerate(frame.parts)
                ]
            return frame._replace(parts=parts)

        @_on_frames
        def fetch(frame: _Frame) -> _Frame:
            parts = [Part(ferry.fetch(pixels), parity) for pixels, parity in frame.parts]
            result = writer.frame_of(parts, frame.decoded) if writer else None
            return frame._replace(parts=parts, result=result)

        @_on_frames
        def show(frame: _Frame) -> _Frame:
            if watch:
                watch(frame.parts[0].pixels, frame.start, frame.start + frame.seconds)
            return frame._replace(parts=())

        def write(item: Any) -> Any:
            if writer:
                writer.write(item.result if isinstance(item, _Frame) else item)
            return item

        def note(item: Any) -> None:
            if isinstance(item, _Frame) and reader.seconds:
                report(min(item.start / reader.seconds, 1))

        # The first frame goes alone: it settles how the rest are written, and much of what is lost.
        for items in ([reader.first], reader.rest):
            timed = (_timed(each, reader) for each in items)
            overlap(timed, [send, compute, fetch, show, write], _UNDER_WAY, note, [send, fetch])
            losses.spare_input()
        approve()
        if writer:
            writer.finish()
        if reader.damaged_at is not None:
            losses.add(f"what is damaged in the source, first at {reader.damaged_at:.1f} s")
        losses.spare_input()


def _timed(item: Any, reader: Reader) -> Any:
    if not isinstance(item, av.VideoFrame):
        return item
    shown = item.duration * reader.stream.time_base or 1 / reader.rate
    return _Frame(item, item.time - reader.start, float(shown))


def _on_frames(stage: Callable[[_Frame], _Frame]) -> Callable[[Any], Any]:
    return lambda item: stage(item) if isinstance(item, _Frame) else item


def _quickest_device(pictures: Pictures, make_step: Callable[[str], Step]) -> str:
    step, reader = make_step("cpu"), pictures.reader
    with as_a_task():  # as the stream's own conversions are, which will reuse this one's plan
        (pixels, _), *others = pictures.parts_of(pictures.planar(reader.first))
    step(pixels, 0.0)  # compiles
    start = time.perf_counter()
    step(pixels, 0.0)
    saved = time.perf_counter() - start - _GPU_SECONDS_A_FRAME / (os.cpu_count() or 1)
    if saved * (1 + len(others)) * reader.seconds * reader.rate < _GPU_START_SECONDS:
        return "cpu"
    return best_device()
