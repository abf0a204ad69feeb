"""Writing a video, either from scratch or with the tracks and tags of a source."""

import contextlib
import errno
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from tilewise.files import FileError
from tilewise.media.output import Encoding, Losses
from tilewise.media.picture import Pixels
from tilewise.media.video import MUXERS, codecs, readback, yuv
from tilewise.media.video.codecs import EncoderChoice, Fidelity, VideoSpec
from tilewise.media.video.containers import CONTAINERS, QUICKTIME, XMP, append_xmp, create
from tilewise.media.video.encoder import Encoder
from tilewise.media.video.frames import FramePacker, FramePart, FrameUnpacker
from tilewise.media.video.reader import VideoReader, is_cover
from tilewise.media.video.tracks import Tracks, is_remade
from tilewise.media.video.yuv import PixelLayout, bits_of, is_float

_REFUSALS = errno.EPERM, errno.ENOTSUP, errno.ENOSYS
"""Error numbers that come from FFmpeg, and not from the disk. The first is its plain -1."""


class _File:
    """An output opened with the first of the choices that both its encoder and the muxer accept."""

    def __init__(
        self,
        choices: list[EncoderChoice],
        create: Callable[[], Any],
        add_tracks: Callable[[Any, EncoderChoice], Encoder],
    ) -> None:
        for self.choice in choices:
            self.container = create()
            try:
                self.encoder = add_tracks(self.container, self.choice)
                self.container.start_encoding()
                return
            except (ValueError, av.FFmpegError) as error:
                self.close()
                if isinstance(error, OSError) and error.errno not in _REFUSALS:
                    raise
        wanted, tried = self.choice.wanted, " or ".join({each.codec: 0 for each in choices})
        raise FileError(
            f"this format cannot hold {tried} of {wanted.width}x{wanted.height} at this rate; "
            "choose another --codec or format"
        )

    def close(self) -> None:
        with contextlib.suppress(av.FFmpegError):  # only after another error, which says more
            self.container.close()


def write_frames(
    path: Any, suffix: str, frames: Iterable[Pixels], rate: int, encoding: Encoding
) -> None:
    """Writes a new video of one or more 8-bit RGB frames, in constant memory."""
    codecs.check(encoding)
    muxer, first = MUXERS[suffix], next(rest := iter(frames))
    is_lossless = encoding.codec and codecs.fidelity_of(encoding.codec) == Fidelity.LOSSLESS
    height, width = first.shape[:2]
    wanted = VideoSpec(
        PixelLayout("gbr") if is_lossless else PixelLayout("yuv", block=(2, 2)), height, width
    )
    file = _File(
        codecs.choices(wanted, CONTAINERS[muxer], False, encoding),
        lambda: create(path, muxer, suffix),
        lambda container, choice: Encoder(container, choice, Fraction(rate)),
    )
    with contextlib.closing(file):
        for number, pixels in enumerate(itertools.chain([first], rest)):
            frame = av.VideoFrame(width, height, file.choice.layout.name)
            frame.colorspace, frame.color_range = file.choice.coding.tags
            frame.pts, frame.duration, frame.time_base = number, 1, Fraction(1, rate)
            yuv.fill(yuv.samples_of(frame), pixels)
            file.encoder.write(frame)
        file.encoder.finish()
        file.container.close()


class VideoWriter:
    """Writes a video like its source. The first result picks the codec, so it must come alone."""

    def __init__(
        self, path: Path, suffix: str, unpacker: FrameUnpacker, encoding: Encoding, losses: Losses
    ) -> None:
        self._path, self._suffix, self._muxer = path, suffix, MUXERS[suffix]
        self._source, self._for_masks = unpacker.reader, unpacker.for_masks
        self._encoding, self._losses = encoding, losses
        self._traits = CONTAINERS[self._muxer]
        self._packer = FramePacker(unpacker, self._traits.holds_rotation, losses)
        self._is_same_container = MUXERS.get(self._source.path.suffix.lower()) == self._muxer
        leaves_clock = self._source.has_clock and not self._is_same_container
        self._origin = self._source.start if leaves_clock or not self._traits.has_times else 0.0
        self._xmp = self._source.container.metadata.get(XMP) if self._muxer in QUICKTIME else None
        self._file: _File | None = None

    def frame_of(self, parts: list[FramePart], original: av.VideoFrame) -> av.VideoFrame:
        parts = [self._packer.as_stored(each) for each in parts]
        self._file = self._file or self._open(parts[0].pixels)
        return self._packer.frame_of(parts, original, self._file.choice)

    def _open(self, first: Pixels) -> _File:
        source, muxer = self._source, self._muxer
        others = [
            each
            for each in source.others
            if not is_remade(each) and (self._encoding.audio or each.type != "audio")
        ]
        tags = readback.tags_of(source.container)
        if self._xmp:
            del tags[XMP]
        # That way of writing tags holds any, such as a phone's; but no cover, and fewer read it.
        any_tags = bool(tags) and muxer in QUICKTIME and not any(map(is_cover, others))
        any_tags = any_tags and not readback.holds_tags(muxer, tags)

        def add_tracks(container: Any, choice: EncoderChoice) -> Encoder:
            container.metadata.update(tags)
            container.set_chapters(source.container.chapters())
            encoder = Encoder(container, choice, source.rate, source)
            self._tracks = Tracks(container, self._suffix, source, others)
            return encoder

        wanted = self._packer.wanted(first, self._encoding.depth)
        file = _File(
            codecs.choices(wanted, self._traits, self._is_same_container, self._encoding),
            lambda: create(self._path, muxer, self._suffix, any_tags),
            add_tracks,
        )
        self._losses.add(*self._tracks.lost)
        if not self._for_masks:
            self._losses.add(*self._shortfalls(file.choice))
        return file

    def _shortfalls(self, choice: EncoderChoice) -> Iterator[str]:
        wanted, fmt = choice.wanted, self._source.first.format
        if choice.fidelity < wanted.fidelity and not self._encoding.codec:
            fidelity = wanted.fidelity.name.lower()
            yield f"the {fidelity} codec, {wanted.codec}, which becomes {choice.codec}"
        elif (
            choice.fidelity == wanted.fidelity == Fidelity.LOSSLESS
            and choice.layout.family != wanted.layout.family
        ):
            yield f"the exact values, since {choice.codec} holds {choice.pixel_format} there"
        if (is_float(fmt) or bits_of(fmt) > choice.layout.bits) and not self._encoding.depth:
            depth = "floating point" if is_float(fmt) else f"{bits_of(fmt)} bits"
            yield f"the depth of {depth}, which becomes {choice.layout.bits} bits"
        is_coarser = np.greater(choice.layout.block, wanted.layout.block).any()
        if is_coarser and wanted.layout.family != "gray":
            yield f"the {wanted.layout.sampling} chroma, which becomes {choice.layout.sampling}"

    def write(self, item: Any) -> None:
        """Takes a frame from `frame_of`, or a packet of one of the source's other tracks."""
        assert self._file
        if isinstance(item, av.Packet):
            self._tracks.write(item, self._origin)
        else:
            self._file.encoder.write(item, self._origin)

    def finish(self) -> None:
        assert self._file
        self._file.encoder.finish()
        self._tracks.finish()
        self._file.container.close()
        if self._xmp:
            append_xmp(self._path, self._xmp)
        if self._file.encoder.has_moved_frames:
            self._losses.add("the frames' uneven times")
        if self._for_masks:
            return
        written = VideoReader(
            self._path, sys.maxsize, self._traits.demuxer or self._muxer, is_check=True
        )
        with contextlib.closing(written):
            carried, coding = self._tracks.carried, self._file.choice.coding
            is_rotated = not self._traits.holds_rotation
            self._losses.add(*readback.missing(self._source, carried, written, coding, is_rotated))

    def close(self) -> None:
        if self._file:
            self._file.close()
