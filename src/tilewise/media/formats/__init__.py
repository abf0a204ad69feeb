"""The image formats and what each can hold. A format's module is imported when it is needed."""

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast

import numpy as np

from tilewise.media.failures import FileError
from tilewise.media.picture import Picture

_CAMERA_SECTIONS = {0x8769, 0x8825}
"""EXIF's tags for the exposure and the place."""


class Codec(Protocol):
    def read(self, file: BinaryIO, max_pixels: int) -> list[Picture]: ...
    def write(self, file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> None: ...


@dataclass(frozen=True)
class Format:
    name: str
    extensions: tuple[str, ...]
    signature: bytes
    """A pattern for the file's first bytes."""
    dtypes: tuple[str, ...] | None = None
    """None for all."""
    channels: tuple[int, ...] | None = None
    longest_side: int | None = None

    @property
    def codec(self) -> Codec:
        return cast(Codec, importlib.import_module(f"{__name__}.{self.name.lower()}"))

    def holds(self, dtype: np.dtype[Any]) -> bool:
        return self.dtypes is None or dtype.name in self.dtypes

    def leaves_out(self, page: Picture) -> list[str]:
        """What of a page's description its writer has no place for."""
        is_bare, is_still = self is NPY, self not in (PNG, WEBP)
        found = {
            "colour profile": is_bare and page.profile,
            "XMP": is_bare and page.xmp,
            "camera's EXIF": self in (NPY, TIFF) and _CAMERA_SECTIONS & {*(page.exif or ())},
            "frames' times": is_still and page.milliseconds,
        }
        return [name for name, is_lost in found.items() if is_lost]


PNG = Format("PNG", (".png",), rb"\x89PNG", ("uint8", "uint16"), (1, 2, 3, 4))
JPEG = Format("JPEG", (".jpg", ".jpeg", ".jpe", ".jfif"), rb"\xff\xd8", ("uint8",), (1, 3), 65500)
WEBP = Format("WebP", (".webp",), rb"RIFF....WEBP", ("uint8",), (1, 2, 3, 4), 16383)
TIFF = Format("TIFF", (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]")
NPY = Format("NPY", (".npy",), rb"\x93NUMPY")
FORMATS = (PNG, JPEG, TIFF, WEBP, NPY)
EXTENSIONS = {extension: each for each in FORMATS for extension in each.extensions}


def of_contents(file: BinaryIO) -> Format:
    """Downloaded pictures often have the wrong extension, so reading goes by the first bytes."""
    start = file.read(16)
    file.seek(0)
    if not start:
        raise FileError("the file is empty")
    for each in FORMATS:
        if re.match(each.signature, start, re.DOTALL):
            return each
    raise FileError("it is not a PNG, JPEG, TIFF, WebP or .npy file")


def of_name(path: Path) -> Format:
    if path.suffix.lower() not in EXTENSIONS:
        choices = ", ".join(each.extensions[0] for each in FORMATS)
        raise FileError(f"an image's name must end in one of {choices}")
    return EXTENSIONS[path.suffix.lower()]
