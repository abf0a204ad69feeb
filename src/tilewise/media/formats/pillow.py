"""What the formats that go through Pillow share.

They open files with the format's own class: `Image.open` applies a process-wide size limit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from tilewise.media import exif
from tilewise.media.failures import FileError
from tilewise.media.picture import ORIENTATION, Picture, Pixels, check_size

_DEFAULT_MILLISECONDS = 100


def described(image: Image.Image, pixels: Pixels, **native: Any) -> Picture:
    """`pixels`, upright, with the metadata of `image`."""
    tags, info = exif.of(image), image.info
    picture = Picture(
        pixels,
        has_alpha=image.mode != "CMYK" and pixels.shape[2:] in ((2,), (4,)),
        profile=info.get("icc_profile"),
        exif=tags,
        xmp=info.get("xmp"),
        dpi=info.get("dpi"),
        milliseconds=info.get("duration"),
        native=native,
    )
    return picture.turned_upright(tags.get(ORIENTATION))


def frames_of(image: Image.Image, max_pixels: int) -> list[Picture]:
    check_size(image.width * image.height * getattr(image, "n_frames", 1), max_pixels)
    frames = []
    for frame in ImageSequence.Iterator(image):
        mode = Image.getmodebase(frame.mode).replace("P", "RGB") + "A" * frame.has_transparency_data
        frames.append(described(frame, np.array(frame.convert(mode)), loop=image.info.get("loop")))
    return frames[bool(image.info.get("default_image")) :]  # a still for viewers that cannot play


def metadata(picture: Picture) -> dict[str, Any]:
    """As keywords of `Image.save`."""
    tags = picture.exif and exif.encoded(picture.exif, picture.pixels.shape)
    known = {"icc_profile": picture.profile, "exif": tags, "xmp": picture.xmp, "dpi": picture.dpi}
    return {name: value for name, value in known.items() if value}


def animation(pages: Sequence[Picture], name: str) -> dict[str, Any]:
    """The keywords of `Image.save` that add the frames after the first."""
    if len(pages) == 1:
        return {}
    if pages[0].milliseconds is None or pages[0].pixels.dtype != np.uint8:
        raise FileError(f"{name} cannot hold these {len(pages)} pages; write .tif")
    return {
        "save_all": True,
        "append_images": [Image.fromarray(page.pixels) for page in pages[1:]],
        "duration": [page.milliseconds or _DEFAULT_MILLISECONDS for page in pages],
        "loop": pages[0].native.get("loop") or 0,
    }
