"""Follows a channel on a device: applies what the protocol delivers, stores it, then offers it.

It has no thread, socket or clock of its own, so that the simulator runs this same code.
"""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from random import Random

from edge_pulse import codec
from edge_pulse.bundle.release import Release
from edge_pulse.codec import EMPTY, TensorSet
from edge_pulse.disk import Disk
from edge_pulse.errors import (
    MessageError,
    NoMemoryError,
    OtherKeysError,
    PatchError,
    StoreError,
    TooLargeError,
)
from edge_pulse.protocol.actions import Action, Notice, Publish, notice_of_drop
from edge_pulse.protocol.device.heads import Heads
from edge_pulse.protocol.device.keyring import Keyring
from edge_pulse.protocol.device.receiver import FROM_STORE, Receiver
from edge_pulse.protocol.device.reporter import DEFAULT_TIMING, Reporter, ReportTiming
from edge_pulse.protocol.device.uploader import Uploader
from edge_pulse.protocol.download import Download
from edge_pulse.protocol.messages import NO_BASE, Grant, Head, Pull, split_patches
from edge_pulse.protocol.reports import Answer, ReportBody, tag_of
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire, kind_of
from edge_pulse.subscribing.chooser import Chooser, Prepare
from edge_pulse.subscribing.outbox import MAX_OUTBOX_BYTES, Outbox
from edge_pulse.subscribing.release_store import Patches, ReleaseStore, Stored, apply_all
from edge_pulse.subscribing.selection import Lineup
from edge_pulse.subscribing.spool import Spool
from edge_pulse.subscribing.state_store import StateStore
from edge_pulse.subscribing.telemetry import Telemetry
from edge_pulse.trust.credentials import DeviceIdentity, TrustList

_RETRY_SAVE_S = 5.0


class Follower:
    """One thread drives it. Others use `chooser.reject`, `lineup`, `telemetry`, `outbox.add`."""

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
    ) -> None:
        self._name, self._disk = identity.name, disk
        self._max_bytes = max_bytes
        self.patches = self.snapshots = self.dropped = 0
        self._notices: deque[Action] = deque(maxlen=1024)
        self._store_error = ""
        self._notebook, self._save_at = StateStore(disk, identity.fleet), -inf
        self.lineup, self.telemetry = Lineup(self._notebook.verdicts), Telemetry()

        self._wire = wire = Wire(self._notebook.fleet, channel, identity.signing_key, rng)
        self.store = ReleaseStore(disk, wire.open_head, max_bytes)
        self.chooser = Chooser(
            self.store, self._notebook, self.lineup, prepare, self._notices.append
        )
        self.chooser.boot()
        self._tell_of_damage()

        self._spool = Spool(disk)
        topics, instance = Topics(identity.fleet.id, channel), rng.randbytes(6)
        held = self.store.held
        self.receiver = Receiver(
            identity,
            wire,
            topics,
            instance,
            rng,
            heads=Heads(identity.name, held.signed if held else None, self.store.accepted),
            max_bytes=max_bytes,
            max_bytes_per_s=max_bytes_per_s,
            keep_chunk=self._spool.keep,
            on_too_large=self._refuse_too_large,
            is_stored=lambda digest: self._stored_with(digest) is not None,
        )
        for chunk in self._spool.load():
            self.receiver.restore(chunk)
        topic = topics.from_device(identity.name)
        self._keyring = Keyring(identity, wire, topic)
        self.outbox = outbox = Outbox(disk, max_outbox_bytes)
        up_topic = topics.up_from_device(identity.name)
        self._uploader = Uploader(
            wire, up_topic, identity.certificate, rng, outbox.newest, outbox.done
        )
        self.reporter = Reporter(
            wire, topic, identity.certificate, instance, rng, timing, self._body
        )

    @property
    def current(self) -> Release | None:
        ready = self.lineup.current
        return ready.release if ready else None

    @property
    def deadline(self) -> float:
        """When to call `install` and `poll` next, if nothing arrives before."""
        save_at = inf if self._is_saved else self._save_at
        return min(self.receiver.deadline, self.reporter.deadline, self._uploader.deadline, save_at)

    def connected(self, now: float) -> None:
        self.receiver.connected(now)
        self.reporter.connected(now)
        self._uploader.connected(now)

    def disconnected(self) -> None:
        self.receiver.disconnected()
        self.reporter.disconnected()
        self._uploader.disconnected()

    def receive(self, now: float, topic: str, payload: bytes) -> None:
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
        if self.lineup.needs_replacement:
            self.chooser.fall_back(prefer_confirmed=True)
            return True
        download = self.receiver.ready(now)
        if download is None:
            return False
        if self._wire.fleet is not self._notebook.fleet:
            self.receiver.postpone(now)  # it could not boot without the keys
            return False
        head, is_patch = download.target.head, download.transfer.base != NO_BASE
        try:
            content, patches = self._content_of(download)
        except NoMemoryError as error:
            self._postpone(now, error)
            return True
        except TooLargeError:
            self.receiver.too_large(head)
        except (MessageError, PatchError) as error:
            self.receiver.unusable(now, download)
            remedy = "asking for a snapshot" if is_patch else "waiting for a newer release"
            message = f"cannot apply version {head.version}: {error}; {remedy}"
            if download.transfer.id != FROM_STORE:  # that is simply fetched instead
                fields: dict[str, object] = {"version": head.version}
                self._notices.append(Notice("apply_failed", message, fields=fields))
        else:
            self._commit(now, download, Stored(download.target, content), patches)
        self._spool.discard(download.transfer.id)
        return True

    def poll(self, now: float) -> list[Action]:
        actions = [self._notices.popleft() for _ in range(len(self._notices))]
        self.outbox.write()
        actions += self.receiver.poll(now) + self.reporter.poll(now) + self._uploader.poll(now)
        self.telemetry.bytes_sent += sum(len(a.payload) for a in actions if isinstance(a, Publish))
        return actions

    def save(self, now: float) -> None:
        """Store what has been learned of keys and decided of releases."""
        if not self._is_saved and now >= self._save_at:
            with self._saving(now):
                self._notebook.save_fleet(self._wire.fleet)
            self.save_verdicts(now)

    def save_verdicts(self, now: float) -> None:
        """Any thread may call this, so that a rejection need not wait for a slow `prepare`."""
        with self._saving(now):
            self._notebook.save_verdicts(lambda: self.lineup.verdicts)

    @contextmanager
    def _saving(self, now: float) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._save_at = now + _RETRY_SAVE_S
            self._tell_of_store_error(
                f"cannot note new keys or a rejection in {self._disk}: {error.strerror}; "
                "it will be tried again, so free some room or mend the disk"
            )

    @property
    def _is_saved(self) -> bool:
        notebook = self._notebook
        return self._wire.fleet is notebook.fleet and self.lineup.verdicts == notebook.verdicts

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
        elif kind is Pull:
            pull = self._wire.open_signed(Pull, payload)
            if pull.device == self._name:
                self._uploader.pulled(now, pull)
        else:
            self.receiver.receive(now, topic, payload)
            if kind is Head:
                self.reporter.publisher_appeared(now)
                self._uploader.publisher_appeared(now)

    def _stored_with(self, digest: bytes) -> Head | None:
        return next((head for head in self.store.heads() if head.digest == digest), None)

    def _content_of(self, download: Download) -> tuple[TensorSet, Patches]:
        head = download.target.head
        if download.transfer.id == FROM_STORE:
            earlier = self._stored_with(head.digest)
            stored = self.store.load(earlier) if earlier else None
            if stored is None:
                raise PatchError("its stored copy is damaged")
            return stored.content, [codec.encode(EMPTY, stored.content)]
        patches = split_patches(download.assemble())
        base = EMPTY if download.transfer.base == NO_BASE else self.store.intact_content()
        return apply_all(base, patches, head, self._max_bytes), patches

    def _tell_of_damage(self) -> None:
        unreadable = dict.fromkeys(self._notebook.damaged, "its checksum is wrong")
        for name, reason in (self.store.damage | unreadable).items():
            self._notices.append(
                Notice(
                    "store_damaged",
                    f"{name} in {self._disk} is damaged ({reason}); going on from the last "
                    "whole release",
                    fields={"file": name},
                )
            )

    def _commit(self, now: float, download: Download, new: Stored, patches: Patches) -> None:
        is_patch, head = download.transfer.base != NO_BASE, new.signed.head
        is_other = (held := self.chooser.held) is None or held.digest != head.digest
        try:
            self.store.save(new, patches, from_held=is_patch, keep=self.lineup.heads_to_keep)
        except StoreError as error:
            self._postpone(now, error)
            self._spool.clear()  # its room may be just what is lacking
            return
        self._store_error = ""
        self.receiver.stored(now, download)
        kind, size = "patch" if is_patch else "snapshot", download.transfer.size
        if download.transfer.id == FROM_STORE:
            kind, size = "rollback", 0
        self.patches += kind == "patch"
        self.snapshots += kind == "snapshot"
        self.telemetry.whole_bytes += new.content.nbytes if is_other else 0
        fields = {"version": head.version, "digest": head.digest.hex(), "kind": kind, "bytes": size}
        message = f"received version {head.version} as a {kind} of {size:,} bytes"
        self._notices.append(Notice("received", message, logging.INFO, fields))
        if head.is_pinned:
            self.lineup.pardon(head)
        self.chooser.offer(new, is_new=is_other)

    def _postpone(self, now: float, error: Exception) -> None:
        self.receiver.postpone(now)
        self._tell_of_store_error(str(error))

    def _refuse_too_large(self, head: Head) -> None:
        limit = f"the limit of {self._max_bytes} bytes"
        self.chooser.refuse(head, f"it is larger than {limit}; raise max_release_bytes")

    def _tell_of_store_error(self, message: str) -> None:
        if message != self._store_error:
            self._store_error = message
            self._notices.append(Notice("store_error", message, logging.ERROR))

    def _body(self) -> ReportBody:
        held, active, telemetry = self.chooser.held, self.lineup.active, self.telemetry
        return ReportBody(
            held_version=held.version if held else 0,
            held_tag=tag_of(held.digest) if held else b"",
            active_version=active.version if active else 0,
            active_tag=tag_of(active.digest) if active else b"",
            bytes_received=telemetry.bytes_received,
            bytes_sent=telemetry.bytes_sent,
            whole_bytes=telemetry.whole_bytes,
            missed_deadlines=telemetry.missed_deadlines,
            rejection=self.lineup.verdicts.rejection,
            episode_totals=telemetry.episode_totals,
        )
