"""JPEG XL, through libjxl. It is written without loss unless a quality is asked for."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p
from typing import BinaryIO

import numpy as np

from tilewise.files import FileError
from tilewise.media.formats import JPEG_XL, libjxl, metadata, only_page
from tilewise.media.formats.libjxl import Coder
from tilewise.media.picture import Picture, Pixels, check_size

_DONE, _NEEDS_OUTPUT, _NEEDS_PIXELS, _BOX_IS_FULL = 0, 2, 5, 7
_INFO, _COLOUR, _FRAME, _IMAGE, _BOX = 0x40, 0x100, 0x400, 0x1000, 0x4000
_ORIGINAL, _DECODED = 0, 1
_GREY, _SRGB_PRIMARIES, _SRGB_TRANSFER = 1, 1, 13
_FROM_CODESTREAM, _EFFORT_OPTION, _EFFORT = 1, 0, 3
_EXIF, _XMP = b"Exif", b"xml "
_LOST_BOXES = {b"jhgm": "the gain map", b"jumb": "JUMBF metadata"}
_BUFFER_BYTES = 1 << 24


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    encoded = file.read()
    with Coder("Decoder") as decoder:
        decoder.SetUnpremultiplyAlpha(1)
        decoder.SetDecompressBoxes(1)
        decoder.SubscribeEvents(_INFO | _COLOUR | _FRAME | _IMAGE | _BOX)
        decoder.SetInput(encoded, c_size_t(len(encoded)))
        decoder.CloseInput()
        return _decoded(decoder, max_pixels)


def _decoded(decoder: Coder, max_pixels: int) -> list[Picture]:
    frames: list[tuple[Pixels, float | None]] = []
    boxes: dict[bytes, bytes] = {}
    info, lost, box, buffer = libjxl.BasicInfo(), [], b"", np.empty(_BUFFER_BYTES, np.uint8)
    event = None
    while event != _DONE:
        event = decoder.ProcessInput()
        if event in (_BOX, _BOX_IS_FULL, _DONE) and box in (_EXIF, _XMP):
            size = _BUFFER_BYTES - decoder.ReleaseBoxBuffer()
            if event == _BOX_IS_FULL:
                raise FileError("its metadata is longer than 16 MB")
            boxes[box], box = buffer[:size].tobytes(), b""
        if event == _BOX:
            decoder.GetBoxType(name := ctypes.create_string_buffer(4), 1)
            if (box := name.raw) in (_EXIF, _XMP):
                decoder.SetBoxBuffer(c_void_p(buffer.ctypes.data), c_size_t(_BUFFER_BYTES))
            lost += [_LOST_BOXES[box]] if box in _LOST_BOXES else []
        elif event == _INFO:
            decoder.GetBasicInfo(byref(info))
        elif event == _COLOUR:
            profile = _profile(decoder, is_lossy=not info.is_original)
        elif event == _FRAME:
            check_size(info.width * info.height * (len(frames) + 1), max_pixels)
            decoder.GetFrameHeader(byref(header := libjxl.FrameHeader()))
            time = 1000 * header.duration * info.seconds / info.ticks if info.is_animated else None
            frames.append((_empty_frame(info), time))
        elif event == _NEEDS_PIXELS:
            _check(decoder.SetImageOutBuffer(*libjxl.buffer_of(frames[-1][0])))
        elif event != _IMAGE:
            _check(event)
    common = Picture(
        None,
        bool(info.alpha),
        bits=info.bits if frames[0][0].dtype == np.uint16 else None,
        profile=profile,
        exif=metadata.bare_exif(boxes.get(_EXIF)),
        xmp=boxes.get(_XMP),
        plays=info.plays,
        lost=(*lost, *["the extra channels"] * (info.extras > bool(info.alpha))),
    )
    return [common.replace(pixels=pixels, milliseconds=time) for pixels, time in frames]


def _empty_frame(info: libjxl.BasicInfo) -> Pixels:
    channels = info.colours + bool(info.alpha)
    dtype = "float32" if info.exponent or info.bits > 16 else "uint16" if info.bits > 8 else "uint8"
    return np.empty((info.height, info.width, *[channels] * (channels > 1)), dtype)


def _profile(decoder: Coder, is_lossy: bool) -> bytes | None:
    """The ICC profile of the decoded pixels, or None if they are sRGB."""

    def icc(target: int) -> bytes:
        _check(decoder.GetICCProfileSize(target, byref(size := c_size_t())))
        decoder.GetColorAsICCProfile(target, data := ctypes.create_string_buffer(size.value), size)
        return data.raw

    colour = libjxl.ColorEncoding()
    if decoder.GetColorAsEncodedProfile(_ORIGINAL, byref(colour)) == _DONE:
        is_usual = colour.space == _GREY or colour.primaries == _SRGB_PRIMARIES
        return None if is_usual and colour.transfer == _SRGB_TRANSFER else icc(_DECODED)
    if is_lossy:  # left alone, it comes out as linear light
        original = icc(_ORIGINAL)
        decoder.SetCms(libjxl.library().JxlGetDefaultCms().contents)
        decoder.SetOutputColorProfile(None, original, c_size_t(len(original)))
    return icc(_DECODED)


def _check(status: int) -> None:
    if status != _DONE:
        raise ValueError("libjxl refuses it")


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> list[str]:
    first = pages[0] if pages[0].milliseconds else only_page(pages, JPEG_XL)
    is_lossless, jxl = quality in (None, 100), libjxl.library()
    with Coder("Encoder") as encoder:
        encoder.UseBoxes()
        _describe(encoder, first, is_lossless)
        settings = c_void_p(encoder.FrameSettingsCreate(None))
        jxl.JxlEncoderFrameSettingsSetOption(settings, _EFFORT_OPTION, c_int64(_EFFORT))
        distance = jxl.JxlEncoderDistanceFromQuality(c_float(quality or 100))
        jxl.JxlEncoderSetFrameDistance(settings, c_float(distance))
        _check(jxl.JxlEncoderSetFrameLossless(settings, is_lossless))
        if first.bits:
            jxl.JxlEncoderSetFrameBitDepth(settings, byref(libjxl.BitDepth(_FROM_CODESTREAM)))
        for page in pages:
            if (page.pixels.shape, page.pixels.dtype) != (first.pixels.shape, first.pixels.dtype):
                raise FileError("JPEG XL cannot hold frames of different sizes or types")
            jxl.JxlEncoderInitFrameHeader(byref(header := libjxl.FrameHeader()))
            header.duration = round(page.milliseconds or 0)
            jxl.JxlEncoderSetFrameHeader(settings, byref(header))
            _check(jxl.JxlEncoderAddImageFrame(settings, *libjxl.buffer_of(page.pixels)))
        encoder.CloseInput()
        buffer, status = np.empty(_BUFFER_BYTES, np.uint8), _NEEDS_OUTPUT
        while status == _NEEDS_OUTPUT:
            left = c_size_t(_BUFFER_BYTES)
            status = encoder.ProcessOutput(byref(c_void_p(buffer.ctypes.data)), byref(left))
            file.write(buffer.data[: _BUFFER_BYTES - left.value])
        _check(status)
    return []


def _describe(encoder: Coder, page: Picture, is_lossless: bool) -> None:
    jxl, dtype = libjxl.library(), page.pixels.dtype
    jxl.JxlEncoderInitBasicInfo(byref(info := libjxl.BasicInfo()))
    info.height, info.width = page.pixels.shape[:2]
    info.bits = page.bits or 8 * dtype.itemsize
    info.exponent = np.finfo(dtype).nexp if dtype.kind == "f" else 0
    info.colours = page.channels - page.has_alpha
    if page.has_alpha:
        info.extras, info.alpha, info.alpha_exponent = 1, info.bits, info.exponent
    if page.milliseconds:
        info.is_animated, info.ticks, info.seconds, info.plays = True, 1000, 1, page.plays
    info.is_original = is_lossless or bool(page.profile)
    _check(encoder.SetBasicInfo(byref(info)))
    if page.profile:
        _check(encoder.SetICCProfile(page.profile, c_size_t(len(page.profile))))
    else:
        jxl.JxlColorEncodingSetToSRGB(byref(colour := libjxl.ColorEncoding()), info.colours == 1)
        _check(encoder.SetColorEncoding(byref(colour)))
    for name, data in ((_EXIF, page.exif and bytes(4) + page.exif), (_XMP, page.xmp)):
        if data:
            _check(encoder.AddBox(name, data, c_size_t(len(data)), 0))
