"""Image files and video. Decoding and encoding are left to Pillow, libpng, tifffile and PyAV.

The modules here are the shared base. `formats` and `video` build on them, and `effects` on both.
"""

from tilewise.media.formats.image_files import imread, imwrite

__all__ = ["imread", "imwrite"]
