"""Checks that several addresses are one broker: that a message sent to one comes out of another."""

from collections.abc import Iterator
from contextlib import closing

from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.cli.doctor.probe import Probe
from edge_pulse.errors import EdgePulseError
from edge_pulse.mqtt.broker import Endpoint
from edge_pulse.protocol.topics import Topics

_TRIES = 2  # a subscription takes a moment to become known on other nodes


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
    logins = writer.log_in() + reader.log_in()
    with closing(writer), closing(reader):
        for login in logins:
            if login.status == "failure":
                raise EdgePulseError(f"{login.message}; {login.remedy}")
        reader.subscribe(topic)
        return any(
            not writer.publish(topic).refusal and reader.hears_empty(topic, is_expected=True)
            for _ in range(_TRIES)
        )
