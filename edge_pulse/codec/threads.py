"""Threads that last for one call, so that none is left over to break a fork."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from typing_extensions import Self

MOST_THREADS = 8
_LEAST_SHARED_BYTES = 1 << 19  # a smaller task takes less time than handing it over

T = TypeVar("T")


def usable_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_THREADS)


class Background:
    """Runs large tasks on `threads` other threads, if that is two or more, or else in the caller.

    Give it only tasks that release the GIL: threads that take turns at it are slower than one.
    A task must be safe to repeat.
    """

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool: ThreadPoolExecutor | None = None
        self._started: list[Future[object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def start(self, task: Callable[[], object], size_bytes: int) -> None:
        if future := self._submit(task, size_bytes):
            self._started.append(future)
        else:
            task()

    def finish(self) -> None:
        """Wait for every task that was started."""
        for future in self._started:
            future.result()
        self._started.clear()

    def in_order(self, tasks: Iterable[tuple[Callable[[], T], int]]) -> Iterator[T]:
        """Yield the results of tasks with their sizes. Only a few are ever ahead of the caller."""
        ahead: deque[Callable[[], T]] = deque()
        for task, size_bytes in tasks:
            future = self._submit(task, size_bytes)
            ahead.append(future.result if future else task)
            if len(ahead) > 4 * self._threads:
                yield ahead.popleft()()
        while ahead:
            yield ahead.popleft()()

    def _submit(self, task: Callable[[], T], size_bytes: int) -> Future[T] | None:
        if self._threads < 2 or size_bytes < _LEAST_SHARED_BYTES:
            return None
        self._pool = self._pool or ThreadPoolExecutor(self._threads, "edge-pulse codec")
        try:
            return self._pool.submit(task)
        except RuntimeError:  # the interpreter is exiting, or is allowed no more threads
            self._threads = 1
            self._pool.shutdown()  # it may have queued the task, which must not run twice at once
            return None
