"""Child processes that cannot outlive their parent, even if it is killed with SIGKILL."""

import contextlib
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Self

# The guard leads the child's process group and reads a pipe that only the parent holds. However
# the parent ends, the pipe closes and the guard kills the group. Linux's parent-death signal would
# not do: it is lost when a child drops privileges, as Mosquitto does.
_GUARD = ("/bin/sh", "-c", "read -r _; kill -s KILL 0")


class Child:
    """A process in a group of its own, so that Ctrl-C reaches only the parent, which stops it.

    Standard error is appended to `log`. Standard output goes there too, unless `capture` is set.
    """

    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        *,
        capture: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._log = log
        self._guard = subprocess.Popen(
            _GUARD,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            with log.open("ab") as log_file:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE if capture else log_file,
                    stderr=log_file,
                    env=env,
                    process_group=self._guard.pid,
                )
        except BaseException:
            self._guard.communicate()
            raise

    @property
    def stdout(self) -> IO[bytes] | None:
        """The captured output, which its reader closes."""
        return self._process.stdout

    @property
    def exit_code(self) -> int | None:
        """None while the process runs; negative if a signal ended it."""
        return self._process.poll()

    def log_tail(self, lines: int = 12) -> str:
        return "\n".join(self._log.read_text(errors="replace").splitlines()[-lines:])

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def stop(self, grace_s: float = 10.0) -> None:
        """Send SIGTERM, and SIGKILL if the process still runs after `grace_s`."""
        try:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace_s)
        finally:
            self.kill()

    def kill(self) -> None:
        """End the process and everything that it started, with SIGKILL."""
        self._process.kill()
        if self._guard.returncode is None:
            self._guard.communicate()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
