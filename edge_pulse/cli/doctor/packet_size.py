"""Checks that the broker carries the largest message of a publisher."""

from random import Random

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edge_pulse.cli.doctor.access import GIVE_BOTH, Probes, unused_chunk_topic
from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.protocol.messages import MAX_CHUNKS, MAX_VERSION, Chunk, Head, Transfer
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire
from edge_pulse.trust.credentials import Fleet

_SMALLER_CHUNK_BYTES = (32_768, 16_384, 8192, 4096, 2048, 1024)
_MQTT_HEADER_BYTES = 9 + len(str(MAX_CHUNKS))  # and the topic of a transfer's first chunk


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
    remedy = "raise its limit (in Mosquitto, max_packet_size and message_size_limit) to 65536"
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
        limit = getattr(self._writer.limits, "MaximumPacketSize", None)
        if limit and limit < self.packet_bytes(chunk_bytes):
            return False
        refusal, arrives = self._send(self._message_bytes(chunk_bytes), self._small_arrives)
        if arrives or self._small_arrives:
            return arrives
        if refusal and refusal != self._small_refusal:
            return False
        return True if self._writer.is_mqtt5 and not refusal else None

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
