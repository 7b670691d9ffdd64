"""A transfer as its reader assembles it, and the window in which it asks for the chunks."""

from dataclasses import dataclass
from math import inf
from random import Random

from msgspec.structs import replace

from edge_pulse.protocol.messages import MAX_FETCH_CHUNKS, SignedHead, Transfer
from edge_pulse.protocol.pacing import RateLimit

MAX_HELD_BYTES = 4 * 2**20
_FIRST_WINDOW = 4
_LEAST_WINDOW = 2
_QUEUE_TARGET_S = 2.0  # the window shrinks when chunks wait longer than this in some queue
_REORDER_S = 0.4  # how long a chunk may trail one asked for after it
_MOST_SILENCE_S = 30.0
_CHUNK_OVERHEAD_BYTES = 400  # signatures, headers and topic, rounded up


class Chunks:
    """An upload, all in memory."""

    is_full = False

    def __init__(self, transfer: Transfer) -> None:
        self.transfer = transfer
        self.chunks: dict[int, bytes] = {}
        self.missing_bytes = transfer.size
        self.pushed_until = -inf  # until then, more is expected without asking

    def add(self, index: int, data: bytes) -> None:
        self.chunks[index] = data
        self.missing_bytes -= len(data)

    def assemble(self) -> bytes:
        return b"".join([self.chunks[index] for index in range(self.transfer.chunk_count)])


class Download:
    """A device's transfer. The chunks of a large one are moved to the disk as they come."""

    def __init__(self, transfer: Transfer, target: SignedHead) -> None:
        self.transfer, self.target = transfer, target
        self.chunks: dict[int, int | None] = {}  # those that it has, with any place on the disk
        self.held: dict[int, bytes] = {}  # those in memory
        self.missing_bytes = transfer.size
        self.pushed_until = -inf  # until then, more is expected without asking
        self.is_doubtful = False  # if it does not apply, its chunks may be all that is wrong

    @property
    def is_large(self) -> bool:
        return self.transfer.size > MAX_HELD_BYTES

    @property
    def held_bytes(self) -> int:
        return len(self.held) * self.transfer.chunk_bytes

    @property
    def is_full(self) -> bool:
        """Whether to ask for no more, until the disk has taken what is in memory."""
        return self.held_bytes > MAX_HELD_BYTES

    def wants(self, index: int) -> bool:
        return index not in self.chunks and self.held_bytes <= 2 * MAX_HELD_BYTES

    def add(self, index: int, data: bytes) -> None:
        self.chunks[index], self.held[index] = None, data
        self.missing_bytes -= len(data)

    def note_place(self, index: int, place: int) -> None:
        if index not in self.chunks:
            self.missing_bytes -= len(self.transfer.span(index))
        self.chunks[index] = place
        self.held.pop(index, None)

    def inherit(self, earlier: "Download") -> None:
        """Take the chunks of what should be the same bytes, which other keys had signed."""
        ours, theirs = self.transfer, earlier.transfer
        is_alike = replace(theirs, id=ours.id, head=ours.head) == ours
        if is_alike and earlier.target.head.digest == self.target.head.digest:
            # Shared, since the disk may yet take chunks in the name of the earlier one.
            self.chunks, self.held = earlier.chunks, earlier.held
            self.missing_bytes, self.is_doubtful = earlier.missing_bytes, True


@dataclass
class _Ask:
    at: float
    repeated: bool
    lost_at: float = inf


class FetchWindow:
    """Decides which chunks to ask for, and when.

    A slow link and a lossy one both look like silence. So a chunk counts as lost only once one
    asked for later has arrived, and silence repeats just the last ask: its answer tells which.
    """

    def __init__(self, rng: Random, max_bytes_per_s: float | None) -> None:
        self._rng = rng
        self._rate = RateLimit(max_bytes_per_s or inf, burst=0)
        self._size = _FIRST_WINDOW
        self._least_latency_s = inf
        self._gap_s = 1.0
        self.download: Chunks | Download | None = None
        self._asks: dict[int, _Ask] = {}  # oldest first
        self._cursor = 0
        self._quiet_since = -inf
        self._patience = 1.0

    @property
    def arrival_s(self) -> float:
        """How long the link may take over its next chunk."""
        return _REORDER_S + 2 * self._gap_s

    @property
    def asked(self) -> list[int]:
        return list(self._asks)

    def start(self, download: Chunks | Download | None) -> None:
        """Turn to another download, keeping what is known of the link."""
        self.download, self._asks, self._cursor, self._patience = download, {}, 0, 1.0

    def publisher_is_alive(self) -> None:
        self._patience = min(self._patience, 2.0)

    def observe_gap(self, gap_s: float) -> None:
        self._gap_s = min(max(gap_s, 0.8 * self._gap_s + 0.2 * gap_s), _MOST_SILENCE_S)

    def arrived(self, now: float, index: int) -> bool:
        """Note a new chunk, and return whether it had been asked for."""
        if index not in self._asks:
            return False
        for earlier, ask in self._asks.items():
            if earlier == index:
                break
            ask.lost_at = min(ask.lost_at, now + _REORDER_S)
        ask = self._asks.pop(index)
        if not ask.repeated:  # else it is unknown which ask this answers
            self.observe_gap(now - max(ask.at, self._quiet_since))
            self._least_latency_s = min(self._least_latency_s, now - ask.at)
            queued = now - ask.at > self._least_latency_s + _QUEUE_TARGET_S
            self._size += -1 if queued else 1
            self._size = min(max(self._size, _LEAST_WINDOW), MAX_FETCH_CHUNKS)
        self._quiet_since, self._patience = now, 1.0
        return True

    def due(self, now: float) -> list[int]:
        """Return the chunks to ask for now."""
        if self.download is None or now < self.deadline:
            return []
        # Those nearly due go along, so that one request serves a burst of losses.
        wanted = [index for index, ask in self._asks.items() if ask.lost_at <= now + _REORDER_S / 2]
        if not wanted and self._asks and now >= self._silent_at:
            wanted = [next(reversed(self._asks))]
            self._patience = min(self._patience * self._rng.uniform(1.2, 1.8), _MOST_SILENCE_S)
        chunk_cost = self.download.transfer.chunk_bytes + _CHUNK_OVERHEAD_BYTES
        indexes = [index for index in wanted if self._rate.take(now, chunk_cost)]
        for index in indexes:
            del self._asks[index]
            self._asks[index] = _Ask(now, repeated=True)
        while len(self._asks) < self._size and self._has_more and self._rate.take(now, chunk_cost):
            while self._cursor in self.download.chunks:
                self._cursor += 1
            self._asks[self._cursor] = _Ask(now, repeated=False)
            indexes.append(self._cursor)
            self._cursor += 1
        return indexes

    @property
    def deadline(self) -> float:
        if self.download is None:
            return inf
        if self._has_more and len(self._asks) <= self._size // 2:
            due_at = -inf
        else:
            due_at = min([self._silent_at, *(ask.lost_at for ask in self._asks.values())])
        return max(due_at, self._rate.open_at, self.download.pushed_until)

    @property
    def _has_more(self) -> bool:
        download = self.download
        return (
            download is not None
            and not download.is_full
            and len(download.chunks) + len(self._asks) < download.transfer.chunk_count
        )

    @property
    def _silent_at(self) -> float:
        if not self._asks:
            return inf
        round_trip_s = 0.0 if self._least_latency_s == inf else self._least_latency_s
        wait_s = self.arrival_s + round_trip_s + _REORDER_S
        last_ask = next(reversed(self._asks.values()))
        patient_s = min(wait_s * self._patience, max(wait_s, _MOST_SILENCE_S))
        return max(last_ask.at, self._quiet_since) + patient_s
