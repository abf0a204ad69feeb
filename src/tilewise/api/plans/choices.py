"""The choices that a plan makes for speed alone, which a `Schedule` pins and `tw.tune` varies."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from tilewise.schedule.schedules import AnySchedule, FormSchedule, Schedule, form_of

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
