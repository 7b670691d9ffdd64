"""Judges a runtime in another process by the user's --health-command."""

import time
from collections.abc import Callable
from pathlib import Path

from edge_pulse.errors import EdgePulseError
from edge_pulse.events import logger
from edge_pulse_device.external.update_command import UpdateCommand
from edge_pulse_device.probation import Fault, Probation, announce_fault

HEALTH_EVERY_S = 2.0


class HealthWatch:
    """Only a change from healthy to unhealthy counts against a release.

    A runtime that is not running, or has yet to start after a reboot, is then nobody's fault.
    """

    def __init__(
        self, command: UpdateCommand, every_s: float, stopping: Callable[[], bool]
    ) -> None:
        self._command, self._every_s, self._stopping = command, every_s, stopping
        self._is_healthy = self._has_complained = False
        self._checked_s = time.monotonic()

    def switched(self, is_first: bool) -> None:
        """The runtime has loaded another content. Before its first, it had no health to lose."""
        self._is_healthy |= is_first
        self._has_complained, self._checked_s = False, time.monotonic()

    def poll(self, probation: Probation, folder: Path) -> None:
        """Check during a probation, and before a switch to learn how the runtime was without it."""
        release, began_s = probation.release, time.monotonic()
        is_due = probation.is_running and began_s >= self._checked_s + self._every_s
        if release is None or not (is_due or probation.is_swap_due):
            return
        try:
            self._command.run(release.version, release.digest, folder, self._stopping)
        except OSError as error:  # no process could be started, which is not the release's fault
            logger.error("cannot start --health-command: %s", error)
        except EdgePulseError as error:
            if self._stopping():
                return
            fault = Fault("health", str(error))
            if not self._has_complained:
                announce_fault(release.version, fault)
            if self._is_healthy and probation.is_running:
                probation.failed(fault)
            probation.paused()
            self._is_healthy, self._has_complained = False, True
        else:
            if self._is_healthy:
                probation.drove(time.monotonic() - self._checked_s)
            self._is_healthy, self._has_complained = True, False
        self._checked_s = time.monotonic()
