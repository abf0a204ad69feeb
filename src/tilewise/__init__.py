"""Write what one pixel is in plain Python; get tiled, fused kernels for GPUs and the CPU."""

from tilewise.api import *  # noqa: F403
from tilewise.library import *  # noqa: F403

__version__ = "0.1.0"
