"""Turning inks into RGB."""

import dataclasses

import numpy as np

from tilewise.media.picture import Picture, full_scale


def as_rgb(picture: Picture) -> Picture:
    """Through the picture's profile to sRGB; without one, as if the inks were ideal."""
    inks, profile = np.ascontiguousarray(picture.pixels[..., :4]), None
    if picture.profile and picture.profile[16:20] == b"CMYK":
        import imagecodecs

        profile = imagecodecs.cms_profile("srgb")
        colours = imagecodecs.cms_transform(
            inks, picture.profile, profile, colorspace="cmyk", outcolorspace="rgb"
        )
    else:
        white = full_scale(inks.dtype)
        light = white - inks.astype(np.float32)
        colours = light[..., :3] * (light[..., 3:] / white)
        colours = (colours if inks.dtype.kind == "f" else np.rint(colours)).astype(inks.dtype)
    pixels = np.concatenate([colours, picture.pixels[..., 4:]], axis=-1)
    return dataclasses.replace(picture, pixels=pixels, profile=profile)
