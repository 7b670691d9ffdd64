"""Checks what a broker lets through: under its ACL, up to which size, and between its nodes.

The channel's real topics get only empty messages, which every party ignores. A broker may grant a
subscription and withhold its messages, so only a message that arrives proves the right to read.
"""

import secrets
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from random import Random
from typing import Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.cli.doctor.probe import Probe
from edge_pulse.errors import EdgePulseError
from edge_pulse.mqtt.broker import Endpoint
from edge_pulse.mqtt.limits import RAISE_PACKET_LIMIT
from edge_pulse.protocol.messages import MAX_CHUNKS, MAX_VERSION, Chunk, Head, Transfer
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire
from edge_pulse.trust.credentials import Fleet

Role = Literal["publisher", "device"]
Probes = dict[Role, Probe]  # one probe has both roles when they share a login

GIVE_BOTH = "to find out, give --fleet, --identity and both logins"

_SMALLER_CHUNK_BYTES = (32_768, 16_384, 8192, 4096, 2048, 1024)
_MQTT_HEADER_BYTES = 9 + len(str(MAX_CHUNKS))  # and the topic of a transfer's first chunk

_TRIES = 2  # a subscription takes a moment to become known on other nodes


@dataclass(frozen=True)
class Route:
    topic: str
    pattern: str  # as an ACL would name it
    writer: Role | None  # None: another device
    readers: tuple[Role, ...]  # none: another device
    uses_wildcard: bool = False
    is_retained: bool = False


def unused_chunk_topic(topics: Topics) -> str:
    """Devices subscribe to a chunk only when they know its id, so nobody listens here."""
    return topics.chunk(secrets.token_bytes(12), 0)


def check_access(probes: Probes, topics: Topics, device_name: str | None) -> Iterator[Finding]:
    trials = [_Trial(route, probes) for route in _routes(topics, device_name)]
    for role in probes:
        yield from (trial.writing(role) for trial in trials if trial.route.writer == role)
        yield from (trial.reading(role) for trial in trials if role in trial.route.readers)
    if device := probes.get("device"):
        yield from _check_excess(device, trials)


def _routes(topics: Topics, device_name: str | None) -> list[Route]:
    chunk, other = unused_chunk_topic(topics), f"doctor-{secrets.token_hex(4)}"
    to_other, from_other = topics.to_device(other), topics.from_device(other)
    own_from = topics.from_device(device_name or other)
    own_up = topics.up_from_device(device_name or other)
    routes = [
        Route(topics.head, topics.head, "publisher", ("publisher", "device"), is_retained=True),
        Route(topics.step, topics.step, "publisher", ("device",)),
        Route(chunk, chunk.rsplit("/", 2)[0] + "/+/+", "publisher", ("device",)),
        Route(to_other, to_other.replace(other, "+"), "publisher", ()),
        Route(own_from, topics.from_any_device, "device", ("publisher",), uses_wildcard=True),
        Route(own_up, topics.up_from_any_device, "device", ("publisher",), uses_wildcard=True),
    ]
    if device_name:
        own_to = topics.to_device(device_name)
        routes.append(Route(own_to, own_to, "publisher", ("device",)))
        routes.append(Route(from_other, topics.from_any_device, None, ()))
        routes.append(Route(topics.up_from_device(other), topics.up_from_any_device, None, ()))
    return routes


class _Trial:
    """Subscribes to one topic and publishes on it. A right that stays None is unknown."""

    def __init__(self, route: Route, probes: Probes) -> None:
        self.route, self._probes = route, probes
        self.writes: dict[Probe, bool | None] = {}
        self.reads: dict[Probe, bool | None] = {}
        self._refusals: dict[Probe, str] = {}
        topic_filter = route.pattern if route.uses_wildcard else route.topic
        logins = list(dict.fromkeys(probes.values()))
        for probe in logins:
            self.reads[probe] = False if probe.subscribe(topic_filter).refusal else None
        listeners = [probe for probe in logins if self.reads[probe] is None]

        was_sent = False
        for writer in logins:
            for probe in listeners:
                probe.forget_empty(topic_filter)
            answer = writer.publish(route.topic)
            if answer.refusal:
                self.writes[writer], self._refusals[writer] = False, answer.refusal
                continue
            is_meant = route.writer is not None and probes.get(route.writer) is writer
            arrived = [
                probe
                for probe in listeners
                if probe.hears_empty(topic_filter, is_meant and self._is_reader(probe))
            ]
            self.reads |= dict.fromkeys(arrived, True)
            self.writes[writer] = True if arrived or answer.is_certain else None
            was_sent |= bool(self.writes[writer])

        for probe in listeners:
            if probe.hears(topic_filter):  # a retained head, or the fleet's own traffic
                self.reads[probe] = True
            elif was_sent and not self.reads[probe]:
                self.reads[probe] = False
            probe.unsubscribe(topic_filter)
        if any(self.reads.values()):  # so a message that reached nobody was dropped
            self.writes = {writer: bool(can) for writer, can in self.writes.items()}

    def writing(self, role: Role) -> Finding:
        probe, route = self._probes[role], self.route
        name = route.topic if route.uses_wildcard else route.pattern
        if self.writes[probe]:
            return Finding("acl", "ok", f"the {role} can write {name}")
        if self.writes[probe] is None:
            # Whichever right is missing, the fleet's own messages would go the same way.
            if reader := next((each for each in route.readers if each in self._probes), None):
                fate = "come back" if self._probes[reader] is probe else f"reach the {reader}"
                message = f"the {role}'s message on {name} did not {fate}, with no refusal"
                remedy = f"check that the ACL lets the {role} write there, and the {reader} read"
                return Finding("acl", "failure", message, remedy)
            message = f"could not tell whether the {role} can write {name}: nothing came back"
            remedy = "only MQTT 5 with QoS 1 tells of refusals"
            if len(self._probes) < 2:
                remedy += f"; {GIVE_BOTH}"
            return Finding("acl", "unknown", message, remedy)
        cause = self._refusals.get(probe, "its message was dropped")
        message = f"the {role} cannot write {name} ({cause})"
        return Finding("acl", "failure", message, _grant("write", name))

    def reading(self, role: Role) -> Finding:
        can, name = self.reads[self._probes[role]], self.route.pattern
        if can:
            return Finding("acl", "ok", f"the {role} can read {name}")
        if can is None:
            message = f"could not tell whether the {role} can read {name}: nothing came there"
            if self.route.is_retained:
                remedy = "publish a release first; if there is one, check --channel and the ACL"
                return Finding("acl", "unknown", message, remedy)
            return Finding("acl", "unknown", message, GIVE_BOTH if len(self._probes) < 2 else None)
        return Finding("acl", "failure", f"the {role} cannot read {name}", _grant("read", name))

    def _is_reader(self, probe: Probe) -> bool:
        return any(self._probes.get(role) is probe for role in self.route.readers)


def _check_excess(device: Probe, trials: list[_Trial]) -> Iterator[Finding]:
    writes = [(t.route.pattern, t.writes[device]) for t in trials if t.route.writer != "device"]
    reads = [t.route.pattern for t in trials if not t.route.readers and t.reads[device]]
    if allowed := [pattern for pattern, can in writes if can]:
        message = f"the device can write {', '.join(allowed)}; it could disturb the others"
        remedy = "give each device a login of its own that writes only its own topic"
        yield Finding("acl", "warning", message, remedy)
    elif any(can is None for _, can in writes):
        yield Finding(
            "acl", "unknown", "could not tell whether the device can write others' topics"
        )
    else:
        yield Finding("acl", "ok", "the device cannot write others' topics")
    if reads:
        message = f"the device can read other devices' messages on {', '.join(reads)}"
        yield Finding("acl", "warning", message, "limit each device to the topics with its name")


def _grant(right: str, pattern: str) -> str:
    return f"allow it in the ACL; for Mosquitto, add `topic {right} {pattern}` under this user"


def check_packet_size(probes: Probes, fleet: Fleet, topics: Topics, chunk_bytes: int) -> Finding:
    path = _Path(probes, fleet, topics)
    size = f"{path.packet_bytes(chunk_bytes):,} bytes"
    carries = path.carries(chunk_bytes)
    if carries:
        return Finding("packet size", "ok", f"the broker carries our largest packet, {size}")
    if carries is None:
        message = f"could not tell whether the broker carries our largest packet, {size}"
        remedy = GIVE_BOTH if len(probes) < 2 else None
        return Finding("packet size", "unknown", message, remedy)
    remedy = RAISE_PACKET_LIMIT
    smaller = (n for n in _SMALLER_CHUNK_BYTES if n < chunk_bytes and path.carries(n) is not False)
    if fitting := next(smaller, None):
        remedy += f", or publish with --chunk-bytes {fitting}"
    message = f"the broker does not carry our largest packet, {size}"
    return Finding("packet size", "failure", message, remedy)


class _Path:
    """Sends zeros to chunk topics on which only the doctor listens."""

    def __init__(self, probes: Probes, fleet: Fleet, topics: Topics) -> None:
        self._writer = probes.get("publisher") or probes["device"]
        self._reader = probes.get("device") or probes["publisher"]
        self._topics = topics
        self._wire = Wire(fleet, "", Ed25519PrivateKey.generate(), Random())  # only to measure
        # What becomes of a tiny message tells a size limit from the ACL.
        self._small_refusal, self._small_arrives = self._send(1, is_expected=len(probes) > 1)

    def packet_bytes(self, chunk_bytes: int) -> int:
        topic = unused_chunk_topic(self._topics)
        return self._message_bytes(chunk_bytes) + len(topic) + _MQTT_HEADER_BYTES

    def carries(self, chunk_bytes: int) -> bool | None:
        limit = self._writer.limits.max_packet_bytes
        if limit and limit < self.packet_bytes(chunk_bytes):
            return False
        refusal, arrives = self._send(self._message_bytes(chunk_bytes), self._small_arrives)
        if arrives or self._small_arrives:
            return arrives
        if refusal and refusal != self._small_refusal:
            return False
        return True if self._writer.hears_of_refusals and not refusal else None

    def _message_bytes(self, chunk_bytes: int) -> int:
        head = self._wire.seal(Head(2**32 - 1, MAX_VERSION, bytes(32)))
        transfer = Transfer(bytes(12), head, bytes(32), 2**40 - 1, chunk_bytes)
        return len(self._wire.seal(Chunk(transfer, MAX_CHUNKS - 1, 2**32 - 1, bytes(chunk_bytes))))

    def _send(self, size: int, is_expected: bool) -> tuple[str | None, bool]:
        topic = unused_chunk_topic(self._topics)
        self._reader.subscribe(topic)
        refusal = self._writer.publish(topic, bytes(size)).refusal
        arrives = not refusal and self._reader.hears(topic, is_expected)
        self._reader.unsubscribe(topic)
        return refusal, arrives


def check_cluster(endpoints: list[Endpoint], topics: Topics) -> Iterator[Finding]:
    """Each sends to the next on `head`, the one topic that a publisher both writes and reads."""
    for source, sink in zip(endpoints, endpoints[1:] + endpoints[:1], strict=True):
        way = f"from {source.name} to {sink.name}"
        if _passes(source, sink, topics.head):
            yield Finding("cluster", "ok", f"messages pass {way}")
        elif _passes(source, source, topics.head):
            remedy = "give only nodes of one cluster, or bridge ep/# both ways"
            yield Finding("cluster", "failure", f"messages do not pass {way}", remedy)
        else:
            message = f"could not tell whether messages pass {way}"
            yield Finding("cluster", "unknown", message, "to find out, use the publisher's login")


def _passes(source: Endpoint, sink: Endpoint, topic: str) -> bool:
    writer, reader = Probe(source), Probe(sink)
    logins = writer.log_in(), reader.log_in()
    with closing(writer), closing(reader):
        for login in logins:
            if login.status == "failure":
                raise EdgePulseError(f"{login.message}; {login.remedy}")
        reader.keep_alive_with(writer)
        reader.subscribe(topic)
        return any(
            not writer.publish(topic).refusal and reader.hears_empty(topic, is_expected=True)
            for _ in range(_TRIES)
        )
