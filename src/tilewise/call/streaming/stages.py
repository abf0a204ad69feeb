"""Running the stages of a stream side by side."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tilewise.runtime.cpu.threads import as_a_task

_END = object()
_AT_ONCE = 3


def overlap(
    items: Iterator[Any],
    stages: Sequence[Callable[[Any], Any]],
    depth: int,
    done: Callable[[Any], object] = lambda result: None,
    unordered: Collection[Callable[[Any], Any]] = (),
) -> None:
    """Passes each item through `stages`, and then to `done` on the calling thread.

    `items` and each stage have a thread of their own, and see the items in order; but a stage that
    is `unordered` takes several at once, each on one core. At most `depth` items exist at once. On
    an error or Ctrl-C, every thread has stopped before it is raised.
    """
    with contextlib.ExitStack() as stack:
        counts = [1, *(_AT_ONCE if stage in unordered else 1 for stage in stages)]
        workers = [ThreadPoolExecutor(count, "tilewise-stage") for count in counts]
        for worker in reversed(workers):
            stack.callback(worker.shutdown, cancel_futures=True)
        stopping: list[bool] = []
        stack.callback(stopping.append, True)

        def run(stage: Callable[[Any], Any], before: Future[Any]) -> Any:
            item = before.result()
            with as_a_task() if stage in unordered else contextlib.nullcontext():
                return _END if item is _END or stopping else stage(item)

        def start() -> Future[Any]:
            future = workers[0].submit(next, items, _END)
            for worker, stage in zip(workers[1:], stages, strict=True):
                future = worker.submit(run, stage, future)
            return future

        under_way = deque(start() for _ in range(depth))
        while (result := under_way.popleft().result()) is not _END:
            done(result)
            under_way.append(start())
