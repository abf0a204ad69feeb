"""PNG. The pixels go through libpng, since Pillow cuts 16-bit colour to 8; the rest, Pillow."""

import io
from collections.abc import Sequence
from typing import Any, BinaryIO

import imagecodecs
from PIL import Image, PngImagePlugin

from tilewise.media.failures import FileError
from tilewise.media.formats import pillow
from tilewise.media.picture import Picture, check_size

_SIGNATURE_BYTES, _HEADER_BYTES, _BIT_DEPTH_AT = 8, 33, 24
_COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_XMP = "XML:com.adobe.xmp"
_REBUILT_TEXT = (_XMP.encode(), b"Raw profile type exif")  # they hold the old orientation
_COMPRESSION = 3  # within a few percent of zlib's default on photographs, in a third of the time


def _chunks(encoded: bytes) -> list[tuple[bytes, memoryview]]:
    stream = io.BytesIO(encoded)
    stream.seek(_SIGNATURE_BYTES)
    reader = PngImagePlugin.ChunkStream(stream)
    found: list[tuple[bytes, memoryview]] = []
    while not found or found[-1][0] != b"IEND":
        if stream.tell() + 8 > len(encoded):
            raise EOFError("it ends early")
        kind, start, length = reader.read()
        found.append((kind, memoryview(encoded)[start : start + length]))
        stream.seek(start + length + 4)
    return found


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    image = PngImagePlugin.PngImageFile(file)
    check_size(image.width * image.height, max_pixels)
    file.seek(0)
    encoded = file.read()
    chunks = _chunks(encoded)
    if image.is_animated:
        if encoded[_BIT_DEPTH_AT] == 16:
            raise FileError("animated PNG is supported at 8 bits, and this has 16")
        return pillow.frames_of(image, max_pixels)
    if exif := dict(chunks).get(b"eXIf"):  # it may follow the pixels, where Pillow has not looked
        image.info["exif"] = bytes(exif)
    carried = [
        (kind, bytes(data))
        for kind, data in chunks
        if kind in _COLOUR_CHUNKS + _TEXT_CHUNKS and not bytes(data).startswith(_REBUILT_TEXT)
    ]
    return [pillow.described(image, imagecodecs.png_decode(encoded), chunks=carried)]


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> None:
    first = pages[0]
    options: dict[str, Any] = pillow.metadata(first) | {"pnginfo": PngImagePlugin.PngInfo()}
    if first.xmp:
        options["pnginfo"].add_itxt(_XMP, first.xmp)
    if frames := pillow.animation(pages, "PNG"):
        Image.fromarray(first.pixels).save(file, "PNG", **options, **frames)
        return
    stand_in = io.BytesIO()
    Image.new("L", (1, 1)).save(stand_in, "PNG", **options)
    described = [each for each in _chunks(stand_in.getvalue()) if each[0][:1].islower()]
    encoded = memoryview(imagecodecs.png_encode(first.pixels, _COMPRESSION))
    file.write(encoded[:_HEADER_BYTES])
    for kind, data in (*described, *first.native.get("chunks", ())):
        PngImagePlugin.putchunk(file, kind, bytes(data))
    file.write(encoded[_HEADER_BYTES:])
