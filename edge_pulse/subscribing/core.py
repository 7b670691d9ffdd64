"""A Subscriber without its threads, socket and clock, so that the simulator runs this same code.

A release goes one way. The Receiver *receives* it, Sync *verifies* and *stores* it, and Selection
*checks* and *selects* it. No stage calls an earlier one, and the Reporter only reads their state.
"""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from random import Random

from edge_pulse.bundle.release import Release
from edge_pulse.disk import Disk, is_full
from edge_pulse.errors import (
    MessageError,
    NoMemoryError,
    OtherKeysError,
    StoreError,
)
from edge_pulse.events import Repeats
from edge_pulse.protocol.actions import Action, Notice, Publish, notice_of_drop
from edge_pulse.protocol.device.heads import Heads
from edge_pulse.protocol.device.keyring import Keyring
from edge_pulse.protocol.device.receiver import Receiver
from edge_pulse.protocol.device.reporter import DEFAULT_TIMING, Reporter, ReportTiming
from edge_pulse.protocol.device.uploader import RunUploader, Uploader
from edge_pulse.protocol.download import Download
from edge_pulse.protocol.messages import Grant, Head, Pull
from edge_pulse.protocol.reports import Answer, ReportBody, tag_of
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire, kind_of
from edge_pulse.subscribing.outbox import MAX_OUTBOX_BYTES, Outbox
from edge_pulse.subscribing.release_store import ReleaseStore
from edge_pulse.subscribing.sampler import Sampler
from edge_pulse.subscribing.selection import Prepare, Selection
from edge_pulse.subscribing.spool import Spool
from edge_pulse.subscribing.state_store import StateStore
from edge_pulse.subscribing.sync import Sync, unexpected
from edge_pulse.subscribing.telemetry import Telemetry
from edge_pulse.trust.credentials import DeviceIdentity, TrustList

_RETRY_SAVE_S = 5.0
_RETRY_FALLBACK_S = 30.0
_TRIES_BEFORE_TELLING = 3  # the first failures make room, which is often enough


class SubscriberCore:
    """One thread drives it.

    Others may use `selection`, `telemetry`, `outbox.add` and `sampler.see`.
    """

    def __init__(
        self,
        identity: DeviceIdentity,
        channel: str,
        disk: Disk,
        rng: Random,
        *,
        prepare: Prepare | None,
        max_bytes: int,
        max_bytes_per_s: float | None,
        timing: ReportTiming = DEFAULT_TIMING,
        max_outbox_bytes: int = MAX_OUTBOX_BYTES,
        give_way: Callable[[], None] = lambda: None,
    ) -> None:
        """`give_way` is called between small pieces of work, and may wait for a better time."""
        self._name, self._disk, self._give_way = identity.name, disk, give_way
        self.dropped, self.telemetry = 0, Telemetry()
        self._notices: deque[Action] = deque(maxlen=1024)
        self._store_errors, self._save_at = Repeats(), -inf
        self._room_lacked = self._postponed = 0
        self._spool_at = self._replace_at = -inf
        self._state = StateStore(disk, identity.fleet)
        self._wire = wire = Wire(self._state.fleet, channel, identity.signing_key, rng)
        self.store = store = ReleaseStore(disk, wire.open_head, max_bytes)
        self.selection = Selection(store, self._state, prepare, self._notices.append)
        self.selection.boot()
        self._tell_of_damage()

        self._spool = spool = Spool(disk)
        topics, instance = Topics(identity.fleet.id, channel), rng.randbytes(6)
        too_large = (
            f"it is larger than the limit of {max_bytes} bytes; raise max_release_bytes "
            "(--max-release-bytes for an agent)"
        )
        self.receiver = Receiver(
            identity,
            wire,
            topics,
            instance,
            rng,
            heads=Heads(identity.name, store.held.signed if store.held else None, store.accepted),
            max_bytes=max_bytes,
            max_bytes_per_s=max_bytes_per_s,
            keep_chunk=spool.keep,
            on_too_large=lambda head: self.selection.pass_over(head, too_large),
            is_stored=lambda digest: store.head_with(digest) is not None,
        )
        self.sync = Sync(
            self.receiver,
            store,
            spool,
            max_bytes,
            self._notices.append,
            self.selection.pass_over,
            self.selection.report_trouble,
        )
        topic = topics.from_device(identity.name)
        self._keyring = Keyring(identity, wire, topic)
        self.outbox = outbox = Outbox(disk, max_outbox_bytes)
        up_topic = topics.up_from_device(identity.name)
        self.sampler = Sampler(rng, self._notices.append)
        self._uploaders = (
            Uploader(wire, up_topic, identity.certificate, rng, outbox.newest, outbox.done),
            RunUploader(wire, topic, identity.certificate, rng, self.sampler.next_package),
        )
        self.reporter = Reporter(
            wire,
            topic,
            identity.certificate,
            instance,
            rng,
            timing,
            self._report_body,
            lambda: self.receiver.progress,
            self._offers_what_it_holds,
        )

    @property
    def current(self) -> Release | None:
        ready = self.selection.current
        return ready.release if ready else None

    @property
    def deadline(self) -> float:
        """When to call `install` and `poll` next, if nothing arrives before."""
        if self.reporter.owes_answer:
            return self.reporter.deadline
        save_at = inf if self._is_saved else self._save_at
        spool_at = self._spool_at if self._spool.error else inf
        replace_at = self._replace_at if self.selection.needs_replacement else inf
        return min(save_at, spool_at, replace_at, *(part.deadline for part in self._parts))

    def connected(self, now: float) -> None:
        for part in self._parts:
            part.connected(now)

    def disconnected(self) -> None:
        for part in self._parts:
            part.disconnected()

    def receive(self, now: float, topic: str, payload: bytes) -> None:
        self._give_way()
        self.telemetry.bytes_received += len(payload)
        if not payload:
            return  # someone cleared a retained message
        fleet = self._wire.fleet
        try:
            self._hand_on(now, topic, payload)
        except OtherKeysError:
            self.dropped += 1
            self.receiver.show_status(now)
        except MessageError as error:
            self.dropped += 1
            self._notices += notice_of_drop(self.dropped, error)
        if self._wire.fleet is not fleet and self._wire.fleet != fleet:
            self.receiver.keys_changed(now)
            self.reporter.keys_changed(now)

    def install(self, now: float) -> bool:
        """Do one piece of slow work, and return whether `current` may have changed."""
        self.save(now)
        self._tend_spool(now)
        self.selection.free_retired(now)
        if self.selection.needs_replacement and now >= self._replace_at:
            try:
                self.selection.replace_current()
            except NoMemoryError as error:  # meanwhile it reports, and may get a newer release
                self._replace_at = now + _RETRY_FALLBACK_S
                self._tell_of_store_error(now, str(error))
            return True
        download = self.receiver.ready(now)
        if download is None:
            return False
        self.reporter.about_to_install(now)
        if self.reporter.owes_answer:
            return False
        if self._wire.fleet is not self._state.fleet:
            # It could not boot without the keys.
            self._postpone(now, download, f"cannot store the fleet's new keys in {self._disk}")
            return False
        selection, held = self.selection, self.store.held_head
        if held is None or held.digest != download.target.head.digest:
            selection.make_room()
        try:
            arrival = self.sync.store(
                now, download, lambda: selection.heads_to_keep, selection.uses(held)
            )
        except (NoMemoryError, MemoryError):
            version = download.target.head.version
            problem = (
                f"there is no memory for version {version} beside the release in use; free some "
                "or raise this process's limit, or publish a smaller release"
            )
            self.receiver.lacks_memory(now, download)
            self._tell_of_store_error(now, problem)
            selection.report_trouble(version, problem)
            return True
        except Exception as error:
            problem = str(error)
            if not isinstance(error, StoreError):
                problem = (
                    f"cannot store version {download.target.head.version}: {unexpected(error)}"
                )
            self._postpone(now, download, problem)
            self._tell_of_store_error(now, problem)
            if is_full(error.__cause__):
                # A small patch may have to be stored as a snapshot, so ask for more each time.
                self._room_lacked = min(max(4 * self._room_lacked, download.transfer.size), 2**40)
                self.outbox.make_room(self._room_lacked)
            return True
        self._room_lacked = self._postponed = 0
        if arrival:
            self.telemetry.whole_bytes += arrival.stored.content.nbytes * arrival.is_other_content
            self.selection.consider(*arrival)
        return True

    def poll(self, now: float) -> list[Action]:
        if error := self.outbox.write():
            self._tell_of_store_error(
                now,
                f"cannot store an upload in {self._disk}: {error.strerror}; it waits in memory, so "
                "free some room or mend the disk",
            )
        actions = [self._notices.popleft() for _ in range(len(self._notices))]
        actions += [action for part in self._parts for action in part.poll(now)]
        self.telemetry.bytes_sent += sum(len(a.payload) for a in actions if isinstance(a, Publish))
        return actions

    def save(self, now: float) -> None:
        """Store what has been learned of keys and decided of releases."""
        if not self._is_saved and now >= self._save_at:
            try:
                self._state.save_fleet(self._wire.fleet)
            except OSError as error:
                self._retry_saving(now, error)
            self.save_decisions(now)

    def save_decisions(self, now: float) -> None:
        """Any thread may call this, so that a rejection need not wait for a slow `prepare`."""
        try:
            self._state.save_decisions(lambda: self.selection.decisions)
        except OSError as error:
            self._retry_saving(now, error)

    def _tend_spool(self, now: float) -> None:
        """A large download pauses while the disk does not take its chunks."""
        spool = self._spool
        spool.forget_unless_among(self.receiver.downloads)
        if not (spool.error and spool.download) or now < self._spool_at:
            return
        self._spool_at, transfer = now + _RETRY_SAVE_S, spool.download.transfer
        if is_full(spool.error):
            with suppress(OSError):
                self.store.prune(self.selection.heads_to_keep)
        spool.flush()
        if spool.error:
            version = spool.download.target.head.version
            problem = (
                f"cannot keep the {transfer.size:,} bytes of version {version}'s download in "
                f"{self._disk}: {spool.error.strerror}; it will go on once you free some room or "
                "mend the disk"
            )
            self._tell_of_store_error(now, problem)
            self.selection.report_trouble(version, problem)
            if is_full(spool.error):
                self.outbox.make_room(spool.download.missing_bytes)

    def _postpone(self, now: float, download: Download, problem: str) -> None:
        self.receiver.postpone(now)
        self._postponed += 1
        if self._postponed >= _TRIES_BEFORE_TELLING:
            self.selection.report_trouble(download.target.head.version, problem)

    def _retry_saving(self, now: float, error: OSError) -> None:
        self._save_at = now + _RETRY_SAVE_S
        self._tell_of_store_error(
            now,
            f"cannot note new keys or a rejection in {self._disk}: {error.strerror}; it will be "
            "tried again, so free some room or mend the disk",
        )
        if is_full(error):
            self.outbox.make_room(1)

    @property
    def _parts(self) -> tuple[Receiver | Reporter | Uploader, ...]:
        return self.receiver, self.reporter, *self._uploaders

    @property
    def _is_saved(self) -> bool:
        state = self._state
        return self._wire.fleet is state.fleet and self.selection.decisions == state.decisions

    def _hand_on(self, now: float, topic: str, payload: bytes) -> None:
        kind = kind_of(payload)
        if kind is TrustList:
            self._notices += self._keyring.take_list(now, payload)
        elif kind is Grant:
            self._keyring.take_grant(payload)
        elif kind is Answer:
            answer = self._wire.open_signed(Answer, payload)
            if answer.device == self._name:
                self.reporter.answered(now, answer)
                self.selection.heard(self.reporter.heard_rejection)
        elif kind is Pull:
            pull = self._wire.open_signed(Pull, payload)
            if pull.device == self._name:
                for uploader in self._uploaders:
                    uploader.pulled(now, pull)
        else:
            self.receiver.receive(now, topic, payload)
            if kind is Head:
                self.reporter.publisher_appeared(now)
                for uploader in self._uploaders:
                    uploader.publisher_appeared(now)

    def _tell_of_damage(self) -> None:
        unreadable = dict.fromkeys(self._state.damaged, "its checksum is wrong")
        for name, reason in (self.store.damage | unreadable).items():
            self._notices.append(
                Notice(
                    "store_damaged",
                    f"{name} in {self._disk} is damaged ({reason}); going on from the last "
                    "whole release",
                    fields={"file": name},
                )
            )

    def _tell_of_store_error(self, now: float, problem: str) -> None:
        if message := self._store_errors.wording(now, problem):
            self._notices.append(Notice("store_error", message, logging.ERROR))

    def _offers_what_it_holds(self) -> bool:
        held, current = self.store.held_head, self.selection.current
        return bool(held and current and current.head.digest == held.digest)

    def _report_body(self) -> ReportBody:
        held, active, telemetry = self.store.held_head, self.selection.active, self.telemetry
        return ReportBody(
            held_version=held.version if held else 0,
            held_tag=tag_of(held.digest) if held else b"",
            active_version=active.version if active else 0,
            active_tag=tag_of(active.digest) if active else b"",
            bytes_received=telemetry.bytes_received,
            bytes_sent=telemetry.bytes_sent,
            whole_bytes=telemetry.whole_bytes,
            missed_deadlines=telemetry.missed_deadlines,
            rejection=self.selection.rejection_to_report,
            episode_totals=telemetry.episode_totals,
        )
