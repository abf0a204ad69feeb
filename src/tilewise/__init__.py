"""Write what one pixel is in plain Python; get tiled, fused kernels for GPUs and the CPU."""

import importlib
from typing import Any

from tilewise.api import *  # noqa: F403
from tilewise.library import *  # noqa: F403
from tilewise.schedule.schedules import Schedule as Schedule

__version__ = "0.1.0"

_ON_FIRST_USE = {
    "imread": "media",
    "imwrite": "media",
    "read_cube": "media.cube",
    "check": "tools.check",
    "explain": "tools.explain",
    "export": "tools.export",
    "tune": "tools.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'tilewise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tilewise.{_ON_FIRST_USE[name]}"), name)
