"""Calls a policy's runtime on a thread of its own, so that the caller outlives a hang.

Native code ends only if it offers a way to, so the thread of a call that hangs is left behind, at
the lowest priority.
"""

import atexit
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from edge_pulse.errors import EdgePulseError

_POLL_S = 0.05
_THREAD_NAME = "edge-pulse runtime"
_LEFT_BEHIND = "edge-pulse runtime, hanging"
_T = TypeVar("_T")
_Answer = tuple[Any, BaseException | None]


class HangError(EdgePulseError):
    """A call did not return in time."""


class _Thread(threading.Thread):
    end_call: Callable[[], None] | None = None


class TimedCalls:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self._thread: _Thread | None = None

    def call(self, function: Callable[[], _T], limit_s: float) -> _T:
        if self._thread is None:
            self._calls: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
            self._answers: SimpleQueue[_Answer] = SimpleQueue()
            queues = self._calls, self._answers
            self._thread = _Thread(None, _serve, _THREAD_NAME, queues, daemon=True)
            self._thread.start()
        self._calls.put(function)
        # Counted in polls, so that a pause of the whole process is not taken for a hang.
        for _ in range(math.ceil(limit_s / _POLL_S)):
            with suppress(Empty):
                result, error = self._answers.get(timeout=_POLL_S)
                break
        else:
            _leave_behind(self._thread)
            self.close()
            raise HangError(f"its runtime gave no answer within {limit_s:.3g} s (--hang-timeout)")
        try:
            if error:
                raise error
        finally:
            del error  # or its traceback would keep a whole release until a collection
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._thread:
            self._calls.put(None)
            self._thread = None


def still_hanging() -> int:
    return sum(thread.name == _LEFT_BEHIND for thread in threading.enumerate())


def when_given_up(end_call: Callable[[], None]) -> None:
    """Say how another thread can end the native call that this one is about to make."""
    if isinstance(thread := threading.current_thread(), _Thread):
        thread.end_call = end_call
        if thread.name == _LEFT_BEHIND:  # between two native calls
            end_call()


@contextmanager
def exiting_past_hangs() -> Iterator[None]:
    """ONNX Runtime aborts a process that ends in order while it is running.

    So if a call is left hanging, the exit is cut short after the handlers registered within this.
    """
    status = 1

    def cut_short() -> None:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)

    atexit.register(cut_short)
    try:
        yield
        status = 0
    finally:
        if not still_hanging():
            atexit.unregister(cut_short)


def _leave_behind(thread: _Thread) -> None:
    thread.name = _LEFT_BEHIND
    if thread.end_call:
        thread.end_call()
    if sys.platform == "linux" and thread.native_id:  # elsewhere a thread has no nice value
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread.native_id, 19)


def _serve(calls: "SimpleQueue[Callable[[], Any] | None]", answers: "SimpleQueue[_Answer]") -> None:
    while function := calls.get():
        try:
            answers.put((function(), None))
        except BaseException as error:
            answers.put((None, error))
        del function  # it may hold a whole release
