"""Decides when a release has proved itself, and whether a failure is its fault.

It has no clock and waits for nothing, so the control loop can call it on every tick.
"""

import logging
from typing import Literal, NamedTuple

from msgspec.structs import replace

from edge_pulse import Release, Subscriber
from edge_pulse.events import emit
from edge_pulse_device.falls import FallHistory
from edge_pulse_device.kill_record import Kill
from edge_pulse_device.probation_record import RecordFile

PROBATION_S = 30.0
MAX_REMEMBERED = 64
# After driving for this many probations with no pass, newer releases wait for one.
OVERDUE_PROBATIONS = 10
# A release that is replaced with this much against it must not lower the bar for the next.
_SUSPICIOUS = 0.05


class Fault(NamedTuple):
    cause: Literal["observation", "action", "runtime", "health", "falls"]
    reason: str


class Probation:
    """Stands between a Subscriber and whatever runs its releases. A duration of 0 judges none.

    Time and passes belong to a content, so a new version of it carries on where the old one was.
    """

    def __init__(self, subscriber: Subscriber, duration_s: float, file: RecordFile) -> None:
        self.release: Release | None = None
        self._subscriber, self.duration_s, self._file = subscriber, duration_s, file
        self._falls = FallHistory(file.record.tallies or (), duration_s)
        self._driven_s: dict[str, float] = {}
        self._since_pass_s = self._healthy_s = 0.0
        self._is_driving = False
        self._fallback_digest: str | None = None

    @property
    def is_running(self) -> bool:
        """Whether the release in use is on probation."""
        return self.release is not None and self._is_unproven(self.release.digest)

    @property
    def is_swap_due(self) -> bool:
        """Whether `take` would replace the release in use with another content."""
        offered = self._subscriber.current
        if not (self.release and offered) or offered.digest == self.release.digest:
            return False
        is_overdue = self._since_pass_s >= OVERDUE_PROBATIONS * self.duration_s
        must_finish = is_overdue and self._is_driving and self.is_running
        return not (must_finish and self._is_unproven(offered.digest))

    @property
    def has_fallback(self) -> bool:
        """Whether a content other than the one in use has earned a return to it."""
        record = self._file.record
        return bool({*record.passed, record.stand_in} - {"", self.release and self.release.digest})

    def is_fallback(self, release: Release) -> bool:
        return release.digest in (*self._file.record.passed, self._file.record.stand_in)

    def take(self) -> Release | None:
        """Like the Subscriber's."""
        offered = self._subscriber.current
        if self.release and offered and offered.digest != self.release.digest:
            if not self.is_swap_due:
                return None
            if self.is_running and self._falls.complaint(self.release.digest, _SUSPICIOUS):
                self._falls.forget(self.release.digest)
            else:
                self._consider_as_stand_in(self.release)
            self._note()
        if release := self._subscriber.take():
            self.release = release
            if self.duration_s and not self.is_running:
                self._confirm(release)
        return release

    def drove(self, duration_s: float) -> None:
        """Credit the release in use with that long without a fault."""
        self._is_driving = True
        self._healthy_s += duration_s
        if self._file.record.is_robot_suspect and self._healthy_s >= self.duration_s:
            self._note(is_robot_suspect=False)
        if self.release and self._falls.add(self.release.digest, duration_s):
            self._note()
        if not (self.release and self.is_running):
            self._since_pass_s = 0.0
            return
        self._since_pass_s += duration_s
        digest = self.release.digest
        driven_s = self._driven_s[digest] = self._driven_s.pop(digest, 0.0) + duration_s
        if len(self._driven_s) > MAX_REMEMBERED:
            del self._driven_s[next(iter(self._driven_s))]
        if driven_s >= self.duration_s:
            self._pass(self.release)

    def fell(self, is_exploring: bool = False) -> Fault | None:
        """Count a fall, and return a fault for `failed` if it is one too many.

        A learner needs its releases to fall, so one that explores is not judged by that.
        """
        assert self.release is not None
        self._falls.add(self.release.digest, falls=1)
        if is_exploring or not self.is_running:
            return None
        reason = self._falls.complaint(self.release.digest)
        return Fault("falls", reason) if reason else None

    def paused(self) -> None:
        """Nothing is driving, so no newer release should wait for this one to pass."""
        self._is_driving = False

    def failed(self, fault: Fault) -> None:
        """Reject the release in use, if it is on probation and to blame."""
        self.paused()
        if fault.cause == "observation" or self.release is None:
            return
        self._driven_s.pop(self.release.digest, None)
        is_to_blame = self._is_to_blame_for_health() if fault.cause == "health" else True
        if is_to_blame and self.is_running:
            self.reject(self.release, f"on probation, {fault.reason}")

    def crashed(self, release: Release, reason: str) -> None:
        """`release` killed the run before this one."""
        if self._is_unproven(release.digest):
            self.reject(release, f"on probation, {reason}")
        else:
            self._subscriber.report_episode(release, 0.0, fell=True, swapped=True)

    def killed(self, kill: Kill, is_on_trial: bool = False) -> bool:
        """Return whether that rejects the current release. One `is_on_trial` is unproven too."""
        release = self._subscriber.current
        if release is None or release.version != kill.version:
            return False
        if not (is_on_trial or self._is_unproven(release.digest)):
            return False
        announce_fault(release.version, Fault("runtime", kill.reason))
        self.reject(release, f"on probation, {kill.reason}", for_good=kill.is_certain)
        return True

    def close(self) -> None:
        self._note()

    def reject(self, release: Release, reason: str, for_good: bool = True) -> None:
        self._subscriber.reject(release, reason, for_good=for_good)
        self._falls.forget(release.digest)
        self._driven_s.pop(release.digest, None)
        passed = self._file.record.passed
        self._note(passed=tuple(digest for digest in passed if digest != release.digest))
        if release.digest == self._fallback_digest:
            self._fallback_digest = None
        if release.digest == self._file.record.stand_in:
            self._note(stand_in="", stand_in_s=0.0)
        if self.release and self.release.digest == release.digest:
            self.release = None

    def _is_unproven(self, digest: str) -> bool:
        return self.duration_s > 0 and digest not in self._file.record.passed

    def _is_to_blame_for_health(self) -> bool:
        """A robot that fails under any policy must not get each one rejected in turn."""
        record = self._file.record
        healthy_s, self._healthy_s = self._healthy_s, 0.0
        if not self.is_running:
            self._note(is_robot_suspect=healthy_s < self.duration_s)
            return False
        if not record.passed:  # nothing shows that this robot can be healthy
            self._note(is_robot_suspect=True)
        return not record.is_robot_suspect

    def _consider_as_stand_in(self, outgoing: Release) -> None:
        """Until one passes, the fallback is the release that drove longest, not the last one."""
        record, driven_s = self._file.record, self._driven_s.get(outgoing.digest, 0.0)
        if not record.passed and driven_s > record.stand_in_s:
            self._note(stand_in=outgoing.digest, stand_in_s=driven_s)
            self._confirm(outgoing)

    def _pass(self, release: Release) -> None:
        self._since_pass_s = 0.0
        self._note(passed=(*self._file.record.passed, release.digest)[-MAX_REMEMBERED:])
        self._confirm(release)
        message = f"version {release.version} passed its probation, and is now the fallback"
        emit("confirmed", message, version=release.version, digest=release.digest)

    def _confirm(self, release: Release) -> None:
        if release.digest != self._fallback_digest:
            self._fallback_digest = release.digest
            self._subscriber.confirm(release)

    def _note(self, **changes: object) -> None:
        if self.duration_s:
            changes["tallies"] = self._falls.tallies
        self._file.keep(replace(self._file.record, **changes))


def announce_fault(version: int, fault: Fault) -> None:
    message = f"on version {version}, {fault.reason}"
    emit("fault", message, logging.ERROR, version=version, cause=fault.cause, reason=fault.reason)
