"""Opening files, and what each kind of container is usually written with."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import av


class Container(NamedTuple):
    defaults: tuple[str, ...]
    """Video codecs. The later ones are for pictures that the first would lose something of."""
    usual: tuple[str, ...] | None = ()
    """Further codecs that players expect in the container; None for all."""
    sound: str | None = "aac"
    """The encoder for sound that cannot be copied."""
    subtitles: str | None = None
    copies: tuple[str, ...] | None = None
    """The codecs of the tracks that the container can hold, where FFmpeg would not say."""
    has_times: bool = True
    holds_rotation: bool = False
    holds_vpx_alpha: bool = False
    """VP8 and VP9 leave their alpha for the container to store."""
    demuxer: str | None = None


_MP4 = Container(("h264",), ("hevc", "av1"), subtitles="mov_text", holds_rotation=True)
_MPEG_SOUND = "mp2", "mp3", "ac3", "dts"
_PCM = "pcm_s16le", "pcm_s24le"
_BARE: dict[str, Any] = {"sound": None, "copies": (), "has_times": False}
_MATROSKA: dict[str, Any] = {"holds_rotation": True, "holds_vpx_alpha": True}
CONTAINERS = {
    "mp4": _MP4,
    "3gp": _MP4,
    "mov": _MP4._replace(
        defaults=("h264", "prores"), usual=("hevc", "dnxhd", "cfhd", "qtrle", "png", "v210")
    ),
    "matroska": Container(("h264", "ffv1"), None, "flac", "ass", **_MATROSKA),
    "webm": Container(("vp9", "av1"), ("vp8",), "libopus", "webvtt", **_MATROSKA),
    "avi": Container(
        ("h264", "ffv1"),
        ("mpeg4", "mjpeg", "dvvideo", "huffyuv", "utvideo", "magicyuv"),
        "libmp3lame",
        has_times=False,
    ),
    "mpegts": Container(
        ("h264",),
        ("hevc", "mpeg2video"),
        copies=(
            *_MPEG_SOUND, "aac", "aac_latm", "eac3", "truehd", "opus", "pcm_bluray",
            "dvb_subtitle", "hdmv_pgs_subtitle", "klv", "timed_id3",
        ),
    ),
    "vob": Container(
        ("mpeg2video",), (), "ac3", copies=(*_MPEG_SOUND, "pcm_dvd", "dvd_subtitle"), demuxer="mpeg"
    ),
    "asf": Container(("wmv2",), sound="wmav2"),
    "flv": Container(("h264",)),
    "ogg": Container(("vp8",), sound="libopus"),
    "mxf": Container(
        ("mpeg2video", "prores", "ffv1"), ("dnxhd",), "pcm_s24le", copies=_PCM, has_times=False
    ),
    "nut": Container(("h264", "ffv1"), None, "flac"),
    "dv": Container(("dvvideo",), (), "pcm_s16le", copies=_PCM[:1], has_times=False),
    "yuv4mpegpipe": Container(("rawvideo",), **_BARE),
    "h264": Container(("h264",), **_BARE),
    "hevc": Container(("hevc",), **_BARE),
}  # fmt: skip
"""The containers, by FFmpeg's name for the muxer."""
QUICKTIME = "mp4", "mov", "3gp"
XMP = "xmp"
"""The tag in which FFmpeg gives QuickTime's XMP, which it cannot write."""
_XMP_BOX = b"uuid" + bytes.fromhex("be7acfcb97a942e89c71999491e3afac")


def append_xmp(path: Path, xmp: str) -> None:
    box = _XMP_BOX + xmp.encode(errors="surrogateescape")
    with open(path, "ab") as file:
        file.write((4 + len(box)).to_bytes(4) + box)


def open_container(
    file: Any, mode: Any, muxer: str | None, settings: dict[str, str], **keywords: Any
) -> Any:
    # Tags that are not UTF-8 pass through. PyAV 19 always does so.
    if av.__version__.startswith("18."):
        keywords["metadata_errors"] = "surrogateescape"
    if not isinstance(file, io.IOBase):
        # Without the prefix, FFmpeg would take a name with a colon for a protocol.
        file = f"file:{Path(file).absolute()}"
    return av.open(file, mode, muxer, container_options=settings, **keywords)


def create(file: Any, muxer: str, suffix: str = "", any_tags: bool = False) -> Any:
    options = {"mpegts_m2ts_mode": "1"} if suffix in (".mts", ".m2ts") else {}
    if muxer in QUICKTIME and not isinstance(file, io.IOBase):  # faststart opens the file again
        options["movflags"] = "+faststart" + "+use_metadata_tags" * any_tags
    if muxer == "yuv4mpegpipe":
        options["strict"] = "unofficial"  # for more than 8 bits
    return open_container(file, "w", muxer, options)
