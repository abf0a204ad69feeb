"""From a video decoder's NV12 planes to a network's input: resized, cropped and normalised.

The colours are those of ITU-R BT.709, in limited range. The resize and the central crop are those
of Krizhevsky, Sutskever and Hinton, "ImageNet Classification with Deep Convolutional Neural
Networks" (2012). Colour is linear in the planes, so they are resized first, and only the pixels
that are kept are converted.

    python examples/nv12.py
"""

import numpy as np

import tilewise as tw

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
RED, GREEN, BLUE = 0.2126, 0.7152, 0.0722
"""Each primary's share of the luma."""


@tw.stencil
def to_rgb(luma, chroma):
    y = (luma[0, 0] - 16) * (1 / 219)
    cb, cr = (chroma[0, 0] - 128) * (1 / 224)
    red, blue = y + 2 * (1 - RED) * cr, y + 2 * (1 - BLUE) * cb
    green = (y - RED * red - BLUE * blue) * (1 / GREEN)
    return tw.clip([red, green, blue], 0, 1)


@tw.fuse(layout="NHWC", dtype=np.float16)
def nv12_to_batch(luma, chroma, size: tw.Shape = (256, 455), crop: tw.Const = 224):
    """NCHW from uint8 planes of (N, H, W) and (N, H / 2, W / 2, 2), with chroma sited centrally."""
    rgb = to_rgb(tw.resize(luma * 1.0, size), tw.resize(chroma * 1.0, size))
    top, left = ((each - crop) // 2 for each in size)
    centre = rgb[:, top : top + crop, left : left + crop]
    return np.moveaxis((centre - MEAN) * (1 / DEVIATION), 3, 1)


def main():
    random = np.random.default_rng(0)
    frames = random.integers(16, 236, (4, 1620, 1920), np.uint8)  # as a decoder lays them out
    batch = nv12_to_batch(frames[:, :1080], frames[:, 1080:].reshape(4, 540, 960, 2))
    print(batch.shape, batch.dtype)


if __name__ == "__main__":
    main()
