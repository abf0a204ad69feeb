"""Running the stages of a stream side by side."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_END = object()


def overlap(
    items: Iterator[Any],
    stages: Sequence[Callable[[Any], Any]],
    depth: int,
    done: Callable[[Any], object] = lambda result: None,
) -> None:
    """Passes each item through `stages`, and then to `done` on the calling thread.

    `items` and each stage have a thread of their own, and see the items in order. At most `depth`
    items exist at once. On an error or Ctrl-C, every thread has stopped before it is raised.
    """
    with contextlib.ExitStack() as stack:
        workers = [ThreadPoolExecutor(1, "tilewise-stage") for _ in range(len(stages) + 1)]
        for worker in reversed(workers):
            stack.callback(worker.shutdown, cancel_futures=True)
        stopping: list[bool] = []
        stack.callback(stopping.append, True)

        def run(stage: Callable[[Any], Any], before: Future[Any]) -> Any:
            item = before.result()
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
