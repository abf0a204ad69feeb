"""HEIC, through libheif, which applies the orientation itself."""

import io
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from tilewise.errors import error_like
from tilewise.media import alpha
from tilewise.media.formats import HEIC, metadata, only_page
from tilewise.media.picture import Picture, check_size

try:
    import pillow_heif
except ImportError:
    raise error_like(ImportError)("HEIC needs pillow-heif: pip install 'tilewise[heic]'") from None

_QUALITY = 80
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_NATIVE = ("content_light_level", "mastering_display_colour_volume", "metadata")


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    encoded = file.read()
    images = pillow_heif.open_heif(encoded, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    image = images[images.primary_index]
    check_size(image.size[0] * image.size[1], max_pixels)
    info: dict[str, Any] = image.info
    lost = [
        "the gain map" if "gainmap" in kind else f"the {kind.rpartition(':')[2]} image"
        for kind in info.get("aux", ())
    ]
    lost += ["the gain map"] * (b"tmap" in encoded.partition(b"mdat")[0])
    lost += ["the depth map"] * bool(info.get("depth_images"))
    lost += ["the motion photo's video"] * any(m in encoded for m in (b"ftypmp4", b"ftypiso"))
    lost += ["the file's other pictures"] * (len(images) > 1)
    colour = info.get("nclx_profile")
    native = {name: info[name] for name in _NATIVE if info.get(name)}
    picture = Picture(
        np.array(image),
        image.has_alpha,
        profile=info.get("icc_profile"),
        cicp=colour and (colour["color_primaries"], colour["transfer_characteristics"]),
        exif=metadata.bare_exif(info.get("exif")),
        xmp=info.get("xmp"),
        native=native,
        native_parts=("HEIC's own metadata",) * bool(native),
        lost=tuple(lost),
    )
    picture = picture.with_bits(info["bit_depth"]).with_white(None)
    if image.premultiplied_alpha:
        dtype = picture.pixels.dtype
        return [picture.replace(pixels=alpha.unpremultiplied(picture.pixels, dtype, dtype))]
    return [picture]


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> list[str]:
    page = only_page(pages, HEIC)
    known: dict[str, Any] = {
        "icc_profile": page.profile,
        "exif": page.exif and metadata.EXIF_PREFIX + page.exif,
    }
    known |= {"xmp": page.xmp, **page.native}
    if page.cicp:
        known |= {"color_primaries": page.cicp[0], "transfer_characteristics": page.cicp[1]}
    encoded = io.BytesIO()
    pillow_heif.encode(
        _MODES[page.channels] + (f";{page.bits}" if page.bits else ""),
        page.pixels.shape[1::-1],
        page.pixels.tobytes(),
        encoded,
        quality=quality or _QUALITY,
        **{name: value for name, value in known.items() if value},
    )
    file.write(encoded.getbuffer())
    return []
