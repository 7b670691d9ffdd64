"""Runs a user's shell command for a release, within a time limit."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edge_pulse.errors import EdgePulseError

MAX_TAIL_BYTES = 500  # a longer reason would lose its end on the way to the cloud
_POLL_S = 0.05
_GRACE_S = 1.0
_STDERR = 2
# Passes a pipe on while the agent lives, and then drains it.
_RELAY = "cat; exec cat >/dev/null"


@dataclass(frozen=True)
class UpdateCommand:
    """`text` is the user's own. A release reaches it only through environment variables."""

    option: str
    text: str
    timeout_s: float

    def require_program(self) -> None:
        """A misspelt program would otherwise reject every release, and for good."""
        if word := re.match(r"\s*([\w./+-]+)(\s|$)(?!\s*\()", self.text):
            program = word[1]
            if "/" in program:
                is_found = Path(program).is_file() and os.access(program, os.X_OK)
            else:
                lookup = ["/bin/sh", "-c", 'command -v -- "$0"', program]
                is_found = subprocess.run(lookup, capture_output=True).returncode == 0
            if not is_found:
                raise EdgePulseError(
                    f"{self.option} cannot run {program}; give the path of an executable file"
                )
            if "/" in program and (interpreter := _missing_interpreter(Path(program))):
                raise EdgePulseError(
                    f"{self.option} cannot run {program}, as there is no {interpreter!r}; mend "
                    "its #! line, and save it with Unix line endings"
                )

    def run(self, version: int, digest: str, folder: Path, abandon: Callable[[], bool]) -> None:
        """Raise EdgePulseError with the reason, unless it exits with 0 before `abandon()`."""
        environment = os.environ | {
            "EDGE_PULSE_RELEASE_VERSION": str(version),
            "EDGE_PULSE_RELEASE_DIGEST": digest,
            "EDGE_PULSE_RELEASE_FOLDER": str(folder),
        }
        environment.pop("EDGE_PULSE_PASSWORD", None)
        tail = _Tail()
        with tail.inlet:
            process = subprocess.Popen(
                self.text,
                shell=True,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                stderr=tail.inlet,
                start_new_session=True,
            )
        try:
            failure = self._wait(process, abandon)
        finally:
            if process.returncode is None:
                _kill_group(process)
        if failure:
            said = tail.text()
            raise EdgePulseError(f"{self.option} {failure}{': ' if said else ''}{said}")

    def _wait(self, process: subprocess.Popen[bytes], abandon: Callable[[], bool]) -> str | None:
        deadline_s = time.monotonic() + self.timeout_s
        while time.monotonic() < deadline_s:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(_POLL_S)
                if status < 0:
                    return f"was ended by signal {-status}"
                return f"exited with status {status}" if status else None
            if abandon():
                return "was stopped with the agent"
        return f"did not finish within the --update-timeout of {self.timeout_s:g} s"


class _Tail:
    """Keeps the end of what is written to `inlet`.

    A runtime that the command starts inherits the inlet. Its reader is therefore a process that
    outlives the agent, or the runtime would die of SIGPIPE when it next logs.
    """

    def __init__(self) -> None:
        self._bytes = b""
        self._relay = subprocess.Popen(
            _RELAY,
            shell=True,
            env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._relay.stdin is not None
        self.inlet = self._relay.stdin
        self._thread = threading.Thread(target=self._read, name="edge-pulse-stderr", daemon=True)
        self._thread.start()

    def text(self) -> str:
        self._thread.join(_GRACE_S)
        return self._bytes.decode(errors="ignore").strip()

    def _read(self) -> None:
        assert self._relay.stdout is not None
        with self._relay.stdout as pipe:
            while block := os.read(pipe.fileno(), 2**16):
                self._bytes = (self._bytes + block)[-MAX_TAIL_BYTES:]
        self._relay.wait()


def _missing_interpreter(script: Path) -> str | None:
    with suppress(OSError), script.open("rb") as file:
        found = re.match(rb"#![ \t]*(?:\S*/env[ \t]+(?=\S+\r))?([^ \t\n\0]+)", file.readline(256))
        if found and not Path(os.fsdecode(found[1])).is_file():
            return os.fsdecode(found[1])
    return None


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
