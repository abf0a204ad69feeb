"""Why can a threadgroup blur be no quicker than reading the texture directly?

The case: a blur of radius 20 along one axis, over a stack of 128 x 128 slices, with five float16
channels held in two arrays (four and one, as two textures would hold them).

    python examples/slices.py            times it direct and staged, on a GPU if there is one
    python examples/slices.py --metal    prints the staged form as Metal, with texture arrays
"""

import sys

import numpy as np

import tilewise as tw

RADIUS = 20
TAPS = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / (RADIUS / 3)) ** 2)
WEIGHTS = TAPS / TAPS.sum()


@tw.stencil(layout="NHWC", mode="nearest", dtype=np.float16)
def blur_rows(colour, density, weights: tw.Table):
    colour_sum = density_sum = 0.0
    for dx in range(-RADIUS, RADIUS + 1):
        colour_sum += weights[dx + RADIUS] * colour[0, dx]
        density_sum += weights[dx + RADIUS] * density[0, dx]
    return colour_sum, density_sum


def stack(slices=128):
    noise = np.random.default_rng(0).random((slices, 128, 128, 5), np.float32).astype(np.float16)
    return noise[..., :4].copy(), noise[..., 4].copy()


if __name__ == "__main__":
    if "--metal" in sys.argv:
        print(
            tw.export(
                blur_rows, *stack(2), WEIGHTS, target="metal", textures=True, schedule="staged"
            )
        )
    else:
        device = next((each for each in tw.devices()[1:] if not each.is_software), "cpu")
        print(tw.explain(blur_rows, *stack(), WEIGHTS, device=device, schedule="staged"))
