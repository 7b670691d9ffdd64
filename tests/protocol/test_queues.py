"""The publisher's bounds, which no simulated fleet is large enough to reach."""

import pytest

from edge_pulse.protocol.messages import Transfer
from edge_pulse.protocol.publisher import transfers
from edge_pulse.protocol.publisher.transfers import ChunkQueue, Encoded, TransferCache


def encoded(number, size=1):
    return Encoded(Transfer(number.to_bytes(4, "big"), b"", b"", size, 64), b"", bytes(size))


def test_requested_chunks_are_coalesced_and_bounded():
    queue = ChunkQueue()
    for _ in range(3):
        queue.add(0, (b"id", 0))
    assert (queue.pop(0), queue.pop(0)) == ((b"id", 0), None)
    for index in range(20_000):
        queue.add(0, (b"id", index))
    assert len(queue) == 8192


def test_a_chunk_waits_for_a_crowd_to_pause_but_not_for_ever():
    queue, key = ChunkQueue(), (b"id", 0)
    for _ in range(40):
        queue.add(0, key)
    assert (queue.pop(0.4), queue.pop(0.5)) == (None, key)
    sent_at = []
    for tick in range(100, 1000):
        for _ in range(2):
            queue.add(tick / 100, key)
        sent_at += [tick / 100] if tick >= 120 and queue.pop(tick / 100) else []
    assert sent_at == pytest.approx([5, 9], abs=0.02)


def test_the_cache_is_bounded_by_count():
    cache = TransferCache()
    for number in range(2000):
        cache.put(0, (b"", number, False), encoded(number))
    assert len(cache) == 1024


def test_large_transfers_stay_cached_only_while_in_use(monkeypatch):
    monkeypatch.setattr(transfers, "MAX_TRANSFER_BYTES", 100)
    monkeypatch.setattr(transfers, "_TRANSFERS_IN_USE", 16)
    cache = TransferCache()
    for number in range(20):
        cache.put(0, (b"", number, False), encoded(number, size=200))
    assert len(cache) == 16
    assert cache.find(50, (b"", 10, False))
    cache.put(70, (b"", 20, False), encoded(20, size=200))
    assert [number for number in range(21) if cache.find(70, (b"", number, False))] == [10, 20]
