"""A real Publisher, with meters on all that it sends and receives."""

import time
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from benchmarks.load.devices import BARE_TOPIC
from edge_pulse import Publisher, Receipt
from edge_pulse.mqtt.session import Session
from edge_pulse.protocol.actions import Publish
from edge_pulse.protocol.messages import Chunk
from edge_pulse.protocol.publisher.sender import Sender
from edge_pulse.protocol.wire import kind_of
from edge_pulse_sims.bench.folder import load_releases


@dataclass
class Meters:
    """By kind of message. Bytes are those of MQTT packets, without acknowledgements and TCP."""

    sent: Counter[str] = field(default_factory=Counter)
    sent_bytes: Counter[str] = field(default_factory=Counter)
    received: Counter[str] = field(default_factory=Counter)
    received_bytes: Counter[str] = field(default_factory=Counter)
    handling_cpu_s: Counter[str] = field(default_factory=Counter)


def packet_bytes(topic: str, payload: bytes) -> int:
    """Of an MQTT 5 PUBLISH at QoS 1, with no properties."""
    rest = 2 + len(topic.encode()) + 2 + 1 + len(payload)
    return 1 + -(-rest.bit_length() // 7) + rest


def _kind(payload: bytes) -> str:
    kind = kind_of(payload)
    return "Chunk" if issubclass(kind, Chunk) else kind.__name__


class MeteredPublisher:
    """It wraps two methods for good, so it needs a process to itself."""

    def __init__(self, fleet: Path, host: str, port: int, releases: Path) -> None:
        self._releases, self._meters = load_releases(releases), Meters()
        self._sent_at = 0.0
        self._attach_meters()
        self._publisher = Publisher(fleet, f"mqtt://{host}:{port}")
        self._bare = Client(CallbackAPIVersion.VERSION2)
        self._bare.connect(host, port)
        self._bare.loop_start()

    def publish(self, index: int) -> tuple[float, Receipt]:
        started_at = time.monotonic()
        return started_at, self._publisher.publish(self._releases[index], metadata={"step": index})

    def publish_bare(self, index: int, size: int) -> float:
        """`size` is that of the packet."""
        overhead = packet_bytes(BARE_TOPIC, bytes(size)) - size
        started_at = time.monotonic()
        self._bare.publish(BARE_TOPIC, index.to_bytes(4, "big").ljust(size - overhead), qos=1)
        return started_at

    def take_meters(self) -> Meters:
        meters, self._meters = self._meters, Meters()
        time.sleep(0.01)  # for a thread that is adding to them
        return meters

    def quiet_for_s(self) -> float:
        return time.monotonic() - self._sent_at

    def work_until_readable(self, pipe: Connection) -> None:
        pipe.poll(None)

    def close(self) -> None:
        self._bare.disconnect()
        self._publisher.close()

    def _attach_meters(self) -> None:
        perform, receive = Session.perform, Sender.receive

        def metered_perform(session: Session, action: object) -> None:
            if isinstance(action, Publish):
                kind, meters = _kind(action.payload), self._meters
                meters.sent[kind] += 1
                meters.sent_bytes[kind] += packet_bytes(action.topic, action.payload)
                self._sent_at = time.monotonic()
            perform(session, action)

        def metered_receive(sender: Sender, now: float, topic: str, payload: bytes) -> None:
            started_s = time.thread_time()
            receive(sender, now, topic, payload)
            spent_s = time.thread_time() - started_s
            kind, meters = _kind(payload), self._meters
            meters.handling_cpu_s[kind] += spent_s
            meters.received[kind] += 1
            meters.received_bytes[kind] += packet_bytes(topic, payload)

        Session.perform, Sender.receive = metered_perform, metered_receive
