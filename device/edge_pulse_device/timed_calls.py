"""Calls a policy's runtime on a thread of its own, so that the caller outlives a hang.

Native code cannot be interrupted, so the thread of a call that hangs is left behind.
"""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from edge_pulse.errors import EdgePulseError

_POLL_S = 0.05
_T = TypeVar("_T")
_Answer = tuple[Any, BaseException | None]


class HangError(EdgePulseError):
    """A call did not return in time."""


class TimedCalls:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._left_behind: list[threading.Thread] = []

    @property
    def still_hanging(self) -> int:
        self._left_behind = [thread for thread in self._left_behind if thread.is_alive()]
        return len(self._left_behind)

    def call(self, function: Callable[[], _T], limit_s: float) -> _T:
        if self._thread is None:
            self._calls: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
            self._answers: SimpleQueue[_Answer] = SimpleQueue()
            queues = self._calls, self._answers
            self._thread = threading.Thread(None, _serve, "edge-pulse runtime", queues, daemon=True)
            self._thread.start()
        self._calls.put(function)
        # Counted in polls, so that a pause of the whole process is not taken for a hang.
        for _ in range(math.ceil(limit_s / _POLL_S)):
            with suppress(Empty):
                result, error = self._answers.get(timeout=_POLL_S)
                break
        else:
            self._left_behind.append(self._thread)
            self.close()
            raise HangError(f"its runtime gave no answer within {limit_s:.3g} s")
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._thread:
            self._calls.put(None)
            self._thread = None


def _serve(calls: "SimpleQueue[Callable[[], Any] | None]", answers: "SimpleQueue[_Answer]") -> None:
    while function := calls.get():
        try:
            answers.put((function(), None))
        except BaseException as error:
            answers.put((None, error))
        del function  # it may hold a whole release
