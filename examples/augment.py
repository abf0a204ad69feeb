"""Training augmentation, with other parameters for each sample: warp, blur, colour and noise.

After Chen, Kornblith, Norouzi and Hinton, "A Simple Framework for Contrastive Learning of Visual
Representations" (2020). The host draws a few numbers for each sample, and passes them as tables.

    python examples/augment.py [result.png]
"""

import sys

import numpy as np

import tilewise as tw

LUMA = np.array([0.299, 0.587, 0.114])
BLUR_RADIUS = 4


@tw.stencil
def jitter_colour(img, colours: tw.Table):
    brightness, contrast, saturation = colours[tw.position("N")]
    pixel = tw.lerp(0.5, brightness / 255 * img[0, 0], contrast)
    return tw.lerp(tw.dot(pixel, LUMA), pixel, saturation)


@tw.stencil
def add_noise(img, deviations: tw.Table, seed):
    deviation = deviations[tw.position("N")]
    return [tw.clip(channel + deviation * tw.normal(seed), 0, 1) for channel in img[0, 0]]


@tw.fuse(layout="NHWC")
def augment(
    batch,
    matrices: tw.Table,
    sigmas: tw.Table,
    colours: tw.Table,
    deviations: tw.Table,
    seed,
    size: tw.Shape = (224, 224),
):
    """Views from 0 to 1 of a uint8 RGB batch. Each table has a row for each sample."""
    views = tw.warp(batch * 1.0, matrices, size)
    blurred = tw.gaussian(views, sigmas, radius=BLUR_RADIUS)
    return add_noise(jitter_colour(blurred, colours), deviations, seed)


def draw_parameters(random, count, source, size):
    """The arguments of `augment` that follow the batch, for pictures of the size `source`."""
    angle = random.uniform(-0.4, 0.4, count)
    scale = random.uniform(0.5, 1, count) * min(source) / max(size)
    flip = random.choice([-1, 1], count)
    cos, sin = scale * np.cos(angle), scale * np.sin(angle)
    linear = np.moveaxis([[cos, -sin * flip], [sin, cos * flip]], 2, 0)
    shift = (np.array(source) - 1) / 2 - linear @ ((np.array(size) - 1) / 2)
    return {
        "matrices": np.dstack([linear, shift]),
        "sigmas": random.uniform(0.1, 2, count),
        "colours": random.uniform(0.6, 1.4, (count, 3)),
        "deviations": random.uniform(0, 0.08, count),
        "seed": int(random.integers(2**63)),
        "size": size,
    }


def main(path="augment.png"):
    from skimage import data

    batch = np.stack([data.astronaut()] * 6)
    parameters = draw_parameters(np.random.default_rng(0), 6, batch.shape[1:3], (224, 224))
    tw.imwrite(path, np.uint8(np.rint(255 * np.hstack(augment(batch, **parameters)))))


if __name__ == "__main__":
    main(*sys.argv[1:])
