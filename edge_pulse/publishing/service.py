"""What the holder of a channel's lease does: send, hear reports, roll out, and follow the keys."""

import logging
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from random import SystemRandom

from edge_pulse.catalogue.channel import Steering
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.releases import Catalogue
from edge_pulse.catalogue.reports import REPORTS, ReportWriter
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.events import emit
from edge_pulse.keys.folders import enrolled_names, load_publisher
from edge_pulse.keys.rotation import adopt_trust_list, trust_stamp
from edge_pulse.mqtt.broker import Endpoint
from edge_pulse.mqtt.connection import Connection
from edge_pulse.protocol.actions import Publish
from edge_pulse.protocol.publisher.plan import Entry
from edge_pulse.protocol.publisher.sender import Sender
from edge_pulse.rollouts.engine import Engine
from edge_pulse.trust.credentials import PublisherIdentity

POLL_S = 0.1  # how soon another process's release, pin or change of keys is picked up
_CHORES_S = 0.25
_ROLLOUTS_S = 1.0
_RETRY_CHORES_S = 30.0


class Service:
    """One thread calls `turn`."""

    def __init__(
        self, folder: Path, catalogue: Catalogue, endpoints: tuple[Endpoint, ...], chunk_bytes: int
    ) -> None:
        self._folder, self._channel, self._chunk_bytes = folder, catalogue.channel, chunk_bytes
        self._steering, self._chores_at = Steering(catalogue), 0.0
        with ExitStack() as resources:
            reports = Database.open(folder, REPORTS)
            resources.callback(reports.close)
            self._ledger = ReportWriter(reports, self._channel, time.time)
            self._rollouts = Engine(self._steering, reports, partial(enrolled_names, folder))
            self._rollouts_at = 0.0
            self._stamp, identity = trust_stamp(folder), load_publisher(folder)
            self._sender = self._new_sender(identity, pushed=self._steering.plan().channel)
            self.connection = Connection(endpoints, f"ep-{identity.fleet.id}-publisher")
            self._resources = resources.pop_all()

    def turn(self) -> None:
        self._follow_trust()
        connection, sender = self.connection, self._sender
        due_in_s = sender.deadline - time.monotonic() if connection.room else POLL_S
        connection.deliver(sender, min(due_in_s, POLL_S))
        actions = sender.poll(time.monotonic(), connection.room)
        if trust_stamp(self._folder) != self._stamp:
            # A release published after a revocation must never leave under the old key.
            actions = [action for action in actions if not isinstance(action, Publish)]
        connection.perform(actions)
        if time.monotonic() >= self._chores_at:
            self._do_chores()

    def finish(self) -> bool:
        """Return whether the channel's release has been handed over."""
        is_current = trust_stamp(self._folder) == self._stamp
        return is_current and self._sender.finish(time.monotonic()) and self.connection.is_flushed

    def close(self) -> None:
        self.connection.close()
        with suppress(StoreError):
            self._ledger.save()
        self._resources.close()

    def _follow_trust(self) -> None:
        """Until the new keys load, this raises, and nothing is sent."""
        stamp = trust_stamp(self._folder)
        if stamp == self._stamp:
            return
        try:
            identity = load_publisher(self._folder)
        except StoreError:
            # After a restore, the rest of a device's trust lists may still be on their way.
            self.connection.deliver(self._sender, 0)
            self._sender.disconnected()
            raise
        self._sender = self._new_sender(identity, self._steering.plan().channel, is_new_epoch=True)
        self._stamp = stamp
        self.connection.introduce_again()
        epoch = identity.fleet.trust.epoch
        emit(
            "trust_changed",
            f"the fleet's keys have changed; now at trust epoch {epoch}",
            epoch=epoch,
        )

    def _new_sender(
        self, identity: PublisherIdentity, pushed: Entry | None, is_new_epoch: bool = False
    ) -> Sender:
        return Sender(
            identity,
            self._channel,
            self._steering,
            self._ledger,
            SystemRandom(),
            pushed=pushed,
            must_be_fetched=is_new_epoch,
            chunk_bytes=self._chunk_bytes,
            adopt_trust=partial(_adopt, self._folder),
        )

    def _do_chores(self) -> None:
        self._chores_at = time.monotonic() + _CHORES_S
        try:
            self._ledger.save()
            if time.monotonic() >= self._rollouts_at:
                self._rollouts_at = time.monotonic() + _ROLLOUTS_S
                self._rollouts.turn(time.time(), is_connected=not self.connection.problem)
        except EdgePulseError as error:
            self._chores_at += _RETRY_CHORES_S  # releases must still go out
            emit("store_error", str(error), logging.ERROR)


def _adopt(folder: Path, signed_list: bytes) -> None:
    if adopt_trust_list(folder, signed_list):
        message = (
            "a device has a later trust list than this fleet folder, which is expected after a "
            "restore from a backup; adopted it, with its revocations"
        )
        emit("foreign_trust", message, logging.WARNING)
