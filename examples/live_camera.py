"""From an iPhone's camera to its screen: a glow round the highlights, as a Swift package.

    python examples/live_camera.py Glow

Add the folder Glow to an Xcode project as a local package, and LiveCamera.swift to the app. The
colours are those of ITU-R BT.709, in full range. Nothing here has run on Apple hardware.
"""

import sys

import numpy as np

import tilewise as tw

RED, GREEN, BLUE = 0.2126, 0.7152, 0.0722
"""Each primary's share of the luma."""


@tw.stencil
def to_rgb(luma, chroma, light):
    y, x = tw.position()
    cb, cr = chroma.at(y // 2, x // 2) - 128
    grey = luma[0, 0] + light[0, 0]
    red, blue = grey + 2 * (1 - RED) * cr, grey + 2 * (1 - BLUE) * cb
    return [red, (grey - RED * red - BLUE * blue) * (1 / GREEN), blue]


@tw.fuse(mode="nearest", dtype=np.uint8)
def glow(luma, chroma, level):
    """RGB from NV12's planes, in which whatever is brighter than `level` spills over."""
    return to_rgb(luma, chroma, tw.gaussian(2 * tw.maximum(luma - level, 0), 3.0))


def exported():
    luma, chroma = np.zeros((720, 1280), np.uint8), np.zeros((360, 640, 2), np.uint8)
    return tw.export(glow, luma, chroma, 180.0, target="metal", textures=True)


if __name__ == "__main__":
    exported().save(sys.argv[1] if sys.argv[1:] else "Glow")
