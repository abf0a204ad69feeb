"""Fills the transparent parts of a picture from a pyramid of the rest.

The pull-push of Gortler, Grzeszczuk, Szeliski and Cohen, "The Lumigraph" (1996): pull colours,
weighted by alpha, into ever coarser levels, then push each level back under the one above it.

    python examples/interpolate.py [result.png]
"""

import sys

import numpy as np

import tilewise as tw


@tw.stencil
def premultiply(img):
    red, green, blue, alpha = img[0, 0]
    return [red * alpha, green * alpha, blue * alpha, alpha]


@tw.stencil
def halve_columns(img):
    y, x = tw.position()
    return (img.at(2 * y - 1, x) + 2 * img.at(2 * y, x) + img.at(2 * y + 1, x)) / 4


@tw.stencil
def halve_rows(img):
    y, x = tw.position()
    return (img.at(y, 2 * x - 1) + 2 * img.at(y, 2 * x) + img.at(y, 2 * x + 1)) / 4


@tw.stencil
def double_columns(img):
    y, x = tw.position()
    return (img.at(y // 2, x) + img.at((y + 1) // 2, x)) / 2


@tw.stencil
def double_rows(img):
    y, x = tw.position()
    return (img.at(y, x // 2) + img.at(y, (x + 1) // 2)) / 2


@tw.stencil
def over(front, back):
    return front[0, 0] + (1 - front[0, 0][3]) * back[0, 0]


@tw.stencil
def normalise(img):
    return img[0, 0][:3] / img[0, 0][3]


def pull(fine):
    height, width = fine.shape
    short = halve_columns(fine, shape=(height // 2 + 1, width))
    return halve_rows(short, shape=(height // 2 + 1, width // 2 + 1))


def push(coarse, fine):
    height, width = fine.shape
    tall = double_columns(coarse, shape=(height, coarse.shape[1]))
    return over(fine, double_rows(tall, shape=(height, width)))


@tw.fuse(mode="nearest")
def interpolate(img, depth: tw.Const = 10):
    """RGB from float RGBA, in which alpha says how well each pixel is known."""
    pyramid = [premultiply(img)]
    for _ in range(depth - 1):
        pyramid.append(pull(pyramid[-1]))

    filled = pyramid.pop()
    for level in reversed(pyramid):
        filled = push(filled, level)
    return normalise(filled)


def main(path="interpolate.png"):
    from skimage import data

    photo = data.astronaut() / np.float32(255)
    y, x = np.indices(photo.shape[:2])
    known = np.hypot(y % 64 - 32, x % 64 - 32) > 14  # a round hole in every square of 64
    filled = interpolate(np.dstack([photo, known]))
    tw.imwrite(path, np.uint8(np.rint(255 * filled)))


if __name__ == "__main__":
    main(*sys.argv[1:])
