"""A Publisher without its thread, socket and clock, so that the simulator runs this same code."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from math import inf
from pathlib import Path
from random import Random

from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.database import Database, OpenDatabase
from edge_pulse.catalogue.provenance import Provenance
from edge_pulse.catalogue.report_writer import ReportWriter, SetAside
from edge_pulse.codec import DEFAULT_MAX_BYTES, TensorSet
from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import StoreError
from edge_pulse.events import emit
from edge_pulse.keys.folders import load_publisher
from edge_pulse.protocol.actions import Action, Notice, Subscribe, sent_in
from edge_pulse.protocol.messages import COMMON_FORMAT
from edge_pulse.protocol.publisher.plan import Entry
from edge_pulse.protocol.publisher.roll_call import Delivery
from edge_pulse.protocol.submissions import Until
from edge_pulse.protocol.topics import Topics
from edge_pulse.publishing.admission import Admission
from edge_pulse.publishing.base_core import LINGER_S, POLL_S, BaseCore, Work
from edge_pulse.publishing.delivery import DeliveryWait
from edge_pulse.publishing.fleet_format import fleet_format
from edge_pulse.publishing.intake import Intake
from edge_pulse.publishing.lease import HOLDER_MARK
from edge_pulse.publishing.service import Service
from edge_pulse.rollouts.eligibility import adopt_first_release

_MOST_WAITS_AT_CLOSE = 2  # whoever keeps on publishing is still there to take over
_COLLECT_S = 3.0  # how long closing waits for observations that are on their way
_RECONNECT_S = 45.0


class PublisherCore(BaseCore):
    """One process's part in a channel: it adds releases, and serves while it holds the lease."""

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
        max_release_bytes: int = DEFAULT_MAX_BYTES,
        open_database: OpenDatabase = Database.open,
    ) -> None:
        self.fleet_id = load_publisher(folder).fleet.id  # fail now, not when the lease comes free
        retention = history, history_bytes
        super().__init__(now, folder, channel, wall_clock, holder, retention, open_database)
        self._rng, self._chunk_bytes, self._max_release_bytes = rng, chunk_bytes, max_release_bytes
        self.service: Service | None = None
        self._ran_admission = False
        self.waits: list[DeliveryWait] = []
        self.deliveries_at_close: list[Delivery] = []
        self._closing_wait: DeliveryWait | None = None
        self._collect_until, self._has_left = inf, False
        self._actions: list[Action] = []
        self._topics, self._last_head = Topics(self.fleet_id, channel), b""
        self._is_online, self._listening_since, self._lost_at = False, inf, -inf
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._reports = ReportWriter(folder, channel, wall_clock, open_database)
            self._resources.callback(self._reports.close)
            self.serve(now)
            on_failure.pop_all()

    def add(self, packed: Mapping[str, Array], source: Provenance | None = None) -> Entry:
        return self.release(
            self._own, partial(self._content_of, packed), self._who, self._noting(source)
        )

    def release(
        self,
        channel: Channel,
        build: Callable[[TensorSet], TensorSet],
        who: str,
        then: Callable[[Entry], None],
    ) -> Entry:
        """Store a release through the calling thread's own `channel`."""
        self._retain(channel)  # or the old bounds would prune what the new ones keep
        if channel.rollouts.is_staged() and channel.newest() and not channel.rules("stable"):
            # Or the history might drop it before the engine's next turn.
            channel.change(
                lambda: None if channel.rules("stable") else adopt_first_release(channel)
            )
        newest_format = fleet_format(self._folder, channel.name, channel.catalogue.wall_clock())
        if self.service is None and not self.lease.holder.endswith(HOLDER_MARK):
            newest_format = COMMON_FORMAT  # release 0.1.0 serves the channel, and reads no other
        return channel.releases.add(build, who, newest_format, then)

    @property
    def job(self) -> Work | None:
        """What `poll` wants done. Call `run` with it, and then `poll` again."""
        if not (service := self.service):
            return None
        admission, transfer = service.intake.job, service.sender.job
        # They take turns, or busy trainers would leave the robots without transfers.
        return (transfer or admission) if self._ran_admission else (admission or transfer)

    def run(self, job: Work) -> None:
        self._ran_admission = isinstance(job, Admission)
        super().run(job)

    @property
    def needs_broker(self) -> bool:
        return bool(self.service or self.waits)

    @property
    def is_patient(self) -> bool:
        """Whether `leave` waits. A wait that a signal handler has interrupted does not count."""
        return self._closing_wait is not None

    def begin_wait(
        self, now: float, version: int, digest: bytes, until: Until = "stored"
    ) -> DeliveryWait:
        """It goes on until `end_wait`."""
        listened_s = max(now - self._listening_since, 0) if self.service else None
        shared = self._folder, self._served, self._rng
        wait = DeliveryWait(*shared, (version, digest), listened_s, until == "running")
        self.waits.append(wait)
        return wait

    def end_wait(self, wait: DeliveryWait) -> Delivery:
        self.waits.remove(wait)
        delivery = wait.call.delivery
        if wait.call.is_over and not delivery.problem:
            self._delivered_version = max(self._delivered_version, delivery.version)
        return delivery

    def abandon_waits(self, problem: str) -> None:
        for wait in list(self.waits):
            wait.call.problem = problem

    def serve(self, now: float) -> Service | None:
        """Return the service, unless another process holds the lease."""
        self._try_to_retain(now)
        if self.service is None and self.lease.acquire(self._holder):
            shared = self._folder, self._served, self._reports, self._rng, self._chunk_bytes
            try:
                intake = Intake(*shared[:2], self, self._rng, self._max_release_bytes)
                self.service = Service(now, *shared, intake, self._holder)
            except BaseException:
                self.lease.release()  # another process may do better
                raise
            if self._is_online:
                self.connected(now)
        return self.service

    def connected(self, now: float) -> None:
        self._is_online = True
        if self.service:
            self._listening_since = min(self._listening_since, now)
            self.service.connected(now)
        else:
            self._actions.append(Subscribe((self._topics.head, self._topics.from_any_device)))
        for wait in list(self.waits):
            wait.call.reconnected(now)

    def disconnected(self) -> None:
        self._is_online = False
        if self.service:
            self.service.disconnected()

    def receive(self, now: float, topic: str, payload: bytes) -> None:
        if topic == self._topics.head:
            self._last_head = payload
        for wait in list(self.waits):
            wait.receive(now, payload)
        if self.service:
            self.service.receive(now, topic, payload)

    def poll(self, now: float, room: int, is_flushed: bool, problem: str | None) -> list[Action]:
        """Return what to do. `problem` is why the broker is out of reach, if that is known."""
        actions, self._actions = self._actions, []
        waits = [wait for wait in list(self.waits) if not wait.call.is_over]
        if self._is_online:
            self._lost_at = now
        elif self.service:
            self.service.note_outage(problem)
        for wait in waits:
            if self._is_online:
                if not wait.has_begun:
                    wait.has_begun = True
                    wait.receive(now, self._last_head)
                actions += wait.poll(now, room - sent_in(actions))
            elif problem and not (wait.has_begun and now < self._lost_at + _RECONNECT_S):
                wait.call.problem = problem
        if self.service:
            actions += self.service.poll(now, room - sent_in(actions), is_flushed)
        for wait in waits:
            wait.call.note_sending(now, wait.has_begun and is_flushed and not sent_in(actions))
        # Subscriptions first, or a quick answer would reach the broker before them, and be lost.
        return sorted(actions, key=lambda action: not isinstance(action, Subscribe))

    def deadline(self, now: float, room: int) -> float:
        """When to `poll` next, if nothing arrives and the folder does not change before."""
        serve_at = self.service.deadline(room) if self.service else inf
        return min(serve_at, now + POLL_S if self.waits else inf)

    def begin_leaving(self, now: float, timeout_s: float) -> None:
        super().begin_leaving(now, timeout_s)
        self._collect_until = now + min(timeout_s, _COLLECT_S)

    def leave(self, now: float, is_flushed: bool) -> bool:
        """Call it until it returns True: the newest release is sent, or is another's to send.

        A standby that finds the lease taken leaves its releases to the holder. So the holder
        looks at the catalogue once more after it has let go, and no release falls between them.
        """
        self._has_left = self._try_to_leave(now, is_flushed)
        return self._has_left

    def _try_to_leave(self, now: float, is_flushed: bool) -> bool:
        service = self.serve(now)
        if service is None:
            return True
        sent = self._served.plan().channel
        if self._awaits_devices(now, sent):
            service.finish()
            self.give_up_at = now + LINGER_S
            return False
        is_collecting = now < min(self._collect_until, service.collector.busy_until)
        if not (service.finish() and is_flushed) or is_collecting:
            return False
        self._save_reports()
        self.lease.release()
        try:
            has_news = self._served.plan().channel != sent
        except StoreError:
            has_news = False  # then it could not be sent either
        if has_news and self.lease.acquire(self._holder):
            return False
        service.intake.close()
        self.service = None
        return True

    def give_up(self) -> list[Notice]:
        """Leave now, unless `leave` has done so. The other thread must have stopped."""
        if self._has_left:
            return []
        self._save_reports()
        self.lease.release()
        self.service = None
        with suppress(StoreError):
            newest = self.releases.newest()
            if newest and newest.version > self._delivered_version:
                message = (
                    f"version {newest.version} is stored but may not have been sent; "
                    "devices will get it from `edge-pulse serve` or any Publisher"
                )
                return [Notice("unsent", message, fields={"version": newest.version})]
        return []

    def _awaits_devices(self, now: float, entry: Entry | None) -> bool:
        """Only a release that came while this was open is waited for."""
        is_patient = now < self._patience_until
        if wait := self._closing_wait:
            if is_patient and not wait.call.is_over:
                return True
            self._closing_wait = None
            self.deliveries_at_close.append(self.end_wait(wait))
        done = self.deliveries_at_close
        may_wait = len(done) < _MOST_WAITS_AT_CLOSE and not any(each.problem for each in done)
        if is_patient and may_wait and entry and entry.version > self._delivered_version:
            self._closing_wait = self.begin_wait(now, entry.version, entry.digest)
        return self._closing_wait is not None

    def _save_reports(self) -> None:
        try:
            self._reports.save()
        except SetAside as error:
            emit("reports_damaged", str(error), logging.WARNING)
        except StoreError:
            pass  # devices report again to the next publisher
