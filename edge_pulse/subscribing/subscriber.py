"""Keeps a device on its channel's newest release, in the background."""

import math
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from random import SystemRandom
from secrets import token_bytes

from numpy.typing import ArrayLike
from typing_extensions import Self

from edge_pulse.bundle.release import Release
from edge_pulse.codec import DEFAULT_MAX_BYTES
from edge_pulse.disk import FileLock, FolderDisk, make_folder
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.keys.folders import Folder, load_device, path_of
from edge_pulse.limits import require_positive
from edge_pulse.mqtt.broker import Brokers, endpoints_of
from edge_pulse.mqtt.connection import Connection
from edge_pulse.names import DEFAULT_CHANNEL, checked_name, escaped
from edge_pulse.protocol.device.reporter import ReportTiming
from edge_pulse.protocol.messages import MAX_UPLOAD_BYTES, Head, Package
from edge_pulse.protocol.reports import tag_of
from edge_pulse.subscribing.core import SubscriberCore
from edge_pulse.subscribing.outbox import MAX_OUTBOX_BYTES
from edge_pulse.subscribing.rests import Rests
from edge_pulse.subscribing.selection import Prepare
from edge_pulse.worker import Worker

_LONGEST_WAIT_S = 1.0  # `take` and `report_episode` wake nobody, to cost the control loop nothing
_LAST_REPORT_S = 1.0
_LEAST_STALE_S = 3.0


@dataclass(frozen=True)
class SubscriberStats:
    """Counts since the Subscriber was opened. Bytes are those of message payloads."""

    connected: bool
    streaming: bool  # False while it fetches several steps at a time
    bytes_received: int
    bytes_sent: int
    patches: int
    snapshots: int
    dropped: int
    rejected: int
    uploads: int  # that the cloud took or declined
    uploads_lost: int  # to a full or damaged outbox
    stale: bool  # nothing has proved for `stale_after_s` that it is up to date


class Subscriber:
    """Follows one channel for an enrolled device. It needs no network to open.

    `prepare(release)` runs before a release becomes current, on opening and then in a background
    thread. Its result is `release.prepared`. If it raises, that release is rejected, and later
    ones still arrive. Without `take_activates`, reports show only what `report_active` was told.
    """

    def __init__(
        self,
        identity: Folder,
        broker: Brokers,
        channel: str = DEFAULT_CHANNEL,
        *,
        prepare: Prepare | None = None,
        max_release_bytes: int = DEFAULT_MAX_BYTES,
        max_bytes_per_second: float | None = None,
        report_every_s: float = ReportTiming.every_s,
        stale_after_s: float = ReportTiming.stale_after_s,
        max_outbox_bytes: int = MAX_OUTBOX_BYTES,
        take_activates: bool = True,
    ) -> None:
        require_positive(
            max_release_bytes=max_release_bytes,
            report_every_s=report_every_s,
            stale_after_s=stale_after_s,
            max_outbox_bytes=max_outbox_bytes,
        )
        if stale_after_s < _LEAST_STALE_S:
            raise EdgePulseError(f"stale_after_s is {stale_after_s}; use {_LEAST_STALE_S} or more")
        if max_bytes_per_second is not None:
            require_positive(max_bytes_per_second=max_bytes_per_second)
        self._channel, endpoints = checked_name("channel", channel), endpoints_of(broker)
        self._max_upload_bytes = min(MAX_UPLOAD_BYTES, int(max_outbox_bytes))
        device, self._rests = load_device(identity), Rests()
        self.name = device.name
        # By fleet, so that a device enrolled anew is not held to its old fleet's versions.
        folder = path_of(identity) / "releases" / device.fleet.id / escaped(self._channel)
        with ExitStack() as resources:
            try:
                make_folder(folder)
                lock = FileLock(folder / "lock", may_be_read_only=True)
                resources.callback(lock.close)
                if not lock.acquire():
                    raise StoreError(
                        f"{folder} is in use by another agent or Subscriber; stop that one, or "
                        "enroll a second device"
                    )
                self._core = SubscriberCore(
                    device,
                    self._channel,
                    FolderDisk(folder),
                    SystemRandom(),
                    prepare=prepare,
                    max_bytes=max_release_bytes,
                    max_bytes_per_s=max_bytes_per_second,
                    timing=ReportTiming(report_every_s, stale_after_s),
                    max_outbox_bytes=max_outbox_bytes,
                    give_way=self._rests.wait,
                )
            except OSError as error:
                raise StoreError(
                    f"cannot use {folder} ({error.strerror}); it must be writable by this user"
                ) from error
            self._resources = resources.pop_all()
        self._core.selection.take_activates = take_activates
        self._changed = threading.Condition()
        client_id = f"ep-{device.fleet.id}-{escaped(self.name)[:64]}"
        self._connection = Connection(endpoints, client_id, will=self._core.reporter.will)
        self._connection.perform(self._core.poll(time.monotonic()))
        self._worker = Worker("edge-pulse subscriber", self._turn)
        self._has_decision = threading.Event()
        self._saver = Worker("edge-pulse decisions", self._save_decisions)
        self._worker.start()
        self._saver.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def current(self) -> Release | None:
        """The newest release that is verified, stored and accepted. Reading it never waits."""
        return self._core.current

    def take(self) -> Release | None:
        """Return the current release if it was not the last one taken. It never waits.

        Call it where a swap is safe. The cloud is told that this release is now the active one.
        """
        return self._core.selection.take()

    def resting(self, seconds: float) -> None:
        """Call it as a control loop goes to sleep, to keep background work off its next tick."""
        self._rests.begin(seconds)

    def confirm(self, release: Release) -> None:
        """Make the release in use the one to fall back to, until another is confirmed.

        A release that has since been replaced by a `take`, or rejected, may be ignored.
        """
        self._core.selection.confirm(_checked(release))
        self._has_decision.set()

    def reject(self, release: Release, reason: object, *, for_good: bool = True) -> None:
        """Stop offering this content, for good or until closed, and tell the cloud why.

        `take` then gives the last confirmed release, or else the one before. `current` is None
        while that is read from disk, or if there is none. It never waits.
        """
        self._core.selection.reject(_checked(release), str(reason), for_good)
        self._has_decision.set()
        self._connection.wake()
        with self._changed:
            self._changed.notify_all()

    def report_active(self, release: Release | None) -> None:
        """Tell the cloud what runs, in a Subscriber opened with `take_activates=False`."""
        self._core.selection.activated = (
            Head(0, _checked(release).version, bytes.fromhex(release.digest)) if release else None
        )
        self._connection.wake()

    def report_trouble(self, release: Release, reason: object) -> None:
        """Tell the cloud that a fault of this device, such as a full disk, holds `release` up."""
        self._core.selection.report_trouble(_checked(release).version, str(reason))
        self._connection.wake()

    def report_episode(
        self,
        release: Release,
        total_reward: float,
        *,
        fell: bool = False,
        missed_deadlines: int = 0,
        swapped: bool = False,
    ) -> None:
        """Count an episode that ended under `release`; `swapped` if it began under another."""
        if not math.isfinite(total_reward) or not 0 <= missed_deadlines < 2**32:
            raise EdgePulseError(
                f"an episode has a return of {total_reward} and {missed_deadlines} missed "
                "deadlines; pass a finite return and a count"
            )
        tag = tag_of(bytes.fromhex(_checked(release).digest))
        self._core.telemetry.add_episode(
            tag, bool(swapped), float(total_reward), bool(fell), int(missed_deadlines)
        )

    def upload(self, release: Release, data: bytes) -> None:
        """Send the cloud's `Uploads` something that came of running `release`. It never waits."""
        if not isinstance(data, bytes) or not 0 < len(data) <= self._max_upload_bytes:
            raise EdgePulseError(
                f"an upload must be 1 to {self._max_upload_bytes} bytes; encode it, or split it"
            )
        self._core.outbox.add(Package(token_bytes(12), _checked(release).version, data))
        self._connection.wake()

    def share_observation(self, observation: ArrayLike, *, first: bool = False) -> None:
        """Call it on every step, with `first` on an episode's first. It never waits.

        A small sample is uploaded to the fleet folder, for an action budget to go by.
        """
        self._core.sampler.see(time.monotonic(), observation, first)

    def wait(self, newer_than: int = 0, timeout: float | None = None) -> Release:
        """Return the current release once its version is above `newer_than`, or time out."""

        def newer() -> Release | None:
            current = self.current
            return current if current and current.version > newer_than else None

        limit_s = None if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        with self._changed:
            self._changed.wait_for(lambda: newer() or self._worker.stopping.is_set(), limit_s)
        if release := newer():
            return release
        if self._worker.stopping.is_set():
            raise EdgePulseError("this Subscriber is closed; open a new one")
        hint = self._connection.problem or "is a Publisher or `edge-pulse serve` running for it?"
        raise TimeoutError(
            f"no release above version {newer_than} of channel {self._channel!r} "
            f"within {timeout} s: {hint}"
        )

    @property
    def stats(self) -> SubscriberStats:
        connection, core = self._connection, self._core
        return SubscriberStats(
            connected=connection.is_connected,
            streaming=core.receiver.streaming,
            bytes_received=connection.bytes_received,
            bytes_sent=connection.bytes_sent,
            patches=core.sync.patches,
            snapshots=core.sync.snapshots,
            dropped=core.dropped,
            rejected=core.selection.rejections,
            uploads=core.outbox.sent,
            uploads_lost=core.outbox.lost,
            stale=core.reporter.is_stale,
        )

    def close(self) -> None:
        if self._worker.stopping.is_set():
            return
        self._worker.stop(self._connection.wake)
        self._saver.stop(self._has_decision.set)
        self._core.save(math.inf)
        now = time.monotonic()
        self._connection.perform([*self._core.poll(now), self._core.reporter.last_report(now)])
        self._connection.flush(_LAST_REPORT_S)
        self._connection.close()
        self._resources.close()
        with self._changed:
            self._changed.notify_all()

    def _save_decisions(self) -> None:
        self._has_decision.wait()
        self._has_decision.clear()
        self._core.save_decisions(time.monotonic())

    def _turn(self) -> None:
        core = self._core
        due_in_s = core.deadline - time.monotonic()
        self._connection.deliver(core, min(due_in_s, _LONGEST_WAIT_S))
        self._rests.wait()  # freeing a large file holds the GIL
        if core.install(time.monotonic()):
            with self._changed:
                self._changed.notify_all()
        self._rests.wait()
        self._connection.perform(core.poll(time.monotonic()))


def _checked(release: Release) -> Release:
    if not isinstance(release, Release):
        raise EdgePulseError(f"expected a Release from this Subscriber, not {release!r}")
    return release
