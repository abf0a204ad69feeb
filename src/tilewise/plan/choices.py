"""The choices that a plan makes for speed alone, which a `Schedule` pins and `tw.tune` varies.

Schedules kept on disk: the model's choices, and those that tuning found.
"""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from tilewise.runtime import cache
from tilewise.schedule import gpu
from tilewise.schedule.geometry import Variant
from tilewise.schedule.gpu_model import Size
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import (
    AnySchedule,
    FormSchedule,
    GpuSchedule,
    Schedule,
    form_of,
    parse,
)
from tilewise.targets.limits import GpuLimits

Way = TypeVar("Way")


class Choice(NamedTuple):
    subject: str
    """What it is for: a form, or a kernel of stencils."""
    taken: AnySchedule
    alternatives: Callable[[], Sequence[AnySchedule]]
    """Gives those worth trying, the most promising first."""


class Choices:
    def __init__(self, pinned: Schedule) -> None:
        self.pinned = pinned
        self.made: list[Choice] = []

    def wanted(self, form: str) -> AnySchedule | None:
        """What is pinned for the next choice of this form.

        Each form counts its own, since one choice may add or remove kernels of another.
        """
        earlier = sum(form_of(each.taken) == form for each in self.made)
        rest = [each for each in self.pinned.kernels if form_of(each) == form][earlier:]
        return rest[0] if rest else None

    def choose(
        self,
        form: str,
        default: Way,
        others: Callable[[], Iterable[Way]],
        describe: Callable[[Way], str] = str,
    ) -> Way:
        """`default`, unless one of `others` is pinned. They must all give the same bits."""

        def offered() -> dict[AnySchedule, Way]:
            return {FormSchedule(form, describe(each)): each for each in (*others(), default)}

        usual, wanted = FormSchedule(form, describe(default)), self.wanted(form)
        way = default if wanted is None or wanted == usual else offered().get(wanted, default)
        self.made.append(Choice(form, FormSchedule(form, describe(way)), lambda: [*offered()]))
        return way

    @property
    def schedule(self) -> Schedule:
        """As a user could write it, without what follows from the image's size."""
        return Schedule(*(str(each.taken) for each in self.made), fused=self.pinned.fused)


@functools.lru_cache(maxsize=256)
def modelled(
    group: Group, size: Size, variant: Variant, limits: GpuLimits, staging: bool | None
) -> GpuSchedule:
    """Kept because the search takes longer than loading the kernel."""
    text = cache.fetch(
        f"modelled {size} {variant} {limits} {staging}\n{group.text}",
        lambda: str(gpu.choose(group, size, variant, limits, staging)).encode(),
    )
    schedule = parse(text.decode())
    assert isinstance(schedule, GpuSchedule)
    return schedule


def tuned(key: str) -> Schedule | None:
    stored = cache.read(f"tuned {key}")
    if stored is None:
        return None
    fused, *kernels = json.loads(stored)
    return Schedule(*kernels, fused=fused)


def save_tuned(key: str, schedule: Schedule) -> None:
    cache.write(f"tuned {key}", json.dumps([schedule.fused, *map(str, schedule.kernels)]).encode())
