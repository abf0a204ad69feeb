"""Counts and measures cells, from a photograph to a table. Only the count leaves the device.

python examples/count_cells.py [PICTURE]    without one, it draws a dish of its own
"""

import sys

import numpy as np

import tilewise as tw

SIGMA = 2.0
PERCENTILES = 1, 99.5
SPACING = 15
"""The width of a window that holds at most one cell's centre."""


def find_markers(photo):
    smooth = tw.gaussian(photo.astype(np.float32), SIGMA)
    levels = np.percentile(smooth, PERCENTILES)
    black, white = levels[0], levels[1]
    stretched = np.clip((smooth - black) / (white - black), 0, 1)
    mask = tw.fill_holes(stretched > tw.otsu(stretched))
    depth = tw.gaussian(tw.distance(mask), SIGMA)
    markers, count = tw.label(mask & (depth == tw.dilate(depth, SPACING)), 2)
    return depth, markers, mask, count


@tw.fuse
def find_cells(photo):
    depth, markers, mask, count = find_markers(photo)
    return tw.watershed(-depth, markers, mask), count


def count_cells(photo, **options):
    labels, count = find_cells(photo, **options)
    return tw.regions(labels, photo, count=count, **options)


def dish(height=1080, width=1920, seed=0):
    """Bright cells with dark nuclei, of which many touch, under a camera's noise."""
    rng, glow = np.random.default_rng(seed), np.zeros((height + 64, width + 64), np.float32)
    y, x = np.indices((64, 64)) - 32
    for top, left in rng.integers(0, (height, width), (height * width // 6000, 2)):
        (dy, dx), (tall, wide) = rng.random(2), rng.uniform(13, 20, 2)
        radius = np.hypot((y - dy) / tall, (x - dx) / wide)
        cell = rng.uniform(130, 190) * (radius < 1) * np.where(radius < 0.3, 0.3, 1)
        spot = glow[top : top + 64, left : left + 64]
        np.maximum(spot, cell, out=spot)
    noise = 8 * rng.standard_normal((height, width), np.float32)
    return np.clip(25 + glow[32:-32, 32:-32] + noise, 0, 255).astype(np.uint8)


if __name__ == "__main__":
    photo = tw.imread(sys.argv[1]) if sys.argv[1:] else dish()
    photo = photo if photo.ndim == 2 else photo[..., :3].max(axis=-1)
    device = next((each for each in tw.devices()[1:] if not each.is_software), "cpu")
    table = count_cells(tw.asarray(photo, device))
    area, centroid, mean = (np.asarray(table[name]) for name in ("area", "centroid", "mean"))
    print(f"{len(area)} cells\n{'area':>8}{'y':>8}{'x':>8}{'mean':>8}")
    for pixels, (y, x), level in zip(area[:10], centroid, mean, strict=False):
        print(f"{pixels:8}{y:8.1f}{x:8.1f}{level:8.1f}")
