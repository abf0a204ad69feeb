"""Write what one pixel is in plain Python; get tiled, fused kernels for GPUs and the CPU."""

import importlib
from typing import TYPE_CHECKING

from tilewise import numpy_overloads as _numpy_overloads  # noqa: F401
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

if TYPE_CHECKING:
    from tilewise.media import imread as imread
    from tilewise.media import imwrite as imwrite
    from tilewise.media.cube import read_cube as read_cube
    from tilewise.tools.check import check as check
    from tilewise.tools.explain import explain as explain
    from tilewise.tools.export import export as export
    from tilewise.tools.tune import tune as tune
else:  # hidden from type checkers, which would then accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'tilewise' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tilewise.{_ON_FIRST_USE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_FIRST_USE})
