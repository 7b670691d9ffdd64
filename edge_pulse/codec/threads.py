"""Threads that last for one call, so that none is left over to break a fork."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from typing_extensions import Self

MOST_THREADS = 4
_LEAST_SHARED_BYTES = 1 << 20  # a smaller task takes less time than handing it over

Task = Callable[[], object]


def usable_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_THREADS)


class Background:
    """Runs tasks beside the caller, on up to `threads - 1` others. A task must be safe to repeat.

    Give it only tasks that release the GIL: threads that take turns at it are slower than one.
    """

    def __init__(self, threads: int) -> None:
        self._spare_threads = threads - 1
        self._pool: ThreadPoolExecutor | None = None
        self._started: list[tuple[Future[object], Task]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def start(self, task: Task, size_bytes: int) -> None:
        if self._spare_threads > 0 and size_bytes >= _LEAST_SHARED_BYTES:
            self._pool = self._pool or ThreadPoolExecutor(self._spare_threads, "edge-pulse codec")
            try:
                self._started.append((self._pool.submit(task), task))
                return
            except RuntimeError:  # the interpreter is exiting, or is allowed no more threads
                self._spare_threads = 0
        task()

    def finish(self) -> None:
        """Wait for every task, and meanwhile take on those that have not begun."""
        for future, task in reversed(self._started):
            if future.cancel():
                task()
        for future, _ in self._started:
            if not future.cancelled():
                future.result()
        self._started.clear()
