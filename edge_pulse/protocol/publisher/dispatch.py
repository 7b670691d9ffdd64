"""The publisher's outgoing messages: transfers, replies, and the order of sending."""

from collections import OrderedDict, deque
from math import inf

from blake3 import blake3

from edge_pulse.protocol.actions import Publish
from edge_pulse.protocol.messages import (
    ASSIGNED,
    MAX_STREAMED_BYTES,
    NO_BASE,
    Chunk,
    Fetch,
    Head,
    Offer,
    Transfer,
    join_patches,
)
from edge_pulse.protocol.publisher.crowd import Crowd
from edge_pulse.protocol.publisher.plan import Releases
from edge_pulse.protocol.publisher.roster import MAX_DEVICES
from edge_pulse.protocol.publisher.transfers import ChunkQueue, Encoded, TransferCache
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Message, Wire

MAX_REPLIES = MAX_DEVICES
_INLINE_BYTES = 4096  # a transfer this small is sent instead of offered


class Dispatch:
    def __init__(self, wire: Wire, topics: Topics, releases: Releases, chunk_bytes: int) -> None:
        self._wire, self._topics = wire, topics
        self._releases, self._chunk_bytes = releases, chunk_bytes
        self._transfers, self._requested, self._crowd = TransferCache(), ChunkQueue(), Crowd()
        self._pushes: deque[tuple[Encoded, int]] = deque()
        self._replies: OrderedDict[tuple[str, str], Message | bytes] = OrderedDict()
        self._requests_first = False

    @property
    def queue_lengths(self) -> dict[str, int]:
        return {
            "pushed chunks": len(self._pushes),
            "requested chunks": len(self._requested),
            "replies": len(self._replies),
            "transfers": len(self._transfers),
        }

    @property
    def is_pushing(self) -> bool:
        return bool(self._pushes)

    @property
    def deadline(self) -> float:
        if self._pushes or self._replies:
            return -inf
        return min(self._requested.deadline, self._crowd.deadline)

    def reply(self, name: str, subject: str, reply: Message | bytes) -> None:
        """A later reply on the same subject replaces one that is still waiting."""
        self._replies.pop((name, subject), None)
        if len(self._replies) < MAX_REPLIES:
            self._replies[name, subject] = reply

    def forget_replies(self) -> None:
        self._replies.clear()

    def offer(self, now: float, name: str, base: bytes, head: Head, withdrawn: bytes = b"") -> bool:
        """Return False if the catalogue does not know that content by that version."""
        encoded = self._encoded(now, base, head.version, bool(head.audience))
        if encoded is None or encoded.digest != head.digest:
            return False
        is_first_boot = base == NO_BASE and not head.audience and not withdrawn
        if is_first_boot and self._crowd.joins(now, name, encoded.transfer):
            return True
        fits = len(encoded.data) <= min(_INLINE_BYTES, self._chunk_bytes) and not withdrawn
        reply = _chunk(now, encoded, 0) if fits else Offer(encoded.transfer, withdrawn)
        self.reply(name, "transfer", reply)
        return True

    def serve(self, now: float, fetch: Fetch, is_assigned: bool) -> bool:
        """Queue the chunks, or return False if that transfer can no longer be made."""
        encoded = self._transfers.get(now, fetch.id) or self._encoded(
            now, fetch.base, fetch.version, is_assigned
        )
        if encoded is None or encoded.transfer.id != fetch.id:
            return False
        for index in fetch.indexes:
            if index < encoded.transfer.chunk_count:
                self._requested.add(now, (fetch.id, index))
        return True

    def push(self, now: float, base: bytes, version: int) -> None:
        """Send a transfer to the whole channel, if it is small enough."""
        encoded = self._encoded(now, base, version, is_assigned=False)
        if encoded and len(encoded.data) <= MAX_STREAMED_BYTES:
            self._pushes.extend((encoded, i) for i in range(encoded.transfer.chunk_count))

    def next_message(self, now: float) -> Publish | None:
        # Pushes and answers take turns, so that neither starves the other.
        self._requests_first = not self._requests_first
        if self._requests_first:
            return self._next_answer(now) or self._next_push(now)
        return self._next_push(now) or self._next_answer(now)

    def _encoded(self, now: float, base: bytes, version: int, is_assigned: bool) -> Encoded | None:
        request = base, version, is_assigned
        if encoded := self._transfers.find(now, request):
            return encoded
        route = self._releases.route(base, version)
        if route is None:
            return None
        audience = ASSIGNED if is_assigned else ""
        head = self._wire.seal(Head(self._wire.epoch, version, route.digest, audience))
        data = join_patches(route.patches)
        # The id follows from the bytes, so a transfer resumes across restarts and never mixes.
        transfer_id = blake3(head + self._chunk_bytes.to_bytes(4, "big")).update(data).digest(12)
        transfer = Transfer(transfer_id, head, route.base, len(data), self._chunk_bytes)
        encoded = Encoded(transfer, route.digest, data)
        self._transfers.put(now, request, encoded)
        return encoded

    def _next_push(self, now: float) -> Publish | None:
        if not self._pushes:
            return None
        return Publish(self._topics.step, self._wire.seal(_chunk(now, *self._pushes.popleft())))

    def _next_answer(self, now: float) -> Publish | None:
        if offer := self._crowd.pop(now):
            return Publish(self._topics.crowd, self._wire.seal(offer))
        if self._replies:
            (name, _), reply = self._replies.popitem(last=False)
            payload = reply if isinstance(reply, bytes) else self._wire.seal(reply)
            return Publish(self._topics.to_device(name), payload)
        while key := self._requested.pop(now):
            if encoded := self._transfers.get(now, key[0]):
                return Publish(
                    self._topics.chunk(*key), self._wire.seal(_chunk(now, encoded, key[1]))
                )
        return None


def _chunk(now: float, encoded: Encoded, index: int) -> Chunk:
    span = encoded.transfer.span(index)
    sent_ms = int(now * 1000) % 2**32
    return Chunk(encoded.transfer, index, sent_ms, encoded.data[span.start : span.stop])
