"""The limits that an MQTT 5 broker announces in CONNACK. It ends a session that breaks one.

The others are on features that we never use: topic aliases, shared subscriptions, subscription
identifiers and lasting sessions.
"""

from dataclasses import dataclass
from math import ceil

from paho.mqtt.properties import Properties
from typing_extensions import Self

from edge_pulse.protocol.messages import LEAST_CHUNK_BYTES

RAISE_PACKET_LIMIT = (
    "raise its limit (in Mosquitto, max_packet_size and message_size_limit) to 65536"
)
ENABLE_WILDCARDS = "enable them, or a publisher hears no device and sends only small updates"
_AROUND_A_CHUNK_BYTES = 1024  # more than its topic, head and signature take


@dataclass(frozen=True)
class Limits:
    """The defaults stand for a broker that announces nothing, as under MQTT 3.1.1."""

    receive_maximum: int | None = None  # of messages not yet acknowledged
    max_packet_bytes: int | None = None
    keepalive_s: int | None = None
    qos: int = 1  # the highest that it allows and we have a use for
    retains: bool = True
    has_wildcards: bool = True

    @classmethod
    def announced_in(cls, connack: Properties | None) -> Self:
        return cls(
            receive_maximum=getattr(connack, "ReceiveMaximum", None),
            max_packet_bytes=getattr(connack, "MaximumPacketSize", None),
            keepalive_s=getattr(connack, "ServerKeepAlive", None),
            qos=min(getattr(connack, "MaximumQoS", 1), 1),
            retains=bool(getattr(connack, "RetainAvailable", True)),
            has_wildcards=bool(getattr(connack, "WildcardSubscriptionAvailable", True)),
        )

    def forbids_filter(self, topic_filter: str) -> str | None:
        """The cause and the remedy, if this subscription must not be sent."""
        if self.has_wildcards or not {"+", "#"} & set(topic_filter):
            return None
        return f"it allows no wildcard subscriptions; {ENABLE_WILDCARDS}"

    def forbids_message(self, topic: str, payload: bytes) -> str | None:
        """The cause and the remedy, if this message must not be sent."""
        if not (limit := self.max_packet_bytes):
            return None
        # The topic with its length, the packet's id, and an empty list of properties.
        body = 2 + len(topic.encode()) + 2 * self.qos + 1 + len(payload)
        size = 1 + ceil(body.bit_length() / 7) + body  # its kind, and its length in 7-bit digits
        if size <= limit:
            return None
        remedy, room = RAISE_PACKET_LIMIT, limit - _AROUND_A_CHUNK_BYTES
        if room >= LEAST_CHUNK_BYTES:
            remedy += f", or give publishers --chunk-bytes {1 << room.bit_length() - 1}"
        return f"it takes packets of up to {limit:,} bytes, and this has {size:,}; {remedy}"
