"""JPEG, through Pillow."""

import io
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from PIL import Image, JpegImagePlugin

from tilewise.media import cmyk
from tilewise.media.failures import FileError
from tilewise.media.formats import pillow
from tilewise.media.picture import QUALITY, Picture, check_size


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    image = JpegImagePlugin.JpegImageFile(file)
    check_size(image.width * image.height, max_pixels)
    native = {"comment": image.info.get("comment"), "sampling": JpegImagePlugin.get_sampling(image)}
    picture = pillow.described(image, np.asarray(image), **native)
    return [cmyk.as_rgb(picture) if image.mode == "CMYK" else picture]


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> None:
    if len(pages) > 1:
        raise FileError(f"JPEG cannot hold {len(pages)} pages; write .tif")
    (page,) = pages
    # Given a real file, Pillow writes to its descriptor and takes a short write for a whole one.
    encoded = io.BytesIO()
    Image.fromarray(page.pixels).save(
        encoded,
        "JPEG",
        quality=quality or QUALITY,
        subsampling=page.native.get("sampling", -1),
        comment=page.native.get("comment"),
        **pillow.metadata(page),
    )
    file.write(encoded.getbuffer())
