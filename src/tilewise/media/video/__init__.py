"""Video, through PyAV. This module itself does not need PyAV."""

import importlib.util
from pathlib import Path

import tilewise as tw
from tilewise.errors import error_like

MUXERS = {
    ".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm",
    ".avi": "avi", ".ts": "mpegts", ".mts": "mpegts", ".m2ts": "mpegts", ".m2t": "mpegts",
    ".mpg": "vob", ".mpeg": "vob", ".vob": "vob", ".wmv": "asf", ".asf": "asf", ".flv": "flv",
    ".3gp": "3gp", ".ogv": "ogg", ".mxf": "mxf", ".nut": "nut", ".dv": "dv",
    ".y4m": "yuv4mpegpipe", ".h264": "h264", ".hevc": "hevc",
}  # fmt: skip
"""FFmpeg's name for the container that each extension stands for."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in MUXERS


def require_pyav() -> None:
    if not importlib.util.find_spec("av"):
        raise error_like(ImportError)("video needs PyAV: pip install 'tilewise[video]'")


def best_device() -> str:
    """The device for a long job: the first GPU that is not emulated, or else the CPU."""
    return next((str(each) for each in tw.devices()[1:] if not each.is_software), "cpu")
