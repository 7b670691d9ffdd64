"""The publisher and the devices: production code, with simulated IO in place of threads."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from random import Random

from edge_pulse.bundle.release import Release, pack
from edge_pulse.catalogue.cache import ContentCache
from edge_pulse.catalogue.channel import Change, Steering
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.releases import Catalogue, History
from edge_pulse.catalogue.reports import REPORTS, ReportWriter
from edge_pulse.codec import DEFAULT_MAX_BYTES, TensorSet
from edge_pulse.errors import StoreError
from edge_pulse.mqtt.connection import Machine
from edge_pulse.names import DEFAULT_CHANNEL
from edge_pulse.protocol.actions import Action, Notice, Publish, Reconnect
from edge_pulse.protocol.publisher.plan import Entry, Plan
from edge_pulse.protocol.publisher.sender import Sender
from edge_pulse.subscribing.core import Follower
from edge_pulse.trust.credentials import DeviceIdentity, PublisherIdentity
from edge_pulse_sims.simulator.clock import Clock
from edge_pulse_sims.simulator.disk import PowerCut, SimulatedDisk
from edge_pulse_sims.simulator.network import Link
from edge_pulse_sims.simulator.referee import Referee, Weights

_TICK_S = 1e-4
_MOST_IDLE_TURNS = 1000
_MOST_UPTIME_S = 1e6
_REBOOT_S = 2.0


@dataclass(frozen=True)
class Surroundings:
    clock: Clock
    rng: Random
    referee: Referee


class _Party(ABC):
    def __init__(self, name: str, surroundings: Surroundings, link: Link) -> None:
        self.name, self.link = name, link
        self._clock, self._rng = surroundings.clock, surroundings.rng
        self._referee = surroundings.referee
        self._machine: Machine | None = None
        self._wake_at, self._idle_turns, self._clock_offset_s = inf, 0, 0.0

    @property
    def is_running(self) -> bool:
        return self._machine is not None

    def start(self) -> None:
        if not self.is_running:
            self._clock_offset_s = self._rng.uniform(0, _MOST_UPTIME_S)  # no two clocks agree
            self._guarded(self._boot)
            if self.is_running:
                self.link.attach(self)
                self._turn()

    def kill(self) -> None:
        self._machine = None
        self.link.attach(None)

    def on_connected(self) -> None:
        self._turn(lambda machine: machine.connected(self._now))

    def on_disconnected(self) -> None:
        self._turn(lambda machine: machine.disconnected())

    def on_message(self, topic: str, payload: bytes) -> None:
        self._idle_turns = 0
        self._turn(lambda machine: machine.receive(self._now, topic, payload))

    def on_room(self) -> None:
        self._turn()

    @property
    def _now(self) -> float:
        return self._clock.now + self._clock_offset_s

    @abstractmethod
    def _boot(self) -> None:
        """Build the state machine from what is stored."""

    @abstractmethod
    def _work(self) -> float:
        """Do what is due, and return when to be woken, by the party's own clock."""

    def _guarded(self, work: Callable[[], None]) -> None:
        work()

    def _turn(self, tell: Callable[[Machine], None] = lambda _: None) -> None:
        def turn() -> None:
            if self._machine:
                tell(self._machine)
                self._wake_by(self._work() - self._clock_offset_s)

        self._guarded(turn)

    def _wake_by(self, deadline: float) -> None:
        self._idle_turns = self._idle_turns + 1 if deadline <= self._clock.now else 0
        if self._idle_turns > _MOST_IDLE_TURNS:
            self._referee.fail(f"{self.name} is in a busy loop")
        at = max(deadline, self._clock.now) + _TICK_S
        if at < self._wake_at:
            self._wake_at = at
            self._clock.at(at, lambda: self._wake(at))

    def _wake(self, at: float) -> None:
        if at == self._wake_at:
            self._wake_at = inf
            self._turn()

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Notice):
                self._referee.noticed(self.name, action)
            elif isinstance(action, Reconnect):
                self.link.cut()
            else:
                if isinstance(action, Publish):
                    self._referee.sent(action.payload)
                self.link.send(action)


class SimulatedPublisher(_Party):
    """Its catalogue is real SQLite in memory: a commit is whole and durable, or it failed."""

    def __init__(
        self,
        identity: PublisherIdentity,
        surroundings: Surroundings,
        link: Link,
        history: History,
        chunk_bytes: int,
    ) -> None:
        super().__init__("the publisher", surroundings, link)
        self._identity, self._history, self._chunk_bytes = identity, history, chunk_bytes
        self._sqlite = sqlite3.connect(":memory:")
        self._sqlite.execute("PRAGMA page_size = 512")  # so that even a tiny release needs room
        self._database = Database(self._sqlite, "the simulated catalogue")
        self.reports = Database(sqlite3.connect(":memory:"), "the simulated reports", REPORTS)
        self.newest: Entry | None = None
        self.plan = Plan(None, {}, 0)

    def publish(self, weights: Weights) -> Entry | None:
        """Return None if nothing was acknowledged, as when the disk is full."""
        if not self.is_running:
            return None
        packed = pack(weights, {}, {})
        try:
            entry = self._catalogue.add(lambda previous: TensorSet.copy_of(packed, like=previous))
        except StoreError as error:
            self._referee.noticed(self.name, Notice("store_error", str(error)))
            return None
        self.newest = entry
        self._referee.published(entry, weights)
        self._note_plan()
        self._turn()
        return entry

    def steer(self, change: Callable[[Change], object]) -> None:
        """Change who runs what, as an operator's command does."""
        try:
            with self.steering.changing() as changing:
                change(changing)
        except StoreError as error:
            self._referee.noticed(self.name, Notice("store_error", str(error)))
        self._note_plan()
        self._turn()

    def use_keys(self, identity: PublisherIdentity) -> None:
        self._identity = identity
        if self.is_running:
            self.kill()
            self.start()

    def fill_disk(self, is_full: bool = True) -> None:
        self._sqlite.execute(f"PRAGMA max_page_count = {1 if is_full else 2**30}")

    def backup(self) -> bytes:
        return self._sqlite.serialize()

    def restore(self, backup: bytes) -> None:
        self.kill()
        self._sqlite.deserialize(backup)
        self.start()

    def close(self) -> None:
        self._sqlite.close()
        self.reports.close()

    def _boot(self) -> None:
        self._catalogue = Catalogue(
            self._database, DEFAULT_CHANNEL, self._history, ContentCache(), lambda: self._now
        )
        self.newest = self._catalogue.newest()
        self.steering = Steering(self._catalogue)
        self._ledger = ReportWriter(self.reports, DEFAULT_CHANNEL, lambda: self._clock.now)
        self._machine = self._sender = Sender(
            self._identity,
            DEFAULT_CHANNEL,
            self.steering,
            self._ledger,
            self._rng,
            pushed=self.steering.plan().channel,
            chunk_bytes=self._chunk_bytes,
        )

    def _work(self) -> float:
        self._referee.queues(self.name, self._sender.queue_lengths)
        actions = self._sender.poll(self._now, self.link.room)
        if any(isinstance(action, Notice) for action in actions):
            self.newest = self._catalogue.newest()  # it may have been reissued
            if self.newest:
                self._referee.published(self.newest, None)
        self._note_plan()
        self._perform(actions)
        self._ledger.save()
        self._referee.queues(self.name, self._sender.queue_lengths)
        return self._sender.deadline if self.link.room else inf

    def _note_plan(self) -> None:
        if (plan := self.steering.plan()) != self.plan:
            self.plan = plan
            aliases = self._sqlite.execute("SELECT version, digest FROM aliases").fetchall()
            self._referee.planned(plan, aliases)


class SimulatedDevice(_Party):
    def __init__(
        self,
        identity: DeviceIdentity,
        name: str,
        surroundings: Surroundings,
        link: Link,
        max_bytes_per_s: float | None,
    ) -> None:
        super().__init__(name, surroundings, link)
        self.identity, self._max_bytes_per_s = identity, max_bytes_per_s
        self.disk = SimulatedDisk(self._rng)
        self.refuses: Callable[[int], bool] = lambda _version: False
        self.current: Release | None = None
        self._current_order: tuple[int, int] | None = None
        self.activations: list[tuple[float, int]] = []

    def lose_power(self) -> None:
        self.kill()
        self.disk.lose_power()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except PowerCut:
            # Half the time only the process dies, and the power may fail later.
            self.lose_power() if self._rng.random() < 0.5 else self.kill()
            self._clock.after(_REBOOT_S, self.start)

    def _boot(self) -> None:
        self.follower = Follower(
            self.identity,
            DEFAULT_CHANNEL,
            self.disk,
            self._rng,
            prepare=self._check,
            max_bytes=DEFAULT_MAX_BYTES,
            max_bytes_per_s=self._max_bytes_per_s,
        )
        before, after = self._current_order, self.follower.lineup.current
        is_lost = before and (after is None or after.head.order < before)
        if is_lost and self.name not in self._referee.rotten:
            self._referee.fail(f"{self.name} booted without the release that it had been running")
        self._machine = self.follower
        self._judge()

    def _work(self) -> float:
        if self.follower.install(self._now):
            self._judge()
        self._perform(self.follower.poll(self._now))
        self._referee.queues(self.name, self.follower.receiver.queue_lengths)
        return self.follower.deadline

    def _check(self, release: Release) -> None:
        if self.refuses(release.version):
            raise ValueError("refused on purpose")

    def _judge(self) -> None:
        signed = self.follower.store.accepted
        head = signed.head if signed else None
        self._referee.accepted(self.name, *((head.order, head.digest) if head else ((0, 0), b"")))
        self._referee.disk(self.name, self.disk.used_bytes, len(self.disk.names()))
        if self.follower.current is not self.current:
            self.current, ready = self.follower.current, self.follower.lineup.current
            self._current_order = ready.head.order if ready else None
            if self.current:
                self._referee.activated(self.name, self.identity.name, self.current)
                self.activations.append((self._clock.now, self.current.version))
