"""Choosing an encoder and a pixel format that lose as little as they can."""

import enum
import itertools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import av
from av.codec.codec import UnknownCodecError

import tilewise as tw
from tilewise.files import FileError
from tilewise.media.output import Encoding
from tilewise.media.video import yuv
from tilewise.media.video.containers import Container
from tilewise.media.video.yuv import PixelLayout, is_float, layout_of

QUALITY, BEST_QUALITY = 65, 100
_INTERMEDIATES = "prores prores_raw dnxhd cfhd apv hqx hq_hqa aic pixlet speedhq hap jpeg2000"
_OF_LIMITED_RANGE = "prores dnxhd cfhd v210 dvvideo mpeg1video mpeg2video mpeg4 wmv2 vp8"
"""Codecs that have no flag for full range."""


class Fidelity(enum.IntEnum):
    DELIVERY = 0
    INTERMEDIATE = 1
    """Lossy, but made to be edited and encoded again."""
    LOSSLESS = 2


def fidelity_of(codec: str) -> Fidelity:
    if codec in _INTERMEDIATES.split():
        return Fidelity.INTERMEDIATE
    described = av.Codec(codec, "r")
    return Fidelity.LOSSLESS if described.lossless and not described.lossy else Fidelity.DELIVERY


def _rate_factor(worst: int, best: int = 0) -> Callable[[int], dict[str, str]]:
    return lambda quality: {"crf": str(max(round(worst * (100 - quality) / 100), best))}


def _x264_rate(quality: int) -> dict[str, str]:
    """x264's rate options. A rate factor of 0 is lossless only at 8 bits."""
    return {"qp": "0"} if quality == BEST_QUALITY else _rate_factor(51)(quality)


def _quantizer(quality: int) -> dict[str, str]:
    """A fixed quantizer, which doubles with falling quality as often as H.264's does."""
    step = str(min(max(round(2 ** (1 + (QUALITY - quality) / 12)), 1), 31))
    return {"qmin": step, "qmax": step}


class _Recipe(NamedTuple):
    library: str
    options: dict[str, str] = {}  # noqa: RUF012
    rate: Callable[[int], dict[str, str]] = lambda quality: {}
    needs_whole_blocks: bool = False


_RECIPES = {
    # The profile is only a ceiling, which replaces that of the source.
    "h264": _Recipe("libx264", {"preset": "veryfast", "profile": "high444"}, _x264_rate, True),
    "hevc": _Recipe(
        "libx265",
        {"preset": "veryfast", "a53cc": "1", "x265-params": "log-level=none"},
        _rate_factor(51),
        True,
    ),
    "av1": _Recipe("libsvtav1", {"preset": "10"}, _rate_factor(63, 1)),
    "vp9": _Recipe("libvpx-vp9", {"cpu-used": "5", "row-mt": "1", "b": "0"}, _rate_factor(63)),
    "vp8": _Recipe(
        "libvpx", {"cpu-used": "5", "b": "1G", "auto-alt-ref": "0"}, _rate_factor(63, 4)
    ),
    "ffv1": _Recipe("ffv1", {"level": "3", "g": "1"}),
    "jpeg2000": _Recipe("jpeg2000", {"pred": "dwt53"}),
    **{name: _Recipe(name) for name in ("prores", "dnxhd", "cfhd", "dvvideo")},
    **{
        name: _Recipe(name, {"flags": "+qscale"}, _quantizer)
        for name in ("mjpeg", "mpeg1video", "mpeg2video", "mpeg4", "wmv2")
    },
}
"""Any lossless codec that FFmpeg can write is taken too."""
os.environ.setdefault("SVT_LOG", "0")  # that library writes to standard error itself


def _recipe(codec: str) -> _Recipe | None:
    try:
        recipe = _RECIPES.get(codec) or _Recipe(codec)
        is_video = av.Codec(recipe.library, "w").type == "video"
        is_known = codec in _RECIPES or (is_video and fidelity_of(codec) == Fidelity.LOSSLESS)
    except UnknownCodecError:
        return None
    return recipe if is_known else None


def check(encoding: Encoding) -> None:
    if encoding.depth == 32:
        raise tw.ArgumentError("a video's --depth is at most 16")
    if encoding.codec is not None and not _recipe(encoding.codec):
        raise tw.ArgumentError(
            f"--codec takes {', '.join(_RECIPES)}, or FFmpeg's name for another lossless codec; "
            f"not {encoding.codec!r}"
        )


class VideoSpec(NamedTuple):
    """The frames to be encoded, and the codec that they came from."""

    layout: PixelLayout
    height: int
    width: int
    is_interlaced: bool = False
    coding: yuv.Coding | None = None
    """This field and the later ones are the source's, unless the pictures are new."""
    codec: str | None = None
    fidelity: Fidelity = Fidelity.DELIVERY
    pixel_format: str = ""
    profile: str | None = None


class EncoderChoice(NamedTuple):
    wanted: VideoSpec
    codec: str
    library: str
    pixel_format: str
    layout: PixelLayout
    coding: yuv.Coding
    fidelity: Fidelity
    options: dict[str, str]


def choices(
    wanted: VideoSpec, container: Container, is_same_container: bool, encoding: Encoding
) -> list[EncoderChoice]:
    """Lists encoders, best first. One may yet refuse a size or a rate, or a container refuse it."""
    names = list(container.defaults)
    is_usual = container.usual is None or wanted.codec in (*container.usual, *names)
    if wanted.codec and (is_same_container or is_usual):
        names.insert(0, wanted.codec)
    names = [encoding.codec] if encoding.codec else list(dict.fromkeys(names))
    # Some builds of an encoder offer alpha, and then refuse it.
    opaque = wanted._replace(layout=wanted.layout._replace(has_alpha=False))
    tries = itertools.product(dict.fromkeys((wanted, opaque)), names)
    found = [choice for each, name in tries if (choice := _choice(name, each, encoding))]
    if not container.holds_vpx_alpha:
        found = [c for c in found if not (c.codec in ("vp8", "vp9") and c.layout.has_alpha)]
    if not found:
        hint = f"--depth {encoding.depth}" if encoding.depth else "such frames"
        raise FileError(f"{' and '.join(names)} cannot hold {hint}; choose another --codec")

    def shortfall(choice: EncoderChoice) -> tuple[int, ...]:
        drops_alpha = wanted.layout.has_alpha > choice.layout.has_alpha
        if choice.codec == wanted.codec and choice.fidelity == Fidelity.INTERMEDIATE:
            return (drops_alpha,)
        return (
            drops_alpha,
            max(wanted.fidelity - choice.fidelity, 0),
            max(wanted.layout.bits - choice.layout.bits, 0),
        )

    return sorted(found, key=shortfall)


def _choice(codec: str, wanted: VideoSpec, encoding: Encoding) -> EncoderChoice | None:
    if not (recipe := _recipe(codec)):
        return None
    is_same, fidelity, layout = codec == wanted.codec, fidelity_of(codec), wanted.layout
    quality = encoding.quality or QUALITY
    if is_same and wanted.fidelity == Fidelity.LOSSLESS:  # a lossy codec's lossless mode
        fidelity, quality = Fidelity.LOSSLESS, encoding.quality or BEST_QUALITY
    if not is_same and fidelity != Fidelity.LOSSLESS and layout.family != "yuv":
        # YUV plays everywhere.
        block = (2, 2) if layout.family == "gray" else layout.block
        layout = layout._replace(family="yuv", block=block)
    if codec == "h264" and layout.family == "gbr" and layout.bits == 8:
        recipe = recipe._replace(library="libx264rgb")
    formats = [
        (each, layout_of(each))
        for each in _formats(codec, recipe, wanted)
        if encoding.depth in (None, layout_of(each).bits)
    ]
    if not formats:
        return None

    def cost(option: tuple[av.VideoFormat, PixelLayout]) -> tuple[int, ...]:
        fmt, offer = option
        return (
            offer.family == "gray" != layout.family,
            offer.has_alpha != layout.has_alpha,
            max(layout.bits - offer.bits, 0),
            any(theirs > ours for theirs, ours in zip(offer.block, layout.block, strict=True)),
            offer.family != layout.family,
            offer.bits - layout.bits,
            sum(abs(theirs - ours) for theirs, ours in zip(offer.block, layout.block, strict=True)),
            fmt.name != offer.name,
        )

    fmt, layout = min(formats, key=cost)
    options = {**recipe.options, **recipe.rate(quality), **_profile(codec, layout, wanted)}
    coding = _coding(codec, layout, wanted)
    return EncoderChoice(wanted, codec, recipe.library, fmt.name, layout, coding, fidelity, options)


def _coding(codec: str, layout: PixelLayout, wanted: VideoSpec) -> yuv.Coding:
    source = wanted.coding
    if layout.family == "gbr":
        return yuv.Coding(layout.family, layout.bits)
    if source and source.family == layout.family and codec != "mjpeg":
        is_full = source.is_full and (
            codec == wanted.codec or codec not in _OF_LIMITED_RANGE.split()
        )
        return yuv.Coding(layout.family, layout.bits, source.colorspace or yuv.UNSPECIFIED, is_full)
    return yuv.Coding(layout.family, layout.bits, yuv.BT601, is_full=codec == "mjpeg")


def _formats(codec: str, recipe: _Recipe, wanted: VideoSpec) -> Iterator[av.VideoFormat]:
    offered = av.Codec(recipe.library, "w").video_formats
    if not offered:  # raw video, of which a container knows only some formats
        original = [av.VideoFormat(wanted.pixel_format)] if codec == wanted.codec else []
        original = [
            each for each in original if layout_of(each) == wanted.layout and _is_plain(each)
        ]
        family, bits, block, _ = wanted.layout
        planar = PixelLayout("yuv" if family == "gbr" else family, bits, block)
        offered = original or [av.VideoFormat(planar.name)]
    for fmt in filter(_is_plain, offered):
        layout = layout_of(fmt)
        rows, columns = layout.block
        is_whole = wanted.height % (rows << wanted.is_interlaced) == wanted.width % columns == 0
        # FFmpeg calls VP9's alpha experimental in any other format.
        is_odd = codec == "vp9" and layout.has_alpha and layout.block != (2, 2)
        if (is_whole or not recipe.needs_whole_blocks) and not is_odd:
            yield fmt


def _is_plain(fmt: av.VideoFormat) -> bool:
    """Whether a format holds whole samples of its layout. The range of "yuvj" is only a tag."""
    name, layout = fmt.name, layout_of(fmt)
    is_special = fmt.has_palette or fmt.is_bayer or len(fmt.components) == 2
    is_exact = all(each.bits == layout.bits for each in fmt.components)
    return is_exact and not (is_special or is_float(fmt) or name.startswith(("yuvj", "nv")))


def _profile(codec: str, layout: PixelLayout, wanted: VideoSpec) -> dict[str, str]:
    """Chooses an intermediate codec's profile, which sets its bit rate in place of a quality."""
    original = wanted.profile if codec == wanted.codec else None
    is_full = layout.block == (1, 1)
    if codec == "prores":
        names = ["Proxy", "LT", "Standard", "HQ", "4444", "XQ"]
        fitting = names[4:] if is_full else names[3::-1]
        return {"profile": str(names.index(original if original in fitting else fitting[0]))}
    if codec == "dnxhd":
        light = {"DNXHR LB": "lb", "DNXHR SQ": "sq"}.get(original or "", "hq")
        return {"profile": f"dnxhr_{'444' if is_full else 'hqx' if layout.bits > 8 else light}"}
    return {}
