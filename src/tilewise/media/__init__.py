"""Image files and video. Decoding and encoding are left to Pillow, libpng, tifffile and PyAV."""

from tilewise.media.formats.image_files import imread, imwrite

__all__ = ["imread", "imwrite"]
