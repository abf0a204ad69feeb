"""GIF, through Pillow. Each frame has 256 colours at most, and a pixel is either seen or not."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from PIL import GifImagePlugin, Image

from tilewise.media.formats import pillow
from tilewise.media.picture import Picture, Pixels

_COLOURS = 256


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    image = GifImagePlugin.GifImageFile(file)
    repeats, comment = image.info.get("loop"), image.info.get("comment")
    frames = pillow.frames_of(
        image,
        max_pixels,
        plays=1 if repeats is None else repeats and repeats + 1,
        native={"comment": comment},
        native_parts=("the comment",) * bool(comment),
    )
    file.seek(0)
    if not file.read().rstrip(b"\0\r\n").endswith(b";"):  # Pillow stops quietly between frames
        raise EOFError("it ends early")
    if len({each.channels for each in frames}) > 1:
        return [each.with_pixels(_rgba(each), True) for each in frames]
    return frames


def _rgba(page: Picture) -> Pixels:
    return np.array(Image.fromarray(page.pixels).convert("RGBA"))


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> list[str]:
    lost: list[str] = []
    first = _with_palette(pages[0], lost)
    if options := pillow.animation_options(pages, "GIF", lambda page: _with_palette(page, lost)):
        plays = options.pop("loop")
        options |= {"disposal": 2 if pages[0].has_alpha else 0}
        options |= {} if plays == 1 else {"loop": max(plays - 1, 0)}
    pillow.save(file, first, "GIF", comment=pages[0].native.get("comment"), **options)
    return lost


def _with_own_colours(image: Image.Image) -> Image.Image:
    """Exactly, whereas `quantize` may merge colours even when there is room for them all."""
    words = np.asarray(image.convert("RGBX")).view(np.uint32)[..., 0]
    colours, indices = np.unique(words, return_inverse=True)
    indexed = Image.fromarray(indices.reshape(words.shape).astype(np.uint8))
    indexed.putpalette(colours.view(np.uint8).reshape(-1, 4)[:, :3].tobytes())
    return indexed


def _with_palette(page: Picture, lost: list[str]) -> Image.Image:
    image, count = Image.fromarray(page.pixels).convert("RGB"), _COLOURS - page.has_alpha
    if image.getcolors(count):
        indexed = _with_own_colours(image)
    else:
        lost.append(f"all but {_COLOURS} colours")
        indexed = image.quantize(palette=image.reduce(4).quantize(count))  # dithered
    if page.has_alpha:
        opacity = page.pixels[..., -1]
        if (opacity % 255).any():
            lost.append("partial transparency")
        indexed.putpalette(bytes(indexed.getpalette() or ()).ljust(3 * _COLOURS, b"\0"))
        indexed.paste(count, mask=Image.fromarray(opacity < 128))
        indexed.info["transparency"] = count
    return indexed
