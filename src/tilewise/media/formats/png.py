"""PNG. The pixels go through libpng, since Pillow cuts 16-bit colour to 8; the rest, Pillow."""

import io
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import imagecodecs
from PIL import Image, PngImagePlugin

from tilewise.files import FileError
from tilewise.media.formats import pillow
from tilewise.media.picture import Picture, check_size

_SIGNATURE_BYTES, _HEADER_BYTES, _BIT_DEPTH_AT = 8, 33, 24
_COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"mDCV", b"cLLI")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_REBUILT = b"IHDR PLTE IDAT IEND tRNS iCCP cICP eXIf acTL fcTL fdAT".split()
_HINTS = b"tIME bKGD sBIT hIST sPLT iDOT".split()
"""Chunks that describe the old file's pixels and bytes, and hold nothing of the picture."""
_XMP = "XML:com.adobe.xmp"
_IN_HEX = {name: f"Raw profile type {name}" for name in ("exif", "xmp")}
_REBUILT_TEXT = tuple(each.encode() for each in (_XMP, *_IN_HEX.values()))
_SRGB_GAMMA = 1 / 2.2
_COMPRESSION = 3  # within a few percent of zlib's default on photographs, in a third of the time


def _chunks(encoded: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yields each chunk's type, and the offsets at which its data starts and stops."""
    stream = io.BytesIO(encoded)
    stream.seek(_SIGNATURE_BYTES)
    reader, kind = PngImagePlugin.ChunkStream(stream), b""
    while kind != b"IEND":
        if stream.tell() + 8 > len(encoded):
            raise EOFError("it ends early")
        kind, start, length = reader.read()
        yield kind, start, start + length
        stream.seek(start + length + 4)


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    image = PngImagePlugin.PngImageFile(file)
    check_size(image.width * image.height, max_pixels)
    file.seek(0)
    encoded = file.read()
    fields = _description(image, encoded)
    if image.is_animated:
        if encoded[_BIT_DEPTH_AT] == 16:
            raise FileError("animated PNG is supported at 8 bits, and this has 16")
        frames = pillow.frames_of(image, max_pixels, **fields)
        if image.info.get("default_image"):
            return [each.losing("the still shown in place of the animation") for each in frames[1:]]
        return frames
    if image.mode == "P":
        return [pillow.indexed(image, **fields)]
    return [pillow.described(image, imagecodecs.png_decode(encoded), **fields)]


def _description(image: Any, encoded: bytes) -> dict[str, Any]:
    """The fields of a `Picture` that Pillow does not give."""
    carried, lost, cicp = [], [], None
    late = PngImagePlugin.PngStream(stream := io.BytesIO(encoded))
    for kind, start, stop in _chunks(encoded):
        if kind == b"eXIf" or (kind in _TEXT_CHUNKS and encoded.startswith(_REBUILT_TEXT, start)):
            stream.seek(start)  # it may follow the pixels, where Pillow has not looked
            late.call(kind, start, stop - start)
        elif kind == b"cICP":
            cicp = encoded[start], encoded[start + 1]
        elif kind in _REBUILT + _HINTS or (kind == b"pHYs" and "dpi" in image.info):
            continue
        elif kind in _COLOUR_CHUNKS or kind[3:].islower():  # PNG's mark for "safe to copy"
            carried.append((kind, encoded[start:stop]))
        else:
            lost.append(f"the {kind.decode()} chunk")
    if trailer := encoded[stop + 4 :].strip(b"\0\r\n"):
        lost.append(f"{len(trailer):,} bytes after the picture")
    image.info.update(late.im_info)
    if "xmp" not in image.info and _XMP in image.info:  # libvips writes it as plain text
        image.info["xmp"] = image.info[_XMP].encode("latin-1")
    for name, key in _IN_HEX.items():
        if name not in image.info and key in image.info:
            image.info[name] = bytes.fromhex("".join(image.info[key].split("\n")[3:]))
    others = {kind for kind, _ in carried} - {*_COLOUR_CHUNKS, b"pHYs"}
    parts = ["the text" if k in _TEXT_CHUNKS else f"the {k.decode()} chunk" for k in sorted(others)]
    if abs(image.info.get("gamma", _SRGB_GAMMA) - _SRGB_GAMMA) > 0.01:
        parts.append("the gamma")
    native = {"chunks": carried}
    return {"cicp": cicp, "native": native, "native_parts": tuple(parts), "lost": tuple(lost)}


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> list[str]:
    first, notes = pages[0], PngImagePlugin.PngInfo()
    options: dict[str, Any] = pillow.metadata_options(first) | {"pnginfo": notes}
    if first.xmp:
        notes.add_itxt(_XMP, first.xmp)
    chunks = [*first.native.get("chunks", ())]
    if first.cicp and not first.is_srgb and not first.profile:
        chunks.append((b"cICP", bytes([*first.cicp, 0, 1])))  # RGB, of full range
    frames, stand_in = pillow.animation_options(pages, "PNG"), io.BytesIO()
    if frames or first.palette is not None:
        pillow.image_of(first).save(stand_in, "PNG", **options, **frames)
        encoded = stand_in.getbuffer()
    else:
        Image.new("L", (1, 1)).save(stand_in, "PNG", **options)
        data = stand_in.getvalue()
        chunks[:0] = [(kind, data[a:b]) for kind, a, b in _chunks(data) if kind[:1].islower()]
        encoded = memoryview(imagecodecs.png_encode(first.pixels, _COMPRESSION))
    file.write(encoded[:_HEADER_BYTES])
    for kind, data in chunks:
        PngImagePlugin.putchunk(file, kind, data)
    file.write(encoded[_HEADER_BYTES:])
    return []
