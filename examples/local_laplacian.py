"""Edge-aware detail and tone, by local Laplacian filters.

Paris, Hasinoff and Kautz, "Local Laplacian Filters" (2011), in the fast form of Aubry and others
(2014): remap the picture round a few intensities, take the Laplacian pyramid of each, and let each
coefficient of the result interpolate between the two whose intensities are nearest its own.

    python examples/local_laplacian.py [result.png]
"""

import sys

import numpy as np

import tilewise as tw

STEPS = 256
"""The steps of the detail curve between one intensity and the next."""


@tw.stencil
def halve_columns(img):
    y, x = tw.position()
    return sum(w / 8 * img.at(2 * y + dy, x) for dy, w in enumerate([1, 3, 3, 1], -1))


@tw.stencil
def halve_rows(img):
    y, x = tw.position()
    return sum(w / 8 * img.at(y, 2 * x + dx) for dx, w in enumerate([1, 3, 3, 1], -1))


@tw.stencil
def double_columns(img):
    y, x = tw.position()
    return tw.lerp(img.at((y - 1) // 2, x), img.at((y + 1) // 2, x), 0.75 - 0.5 * (y % 2))


@tw.stencil
def double_rows(img):
    y, x = tw.position()
    return tw.lerp(img.at(y, (x - 1) // 2), img.at(y, (x + 1) // 2), 0.75 - 0.5 * (x % 2))


def gaussian_pyramid(img, depth):
    pyramid = [img]
    for _ in range(depth - 1):
        height, width = pyramid[-1].shape
        short = halve_columns(pyramid[-1], shape=((height + 1) // 2, width))
        pyramid.append(halve_rows(short, shape=((height + 1) // 2, (width + 1) // 2)))
    return pyramid


def expand(coarse, like):
    height, width = like.shape
    tall = double_columns(coarse, shape=(height, coarse.shape[1]))
    return double_rows(tall, shape=(height, width))


@tw.stencil
def luminance(img):
    red, green, blue = img[0, 0] * (1 / 65535)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def detail(steps, alpha):
    """What to add to a pixel, by how many steps it lies from the intensity in question."""
    distance = steps / STEPS
    return alpha * distance * tw.exp(-0.5 * distance * distance)


@tw.stencil
def remap(grey, alpha, beta, levels: tw.Const):
    """A channel for each intensity: detail near it grows, and edges far from it scale by beta."""
    value, reach = grey[0, 0], STEPS * (levels - 1)
    step = tw.clip(tw.floor(value * reach), 0, reach)
    return [
        tw.lerp(k / (levels - 1), value, beta) + detail(step - STEPS * k, alpha)
        for k in range(levels)
    ]


@tw.stencil
def at_own_intensity(coefficients, grey):
    channels = coefficients[0, 0]
    level = grey[0, 0] * (len(channels) - 1)
    below = tw.clip(int(level), 0, len(channels) - 2)
    return tw.lerp(channels[below], channels[below + 1], level - below)


@tw.stencil(dtype=np.uint16)
def recolour(img, before, after):
    floor = 0.01  # so that noise in the darkest pixels is not scaled up
    return (img[0, 0] + 65535 * floor) * (after[0, 0] / (before[0, 0] + floor))


@tw.fuse(mode="nearest")
def local_laplacian(img, alpha, beta, levels: tw.Const = 8, depth: tw.Const = 8):
    """Filters uint16 RGB. `alpha` above 0 adds detail, and `beta` below 1 compresses tone."""
    grey = luminance(img)
    guides = gaussian_pyramid(grey, depth)
    remapped = gaussian_pyramid(remap(grey, alpha, beta, levels), depth)

    result = at_own_intensity(remapped[-1], guides[-1])
    for j in reversed(range(depth - 1)):
        laplacian = remapped[j] - expand(remapped[j + 1], like=guides[j])
        result = at_own_intensity(laplacian, guides[j]) + expand(result, like=guides[j])
    return recolour(img, grey, result)


def main(path="local_laplacian.png"):
    from skimage import data

    tw.imwrite(path, local_laplacian(data.astronaut() * np.uint16(257), alpha=1 / 7, beta=1.0))


if __name__ == "__main__":
    main(*sys.argv[1:])
