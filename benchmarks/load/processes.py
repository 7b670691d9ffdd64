"""Keeps an object in a process of its own, which ends when its parent does."""

import multiprocessing
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, Self

import psutil

from benchmarks.rig import CheckFailed, require

_REPLY_TIMEOUT_S = 120


class Remote:
    """Holds `make(*args)`, which has `close()`, and `work_until_readable(pipe)` for idle time."""

    def __init__(self, make: Callable[..., Any], *args: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._child = context.Process(target=_serve, args=(far_end, make, args), daemon=True)
        self._child.start()
        far_end.close()
        self.process = psutil.Process(self._child.pid)

    def ask(self, method: str, *args: object) -> None:
        self._pipe.send((method, args))

    def reply(self) -> Any:
        require(self._pipe.poll(_REPLY_TIMEOUT_S), "a process of the benchmark does not answer")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError) as error:
            raise CheckFailed("a process of the benchmark has ended; see above") from error

    def call(self, method: str, *args: object) -> Any:
        self.ask(method, *args)
        return self.reply()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._child.join(15)
        self._child.kill()


def cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _serve(pipe: Connection, make: Callable[..., Any], args: tuple[object, ...]) -> None:
    with suppress(EOFError, ConnectionError, KeyboardInterrupt), closing(make(*args)) as held:
        while True:
            held.work_until_readable(pipe)
            method, arguments = pipe.recv()
            pipe.send(getattr(held, method)(*arguments))
