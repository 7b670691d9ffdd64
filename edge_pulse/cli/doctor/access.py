"""Checks the broker's ACL on a channel's real topics.

Only empty messages are sent, which every party ignores. A broker may grant a subscription and then
withhold its messages, so only a message that arrives proves the right to read.
"""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.cli.doctor.probe import Probe
from edge_pulse.protocol.topics import Topics

Role = Literal["publisher", "device"]
Probes = dict[Role, Probe]  # one probe has both roles when they share a login

GIVE_BOTH = "to find out, give --fleet, --identity and both logins"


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
            message = f"could not tell whether the {role} can write {name}"
            return Finding("acl", "unknown", message, "MQTT 3.1.1 hides refusals; try MQTT 5")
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
