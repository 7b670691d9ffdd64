"""Transfers as the publisher holds them, and the queue of chunks that devices asked for."""

import heapq
from collections import OrderedDict
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import NamedTuple

from edge_pulse.protocol.messages import COMMON_FORMAT, Transfer
from edge_pulse.protocol.publisher.plan import Data

MAX_TRANSFERS = 1024
MAX_TRANSFER_BYTES = 256 * 2**20
MAX_QUEUED_CHUNKS = 8192
# Kept whatever their size, or a large model would be encoded again for each request.
_TRANSFERS_IN_USE = 64
_IN_USE_S = 60.0
_FIRST_HOLD_S = 0.25
_MOST_HOLD_S = 4.0
_FORGET_SENT_S = 10.0
_CROWD_REQUESTS = 32
_CROWD_PAUSE_S = 0.5


@dataclass(frozen=True)
class Encoded:
    transfer: Transfer
    digest: bytes
    data: Data
    format: int = COMMON_FORMAT


class Request(NamedTuple):
    base: bytes
    version: int
    is_assigned: bool  # for devices with heads of their own
    newest_format: int


class TransferCache:
    """The most recently used transfers, by id and by the request that each answers."""

    def __init__(self) -> None:
        self._by_id: OrderedDict[bytes, tuple[Encoded, float]] = OrderedDict()  # and when last used
        self._ids: OrderedDict[Request, bytes] = OrderedDict()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._by_id)

    def get(self, now: float, transfer_id: bytes) -> Encoded | None:
        if transfer_id not in self._by_id:
            return None
        encoded, _ = self._by_id.pop(transfer_id)
        self._by_id[transfer_id] = encoded, now
        return encoded

    def find(self, now: float, request: Request) -> Encoded | None:
        return self.get(now, self._ids.get(request, b""))

    def put(self, now: float, request: Request, encoded: Encoded) -> None:
        self._ids[request] = encoded.transfer.id
        if len(self._ids) > MAX_TRANSFERS:
            self._ids.popitem(last=False)
        if self.get(now, encoded.transfer.id) is None:
            self._by_id[encoded.transfer.id] = encoded, now
            self._bytes += len(encoded.data)
        while len(self) > MAX_TRANSFERS or self._bytes > MAX_TRANSFER_BYTES:
            oldest, used_at = next(iter(self._by_id.values()))
            if len(self) <= _TRANSFERS_IN_USE and now - used_at < _IN_USE_S:
                break
            del self._by_id[oldest.transfer.id]
            self._bytes -= len(oldest.data)


ChunkKey = tuple[bytes, int]


@dataclass(slots=True)
class _Demand:
    first_at: float
    last_at: float = -inf
    requests: int = 0

    @property
    def settled_at(self) -> float:
        """While a crowd is still arriving, a copy would soon have to be sent again."""
        if self.requests < _CROWD_REQUESTS:
            return -inf
        return min(self.last_at + _CROWD_PAUSE_S, self.first_at + _MOST_HOLD_S)


class ChunkQueue:
    """Coalesces requests: a chunk waits once, and ever longer while it keeps being asked for.

    A crowd that boots together is thus served by a few copies, and a lone device at once.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, ChunkKey]] = []
        self._waiting: dict[ChunkKey, _Demand] = {}
        self._sent: OrderedDict[ChunkKey, tuple[float, float]] = OrderedDict()  # when, next hold
        self._sequence = count()

    def __len__(self) -> int:
        return len(self._heap)

    @property
    def deadline(self) -> float:
        return self._heap[0][0] if self._heap else inf

    def add(self, now: float, key: ChunkKey) -> None:
        if key not in self._waiting and len(self) < MAX_QUEUED_CHUNKS:
            sent_at, hold_s = self._sent.get(key, (-inf, 0.0))
            heapq.heappush(self._heap, (max(now, sent_at + hold_s), next(self._sequence), key))
            self._waiting[key] = _Demand(now)
        if demand := self._waiting.get(key):
            demand.last_at = now
            demand.requests += 1

    def pop(self, now: float) -> ChunkKey | None:
        while now >= self.deadline:
            key = self._heap[0][2]
            if now >= (settled_at := self._waiting[key].settled_at):
                return self._take_first(now)
            heapq.heapreplace(self._heap, (settled_at, next(self._sequence), key))
        return None

    def _take_first(self, now: float) -> ChunkKey:
        key = heapq.heappop(self._heap)[2]
        del self._waiting[key]
        sent_at, hold_s = self._sent.pop(key, (-inf, 0.0))
        is_busy = now - sent_at < _FORGET_SENT_S
        self._sent[key] = now, min(2 * hold_s, _MOST_HOLD_S) if is_busy else _FIRST_HOLD_S
        if len(self._sent) > MAX_QUEUED_CHUNKS:
            self._sent.popitem(last=False)
        return key
