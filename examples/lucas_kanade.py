"""Dense optical flow, from coarse to fine.

Lucas and Kanade, "An Iterative Image Registration Technique with an Application to Stereo Vision"
(1981), on a pyramid as in Bouguet, "Pyramidal Implementation of the Lucas Kanade Feature Tracker"
(2000). Each step warps the second frame by the flow so far, and solves for the one motion that best
explains each window.

    python examples/lucas_kanade.py
"""

import numpy as np

import tilewise as tw

DAMPING = 1e-5
"""Keeps the flow as it is where a window has no texture. It suits pixels from 0 to 1."""


@tw.stencil
def gradient(img):
    return [(img[1, 0] - img[-1, 0]) / 2, (img[0, 1] - img[0, -1]) / 2]


@tw.stencil
def products(slope):
    dy, dx = slope[0, 0]
    return [dy * dy, dy * dx, dx * dx]


@tw.stencil
def mismatch(first, second, slope, flow):
    """The right-hand side of the normal equations, linearised round this pixel's own flow."""
    (y, x), (v, u), (dy, dx) = tw.position(), flow[0, 0], slope[0, 0]
    change = first[0, 0] - second.sample(y + v, x + u) + dy * v + dx * u
    return [dy * change, dx * change]


@tw.stencil
def solve(tensor, target, flow):
    yy, yx, xx = tensor[0, 0] + [DAMPING, 0, DAMPING]
    by, bx = target[0, 0] + DAMPING * flow[0, 0]
    determinant = yy * xx - yx * yx
    return [(xx * by - yx * bx) / determinant, (yy * bx - yx * by) / determinant]


@tw.stencil
def at_rest(img):
    return [0.0, 0.0]


@tw.fuse
def lucas_kanade(first, second, window: tw.Const = 9, depth: tw.Const = 4, steps: tw.Const = 3):
    """How far each pixel of the grey frame `first` has moved in `second`, as channels (y, x)."""
    pyramid = [(first, second)]
    for _ in range(depth - 1):
        pyramid.append([tw.pyr_down(frame) for frame in pyramid[-1]])

    flow = None
    for before, after in reversed(pyramid):
        flow = at_rest(before) if flow is None else 2 * tw.pyr_up(flow, before.shape)
        slope = gradient(before)
        tensor = tw.box(products(slope), window)
        for _ in range(steps):
            flow = solve(tensor, tw.box(mismatch(before, after, slope, flow), window), flow)
    return flow


def main():
    from skimage import data

    first = data.camera() / np.float32(255)
    flow = lucas_kanade(first, np.roll(first, (5, -8), (0, 1)))
    print("moved by (5, -8), and found ({:.2f}, {:.2f})".format(*np.median(flow, (0, 1))))


if __name__ == "__main__":
    main()
