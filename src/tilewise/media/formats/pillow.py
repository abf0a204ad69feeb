"""What the formats that go through Pillow share, and the two that need little else: BMP and WebP.

Files are opened with the format's class, since `Image.open` applies a process-wide size limit.
"""

import io
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageSequence

from tilewise.files import FileError
from tilewise.media.formats import BMP, metadata, only_page
from tilewise.media.picture import Picture, Pixels, check_size, implies_alpha

_DEFAULT_MILLISECONDS = 100
_HEADER_SIZE_AT, _WITH_PROFILES, _COLOUR_SPACE_AT = 14, 124, 70
"""Two offsets in a BMP file, and the size of the header that can name a profile."""
_LOSSLESS_WEBP = {"lossless": True, "exact": True, "quality": 25, "method": 2}
"""Here `quality` and `method` set the effort."""


def described(image: Image.Image, pixels: Pixels, **fields: Any) -> Picture:
    """Makes an upright picture from `pixels` and the metadata of `image`."""
    info = image.info
    picture = Picture(
        pixels,
        has_alpha=image.mode != "CMYK" and implies_alpha(pixels),
        profile=info.get("icc_profile"),
        exif=metadata.bare_exif(info.get("exif")),
        xmp=info.get("xmp"),
        dpi=info.get("dpi") and (float(info["dpi"][0]), float(info["dpi"][1])),
        milliseconds=info.get("duration") if getattr(image, "is_animated", False) else None,
        plays=info.get("loop") or 0,
    )
    return picture.replace(**fields).upright(metadata.orientation_of(image))


def indexed(image: Image.Image, **fields: Any) -> Picture:
    """Reads an image in mode P as indices and a palette."""
    indices = np.asarray(image)
    every = image.resize((256, 1))  # keeps the palette and its transparency
    every.putdata(range(256))
    palette = np.asarray(every.convert("RGBA" if image.has_transparency_data else "RGB"))[0]
    return described(image, indices, palette=palette, **fields)


def frames_of(image: Image.Image, max_pixels: int, **fields: Any) -> list[Picture]:
    check_size(image.width * image.height * getattr(image, "n_frames", 1), max_pixels)
    frames = []
    for frame in ImageSequence.Iterator(image):
        mode = Image.getmodebase(frame.mode).replace("P", "RGB") + "A" * frame.has_transparency_data
        frames.append(described(frame, np.array(frame.convert(mode)), **fields))
    return frames


def image_of(page: Picture) -> Image.Image:
    image = Image.fromarray(page.pixels)
    if page.palette is not None:
        image.putpalette(page.palette[:256].tobytes(), "RGBA"[: page.palette.shape[1]])
    return image


def save(file: BinaryIO, image: Image.Image, name: str, **options: Any) -> None:
    # Given a real file, Pillow writes to its descriptor and takes a short write for a whole one.
    encoded = io.BytesIO()
    image.save(encoded, name, **options)
    file.write(encoded.getbuffer())


def metadata_options(picture: Picture) -> dict[str, Any]:
    """The keywords of `Image.save` that store a picture's metadata."""
    tags = picture.exif and metadata.EXIF_PREFIX + picture.exif
    known = {"icc_profile": picture.profile, "exif": tags, "xmp": picture.xmp, "dpi": picture.dpi}
    return {name: value for name, value in known.items() if value}


def animation_options(
    pages: Sequence[Picture], name: str, convert: Callable[[Picture], Image.Image] = image_of
) -> dict[str, Any]:
    """The keywords of `Image.save` that add the frames after the first."""
    if len(pages) == 1:
        return {}
    if pages[0].milliseconds is None or pages[0].pixels.dtype != np.uint8:
        raise FileError(f"{name} cannot hold these {len(pages)} pages; write .tif")
    return {
        "save_all": True,
        "append_images": [*map(convert, pages[1:])],
        "duration": [round(page.milliseconds or _DEFAULT_MILLISECONDS) for page in pages],
        "loop": pages[0].plays,
    }


def _read_bmp(file: BinaryIO, max_pixels: int) -> list[Picture]:
    from PIL import BmpImagePlugin

    header = file.read(_COLOUR_SPACE_AT + 4)
    has_profile = header[_HEADER_SIZE_AT] == _WITH_PROFILES and header.endswith((b"DEBM", b"KNIL"))
    lost = ("the colour profile",) * has_profile
    file.seek(0)
    image = BmpImagePlugin.BmpImageFile(file)
    check_size(image.width * image.height, max_pixels)
    if image.mode == "P":
        return [indexed(image, lost=lost)]
    return frames_of(image, max_pixels, lost=lost)


def _write_bmp(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> list[str]:
    page = only_page(pages, BMP)
    save(file, image_of(page), "BMP", **metadata_options(page))
    return ["transparency"] * (page.palette is not None and page.palette.shape[1] == 4)


bmp = SimpleNamespace(read=_read_bmp, write=_write_bmp)


def _read_webp(file: BinaryIO, max_pixels: int) -> list[Picture]:
    from PIL import WebPImagePlugin

    return frames_of(WebPImagePlugin.WebPImageFile(file), max_pixels)


def _write_webp(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> list[str]:
    """Writes without loss, unless a quality is asked for."""
    options = metadata_options(pages[0]) | animation_options(pages, "WebP")
    options |= {"quality": quality} if quality else _LOSSLESS_WEBP
    Image.fromarray(pages[0].pixels).save(file, "WEBP", **options)
    return []


webp = SimpleNamespace(read=_read_webp, write=_write_webp)
