"""The publishers and the devices: production code, with simulated IO in place of threads."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from random import Random

from edge_pulse.bundle.release import Release, pack
from edge_pulse.codec import DEFAULT_MAX_BYTES
from edge_pulse.errors import StoreError
from edge_pulse.mqtt.connection import Machine
from edge_pulse.mqtt.session import SEND_WINDOW
from edge_pulse.names import DEFAULT_CHANNEL
from edge_pulse.protocol.actions import Action, Notice, Publish, Reconnect
from edge_pulse.protocol.publisher.plan import Entry
from edge_pulse.protocol.reports import tag_of
from edge_pulse.publishing.base_core import POLL_S, WAIT_S, Work
from edge_pulse.publishing.core import PublisherCore
from edge_pulse.subscribing.core import SubscriberCore
from edge_pulse.trust.credentials import DeviceIdentity
from edge_pulse_sims.simulator.clock import Clock
from edge_pulse_sims.simulator.disk import PowerCut, SimulatedDisk
from edge_pulse_sims.simulator.folder import SimulatedFolder
from edge_pulse_sims.simulator.network import Link
from edge_pulse_sims.simulator.referee import Referee, Weights
from edge_pulse_sims.simulator.released import Released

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
        self.is_running = False
        self._machine: Machine | None = None  # what is connected to the broker
        self._wake_at, self._idle_turns, self._clock_offset_s = inf, 0, 0.0

    def start(self) -> None:
        if not self.is_running:
            self._clock_offset_s = self._rng.uniform(0, _MOST_UPTIME_S)  # no two clocks agree
            self._guarded(self._boot)
            self._turn()

    def kill(self) -> None:
        self.is_running = False
        self._connect(None)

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
        """Start from what is stored, and set `is_running`."""

    @abstractmethod
    def _work(self) -> float:
        """Do what is due, and return when to be woken, by the party's own clock."""

    def _connect(self, machine: Machine | None) -> None:
        self._machine = machine
        self.link.attach(self if machine else None)

    def _guarded(self, work: Callable[[], None]) -> None:
        work()

    def _turn(self, tell: Callable[[Machine], None] = lambda _: None) -> None:
        def turn() -> None:
            if self._machine:
                tell(self._machine)
            if self.is_running:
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
    """One process with a `Publisher` open. Several may share a folder."""

    def __init__(
        self,
        name: str,
        surroundings: Surroundings,
        link: Link,
        folder: SimulatedFolder,
        history: int | None,
        chunk_bytes: int,
    ) -> None:
        super().__init__(name, surroundings, link)
        self.folder, self._history, self._chunk_bytes = folder, history, chunk_bytes
        self._is_closing = False
        self.encoding_s = 0.0  # how long each Job takes
        self._job: Work | None = None
        folder.watchers.append(self._look_soon)

    def start(self) -> None:
        if self._is_closing:  # it is still closing
            self._clock.after(POLL_S, self.start)
        super().start()

    def publish(self, weights: Weights) -> Entry | None:
        """Return None if nothing was acknowledged, as when the disk is full."""
        if not self.is_running or self._is_closing:
            return None
        try:
            entry = self.core.add(pack(weights, {}, {}))
        except StoreError as error:
            self._referee.noticed(self.name, Notice("store_error", str(error)))
            return None
        self._referee.published(entry, weights)
        self.folder.changed()
        if self.folder.plan.channel == entry:
            self._referee.is_owed(self.folder, entry)
        if self._machine:  # a standby is not woken
            self._turn()
        return entry

    def close(self, timeout_s: float = WAIT_S) -> None:
        if self.is_running and not self._is_closing:
            self._is_closing = True
            self.core.begin_leaving(self._now, timeout_s)
            self._turn()

    def kill(self) -> None:
        if self.is_running:
            self._referee.is_owed(self.folder, None)  # a crash promises nothing
            self._exit()

    def _exit(self) -> None:
        super().kill()
        self._is_closing = False
        self.core.close()
        self._referee.exited(self.folder, self.name)
        self.folder.changed()

    def _look_soon(self) -> None:
        """Only a poll that finds a change does anything, so the others are left out."""
        delay_s = self._rng.uniform(0, POLL_S)
        for at in (delay_s, delay_s + 4 * POLL_S) if self.is_running else ():  # then for its chores
            self._clock.after(at, self._turn)

    def _boot(self) -> None:
        self.core = PublisherCore(
            self._now,
            self.folder.path,
            DEFAULT_CHANNEL,
            self._rng,
            lambda: self._clock.now,
            holder=self.name,
            chunk_bytes=self._chunk_bytes,
            history=self._history,
            open_database=self.folder.open_database,
        )
        self.is_running = True
        self._referee.started(self.folder, self.name)

    def _work(self) -> float:
        core, link = self.core, self.link
        is_late = self._now >= core.give_up_at and not core.waits
        if is_late:
            self._perform([*core.give_up()])
            self._referee.is_owed(self.folder, None)  # it has said so
        if is_late or (self._is_closing and core.leave(self._now, link.room == SEND_WINDOW)):
            self._exit()
        elif service := core.serve(self._now):
            if self._machine is None:
                self._connect(core)
                self._referee.is_serving(self.folder, self.name)
            self._referee.queues(self.name, service.sender.queue_lengths)
            actions = core.poll(self._now, link.room, link.room == SEND_WINDOW, link.problem)
            self.folder.note_plan()
            for action in actions:
                if isinstance(action, Publish):
                    self._referee.sent_from(self.folder, self.folder.wire, action.payload)
            self._perform(actions)
            self._referee.queues(self.name, service.sender.queue_lengths)
            self._begin_job()
            due_at = core.deadline(self._now, link.room)
            return min(due_at, self._now + POLL_S if self._is_closing else inf)
        return inf

    def _begin_job(self) -> None:
        core, job = self.core, self.core.job

        def finish() -> None:
            if job and self.is_running and core is self.core:
                core.run(job)
                self._turn()

        if job and job is not self._job:
            self._job = job
            self._clock.after(self.encoding_s, finish)


class SimulatedDevice(_Party):
    def __init__(
        self,
        identity: DeviceIdentity,
        name: str,
        surroundings: Surroundings,
        link: Link,
        max_bytes_per_s: float | None,
        folder: SimulatedFolder,
        is_old: bool,
    ) -> None:
        super().__init__(name, surroundings, link)
        self.identity, self._max_bytes_per_s = identity, max_bytes_per_s
        self.is_old = is_old  # whether it runs version 0.1.0 from its next start
        self._folder = folder
        self._released: Released | None = None
        self.disk = SimulatedDisk(self._rng)
        self.rejects: Callable[[int], bool] = lambda _version: False
        self.current: Release | None = None
        self._current_order: tuple[int, int] | None = None
        self.activations: list[tuple[float, int]] = []

    def lose_power(self) -> None:
        self.kill()
        self.disk.lose_power()

    def on_message(self, topic: str, payload: bytes) -> None:
        if self._released is None or self._released.takes(self._folder.wire, payload):
            super().on_message(topic, payload)

    def play(self, episodes: int) -> None:
        if self.is_running and self.current:
            digest = bytes.fromhex(self.current.digest)
            for _ in range(episodes):
                score = self._referee.played(digest)
                self.core.telemetry.add_episode(tag_of(digest), False, score, False, 0)
            self._turn()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except PowerCut:
            # Half the time only the process dies, and the power may fail later.
            self.lose_power() if self._rng.random() < 0.5 else self.kill()
            self._clock.after(_REBOOT_S, self.start)

    def _boot(self) -> None:
        self._released = Released(self.identity, self._referee.fail) if self.is_old else None
        self.core = SubscriberCore(
            self.identity,
            DEFAULT_CHANNEL,
            self.disk,
            self._rng,
            prepare=self._check,
            max_bytes=DEFAULT_MAX_BYTES,
            max_bytes_per_s=self._max_bytes_per_s,
        )
        before, after = self._current_order, self.core.selection.current
        is_lost = before and (after is None or after.head.order < before)
        if is_lost and self.name not in self._referee.rotten:
            self._referee.fail(f"{self.name} booted without the release that it had been running")
        self.is_running = True
        self._connect(self.core)
        self._judge()

    def _work(self) -> float:
        if self.core.install(self._now):
            self._judge()
        actions, released = self.core.poll(self._now), self._released
        self._perform([released.outgoing(each) for each in actions] if released else actions)
        self._referee.queues(self.name, self.core.receiver.queue_lengths)
        return self.core.deadline

    def _check(self, release: Release) -> None:
        if self.rejects(release.version):
            raise ValueError("rejected on purpose")

    def _judge(self) -> None:
        signed = self.core.store.accepted
        head = signed.head if signed else None
        self._referee.accepted(self.name, *((head.order, head.digest) if head else ((0, 0), b"")))
        self._referee.disk(self.name, self.disk.used_bytes, len(self.disk.names()))
        if self.core.current is not self.current:
            self.current, ready = self.core.current, self.core.selection.current
            self._current_order = ready.head.order if ready else None
            if self.current:
                self._referee.activated(self.name, self.identity.name, self.current)
                self.activations.append((self._clock.now, self.current.version))
