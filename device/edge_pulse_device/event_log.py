"""Writes the log from a thread of its own, so that a slow reader cannot stall the robot."""

import json
import logging
import math
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

MAX_QUEUED_RECORDS = 4096
_DRAIN_TIMEOUT_S = 5.0
_STDOUT, _STDERR = 1, 2
_READABLE = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")


def counted(count: int, noun: str, plural_ending: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else plural_ending}"


def as_json(record: logging.LogRecord) -> str:
    """One line of strict JSON. Records that are not the project's events become "log"."""
    header = {
        "event": getattr(record, "event", "log"),
        "time": round(record.created, 3),
        "level": record.levelname.lower(),
        "message": record.getMessage(),
    }
    # The header comes first, and no field can replace a part of it.
    return json.dumps(_plain(header | getattr(record, "fields", {}) | header), allow_nan=False)


def _plain(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value)


class BackgroundHandler(logging.Handler):
    """Queues lines for a file descriptor. When the queue is full the oldest are lost."""

    def __init__(self, descriptor: int, render: Callable[[logging.LogRecord], str]) -> None:
        super().__init__()
        self._render = render
        self._lines: deque[str] = deque(maxlen=MAX_QUEUED_RECORDS)
        self._lost = 0
        self._closing = False
        self._changed = threading.Condition()
        # The thread owns a copy of the descriptor, since a stuck write can outlast `close`.
        self._writer = threading.Thread(
            target=self._write_lines, args=(os.dup(descriptor),), name="edge-pulse-log", daemon=True
        )
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._render(record)
        except Exception:  # logging's contract: a malformed record never raises in its caller
            self.handleError(record)
            return
        with self._changed:
            self._lost += len(self._lines) == MAX_QUEUED_RECORDS
            self._lines.append(line)
            self._changed.notify()

    def close(self) -> None:
        """Write what is queued, giving up on a reader that is stuck."""
        if not self._closing:
            with self._changed:
                self._closing = True
                self._changed.notify()
            self._writer.join(_DRAIN_TIMEOUT_S)
        super().close()

    def _write_lines(self, descriptor: int) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines or self._closing)
                if not self._lines:
                    break
                lines = list(self._lines)
                self._lines.clear()
                lost, self._lost = self._lost, 0
            if lost:
                lines.insert(0, self._render(_overflow_record(lost)))
            _write(descriptor, "".join(f"{line}\n" for line in lines))
        os.close(descriptor)


def _overflow_record(lost: int) -> logging.LogRecord:
    return logging.makeLogRecord(
        {
            "msg": f"{lost} log lines were lost because the reader is too slow",
            "levelname": "WARNING",
            "event": "log_overflow",
            "fields": {"lost": lost},
        }
    )


def _write(descriptor: int, text: str) -> None:
    rest = memoryview(text.encode(errors="backslashreplace"))
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError:
            return  # A closed pipe or a full disk is no reason to stop a robot.


@contextmanager
def event_log(*, json_lines: bool) -> Iterator[None]:
    """Send all logging to standard error as text, or to standard output as JSON."""
    if json_lines:
        handler = BackgroundHandler(_STDOUT, as_json)
        _divert_stdout()
    else:
        handler = BackgroundHandler(_STDERR, _READABLE.format)
    root = logging.getLogger()
    previous, root.handlers = root.handlers, [handler]
    try:
        yield
    finally:
        root.handlers = previous
        handler.close()


def _divert_stdout() -> None:
    """Keep what a robot's code or its C libraries print out of the JSON.

    This lasts for the rest of the process, since C libraries flush their buffers at exit.
    """
    sys.stdout.flush()
    os.dup2(_STDERR, _STDOUT)
