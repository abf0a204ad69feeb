"""`tw.tune`: measures schedules, and keeps the quickest whose results are the default's."""

import itertools
import math
import numbers
import sys
import time
from collections.abc import Iterator
from typing import Any

from tilewise.api import remembered
from tilewise.api.plans.stencil import StencilStep
from tilewise.errors import ArgumentError
from tilewise.schedule.schedules import Schedule
from tilewise.tools.bench import Bench
from tilewise.tools.units import duration

_FINALISTS = 3
_WORTHWHILE = 0.98
"""A gain within the noise does not displace the default."""


def tune(
    function: Any, /, *args: Any, seconds: float = 10, progress: bool | None = None, **options: Any
) -> Schedule:
    """Searches for about `seconds` for the quickest way to run `function(*args, **options)`.

    Later calls of the same kind use the winner, in this process and in others. Its `repr` can be
    passed as `schedule=` to pin it. Progress shows in a terminal or notebook.

    >>> import numpy as np, tilewise as tw
    >>> img = np.ones((64, 64), np.float32)
    >>> best = tw.tune(tw.laplace, img, seconds=0.2)
    >>> tw.laplace(img, schedule=best).any()
    np.False_
    """
    if not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
        raise ArgumentError(f"seconds must be a positive number, not {seconds!r}")
    start = time.monotonic()
    bench = Bench(function, args, options)
    untuned = bench.plan(Schedule())
    default, expected = untuned.schedule, bench.results(untuned.schedule)
    times = {default: bench.seconds(default)}
    with _Progress(bench.function.definition.name, float(seconds), progress) as shown:
        slowest_trial = 0.0
        for schedule in _trials(bench, times):
            began = time.monotonic()
            if began + slowest_trial / 2 > start + 0.92 * float(seconds):
                break
            if bench.results(schedule) == expected:
                times[schedule] = bench.seconds(schedule)
            slowest_trial = max(slowest_trial, time.monotonic() - began)
            shown.update(time.monotonic() - start, len(times), times[default], min(times.values()))
        # The least of many noisy times flatters its schedule, so the best few run again.
        finalists = dict.fromkeys([default, *sorted(times, key=times.__getitem__)[:_FINALISTS]])
        finals = {each: bench.seconds(each, rounds=7) for each in finalists}
        best = min(finals, key=lambda each: finals[each] * (_WORTHWHILE if each == default else 1))
        shown.update(float(seconds), len(times), finals[default], finals[best])
    remembered.save_tuned(untuned.key, best)
    bench.function.forget_calls()
    return best


def _trials(bench: Bench, times: dict[Schedule, float]) -> Iterator[Schedule]:
    """Each changes one kernel of the best schedule so far that fuses the same way."""
    seen = set(times)

    def variations(fused: bool) -> Iterator[Schedule]:
        plan = bench.plan(Schedule(fused=fused))
        if not fused and len(plan.kernels) == len(bench.plan(Schedule()).kernels):
            return
        yield plan.schedule
        stencils = (step for step in plan.kernels if isinstance(step, StencilStep))
        for choices in itertools.zip_longest(*(step.alternatives() for step in stencils)):
            for place, choice in enumerate(choices):
                alike = [each for each in times if each.fused == fused] or [plan.schedule]
                base = min(alike, key=lambda each: times.get(each, 0))
                hopeless = times.get(base, 0) > 1.3 * min(times.values())
                if choice and not hopeless:
                    yield Schedule(
                        *base.kernels[:place], choice, *base.kernels[place + 1 :], fused=fused
                    )

    for schedule in itertools.chain.from_iterable(
        itertools.zip_longest(variations(True), variations(False))
    ):
        if schedule and schedule not in seen:
            seen.add(schedule)
            yield schedule


class _Progress:
    def __init__(self, name: str, seconds: float, wanted: bool | None) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        console = Console(stderr=True)
        watched = console.is_jupyter or (sys.stderr is not None and console.is_terminal)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[note]}"),
        )
        self._bar = Progress(
            *columns, console=console, disable=not (watched if wanted is None else wanted)
        )
        self._task = self._bar.add_task(f"tuning {name}", total=seconds, note="")

    def __enter__(self) -> "_Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def update(self, elapsed: float, tried: int, default: float, best: float) -> None:
        note = f"{tried} tried; default {duration(default)}, best {duration(best)}"
        self._bar.update(self._task, completed=elapsed, note=note)
