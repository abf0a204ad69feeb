"""The descriptions in which ImageJ, OME and tifffile say how pages make up a stack."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.dom import minidom
from xml.parsers.expat import ExpatError

import numpy as np
import tifffile

from tilewise.files import FileError
from tilewise.media.chunked import Chunked
from tilewise.media.picture import Picture

NAME = "the stack's axes and spacing"

_PIXEL_SIZE = rb"""(?m)\sPhysicalSize[XY](Unit)?=["'].*?["']|^y?unit=.*\n?"""
_OME_TYPES = {"float32": "float", "float64": "double", "bool": "bit"}
_OME_INTEGERS = {"int8", "int16", "int32", "uint8", "uint16", "uint32"}


def _is_imagej(description: bytes) -> bool:
    return description.startswith((b"ImageJ=", b"SCIFIO="))


def _is_ome(description: bytes) -> bool:
    return description.rstrip().endswith(b"OME>")


def _is_shaped(description: bytes) -> bool:
    return description.startswith(b"{") and b'"shape":' in description


def is_structured(description: bytes) -> bool:
    return _is_imagej(description) or _is_ome(description) or _is_shaped(description)


def has_axes(description: bytes) -> bool:
    """Whether a description says more than an array's shape."""
    return is_structured(description) and not re.fullmatch(rb'{"shape": [^"]*}', description)


def _elements(parent: Any, name: str) -> list[Any]:
    return list(parent.getElementsByTagNameNS("*", name))


def _file_of(planes: Any, this_file: str) -> str:
    """The file with an OME `TiffData` element's planes. A renamed file is known by its UUID."""
    identity = planes.ownerDocument.documentElement.getAttribute("UUID")
    for link in _elements(planes, "UUID"):
        if not link.firstChild or link.firstChild.data.strip() != identity:
            return str(link.getAttribute("FileName") or this_file)
    return this_file


def companions(description: bytes, this_file: str) -> tuple[str, ...]:
    if not _is_ome(description) or not re.search(b"FileName|MetadataFile", description):
        return ()
    try:
        document = minidom.parseString(description)
    except ExpatError:
        return ()
    names = [_file_of(each, this_file) for each in _elements(document, "TiffData")]
    names += [each.getAttribute("MetadataFile") for each in _elements(document, "BinaryOnly")]
    return tuple(name for name in dict.fromkeys(names) if name != this_file)


def states_pixel_size(description: bytes) -> bool:
    return is_structured(description) and bool(re.search(_PIXEL_SIZE, description))


def without_pixel_size(pages: Sequence[Picture]) -> list[Picture] | None:
    """Removes a stated pixel size from pages that a function gave a new size; None if none is."""
    descriptions = [page.native.get("description", b"") for page in pages]
    stated = any(map(states_pixel_size, descriptions)) and not any(page.scale for page in pages)
    if not stated or all(page.native["read"][0][:2] == page.pixels.shape[:2] for page in pages):
        return None

    def unscaled(description: bytes) -> bytes:
        if _is_imagej(description) and b"zunit=" not in description:  # Z's spacing still holds
            description = re.sub(rb"(?m)^unit=", b"zunit=", description)
        return re.sub(_PIXEL_SIZE, b"", description)

    return [
        page.replace(
            dpi=None,
            native={**page.native, "description": unscaled(description), "resolution": None},
        )
        for page, description in zip(pages, descriptions, strict=True)
    ]


def updated(page: Picture, pages: Sequence[Picture], stored: tuple[int, ...]) -> bytes | None:
    """The description of `page` as it is written, in the shape `stored`; None if none is true."""
    description: bytes = page.native.get("description", b"")
    shape, dtype = page.native.get("read", ((), None))
    try:
        if _is_ome(description):
            return _ome(description, page, pages) if page is pages[0] else b""
        if _is_shaped(description):
            return _shaped(json.loads(description), shape, page, stored)
    except (ExpatError, LookupError, ValueError):
        return None
    if _is_imagej(description) and dtype != page.pixels.dtype:
        return re.sub(rb"(?m)^(min|max)=.*\n?", b"", description)
    return description


def _shaped(fields: Any, read: tuple[int, ...], page: Picture, stored: tuple[int, ...]) -> bytes:
    fields.pop("truncated", None)
    before = (read[-1], *read[:-1]) if page.native["is_planar"] else read
    if before != stored:
        leading = len(fields["shape"]) - len(before)
        if tuple(fields["shape"][leading:]) != before:
            raise ValueError("its last axes are not those of a page")
        fields["shape"][leading:] = stored
        if "axes" in fields and len(stored) != len(before):
            fields["axes"] = fields["axes"][:leading] + "YXS"[: len(stored)]
    return json.dumps(fields).encode()


def _ome(description: bytes, first: Picture, pages: Sequence[Picture]) -> bytes:
    """Points OME-XML at the written pages, and at other files only if the set stays together."""
    document: Any = minidom.parseString(description)
    this_file, is_set = first.native["origin"][0], bool(first.companions)
    indices = {page.native["origin"]: index for index, page in enumerate(pages)}
    if _elements(document, "BinaryOnly") and not is_set:
        raise LookupError("it is described in another file")
    for image in _elements(document, "Pixels"):
        page = first
        for planes in _elements(image, "TiffData"):
            name = _file_of(planes, this_file)
            if name != this_file and is_set:
                continue
            index = indices[name, int(planes.getAttribute("IFD") or 0)]
            if not planes.hasAttribute("IFD") and not planes.hasAttribute("PlaneCount"):
                planes.setAttribute("PlaneCount", str(sum(file == name for file, _ in indices)))
            planes.setAttribute("IFD", str(index))
            page = pages[index]
            for link in () if is_set else _elements(planes, "UUID"):
                planes.removeChild(link)
        _describe(image, page)
    if not is_set and document.documentElement.hasAttribute("UUID"):
        document.documentElement.removeAttribute("UUID")  # the set's other files know it by that
    return bytes(document.toxml("utf-8"))


def _describe(image: Any, page: Picture) -> None:
    """Brings an OME `Pixels` element up to date."""
    shape, dtype = page.native["read"]
    name, samples = page.pixels.dtype.name, math.prod(shape[2:])
    changes = {"SizeY": page.pixels.shape[0], "SizeX": page.pixels.shape[1], "BigEndian": "false"}
    if dtype != page.pixels.dtype:
        changes["Type"] = name if name in _OME_INTEGERS else _OME_TYPES[name]
    if image.hasAttribute("SignificantBits") and (dtype != page.pixels.dtype or page.bits):
        changes["SignificantBits"] = page.bits or 8 * page.pixels.dtype.itemsize
    if samples != page.channels or isinstance(page.pixels, Chunked):  # written by whole pixels
        changes["Interleaved"] = str(page.channels > 1).lower()
    if samples != page.channels:
        changes["SizeC"] = int(image.getAttribute("SizeC")) // samples * page.channels
        for channel in _elements(image, "Channel"):
            channel.setAttribute("SamplesPerPixel", str(page.channels))
    for attribute, value in changes.items():
        image.setAttribute(attribute, str(value))


def volumes(path: Path, pages: Sequence[Picture]) -> Iterator[list[int]]:
    """Yields the indices in `pages` of each Z stack, such as one for each time and channel."""
    indices = {page.native["origin"]: index for index, page in enumerate(pages)}
    with tifffile.TiffFile(path) as tiff:
        for series in tiff.series:
            rank = len(series.axes.rstrip("S").removesuffix("YX"))
            rank -= series.keyframe.axes[0] == "S"
            axes, shape = series.axes[:rank], series.shape[:rank]
            if "Z" not in axes and len(axes) != 1:
                raise FileError(f"its axes are {series.axes}, with no Z to filter along")
            planes: list[Any] = list(series.pages)
            origins = [each and (each.parent.filename, each.index) for each in planes]
            if len(planes) < math.prod(shape):  # only the first plane has a page
                origins = [(origins[0][0], origins[0][1] + n) for n in range(math.prod(shape))]
            if not all(each in indices for each in origins):
                raise FileError("its stack goes on in other files; give this file alone as IN")
            grid = np.reshape([indices[each] for each in origins], shape)
            grid = np.moveaxis(grid, max(axes.find("Z"), 0), -1)
            yield from grid.reshape(-1, grid.shape[-1]).tolist()
