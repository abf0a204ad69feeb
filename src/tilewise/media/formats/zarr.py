"""Zarr stores: one array, or an OME-Zarr image at its full resolution."""

import contextlib
import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewise.errors import error_like
from tilewise.files import FileError
from tilewise.media.chunked import ChunkCache, Chunked, read_ahead
from tilewise.media.picture import Picture, check_array, stacked

try:
    import zarr
except ImportError:
    raise error_like(ImportError)("Zarr needs a package: pip install 'tilewise[zarr]'") from None

_LETTERS = {"y": "H", "lat": "H", "latitude": "H", "x": "W", "lon": "W", "longitude": "W"}
_XARRAY_AXES = "_ARRAY_DIMENSIONS"
_SIDE = 512


def read(folder: Path, max_pixels: int) -> list[Picture]:
    node: Any = zarr.open(folder, mode="r")
    array: Any = node
    names: Any = None
    group, lost = None, []
    if isinstance(node, zarr.Group):
        group = copy.deepcopy(node.attrs.asdict())
        image = _image_in(group)
        if image is None:
            inside = ", ".join(f"{folder.name}/{name}" for name in sorted(node.array_keys())[:3])
            raise FileError(f"it is a group; name an array in it, such as {inside or 'PATH/0'}")
        full, *reduced = (each["path"] for each in image["datasets"])
        del image["datasets"][1:]
        array = node[full]
        names = [each if isinstance(each, str) else each["name"] for each in image.get("axes", ())]
        names = names or [*"tczyx"][-array.ndim :]
        others = sorted({*node.keys()} - {each.split("/")[0] for each in (full, *reduced)})
        lost = ["the smaller resolutions"] * bool(reduced) + [f"its {name}/" for name in others]
    check_array(array.shape, array.dtype, max_pixels)
    attributes, array_names = array.attrs.asdict(), getattr(array.metadata, "dimension_names", None)
    nodata = attributes.get("nodata", attributes.get("_FillValue"))
    if nodata is None and _XARRAY_AXES in attributes:
        nodata = array.fill_value
    names = names or array_names or attributes.get(_XARRAY_AXES) or ()
    layout = "".join(_LETTERS.get(str(name).lower(), "N") for name in names)
    return [
        Picture(
            _pixels_of(array),
            layout=layout if layout.count("H") == layout.count("W") == 1 else None,
            nodata=float(nodata) if isinstance(nodata, int | float | np.number) else None,
            native={"array": array, "group": group, "names": names},
            native_parts=("the store's attributes",)
            * bool(attributes.keys() - {"nodata"} or group),
            lost=tuple(lost),
        )
    ]


def _pixels_of(array: Any) -> Chunked:
    def decode(index: tuple[int, ...]) -> Any:
        sides = zip(index, array.chunks, strict=True)
        return array[tuple(slice(number * side, (number + 1) * side) for number, side in sides)]

    dtype, counts = array.dtype.newbyteorder("="), np.ceil(np.divide(array.shape, array.chunks))
    cache = ChunkCache(math.prod(array.chunks) * dtype.itemsize, int(counts[1:].prod()))
    return cache.array(array.shape, dtype, array.chunks, decode)


def _image_in(attributes: dict[str, Any]) -> Any:
    return next(iter(attributes.get("ome", attributes).get("multiscales", ())), None)


def write(folder: Path, pages: Sequence[Picture], quality: int | None) -> list[str]:
    page = pages[0]
    pixels = stacked(pages) if pages[1:] else page.pixels
    like, group = page.native.get("array"), page.native.get("group")
    options: dict[str, Any] = {"store": folder, "attributes": {}}
    lost = []
    if like is not None and like.shape == pixels.shape:
        options |= {"chunks": like.chunks, "shards": like.shards, "attributes": like.attrs.asdict()}
        options["zarr_format"] = like.metadata.zarr_format
        options["dimension_names"] = getattr(like.metadata, "dimension_names", None)
        if like.dtype == pixels.dtype:
            options |= {"fill_value": like.fill_value, "compressors": like.compressors}
        if group:
            zarr.create_group(folder, zarr_format=options["zarr_format"], attributes=group)
            options["name"] = _image_in(group)["datasets"][0]["path"]
    else:
        lost = [*page.native_parts] if like is not None else []
        first = max(pixels.ndim - 2 - (pixels.shape[-1] <= 4 or page.has_bands), 0)
        sides = [1] * first + [_SIDE, _SIDE, *pixels.shape[first + 2 :]]
        options["chunks"] = tuple(
            max(min(pair), 1) for pair in zip(sides, pixels.shape, strict=False)
        )
    if page.nodata is not None:
        attributes = options["attributes"]
        options["fill_value"] = nodata = pixels.dtype.type(page.nodata).item()
        if np.isfinite(nodata) and _XARRAY_AXES not in attributes:
            attributes["_FillValue" if "_FillValue" in attributes else "nodata"] = nodata
    array = zarr.create_array(shape=pixels.shape, dtype=pixels.dtype, **options)
    with contextlib.closing(read_ahead(pixels, array.shards or array.chunks)) as computed:
        for region, block in computed:
            array[region] = block
    return lost
