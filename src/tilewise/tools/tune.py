"""`tw.tune`: measures schedules, and keeps the quickest whose results are the default's."""

import contextlib
import functools
import itertools
import math
import numbers
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tilewise.errors import ArgumentError
from tilewise.plan import choices
from tilewise.schedule.schedules import AnySchedule, Schedule
from tilewise.tools.bench import Bench, duration

_FINALISTS = 3
_HOPELESS = 1.3
"""Of the fused and the unfused schedule, one that is this many times slower is not varied."""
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
    with _progress_bar(bench.function.definition.name, float(seconds), progress) as show:
        slowest_trial, seen = 0.0, {default}
        for schedule in _trials(bench, times):
            began = time.monotonic()
            if began + slowest_trial / 2 > start + 0.92 * float(seconds):
                break
            if schedule not in seen and bench.results(schedule) == expected:
                times[schedule] = bench.seconds(schedule)
            seen.add(schedule)
            slowest_trial = max(slowest_trial, time.monotonic() - began)
            show(time.monotonic() - start, len(times), times[default], min(times.values()))
        # The least of many noisy times flatters its schedule, so the best few run again.
        finalists = dict.fromkeys([default, *sorted(times, key=times.__getitem__)[:_FINALISTS]])
        finals = {each: bench.seconds(each, rounds=7) for each in finalists}
        best = min(finals, key=lambda each: finals[each] * (_WORTHWHILE if each == default else 1))
        show(float(seconds), len(times), finals[default], finals[best])
    choices.save_tuned(untuned.key, best)
    bench.function.forget_calls()
    return best


def _trials(bench: Bench, times: dict[Schedule, float]) -> Iterator[Schedule]:
    """The schedules to try. Each changes one choice of the best so far that is fused alike."""
    plan_of = functools.cache(bench.plan)

    def variations(fused: bool) -> Iterator[Schedule]:
        first = plan_of(Schedule(fused=fused))
        if not fused and len(first.kernels) == len(plan_of(Schedule()).kernels):
            return
        yield first.schedule
        # A choice may change the kernels that follow it, and so what there is to try for them.
        untried: dict[tuple[int, str], list[AnySchedule]] = {}
        for trial in itertools.count():
            base = min((s for s in times if s.fused == fused), key=times.__getitem__, default=None)
            if base is None or times[base] > _HOPELESS * min(times.values()):
                return
            waiting = []
            for index, choice in enumerate(plan_of(base).choices):
                if (index, choice.subject) not in untried:
                    untried[index, choice.subject] = [*choice.alternatives()]
                waiting += [(index, left)] if (left := untried[index, choice.subject]) else []
            if not waiting:
                return
            index, left = waiting[trial % len(waiting)]
            kernels = *base.kernels[:index], left.pop(0), *base.kernels[index + 1 :]
            yield bench.plan(Schedule(*kernels, fused=fused)).schedule

    pairs = itertools.zip_longest(variations(True), variations(False))
    return filter(None, itertools.chain.from_iterable(pairs))


@contextlib.contextmanager
def _progress_bar(name: str, seconds: float, wanted: bool | None) -> Iterator[Callable[..., None]]:
    """Yields the function that updates the bar."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    def update(elapsed: float, tried: int, default: float, best: float) -> None:
        note = f"{tried} tried; default {duration(default)}, best {duration(best)}"
        bar.update(task, completed=elapsed, note=note)

    console = Console(stderr=True)
    watched = console.is_jupyter or (sys.stderr is not None and console.is_terminal)
    title = TextColumn("{task.description}", markup=False)
    columns = title, BarColumn(), TextColumn("{task.fields[note]}")
    bar = Progress(*columns, console=console, disable=not (watched if wanted is None else wanted))
    task = bar.add_task(f"tuning {name}", total=seconds, note="")
    with bar:
        yield update
