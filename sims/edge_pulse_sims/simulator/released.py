"""Makes a simulated device look, from the broker, like one that runs edge-pulse 0.1.0.

That version names no patch format, knows one topic for pushes, and drops chunks of format 3.
"""

from collections.abc import Callable
from random import Random

import msgspec

from edge_pulse import codec
from edge_pulse.errors import MessageError
from edge_pulse.names import DEFAULT_CHANNEL
from edge_pulse.protocol.actions import Action, Publish, Subscribe
from edge_pulse.protocol.messages import (
    COMMON_FORMAT,
    Chunk,
    Fetch,
    Format3Chunk,
    Status,
    split_patches,
)
from edge_pulse.protocol.reports import Report
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Message, Wire, claims_to_be
from edge_pulse.trust.credentials import SIGNATURE_BYTES, DeviceIdentity

_FIELDS: dict[type[Message], int] = {Status: 7, Fetch: 5, Report: 9}


class Released:
    def __init__(self, identity: DeviceIdentity, fail: Callable[[str], object]) -> None:
        self._identity, self._fail = identity, fail
        self._unknown = Topics(identity.fleet.id, DEFAULT_CHANNEL).format3_step
        self._chunks: dict[bytes, dict[int, bytes]] = {}

    def outgoing(self, action: Action) -> Action:
        if isinstance(action, Subscribe):
            return Subscribe(tuple(topic for topic in action.topics if topic != self._unknown))
        for kind, count in _FIELDS.items():
            if isinstance(action, Publish) and claims_to_be(kind, action.payload):
                fields = msgspec.msgpack.decode(action.payload[2:-SIGNATURE_BYTES])
                body = action.payload[:2] + msgspec.msgpack.encode(fields[:count])
                identity = self._identity
                wire = Wire(identity.fleet, DEFAULT_CHANNEL, identity.signing_key, Random(0))
                return Publish(action.topic, wire.signed(body))
        return action

    def takes(self, reader: Wire, payload: bytes) -> bool:
        """Fails on a transfer that it would take for damaged. `reader` has the fleet's keys."""
        if claims_to_be(Chunk, payload):
            try:
                chunk = reader.open_from_publisher(payload)[1]
            except MessageError:
                return True  # under keys that have been replaced since
            if isinstance(chunk, Chunk):
                self._check(chunk)
        return not claims_to_be(Format3Chunk, payload)

    def _check(self, chunk: Chunk) -> None:
        chunks = self._chunks.setdefault(chunk.transfer.id, {})
        chunks[chunk.index] = chunk.data
        if len(chunks) == chunk.transfer.chunk_count:
            del self._chunks[chunk.transfer.id]
            patches = split_patches(b"".join(data for _, data in sorted(chunks.items())))
            if any(codec.format_of(patch) > COMMON_FORMAT for patch in patches):
                self._fail(f"{self._identity.name} was sent a patch that it cannot read")
