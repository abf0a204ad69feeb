"""From a sensor's Bayer mosaic to a picture: hot pixels, demosaicing, colour matrix, tone curve.

The stages are those of Adams and others, "The Frankencamera" (2010). The demosaicing is Malvar, He
and Cutler's, "High-Quality Linear Interpolation for Demosaicing of Bayer-Patterned Color Images"
(2004). Even rows go red, green, and odd rows green, blue.

    python examples/camera_pipe.py [result.png]
"""

import sys

import numpy as np

import tilewise as tw

CURVE_STEPS = 1023


@tw.stencil
def without_hot_pixels(raw):
    """No pixel is brighter than all four of the nearest of its own colour."""
    return min(raw[0, 0], max(raw[-2, 0], raw[2, 0], raw[0, -2], raw[0, 2]))


@tw.stencil
def demosaic(raw):
    """Each missing colour is its neighbours' mean, corrected by the known colour's curvature."""
    own = raw[0, 0]
    beside, above = raw[0, -1] + raw[0, 1], raw[-1, 0] + raw[1, 0]
    far_beside, far_above = raw[0, -2] + raw[0, 2], raw[-2, 0] + raw[2, 0]
    corners = raw[-1, -1] + raw[-1, 1] + raw[1, -1] + raw[1, 1]

    green = (4 * own + 2 * (beside + above) - far_beside - far_above) / 8
    opposite = (12 * own + 4 * corners - 3 * (far_beside + far_above)) / 16
    of_row = (10 * own + 8 * beside - 2 * (corners + far_beside) + far_above) / 16
    of_column = (10 * own + 8 * above - 2 * (corners + far_above) + far_beside) / 16

    y, x = tw.position()
    if y % 2 == 0:
        return [own, green, opposite] if x % 2 == 0 else [of_row, own, of_column]
    return [of_column, own, of_row] if x % 2 == 0 else [opposite, green, own]


@tw.stencil
def correct_colour(img, matrix: tw.Table, black, white):
    return matrix @ ((img[0, 0] - black) * (1 / (white - black)))


@tw.stencil
def tone_curve(gamma, contrast):
    """Gamma, and then as much of an S as `contrast` says."""
    level = (tw.position()[1] / CURVE_STEPS) ** (1 / gamma)
    return 255 * tw.lerp(level, level**2 * (3 - 2 * level), contrast)


@tw.stencil(dtype=np.uint8)
def apply_curve(img, curve: tw.Table):
    return curve.sample(0, img[0, 0] * CURVE_STEPS, method="nearest")


@tw.fuse(mode="mirror")  # which keeps the mosaic's pattern beyond the edges
def camera_pipe(raw, matrix: tw.Table, black=64, white=1023, gamma=2.2, contrast=0.3):
    """uint8 RGB from a mosaic. `matrix` takes the sensor's colours to the display's."""
    linear = correct_colour(demosaic(without_hot_pixels(raw)), matrix, black, white)
    return apply_curve(linear, tone_curve(gamma, contrast, shape=(1, CURVE_STEPS + 1)))


def main(path="camera_pipe.png"):
    from skimage import data

    crosstalk = np.array([[0.7, 0.2, 0.1], [0.15, 0.7, 0.15], [0.05, 0.25, 0.7]])
    sensed = 64 + 959 * (data.astronaut() / 255) ** 2.2 @ crosstalk.T
    y, x = np.indices(sensed.shape[:2])
    raw = np.uint16(sensed[y, x, y % 2 + x % 2])
    raw[::37, ::41] = 1023
    tw.imwrite(path, camera_pipe(raw, np.linalg.inv(crosstalk)))


if __name__ == "__main__":
    main(*sys.argv[1:])
