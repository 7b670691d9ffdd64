"""Hands releases to a runtime in another process, through a folder and the user's commands.

For each release: write a copy, run --validate on it, switch `current`, run --on-update, and only
then record it as accepted. Whatever ends a trial early, `current` goes back to the accepted copy.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edge_pulse import Release, Subscriber
from edge_pulse.bundle.gates import Gates, check_release
from edge_pulse.disk import is_full
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import Repeats, emit, logger
from edge_pulse_device.control_loop import announce_activation
from edge_pulse_device.external.current_folder import CurrentFolder
from edge_pulse_device.external.update_command import UpdateCommand
from edge_pulse_device.kill_record import Kill
from edge_pulse_device.pacer import STOP_POLL_S
from edge_pulse_device.probation import Fault, Probation, announce_fault

HEALTH_EVERY_S = 2.0

RETRY_S = 5.0
# How long a stopping agent lets the runtime take to go back to the accepted release.
RETURN_GRACE_S = 5.0


class HealthWatch:
    """Runs --health-command. Only a change from healthy to unhealthy counts against a release.

    A runtime that is not running, or has yet to start after a reboot, is then nobody's fault.
    But one that never comes up on an unproven release gets the fallback, until the next start.
    """

    def __init__(
        self, command: UpdateCommand, every_s: float, stopping: Callable[[], bool]
    ) -> None:
        self._command, self._every_s, self._stopping = command, every_s, stopping
        self._is_healthy = self._has_complained = False
        self._checked_s = time.monotonic()
        self._starting_since_s = self._checked_s  # until the first success or switch

    def switched(self, is_first: bool) -> None:
        """The runtime has loaded another content. Before its first, it had no health to lose."""
        self._is_healthy |= is_first
        self._starting_since_s = math.inf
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
            is_late = began_s - self._starting_since_s >= probation.duration_s
            if self._is_healthy and probation.is_running:
                probation.failed(fault)
            elif is_late and probation.is_running and probation.has_fallback:
                reason = f"on probation, the runtime did not come up, and {error}"
                probation.reject(release, reason, for_good=False)
            probation.paused()
            self._is_healthy, self._has_complained = False, True
        else:
            if self._is_healthy:
                probation.drove(time.monotonic() - self._checked_s)
            self._is_healthy, self._has_complained = True, False
            self._starting_since_s = math.inf
        self._checked_s = time.monotonic()


class Handover:
    """Runs on the main thread, so a slow command delays no download and skips stale releases."""

    take_activates = False  # a release that is taken has yet to pass the commands
    did_robot_crash = False

    def __init__(
        self,
        folder: CurrentFolder,
        own: Gates,
        validate: UpdateCommand | None,
        on_update: UpdateCommand | None,
        health: HealthWatch | None,
        stopping: Callable[[], bool],
    ) -> None:
        self.active_version: int | None = None
        self._folder, self._own = folder, own
        self._validate, self._on_update = validate, on_update
        self._health, self._stopping = health, stopping
        self._failed_digest: str | None = None  # accepted, and then rejected on probation
        self._is_disk_failing, self._disk_errors = False, Repeats()
        self._unfit_digest: str | None = None  # accepted under another --robot-id or --joints
        self._newest_version = 0  # that was accepted

    def prepare(self, release: Release) -> None:
        try:
            check_release(release, robot=self._own.robot, joints=self._own.joints)
        except EdgePulseError:
            if self._accepted_digest() == release.digest:
                self._unfit_digest = release.digest
            raise

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Undo a trial that a crash or a power cut ended, before the slower store is opened."""
        try:
            self._go_back()
        except OSError as error:
            self._report_disk(error)
        yield

    def run(self, subscriber: Subscriber, probation: Probation, kill: Kill | None) -> None:
        if subscriber.current is None:
            emit("waiting", "no release yet")
        elif kill:
            self._blame(kill, subscriber.current, probation)
        self._withdraw_if_unfit(subscriber)
        if accepted := self._folder.accepted_release():
            self._newest_version = accepted[0]
            with suppress(ValueError):  # a damaged manifest is written again below
                subscriber.report_active(Release(*accepted, {}, {}, {}))
        pending, due_s = None, 0.0
        while not self._stopping():
            if pending is None:
                self._check_health(probation)
            if subscriber.current is None or self._is_disk_failing:  # nothing will replace it soon
                self._unfit_digest = self._failed_digest or self._unfit_digest
                self._failed_digest = None
            self._withdraw_if_unfit(subscriber)
            if release := probation.take():
                pending, due_s = release, 0.0
            if pending is None or time.monotonic() < due_s:
                time.sleep(STOP_POLL_S)
                continue
            try:
                is_return = pending.version < self._newest_version
                self._activate(pending, is_return and probation.is_fallback(pending))
            except EdgePulseError as error:
                if not self._stopping():  # a stop is no rejection, so the next start tries again
                    probation.reject(pending, str(error))
            except OSError as error:
                if self._is_disk_failing or not is_full(error):  # or else pruning may be enough
                    subscriber.report_trouble(pending, self._disk_problem(error))
                self._report_disk(error)
                self._folder.prune(keep_previous=False)
                due_s = time.monotonic() + RETRY_S
                continue
            else:
                self._failed_digest = None
                self._newest_version = max(self._newest_version, pending.version)
                subscriber.report_active(pending)
                if self._health is None:
                    subscriber.confirm(pending)
            pending, self._is_disk_failing = None, False

    def _blame(self, kill: Kill, release: Release, probation: Probation) -> None:
        is_accepted = self._accepted_digest() == release.digest
        is_on_trial = bool(self._validate or self._on_update) and not is_accepted
        if probation.killed(kill, is_on_trial) and is_accepted:
            self._failed_digest = release.digest

    def _check_health(self, probation: Probation) -> None:
        release = probation.release
        if self._health and release and (copy := self._folder.accepted):
            self._health.poll(probation, copy)
            if probation.release is None:
                self._failed_digest = release.digest

    def _accepted_digest(self) -> str | None:
        accepted = self._folder.accepted_release()
        return accepted[1] if accepted else None

    def _withdraw_if_unfit(self, subscriber: Subscriber) -> None:
        if self._unfit_digest is None:
            return
        try:
            if self._accepted_digest() == self._unfit_digest:
                self._folder.withdraw()
                self.active_version = None
                subscriber.report_active(None)
            self._unfit_digest = None
        except OSError as error:
            self._report_disk(error)

    def _activate(self, release: Release, is_fallback: bool) -> None:
        if self._folder.accepted_release() != (release.version, release.digest):
            before = self._accepted_digest()
            copy = self._folder.write(release)
            if is_fallback:  # a runtime that the last release left dead must not cost this one too
                self._folder.accept(copy)
                self._tell_of_accepted()
            else:
                self._try(release, copy)
            if self._health and before != release.digest:
                self._health.switched(is_first=before is None)
        elif not self._folder.is_intact(release):
            message = f"{self._folder.link} is damaged; writing version {release.version} again"
            emit("store_damaged", message, logging.WARNING, file=str(self._folder.link))
            self._folder.accept(self._folder.write(release))
            self._tell_of_accepted()
        if release.version != self.active_version:
            self.active_version = release.version
            announce_activation(release.version, release.digest)

    def _try(self, release: Release, copy: Path) -> None:
        try:
            if self._validate:
                self._validate.run(release.version, release.digest, copy, self._stopping)
            if self._on_update:
                self._folder.show(copy)
                self._on_update.run(release.version, release.digest, copy, self._stopping)
            self._folder.accept(copy)
        except BaseException:
            self._go_back()
            raise

    def _go_back(self) -> None:
        if self._folder.restore():
            self._tell_of_accepted()
        self._folder.prune()

    def _tell_of_accepted(self) -> None:
        copy, accepted = self._folder.accepted, self._folder.accepted_release()
        if not (self._on_update and copy and accepted):
            return
        version, digest = accepted
        give_up_s = time.monotonic() + RETURN_GRACE_S
        try:
            self._on_update.run(
                version, digest, copy, lambda: self._stopping() and time.monotonic() > give_up_s
            )
        except EdgePulseError as error:
            message = f"the runtime may not have gone back to version {version}, as {error}"
            emit("restore_failed", message, logging.ERROR, version=version, reason=str(error))

    def _disk_problem(self, error: OSError) -> str:
        return (
            f"cannot update {self._folder.link}: {error.strerror or error}; it will be tried "
            "again, so free some room or mend the disk"
        )

    def _report_disk(self, error: OSError) -> None:
        self._is_disk_failing = True
        if message := self._disk_errors.wording(time.monotonic(), self._disk_problem(error)):
            emit("store_error", message, logging.ERROR)
