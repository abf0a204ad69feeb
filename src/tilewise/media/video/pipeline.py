"""From one video to another: decoding, transfers, computing and encoding all run at once."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av

from tilewise.call.streaming import PinnedCopier, as_a_task, run_pipeline
from tilewise.files import FileError, errors_about, replacing
from tilewise.media.output import Encoding, Losses
from tilewise.media.picture import MAX_PIXELS, Pixels
from tilewise.media.video import MUXERS, best_device, codecs, is_video
from tilewise.media.video.frames import FramePart, FrameUnpacker, Purpose
from tilewise.media.video.reader import VideoReader
from tilewise.media.video.writer import VideoWriter

FrameStep = Callable[[Any, float], Any]
"""Maps an upright RGB frame on the device, and its time in seconds, to a grey or RGB frame.

A frame with alpha is RGBA on the host, and a result may have alpha too. Each field of interlaced
video is a frame of full height. A step gets the frames in order, on one thread, so it may keep
state.
"""

_IN_FLIGHT = 12
_GPU_START_SECONDS = 1.0
_GPU_SECONDS_A_FRAME = 0.002
"""One core's time to send and fetch a frame. The codecs keep the other cores busy meanwhile."""


class _Frame(NamedTuple):
    decoded: av.VideoFrame
    start: float
    seconds: float
    parts: Sequence[FramePart] = ()
    result: av.VideoFrame | None = None


def transcode(
    source: Path,
    target: Path | None,
    make_step: Callable[[str], FrameStep],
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
            stack.enter_context(errors_about(target, "it cannot be written"))
            if not is_video(target):
                raise FileError(f"a video's name must end in one of {', '.join(MUXERS)}")
            codecs.check(encoding)
            draft = Path(stack.enter_context(replacing(target)).name)
        reader = stack.enter_context(contextlib.closing(VideoReader(source, max_pixels)))
        with errors_about(source):
            unpacker = FrameUnpacker(reader, purpose, encoding.depth, losses)
            device = _quickest_device(unpacker, make_step) if device == "auto" else device
            step, ferry = make_step(device), PinnedCopier(device)
        writer = target and VideoWriter(draft, target.suffix.lower(), unpacker, encoding, losses)
        if writer:
            stack.callback(writer.close)

        @_on_frames
        def send(frame: _Frame) -> _Frame:
            decoded = unpacker.planar(frame.decoded)
            parts = unpacker.parts_of(decoded)
            if not unpacker.has_alpha:
                parts = [FramePart(ferry.send(pixels), parity) for pixels, parity in parts]
            return frame._replace(decoded=decoded, parts=parts)

        @_on_frames
        def compute(frame: _Frame) -> _Frame:
            with errors_about(source):
                parts = [
                    FramePart(step(pixels, frame.start + index * frame.seconds / 2), parity)
                    for index, (pixels, parity) in enumerate(frame.parts)
                ]
            return frame._replace(parts=parts)

        @_on_frames
        def fetch(frame: _Frame) -> _Frame:
            parts = [FramePart(ferry.fetch(pixels), parity) for pixels, parity in frame.parts]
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
            run_pipeline(
                timed, [send, compute, fetch, show, write], _IN_FLIGHT, note, [send, fetch]
            )
            losses.spare_input()
        approve()
        if writer:
            writer.finish()
        if reader.damaged_at is not None:
            losses.add(f"what is damaged in the source, first at {reader.damaged_at:.1f} s")
        losses.spare_input()


def _timed(item: Any, reader: VideoReader) -> Any:
    if not isinstance(item, av.VideoFrame):
        return item
    assert item.time is not None  # the reader stamps every frame
    shown = item.duration * reader.stream.time_base or 1 / reader.rate
    return _Frame(item, item.time - reader.start, float(shown))


def _on_frames(stage: Callable[[_Frame], _Frame]) -> Callable[[Any], Any]:
    return lambda item: stage(item) if isinstance(item, _Frame) else item


def _quickest_device(unpacker: FrameUnpacker, make_step: Callable[[str], FrameStep]) -> str:
    step, reader = make_step("cpu"), unpacker.reader
    with as_a_task():  # as the stream's own conversions are, which will reuse this one's plan
        (pixels, _), *others = unpacker.parts_of(unpacker.planar(reader.first))
    step(pixels, 0.0)  # compiles
    start = time.perf_counter()
    step(pixels, 0.0)
    saved = time.perf_counter() - start - _GPU_SECONDS_A_FRAME / (os.cpu_count() or 1)
    if saved * (1 + len(others)) * reader.seconds * reader.rate < _GPU_START_SECONDS:
        return "cpu"
    return best_device()
