"""The files beside a picture in which GDAL keeps its nodata, its mask and its georeferencing."""

import contextlib
import os
from pathlib import Path
from xml.etree import ElementTree

from tilewise.files import FileError, errors_about
from tilewise.media.chunked import mapped
from tilewise.media.formats import image_files
from tilewise.media.picture import Picture

_AUX_XML, _MASK, _OVERVIEWS = ".aux.xml", ".msk", ".ovr"
_GEOLOCATION, _NODATA = ["GeoTransform", "GCPList"], "PAMRasterBand/NoDataValue"


def _beside(source: Path, *endings: str) -> list[Path]:
    paths = (source.parent / (source.name + each) for each in endings)
    return [each for each in paths if os.path.isfile(each)]


def _world_files(source: Path) -> list[Path]:
    suffix = source.suffix
    short = suffix[:2] + suffix[-1:] + ("W" if suffix.isupper() else "w")
    return _beside(source.parent / source.stem, *dict.fromkeys((short, f"{suffix}w", ".wld")))


def _aux_xml(path: Path) -> ElementTree.Element:
    with errors_about(path, "it cannot be read"):
        return ElementTree.fromstring(path.read_bytes())


def with_holes(
    page: Picture, source: Path, files: contextlib.ExitStack, max_pixels: int
) -> Picture:
    """Adds the nodata value and the mask from the files beside `source`."""
    for path in _beside(source, _AUX_XML):
        found = _aux_xml(path).iterfind(_NODATA)
        with errors_about(path, "it cannot be read"):
            values = [float(each.text or "") for each in found]
            if len({*map(str, values)}) > 1:
                raise FileError("its bands have different nodata values; filter each alone")
        page = page.replace(nodata=values[0]) if values else page
    for path in _beside(source, _MASK) if page.valid is None else ():
        mask = files.enter_context(image_files.opened(path, max_pixels))[0].pixels
        if mask.shape != page.pixels.shape[:2]:
            with errors_about(path):
                raise FileError("it is not one mask of the picture's size")
        page = page.replace(valid=mapped(lambda each: each != 0, mask))
    return page


def left_behind(source: Path) -> list[str]:
    """Names the sidecar files that a result under another name lacks."""
    return _named(_world_files(source) + _beside(source, _AUX_XML, _OVERVIEWS))


def outdated(source: Path, is_resized: bool, has_new_nodata: bool) -> list[str]:
    """Names the sidecar files that would be untrue of a result that replaced `source`."""
    stale = _beside(source, _OVERVIEWS)
    stale += _world_files(source) + _beside(source, _MASK) if is_resized else []
    changed = _GEOLOCATION * is_resized + [_NODATA] * has_new_nodata
    for path in _beside(source, _AUX_XML):
        stale += [path] if any(_aux_xml(path).findall(each) for each in changed) else []
    return _named(stale)


def _named(paths: list[Path]) -> list[str]:
    return [f"the file beside it, {each.name}" for each in paths]
