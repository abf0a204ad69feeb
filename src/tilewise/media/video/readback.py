"""Finding what a finished video lacks, by reading it back.

Muxers drop what they cannot hold without a word, and differ from one version to the next.
"""

import io
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import av
import numpy as np
from av.stream import Disposition

from tilewise.files import printable
from tilewise.media.video import yuv
from tilewise.media.video.containers import create, open_container
from tilewise.media.video.reader import VideoReader, codec_of, is_cover

_OF_THE_OLD_FILE = (
    "encoder", "software", "duration", "bps", "number_of_", "_statistics_", "alpha_mode",
    "major_brand", "minor_version", "compatible_brands", "vendor_id",
    "uid", "generation_uid", "product_", "toolkit_", "application_platform", "company_name",
    "operational_pattern", "material_package_umid", "file_package_umid", "modification_date",
)  # fmt: skip
"""Prefixes of the tags that describe an encoding or its muxer, and not the recording."""
_OF_A_TRACK = "handler_name", "creation_time", "mimetype", "filename"
"""Tags that muxers make up for each track."""
_OF_A_PLAYER = "WLOC", "SelO", "AllF", "SDLN", "smrd", "hnti", "hinf", "free", "skip"
"""User data that says nothing of the recording."""


def tags_of(holder: Any) -> dict[str, str]:
    return {
        # FFmpeg joins the header's time to the tag's.
        key: text.partition(";")[0] if key == "creation_time" else text
        for key, text in holder.metadata.items()
        if not key.lower().startswith(_OF_THE_OLD_FILE)
    }


def track_name(stream: Any) -> str:
    if is_cover(stream):
        return "the cover art"
    if stream.type == "attachment":
        return f"the attachment {printable(stream.name or '')}"
    return " ".join(filter(None, ("the", codec_of(stream), stream.type, f"track {stream.index}")))


def holds_tags(muxer: str, tags: Mapping[str, str]) -> bool:
    file = io.BytesIO()
    with create(file, muxer) as trial:
        trial.metadata.update(tags)
        stream = trial.add_stream("mpeg4", width=16, height=16)
        trial.mux([*stream.encode(av.VideoFrame(16, 16)), *stream.encode()])
    file.seek(0)
    with open_container(file, "r", muxer, {}) as written:
        return set(tags.values()) <= set(written.metadata.values())


def missing(
    source: VideoReader,
    carried: list[Any],
    result: VideoReader,
    coding: yuv.Coding,
    is_rotated: bool,
) -> Iterator[str]:
    """Names what `result` lacks. Its pictures were written in `coding`, upright if `is_rotated`."""
    frames = (each for each in result.rest if isinstance(each, av.VideoFrame))
    for _ in itertools.islice(frames, max(source.side_data.values(), default=0)):
        pass
    yield from (name for name in source.side_data if name not in result.side_data)
    if not np.allclose(
        coding.from_rgb(),
        yuv.coding_of(result.first)._replace(family=coding.family, bits=coding.bits).from_rgb(),
    ):
        yield "the tags of colour space and range"
    kept = _properties(result, False)
    for name, value in _properties(source, is_rotated).items():
        if value and value != kept[name]:
            yield name
    present = Counter(map(_role, result.others))
    for each in carried:
        present[_role(each)] -= 1
        if present[_role(each)] < 0:
            yield track_name(each)
    yield from _missing_tags(source, carried, result)
    if boxes := _unknown_boxes(source):
        yield f"the user data {printable(', '.join(boxes))}"


def _unknown_boxes(source: VideoReader) -> list[str]:
    """QuickTime's user data that FFmpeg has no tag for, such as a camera maker's."""
    if not source.container.format.name.startswith("mov"):
        return []
    with open_container(source.path, "r", "mov", {"export_all": "1"}) as container:
        keys = [key for key in container.metadata if key not in source.container.metadata]
    names = dict.fromkeys(key.partition("-")[0].replace("[169]", "©") for key in keys)
    return [each for each in names if each not in _OF_A_PLAYER]


def _role(stream: Any) -> str:
    return "cover" if is_cover(stream) else str(stream.type)


def _properties(video: VideoReader, is_rotated: bool) -> dict[str, Any]:
    first, aspect = video.first, float(video.aspect)
    aspect = 1 / aspect if is_rotated and video.is_sideways else aspect
    return {
        "the rotation": not is_rotated and video.orientation > 1 and video.orientation,
        "the pixel aspect": aspect != 1 and f"{aspect:.2f}",
        "the interlacing flag": video.is_interlaced and (video.is_top_first,),
        "the colour primaries tag": first.color_primaries != yuv.UNSPECIFIED
        and first.color_primaries,
        "the transfer function tag": first.color_trc != yuv.UNSPECIFIED and first.color_trc,
        "the chapters": [each["metadata"].get("title", "") for each in video.container.chapters()],
    }


def _missing_tags(
    source: VideoReader, carried: Iterable[Any], result: VideoReader
) -> Iterator[str]:
    """Names lost tags and flags. Tags match by text, since containers rename and move them."""
    holders = result.container, *result.container.streams
    texts = {text for each in holders for text in tags_of(each).values()} | {"", "und"}
    tags = list(tags_of(source.container).items())
    for stream in (source.stream, *carried):
        tags += [pair for pair in tags_of(stream).items() if pair[0].lower() not in _OF_A_TRACK]
    if lost := dict.fromkeys(key.lower() for key, text in tags if text not in texts):
        yield f"the tag{'s' * (len(lost) > 1)} {printable(', '.join(lost))}"
    flags = Disposition(0)
    for stream in carried:
        flags |= stream.disposition & ~(Disposition.default | Disposition.attached_pic)
    for stream in result.others:
        flags &= ~stream.disposition
    yield from (f"a track's {each.name} flag" for each in flags)
