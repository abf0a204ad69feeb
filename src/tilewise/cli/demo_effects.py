"""What `tilewise demo` draws. It is loaded as a user's file is, so `tilewise run` takes it too."""

from typing import Any

import tilewise as tw

_ITERATIONS = 500


@tw.stencil(dtype="uint8")
def julia(cx: Any, cy: Any, height: Any, width: Any) -> Any:
    row, column = tw.position()
    x, y = (column - width / 2) / height * 1.8, (row - height / 2) / height * 1.8
    steps = 0
    while steps < _ITERATIONS and x * x + y * y < 256.0:
        x, y = x * x - y * y + cx, 2 * x * y + cy
        steps += 1
    smooth = steps + 4 - tw.log2(tw.log2(max(x * x + y * y, 256.0)))
    heat = tw.clip(tw.log2(max(smooth, 4.0) / 4) / tw.log2(_ITERATIONS / 4), 0.0, 1.0)
    return [
        8 + 420 * heat**2.4,
        12 + 250 * heat**3.6 + 45 * tw.sin(6.28 * min(heat, 0.5)),
        35 + 190 * heat**7 + 110 * tw.sin(4.2 * min(heat, 0.75)),
    ]


@tw.stencil
def brightness(img: Any) -> Any:
    red, green, blue = img[0, 0]
    return 0.299 * red + 0.587 * green + 0.114 * blue


@tw.fuse(dtype="uint8")
def glow(img: Any) -> Any:
    return 0.75 * img + 1.5 * tw.gaussian(tw.maximum(img - 130, 0), 8.0)


@tw.fuse(dtype="uint8")
def ink(img: Any) -> Any:
    return 255 - 1.2 * tw.sobel(tw.gaussian(brightness(img), 1.0))


@tw.stencil
def _lit(height: Any) -> Any:
    across, down = height[0, 1] - height[0, -1], height[1, 0] - height[-1, 0]
    return (0.5 * across + 0.5 * down + 4) / tw.sqrt(across * across + down * down + 25)


@tw.fuse(dtype="uint8")
def relief(img: Any) -> Any:
    return (0.8 * img + 40) * (0.25 + 0.95 * _lit(tw.gaussian(brightness(img), 1.5)))
