"""Borders as a caller states them."""

from typing import Any

from tilewise.errors import ArgumentError, Error
from tilewise.ir.graph import MODES, Mode, Modes

_NAMES: dict[str, Mode] = {
    **{mode: mode for mode in MODES},
    "grid-constant": "constant",
    "grid-wrap": "wrap",
    "grid-mirror": "reflect",  # SciPy mirrors it about the pixel's edge, and not its centre
}
_OTHER_SPELLINGS = {
    "edge": "nearest", "replicate": "nearest", "clamp": "nearest", "symmetric": "reflect",
    "periodic": "wrap", "circular": "wrap", "zeros": "constant", "reflect_101": "mirror",
}  # fmt: skip


def parse_modes(mode: Any, error: type[Error] = ArgumentError) -> Modes:
    if isinstance(mode, tuple | list) and mode:
        return tuple(_parse_mode(each, error) for each in mode)
    return _parse_mode(mode, error)


def _parse_mode(name: Any, error: type[Error]) -> Mode:
    if isinstance(name, str) and name in _NAMES:
        return _NAMES[name]
    meant = _OTHER_SPELLINGS.get(str(name).lower())
    raise error(
        f"mode must be one of {', '.join(MODES)}, not {name!r}"
        + (f"; that border is called {meant!r} here" if meant else "")
    )
