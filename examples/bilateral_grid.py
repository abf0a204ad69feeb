"""Edge-preserving smoothing in a coarse grid of space and intensity.

Chen, Paris and Durand, "Real-time Edge-Aware Image Processing with the Bilateral Grid" (2007):
scatter the pixels into cells, blur the cells, and let each pixel read the grid at its own
intensity. Here the grid's intensities are channels.

    python examples/bilateral_grid.py [result.png]
"""

import sys

import numpy as np

import tilewise as tw

BELL = {-2: 1, -1: 4, 0: 6, 1: 4, 2: 1}


@tw.stencil
def blur_intensities(sums, counts):
    """Both, as the channels of one grid."""
    inside = range(len(sums[0, 0]))
    return [
        sum(w * cells[k + d] for d, w in BELL.items() if k + d in inside)
        for cells in (sums[0, 0], counts[0, 0])
        for k in inside
    ]


@tw.stencil
def blur_rows(grid):
    return sum(w * grid[0, d] for d, w in BELL.items())


@tw.stencil
def blur_columns(grid):
    return sum(w * grid[d, 0] for d, w in BELL.items())


def between_cells(position, cell):
    """The cell whose middle lies at or before a pixel, and how far it is to the next one's."""
    before, rest = divmod(position - cell // 2, cell)
    return before, rest / cell


@tw.stencil
def enlarge_columns(grid, cell: tw.Const):
    y, x = tw.position()
    above, share = between_cells(y, cell)
    return tw.lerp(grid.at(above, x), grid.at(above + 1, x), share)


@tw.stencil
def at_own_intensity(img, grid, cell: tw.Const, bins: tw.Const):
    y, x = tw.position()
    left, share = between_cells(x, cell)
    weights = [max(1 - abs(img[0, 0] * bins - k), 0) for k in range(bins + 1)]
    total, count = (
        tw.lerp(*(tw.dot(grid.at(y, at)[part], weights) for at in (left, left + 1)), share)
        for part in (slice(bins + 1), slice(bins + 1, None))
    )
    return total / count


@tw.fuse(mode="nearest")
def bilateral_grid(img, cell: tw.Const = 8, bins: tw.Const = 10):
    """Smooths grey floats from 0 to 1, over about `cell` pixels and `1 / bins` in intensity."""
    img = np.clip(img, 0, 1)
    nearest = (img * bins + 0.5).astype(np.int32)
    sums, counts = tw.scatter((img, 1.0), nearest, bins + 1, tile=cell)
    grid = blur_intensities(*(blur_columns(blur_rows(each)) for each in (sums, counts)))
    tall = enlarge_columns(grid, cell, shape=(img.shape[0], None))
    return at_own_intensity(img, tall, cell, bins)


def main(path="bilateral_grid.png"):
    from skimage import data

    tw.imwrite(path, np.uint8(np.rint(255 * bilateral_grid(data.camera() / np.float32(255)))))


if __name__ == "__main__":
    main(*sys.argv[1:])
