"""Runs an edge-pulse command as a process, and reads the events that it prints."""

import json
import os
import queue
import signal
import sys
import threading
from pathlib import Path
from typing import IO, Self

from edge_pulse.errors import EdgePulseError
from edge_pulse_sims.demo.record import Event
from edge_pulse_sims.processes import Child

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Worker:
    """`edge-pulse ARGUMENTS --json`. Its output is kept in `logs`, as NAME.jsonl and NAME.log."""

    def __init__(self, name: str, arguments: list[str], logs: Path) -> None:
        self.name = name
        self._log = logs / f"{name}.log"
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._copy = (logs / f"{name}.jsonl").open("ab", buffering=0)
        # -P keeps the user's own files, such as a random.py, from shadowing installed modules.
        command = [sys.executable, "-P", "-m", "edge_pulse", *arguments, "--json"]
        self._child = Child(command, self._log, capture=True, env=os.environ | _ONE_THREAD)
        self._reader = threading.Thread(target=self._read, args=[self._child.stdout], daemon=True)
        self._reader.start()

    @property
    def exit_code(self) -> int | None:
        """None until the process has ended and all of its events have been taken."""
        if self._reader.is_alive() or not self._lines.empty():
            return None
        return self._child.exit_code

    def take_events(self) -> list[Event]:
        lines = [self._lines.get() for _ in range(self._lines.qsize())]
        self._copy.write(b"".join(lines))
        # A killed process may leave half a line, and a C library may print what it likes.
        return [json.loads(line) for line in lines if line[:1] + line[-2:] == b"{}\n"]

    def pause(self) -> None:
        self._child.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._child.send_signal(signal.SIGCONT)

    def failure(self, what: str = "") -> EdgePulseError:
        code = self._child.exit_code or 0
        ending = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
        message = f"{self.name} {what or ending}; see {self._log}\n{self._child.log_tail()}"
        return EdgePulseError(message.rstrip())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._copy:
            # An abandoned run has nothing worth saving, and its user is waiting.
            self._child.stop(grace_s=1.0 if error_type else 10.0)
            self._reader.join()
            self.take_events()

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                self._lines.put(line)
