"""OpenEXR, through its reference library. Channels beside the colours are copied, not filtered."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import OpenEXR

from tilewise.files import FileError
from tilewise.media.formats import EXR, only_page
from tilewise.media.picture import LINEAR, Picture, check_size

_NAMES = {1: "Y", 2: "YA", 3: "RGB", 4: "RGBA"}
_REBUILT = {"channels", "compression", "type", "tiles", "chunkCount", "lineOrder", "preview"}
_WINDOWS = {"dataWindow", "displayWindow"}
_USUAL = {*_WINDOWS, "pixelAspectRatio", "screenWindowCenter", "screenWindowWidth", "name"}


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    headers = OpenEXR.File(file, header_only=True)
    windows = (part.header["dataWindow"] for part in headers.parts)
    check_size(sum(int(np.prod(b - a + 1, dtype=float)) for a, b in windows), max_pixels)
    file.seek(0)
    with contextlib.redirect_stdout(io.StringIO()):  # it prints, and leaves out, a damaged part
        whole = OpenEXR.File(file, separate_channels=True)
    if len(whole.parts) < len(headers.parts):
        raise EOFError("its pixels cannot be read")
    header = {name: value for name, value in whole.header().items() if name not in _REBUILT}
    planes = {name: channel.pixels for name, channel in whole.channels().items()}
    if any(each.dtype == object for each in planes.values()) or "RY" in planes:
        raise FileError("deep and luminance-chroma EXR are not supported; save it as flat RGB")
    colours = next((each for each in ("RGBA", "RGB", "YA", "Y") if {*each} <= planes.keys()), None)
    names = [*(colours or planes)]
    pixels = np.stack([planes[name] for name in names], -1) if names[1:] else planes[names[0]]
    others = {name: each for name, each in planes.items() if name not in names}
    lost = [f"{len(whole.parts) - 1} more part(s)"] * (len(whole.parts) > 1)
    if has_alpha := bool(colours and colours.endswith("A")):
        pixels = pixels.astype(np.float32)  # so that multiplying again restores each half float
        light, opacity = pixels[..., :-1], pixels[..., -1:]
        lost += ["the light of wholly transparent pixels"] * bool((light * (opacity == 0)).any())
        np.divide(light, opacity, out=light, where=opacity != 0)
    parts = [LINEAR, *["the header's attributes"] * bool(header.keys() - _USUAL)]
    native = {
        "header": header,
        "types": {name: planes[name].dtype for name in names},
        "others": others,
        "read": (pixels.shape, pixels.dtype),
    }
    picture = Picture(pixels, has_alpha, has_bands=not colours, native=native, lost=tuple(lost))
    return [picture.replace(native_parts=(*parts, *_named(others)))]


def _named(channels: dict[str, Any]) -> list[str]:
    return [f"the channels {', '.join(channels)}"] * bool(channels)


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> list[str]:
    page, lost = only_page(pages, EXR), []
    pixels, native = np.atleast_3d(page.pixels), page.native
    header, others = dict(native.get("header", ())), native.get("others", {})
    shape, dtype = native.get("read", (pixels.shape, None))
    if shape[:2] != pixels.shape[:2]:
        header = {name: value for name, value in header.items() if name not in _WINDOWS}
        lost, others = _named(others), {}
    if page.scale and "xDensity" in header:
        header["xDensity"] *= page.scale[0]
    types = native.get("types", {})
    names = [*(types if len(types) == page.channels else _NAMES.get(page.channels, ""))]
    names = names or [f"band{index:04}" for index in range(page.channels)]
    if page.has_alpha:
        pixels = np.dstack([pixels[..., :-1] * pixels[..., -1:], pixels[..., -1]])
    planes = {}
    for index, name in enumerate(names):
        plane, stored = pixels[..., index], types.get(name, pixels.dtype)
        fits = (
            dtype == pixels.dtype
            and stored.kind == "f"
            and abs(plane).max() <= np.finfo(stored).max
        )
        planes[name] = np.ascontiguousarray(plane, stored if fits else None)
    header |= {"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage}
    encoded = io.BytesIO()
    OpenEXR.File(header, others | planes).write(encoded)
    file.write(encoded.getbuffer())
    return lost
