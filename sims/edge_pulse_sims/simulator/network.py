"""A broker, and the links that lead to it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from random import Random
from typing import Protocol

from edge_pulse.mqtt.session import KEEPALIVE_S, SEND_WINDOW
from edge_pulse.protocol.actions import Publish, Subscribe, Unsubscribe
from edge_pulse.protocol.pacing import ReconnectBackoff
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.simulator.clock import Clock

_PACKET_BYTES = 6  # MQTT's own, around a topic and a payload
_CONNECT_BYTES = 70
_MOST_OVERTAKEN_S = 3.0


@dataclass(frozen=True)
class Faults:
    """What happens to a message between the broker and a client. Each is a share of messages."""

    loss: float = 0.0
    burst: float = 1.0  # mean number of messages lost in a row; 1 means independent losses
    repeat: float = 0.0
    reorder: float = 0.0


class Party(Protocol):
    def on_connected(self) -> None: ...

    def on_disconnected(self) -> None: ...

    def on_message(self, topic: str, payload: bytes) -> None: ...

    def on_room(self) -> None: ...


class Session:
    """One connection. Whatever is still on its way when it ends is lost."""

    def __init__(self, now: float) -> None:
        self.started_at = self.up_free_at = self.down_free_at = now
        self.up_arrives_at = self.down_arrives_at = now
        self.topics: set[str] = set()
        self.queued = self.unacknowledged = self.bytes_received = 0


class Broker:
    def __init__(self) -> None:
        self.is_up = True
        self.max_queued = 1000  # per client; like Mosquitto, it then drops the newest
        self.retained: dict[str, bytes] = {}
        self.links: list[Link] = []

    def publish(self, message: Publish) -> None:
        if message.retain:
            self.retained[message.topic] = message.payload
        filters = {message.topic, message.topic.rpartition("/")[0] + "/+"}
        for link in self.links:
            if link.session and not filters.isdisjoint(link.session.topics):
                link.forward(message.topic, message.payload)

    def crash(self) -> None:
        self.is_up, self.retained = False, {}
        for link in self.links:
            link.cut()


class Link:
    """One party's way to the broker. It reconnects by the production backoff."""

    def __init__(self, clock: Clock, rng: Random, broker: Broker, profile: LinkProfile) -> None:
        self._clock, self._rng, self._broker, self.profile = clock, rng, broker, profile
        self.faults = Faults()
        self.drop: Callable[[str, bytes], bool] = lambda _topic, _payload: False
        self.session: Session | None = None
        self.problem: str | None = None
        self.bytes_down = self.bytes_up = self.bytes_lost = self.most_queued = 0
        self.connected_at: list[float] = []
        self._party: Party | None = None
        self._backoff = ReconnectBackoff(rng)
        self._attempt = 0
        self._down_until = -inf
        self._is_losing = False
        broker.links.append(self)

    @property
    def room(self) -> int:
        return max(SEND_WINDOW - self.session.unacknowledged, 0) if self.session else 0

    def attach(self, party: Party | None) -> None:
        """Start connecting for `party`, or with None stop for good."""
        self._party, self.session, self.problem = party, None, None
        self._backoff.reset()
        self._connect_after(0)

    def cut(self, down_s: float = 0.0) -> None:
        """Reset the connection, and refuse new ones for `down_s`."""
        self._down_until = max(self._down_until, self._clock.now + down_s)
        session, self.session = self.session, None
        if session and self._party:
            lasted_s = self._clock.now - session.started_at
            self._connect_after(self._backoff.delay_after_s(lasted_s, session.bytes_received))
            self._party.on_disconnected()

    def partition(self, down_s: float) -> None:
        """Go silent. Only the keepalive can tell, and only if it lasts."""
        session, now = self.session, self._clock.now
        self._down_until = max(self._down_until, now + down_s)
        if down_s > 2 * KEEPALIVE_S:
            self._clock.after(
                2 * KEEPALIVE_S, lambda: self.cut() if self.session is session else None
            )

    def send(self, action: Publish | Subscribe | Unsubscribe) -> None:
        session = self.session
        if session is None:
            return
        if isinstance(action, Publish):
            session.unacknowledged += 1
            size = _PACKET_BYTES + len(action.topic) + len(action.payload)
        else:
            size = _PACKET_BYTES + sum(len(topic) + 3 for topic in action.topics)
        session.up_free_at = self._after_sending(session.up_free_at, size, up=True)
        session.up_arrives_at = max(session.up_arrives_at, session.up_free_at + self._delay_s())

        def arrive() -> None:
            if self.session is session:
                self.bytes_up += size
                self.bytes_down += _PACKET_BYTES  # the acknowledgement
                self._reach_broker(session, action)

        self._clock.at(session.up_arrives_at, arrive)

    def forward(self, topic: str, payload: bytes) -> None:
        """Queue a message from the broker."""
        session = self.session
        size = _PACKET_BYTES + len(topic) + len(payload)
        if session is None or self.drop(topic, payload):
            return
        if self._loses():
            self.bytes_lost += size
            return

        def arrive() -> None:
            session.queued -= 1
            if self.session is session and self._party and self._clock.now >= self._down_until:
                self.bytes_down += size
                session.bytes_received += len(payload)
                self._party.on_message(topic, payload)

        for _ in range(1 + (self._rng.random() < self.faults.repeat)):
            if session.queued >= self._broker.max_queued:
                return
            session.queued += 1
            self.most_queued = max(self.most_queued, session.queued)
            session.down_free_at = self._after_sending(session.down_free_at, size, up=False)
            at = max(session.down_arrives_at, session.down_free_at + self._delay_s())
            session.down_arrives_at = at
            if self._rng.random() < self.faults.reorder:
                at += _MOST_OVERTAKEN_S * self._rng.random() ** 3
            self._clock.at(at, arrive)

    def _reach_broker(self, session: Session, action: Publish | Subscribe | Unsubscribe) -> None:
        if isinstance(action, Unsubscribe):
            session.topics.difference_update(action.topics)
        elif isinstance(action, Subscribe):
            session.topics.update(action.topics)
            for topic in action.topics:
                if topic in self._broker.retained:
                    self.forward(topic, self._broker.retained[topic])
        else:
            if self._clock.now >= self._down_until:
                self._broker.publish(action)
            self._clock.after(self._delay_s(), lambda: self._acknowledge(session))

    def _acknowledge(self, session: Session) -> None:
        session.unacknowledged -= 1
        if self.session is session and self._party and session.unacknowledged == SEND_WINDOW - 1:
            self._party.on_room()

    def _connect_after(self, delay_s: float) -> None:
        self._attempt += 1
        attempt = self._attempt

        def connect() -> None:
            if attempt != self._attempt or self._party is None:
                return
            if not self._broker.is_up or self._clock.now < self._down_until:
                self.problem = "cannot reach the broker"
                self._connect_after(self._backoff.delay_after_s(0, 0))
                return
            self.session, self.problem = Session(self._clock.now), None
            self.connected_at.append(self._clock.now)
            self.bytes_up += _CONNECT_BYTES
            self._party.on_connected()

        self._clock.after(delay_s + 4 * self.profile.delay_s, connect)  # TCP's and MQTT's handshake

    def _after_sending(self, free_at: float, size: int, up: bool) -> float:
        bits_per_s = self.profile.up_bits_per_s if up else self.profile.down_bits_per_s
        return max(free_at, self._clock.now) + 8 * size / bits_per_s

    def _delay_s(self) -> float:
        return self.profile.delay_s + self.profile.jitter_s * self._rng.random()

    def _loses(self) -> bool:
        loss, burst = self.faults.loss, self.faults.burst
        chance = loss
        if burst > 1 and 0 < loss < 1:  # two states, tuned to lose the same share in the long run
            chance = 1 - 1 / burst if self._is_losing else loss / (1 - loss) / burst
        self._is_losing = self._rng.random() < chance
        return self._is_losing
