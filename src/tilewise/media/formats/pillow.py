"""What the formats that go through Pillow share.

They open files with the format's own class: `Image.open` applies a process-wide size limit.
"""

import io
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageSequence

from tilewise.media import exif
from tilewise.media.failures import FileError
from tilewise.media.picture import Picture, Pixels, check_size, implies_alpha

_DEFAULT_MILLISECONDS = 100


def described(image: Image.Image, pixels: Pixels, **fields: Any) -> Picture:
    """`pixels`, upright, with the metadata of `image`."""
    info = image.info
    picture = Picture(
        pixels,
        has_alpha=image.mode != "CMYK" and implies_alpha(pixels),
        profile=info.get("icc_profile"),
        exif=exif.bare(info.get("exif")),
        xmp=info.get("xmp"),
        dpi=info.get("dpi") and (float(info["dpi"][0]), float(info["dpi"][1])),
        milliseconds=info.get("duration") if getattr(image, "is_animated", False) else None,
        plays=info.get("loop") or 0,
    )
    return picture.but(**fields).turned_upright(exif.orientation_of(image))


def indexed(image: Image.Image, **fields: Any) -> Picture:
    """A picture in mode P, as its indices and palette."""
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


def metadata(picture: Picture) -> dict[str, Any]:
    """As keywords of `Image.save`."""
    tags = picture.exif and exif.PREFIX + picture.exif
    known = {"icc_profile": picture.profile, "exif": tags, "xmp": picture.xmp, "dpi": picture.dpi}
    return {name: value for name, value in known.items() if value}


def animation(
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
