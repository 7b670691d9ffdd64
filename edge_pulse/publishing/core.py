"""A Publisher without its thread, socket and clock, so that the simulator runs this same code."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random

from edge_pulse.catalogue.audit import operator
from edge_pulse.catalogue.cache import ContentCache
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.database import Database, OpenDatabase
from edge_pulse.catalogue.report_writer import ReportWriter, SetAside
from edge_pulse.catalogue.schema import CATALOGUE
from edge_pulse.codec import TensorSet
from edge_pulse.codec.threads import Background, usable_threads
from edge_pulse.errors import StoreError
from edge_pulse.events import emit
from edge_pulse.keys.folders import load_publisher
from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.publisher.plan import Entry
from edge_pulse.publishing.lease import open_lease
from edge_pulse.publishing.service import Service
from edge_pulse.rollouts.eligibility import adopt_first_release

LINGER_S = 10.0  # how long closing waits for `leave`
POLL_S = 0.1  # how soon a free lease, or another process's release, pin or keys, is picked up


class PublisherCore:
    """One process's part in a channel: it adds releases, and serves while it holds the lease.

    One thread may use `add` and `releases` while another calls `serve` and `leave`.
    """

    def __init__(
        self,
        now: float,
        folder: Path,
        channel: str,
        rng: Random,
        wall_clock: Callable[[], float],
        *,
        holder: str,
        chunk_bytes: int,
        history: int | None = None,
        history_bytes: int | None = None,
        open_database: OpenDatabase = Database.open,
    ) -> None:
        """`holder` is left in the lease for those who find it taken."""
        self._folder, self._rng, self._holder, self._chunk_bytes = folder, rng, holder, chunk_bytes
        self.fleet_id = load_publisher(folder).fleet.id  # fail now, not when the lease comes free
        self.service: Service | None = None
        self._who, cache = operator(), ContentCache()
        with ExitStack() as resources:

            def open_channel() -> Channel:
                catalogue = Catalogue(open_database(folder, CATALOGUE), wall_clock)
                return Channel(resources.enter_context(catalogue), channel, cache)

            # One for each thread, so that a long publish does not stop the sending.
            self._own, self._served = open_channel(), open_channel()
            self.releases = self._own.releases
            self.releases.retain(history, history_bytes)
            self.lease = open_lease(folder, channel)
            resources.callback(self.lease.close)
            self._reports = ReportWriter(folder, channel, wall_clock, open_database)
            resources.callback(self._reports.close)
            self.serve(now)
            self._resources = resources.pop_all()

    def add(self, packed: Mapping[str, object]) -> Entry:
        own = self._own
        if own.rollouts.is_staged() and own.newest() and not own.rules("stable"):
            # Or the history might drop it before the engine's next turn.
            own.change(lambda: None if own.rules("stable") else adopt_first_release(own))
        return self.releases.add(lambda previous: _hashed_copy(packed, previous), self._who)

    def serve(self, now: float) -> Service | None:
        """Return the service, unless another process holds the lease."""
        if self.service is None and self.lease.acquire(self._holder):
            shared = self._folder, self._served, self._reports, self._rng, self._chunk_bytes
            try:
                self.service = Service(now, *shared)
            except BaseException:
                self.lease.release()  # another process may do better
                raise
        return self.service

    def leave(self, now: float, is_flushed: bool) -> bool:
        """Call it until it returns True: the newest release is sent, or is another's to send.

        A standby that finds the lease taken leaves its releases to the holder. So the holder
        looks at the catalogue once more after it has let go, and no release falls between them.
        """
        service = self.serve(now)
        if service is None:
            return True
        sent = self._served.plan().channel
        if not (service.finish() and is_flushed):
            return False
        self._save_reports()
        self.lease.release()
        try:
            has_news = self._served.plan().channel != sent
        except StoreError:
            has_news = False  # then it could not be sent either
        if has_news and self.lease.acquire(self._holder):
            return False
        self.service = None
        return True

    def give_up(self) -> list[Notice]:
        """Leave without waiting any longer. The other thread must have stopped."""
        self._save_reports()
        self.lease.release()
        self.service = None
        with suppress(StoreError):
            if newest := self.releases.newest():
                message = (
                    f"version {newest.version} is stored but may not have been sent; "
                    "devices will get it from `edge-pulse serve` or any Publisher"
                )
                return [Notice("unsent", message, fields={"version": newest.version})]
        return []

    def close(self) -> None:
        self._resources.close()

    def _save_reports(self) -> None:
        try:
            self._reports.save()
        except SetAside as error:
            emit("reports_damaged", str(error), logging.WARNING)
        except StoreError:
            pass  # devices report again to the next publisher


def _hashed_copy(tensors: Mapping[str, object], previous: TensorSet) -> TensorSet:
    content = TensorSet.copy_of(tensors, like=previous)
    with Background(usable_threads()) as background:
        content.start_hashing(background)
        background.finish()
    return content
