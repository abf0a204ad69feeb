"""The keywords that every call takes."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewise.call.layouts import check_layout
from tilewise.dtypes import DType, as_dtype
from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.ir.graph import MODES, Mode
from tilewise.language.definition import concrete
from tilewise.schedule.schedules import KernelSchedule, Request, Schedule

_OTHER_SPELLINGS = {
    "edge": "nearest", "replicate": "nearest", "clamp": "nearest", "symmetric": "reflect",
    "periodic": "wrap", "circular": "wrap", "zeros": "constant", "reflect_101": "mirror",
}  # fmt: skip


class Keywords(NamedTuple):
    """None stands for a keyword that was not given."""

    mode: Mode | None
    cval: float | None
    layout: str | None
    dtype: tuple[DType | None, ...] | DType | None
    out: Any
    schedule: Request
    device: Any


def parse(given: Mapping[str, Any]) -> Keywords:
    mode, cval, layout, dtype, out, schedule, device = map(given.get, Keywords._fields)
    if mode is not None and (not isinstance(mode, str) or mode not in MODES):
        meant = _OTHER_SPELLINGS.get(str(mode).lower())
        raise ArgumentError(
            f"mode must be one of {', '.join(MODES)}, not {mode!r}"
            + (f"; that border is called {meant!r} here" if meant else "")
        )
    cval = concrete(cval, "cval is one number for the whole image")
    cval = cval.item() if isinstance(cval, np.generic) else cval
    if cval is not None and not isinstance(cval, numbers.Real):
        raise ArgumentTypeError(f"cval must be a number, not {cval!r}")
    if layout is not None:
        check_layout(layout)
    if isinstance(dtype, tuple):
        dtype = tuple(None if each is None else as_dtype(each) for each in dtype)
    elif dtype is not None:
        dtype = as_dtype(dtype)
    is_word = isinstance(schedule, str) and schedule in ("direct", "staged")
    if not is_word and not isinstance(schedule, Schedule | KernelSchedule | None):
        raise ArgumentError(
            f'schedule must be "direct", "staged" or what tw.tune gave, not {schedule!r}'
        )
    return Keywords(mode, cval, layout, dtype, out, schedule, device)  # type: ignore[arg-type]
