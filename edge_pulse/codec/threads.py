"""Threads that last for one call, so that none is left over to break a fork."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

MOST_THREADS = 4
_LEAST_SHARED_BYTES = 1 << 20  # a smaller task takes less time than handing it over

Task = Callable[[], object]


def usable_threads() -> int:
    """Return how many threads are worth using now. On busy cores a second one only adds waits."""
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(min(allowed, cores - _other_runnable_threads(), MOST_THREADS), 1)


def _other_runnable_threads() -> int:
    try:
        return int(Path("/proc/loadavg").read_bytes().split()[3].partition(b"/")[0]) - 1
    except (OSError, ValueError, IndexError):
        return 0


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
