"""What a frame carries beside its picture: side data, and the flags of interlacing."""

from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.filter import Graph
from av.sidedata.sidedata import SideDataContainer

DOLBY_VISION = "the Dolby Vision data"
_CAPTIONS, _HDR10_PLUS, _TIMECODES = (
    "the closed captions",
    "the HDR10+ data",
    "the frames' timecodes",
)
_NAMES = {
    "MASTERING_DISPLAY_METADATA": "the HDR mastering data",
    "CONTENT_LIGHT_LEVEL": "the HDR light levels",
    "AMBIENT_VIEWING_ENVIRONMENT": "the HDR viewing environment",
    "DOVI_RPU_BUFFER": DOLBY_VISION,
    "DOVI_METADATA": DOLBY_VISION,
    "DYNAMIC_HDR_PLUS": _HDR10_PLUS,
    "DYNAMIC_HDR_VIVID": "the HDR Vivid data",
    "ICC_PROFILE": "the ICC profile",
    "SPHERICAL": "the 360-degree projection",
    "STEREO3D": "the stereoscopic layout",
    "A53_CC": _CAPTIONS,
    "S12M_TIMECODE": _TIMECODES,
}
OF_EACH_FRAME = frozenset((_CAPTIONS, _HDR10_PLUS, _TIMECODES))
"""The side data that an encoder takes from each frame."""
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8,
}  # fmt: skip
"""EXIF's number for the signs of a display matrix."""
PROGRESSIVE = 1
TOP_FIRST, BOTTOM_FIRST = (2, 4), (3, 5)
"""FFmpeg's two numbers for each order of fields."""


def side_data(frame: av.VideoFrame) -> Any:
    """A frame's side data. `frame.side_data` would make a cycle, which keeps the picture alive."""
    make: Any = SideDataContainer
    return make(frame)


def names_in(frame: av.VideoFrame) -> set[str]:
    return {_NAMES[each.name] for each in side_data(frame) if each.name in _NAMES}


def _integers(frame: av.VideoFrame, kind: str) -> list[int]:
    data = side_data(frame).get(kind)
    return [] if data is None else np.frombuffer(data, np.int32).tolist()


def display_matrix(frame: av.VideoFrame) -> list[int] | None:
    return _integers(frame, "DISPLAYMATRIX") or None


def orientation_of(matrix: list[int] | None) -> int:
    return _ORIENTATIONS.get(tuple(np.sign(matrix)[[0, 1, 3, 4]].tolist()), 1) if matrix else 1


def hdr_options(frame: av.VideoFrame, codec: str, options: dict[str, str]) -> dict[str, str]:
    """Adds the frame's HDR10 data to `options`, PyAV's only way to pass it to an encoder."""
    keys = {
        "h264": ("x264-params", "mastering-display", "cll"),
        "hevc": ("x265-params", "master-display", "max-cll"),
        "av1": ("svtav1-params", "mastering-display", "content-light"),
    }
    if codec not in keys:
        return options
    key, display_key, light_key = keys[codec]
    settings = [options[key]] if key in options else []
    display = _integers(frame, "MASTERING_DISPLAY_METADATA")
    if display and all(display[20:22]):  # it has both primaries and luminance
        *colours, darkest, brightest = map(Fraction, display[:20:2], display[1:20:2])

        def pairs(values: list[Fraction], unit: int) -> list[str]:
            texts = [str(float(v) if codec == "av1" else round(v * unit)) for v in values]
            return [f"({x},{y})" for x, y in zip(texts[::2], texts[1::2], strict=True)]

        red, green, blue, white = pairs(colours, 50000)
        (luminance,) = pairs([brightest, darkest], 10000)
        settings.append(f"{display_key}=G{green}B{blue}R{red}WP{white}L{luminance}")
    if light := _integers(frame, "CONTENT_LIGHT_LEVEL"):
        settings.append(f"{light_key}={light[0]},{light[1]}")
    return {**options, key: ":".join(settings)} if settings else options


def _through_filter(frame: av.VideoFrame, name: str, arguments: str) -> Any:
    graph = Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base=str(frame.time_base),
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
    )
    graph.link_nodes(source, graph.add(name, arguments), graph.add("buffersink")).configure()
    graph.vpush(frame)
    try:
        return graph.vpull()
    except BlockingIOError:
        return None


def is_top_first(frame: av.VideoFrame) -> bool:
    """Reads the top-field-first flag through a filter, since PyAV does not expose it."""
    return _through_filter(frame, "select", "eq(interlace_type,TOPFIRST)") is not None


def flagged(frame: av.VideoFrame, top_first: bool) -> av.VideoFrame:
    marked: av.VideoFrame = _through_filter(frame, "setfield", "tff" if top_first else "bff")
    return marked
