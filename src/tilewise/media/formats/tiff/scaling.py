"""A scaled page's place on the map and pixel size, corrected to describe the same scene."""

import re
from collections.abc import Sequence

import numpy as np

from tilewise.media.formats.tiff import stacks
from tilewise.media.picture import Picture

_PIXEL_SCALE, _TIEPOINTS, _TRANSFORMATION, _GEO_KEYS = 33550, 33922, 34264, 34735
_CORRECTED = {_PIXEL_SCALE: 3, _TIEPOINTS: 6, _TRANSFORMATION: 16}
"""The tags of geolocation that can be corrected, and how many numbers make one entry."""
_DOUBLE, _RASTER_TYPE, _PIXEL_IS_POINT = 12, 1025, 2
_OME_SIZE = rb"""(\sPhysicalSize([XY])=["'])(\d+\.?\d*(?:[eE][-+]?\d+)?)"""
_IMAGEJ_ORIGIN = rb"(?m)(^([xy])origin=)(-?\d+\.?\d*(?:[eE][-+]?\d+)?)"
_OME_REGIONS = rb"(?s)<((?:\w+:)?ROI(?:Ref)?)(?:\s[^<>]*?)?(?:/>|>.*?</\1>)"
_IMAGEJ_REGIONS = {"ROI", "Overlays"}


def is_corrected(page: Picture, code: int, kind: int, data: bytes) -> bool:
    is_whole = code in _CORRECTED and kind == _DOUBLE and not len(data) % (8 * _CORRECTED[code])
    return bool(page.scale and is_whole)


def geolocation(page: Picture, code: int, data: bytes) -> bytes:
    """The value of a tag that `is_corrected`."""
    values = np.frombuffer(data, "<f8").reshape(-1, _CORRECTED[code]).copy()
    scale, corner = np.array(page.scale), -0.5 * _counts_from_centres(page)
    if code == _PIXEL_SCALE:
        values[:, :2] /= scale
    elif code == _TIEPOINTS:
        values[:, :2] = (values[:, :2] - corner) * scale + corner
    else:
        to_old = np.diag([*1 / scale, 1, 1])
        to_old[:2, 3] = corner - corner / scale
        values = values.reshape(-1, 4, 4) @ to_old
    return values.astype("<f8").tobytes()


def _counts_from_centres(page: Picture) -> bool:
    """Whether the position (0, 0) is the first pixel's centre, and not its corner."""
    data = next((data for code, _, data in page.native["tags"] if code == _GEO_KEYS), b"")
    keys = np.frombuffer(data[: len(data) // 8 * 8], "<u2").reshape(-1, 4)[1:]
    return any(key[0] == _RASTER_TYPE and key[3] == _PIXEL_IS_POINT for key in keys)


def with_pixel_size(pages: Sequence[Picture]) -> tuple[list[Picture], list[str]]:
    """Corrects a stack's pixel size, and removes and names the regions drawn on it."""
    has_unit = stacks.states_pixel_size(pages[0].native.get("description", b""))
    corrected, regions = zip(*(_corrected(page, has_unit) for page in pages), strict=True)
    return [*corrected], ["the regions drawn on it"] * any(regions)


def _corrected(page: Picture, has_unit: bool) -> tuple[Picture, int]:
    if not page.scale or page.format != "TIFF":
        return page, 0
    native, factors = dict(page.native), dict(zip(b"xy", page.scale, strict=True))

    def scaled(found: re.Match[bytes]) -> bytes:
        factor = factors[found[2].lower()[0]]
        return b"%s%r" % (
            found[1],
            float(found[3]) * (factor if found[2].islower() else 1 / factor),
        )

    regions = len(_IMAGEJ_REGIONS & {*(native["imagej"] or ())})
    if regions:
        native["imagej"] = {k: v for k, v in native["imagej"].items() if k not in _IMAGEJ_REGIONS}
    if stacks.is_structured(description := native["description"]):
        description = re.sub(_IMAGEJ_ORIGIN, scaled, re.sub(_OME_SIZE, scaled, description))
        native["description"], count = re.subn(_OME_REGIONS, b"", description)
        regions += count
    if native["resolution"] != (1, 1) or has_unit:
        native["resolution"] = tuple(np.multiply(native["resolution"], page.scale).tolist())
    return page.replace(native=native), regions
