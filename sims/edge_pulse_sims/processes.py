"""Runs child processes and reads their events. None outlives its parent, even a killed one."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import Self

from edge_pulse.errors import EdgePulseError

Event = dict[str, Any]
_T = TypeVar("_T")

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

# The guard leads the child's process group and reads a pipe that only the parent holds. However
# the parent ends, the pipe closes and the guard kills the group. Linux's parent-death signal would
# not do: it is lost when a child drops privileges, as Mosquitto does.
_GUARD = ("/bin/sh", "-c", "read -r _; kill -s KILL 0")


def python_code(code: str) -> tuple[str, ...]:
    """A command in which the user's own files, such as a random.py, shadow no installed module."""
    return sys.executable, "-c", f"import sys; sys.path[:] = filter(None, sys.path)\n{code}"


def python_module(name: str) -> tuple[str, ...]:
    return python_code(f"import runpy; runpy.run_module({name!r}, None, '__main__', True)")


EDGE_PULSE = python_module("edge_pulse")


def _in_group(leader: int) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        return {"process_group": leader}
    return {"preexec_fn": partial(os.setpgid, 0, leader)}


def one_thread() -> dict[str, str]:
    """An environment for children that share the machine's cores."""
    return os.environ | dict.fromkeys(_THREAD_LIMITS, "1")


class Child:
    """A process in a group of its own, so that Ctrl-C reaches only the parent, which stops it.

    Standard error is appended to `log`, and standard output to `output`, by default the same file.
    The lines of `output` are its events, as `--json` prints them.
    """

    def __init__(
        self,
        command: Sequence[object],
        log: Path,
        *,
        output: Path | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.log, self.output = log, output or log
        self._events: list[Event] = []
        self._read_bytes = 0
        self._guard = subprocess.Popen(
            _GUARD,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            **_in_group(0),
        )
        try:
            with self.log.open("ab") as stderr, self.output.open("ab") as stdout:
                self.process = subprocess.Popen(
                    [str(word) for word in command],
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    env=env,
                    cwd=cwd,
                    **_in_group(self._guard.pid),
                )
        except BaseException:
            self._guard.communicate()
            raise

    @property
    def exit_code(self) -> int | None:
        """None while the process runs; negative if a signal ended it."""
        return self.process.poll()

    def log_tail(self, lines: int = 12) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-lines:])

    def failure(self, what: str = "") -> EdgePulseError:
        """Says `what` the process did, or else how it ended. It is named after its log."""
        code = self.exit_code or 0
        ending = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
        message = f"{self.log.stem} {what or ending}; see {self.log}\n{self.log_tail()}"
        return EdgePulseError(message.rstrip())

    def take_events(self) -> list[Event]:
        """The events since the last call. Use this or `events`, not both."""
        with self.output.open("rb") as output:
            output.seek(self._read_bytes)
            *lines, unfinished = output.read().split(b"\n")
            self._read_bytes = output.tell() - len(unfinished)
        return [self.event_in(line) for line in lines]

    def event_in(self, line: bytes) -> Event:
        """Any other line, such as a traceback's or a C library's, becomes a "text" event."""
        with suppress(ValueError):
            if isinstance(event := json.loads(line), dict):
                return event
        return {"event": "text", "message": line.decode(errors="replace")}

    def events(self, name: str | None = None, **fields: object) -> list[Event]:
        """Every event so far that has this name and these fields."""
        self._events += self.take_events()
        named = (event for event in self._events if name in (None, event["event"]))
        return [event for event in named if fields.items() <= event.items()]

    def wait(self, condition: Callable[[], _T], timeout_s: float = 120, what: str = "") -> _T:
        """Return the condition's first true value. Fail if the process ends without one."""
        give_up_at = time.monotonic() + timeout_s
        while True:
            has_ended = self.exit_code is not None
            if value := condition():
                return value
            if has_ended:
                raise self.failure()
            if time.monotonic() > give_up_at:
                raise self.failure(f"did not {what or 'get there'} within {timeout_s:g} s")
            time.sleep(0.01)

    def wait_for(self, name: str, timeout_s: float = 120, **fields: object) -> Event:
        return self.wait(lambda: self.events(name, **fields), timeout_s, f"say {name} {fields}")[0]

    def send_signal(self, number: int) -> None:
        self.process.send_signal(number)

    def stop(self, number: int = signal.SIGTERM, *, grace_s: float = 10.0) -> int:
        """Send a signal, and SIGKILL if the process outlasts `grace_s`. Return the exit code."""
        try:
            self.send_signal(number)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace_s)
        finally:
            self.kill()
        return self.process.returncode

    def kill(self) -> None:
        """End the process and everything that it started, with SIGKILL."""
        self.process.kill()
        if self._guard.returncode is None:
            self._guard.communicate()
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # An abandoned run has nothing worth saving, and its user is waiting.
        self.stop(grace_s=1.0 if error_type else 10.0)


def flags(**options: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def start_command(log: Path, *words: object, program: Sequence[str] = EDGE_PULSE) -> Child:
    """An `edge-pulse` command on one thread, with its events in a file beside `log`."""
    command = [*program, *words, "--json"]
    return Child(command, log, output=log.with_suffix(".jsonl"), env=one_thread())
