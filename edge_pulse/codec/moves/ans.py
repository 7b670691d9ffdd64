"""Interleaved rANS, with a table of frequencies for each context.

Symbol i belongs to lane i % lanes. Each lane has a state of 32 bits, and all of them share one
stream of 16-bit words, in the order in which the decoder needs them.
"""

from itertools import accumulate

import numpy as np

from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.moves.strings import BitReader, BitWriter, unzigzag, zigzag
from edge_pulse.codec.wire import damaged

CONTEXTS = 20
SYMBOLS = 129
MOST_LANE_BITS = 8
_SLOT_BITS = 12
_SLOTS = 1 << _SLOT_BITS
_LEAST_STATE = 1 << 16
_LEAST_ARRAY_LANES = 32  # with fewer, Python's own integers are faster than NumPy

# Symbols of one bucket share a weight, so that a table is short.
_BUCKET_SIZES = np.array([1] * 3 + [2] * 7 + [4] * 4 + [8] * 4 + [16] * 4)
_BUCKETS = _BUCKET_SIZES.size
_MOST_WEIGHT_CODE = 60
_WEIGHT_OF = np.array(
    [code**2 for code in range(8)]
    + list(accumulate(range(8, _MOST_WEIGHT_CODE), lambda last, _: last * 5 // 4, initial=64))
)


def write_symbols(writer: BitWriter, contexts: Array, symbols: Array, lane_bits: int) -> bytes:
    """Write the tables, and return the bytes that follow the writer's padding."""
    items = contexts * SYMBOLS + symbols
    counts = np.bincount(items, minlength=CONTEXTS * SYMBOLS).reshape(CONTEXTS, SYMBOLS)
    in_buckets = np.add.reduceat(counts, _BUCKET_SIZES.cumsum() - _BUCKET_SIZES, axis=1)
    codes = (_WEIGHT_OF[:-1] + _WEIGHT_OF[1:]).searchsorted(2 * in_buckets)
    frequencies = _frequencies_of(codes)
    starts = frequencies.cumsum(axis=1) - frequencies
    lanes = 1 << lane_bits
    encode = _encode_each if lanes < _LEAST_ARRAY_LANES else _encode_lanes
    states, words = encode(starts.take(items), frequencies.take(items), lanes)
    _write_codes(writer, codes)
    writer.numbers(lane_bits, 0)
    writer.numbers(words.size, 6)
    return states.astype("<u4").tobytes() + words.astype("<u2").tobytes()


def read_symbols(reader: BitReader, contexts: Array) -> Array:
    frequencies = _frequencies_of(_read_codes(reader)).reshape(-1)
    lanes, word_count = 1 << reader.number(0, MOST_LANE_BITS), reader.number(6, contexts.size)
    states = reader.whole_bytes(4 * lanes).view("<u4").astype(np.int64)
    words = reader.whole_bytes(2 * word_count).view("<u2")
    # By context and slot: the symbol, its frequency, and the slot's place among the symbol's.
    items = np.arange(frequencies.size).repeat(frequencies)
    places = np.arange(items.size) - (frequencies.cumsum() - frequencies).take(items)
    decode = _decode_each if lanes < _LEAST_ARRAY_LANES else _decode_lanes
    try:
        slots = decode(contexts * _SLOTS, frequencies.take(items), places, states, words)
    except IndexError:
        raise damaged("its symbols end early") from None
    return np.asarray(items.take(slots) % SYMBOLS)


def _write_codes(writer: BitWriter, codes: Array) -> None:
    """Each context's codes are sent as differences from those of the last that had any."""
    lengths = ((codes > 0) * np.arange(1, _BUCKETS + 1)).max(axis=1)
    steps = np.diff(codes[lengths > 0], axis=0, prepend=0)
    writer.numbers(zigzag(np.diff(lengths, prepend=0)), 0)
    writer.run(zigzag(steps[np.arange(_BUCKETS) < lengths[lengths > 0, None]]))


def _read_codes(reader: BitReader) -> Array:
    lengths = unzigzag(reader.numbers(CONTEXTS, 0, 2 * _BUCKETS)).cumsum()
    if lengths.min() < 0 or lengths.max() > _BUCKETS:
        raise damaged("a table is too long")
    steps = unzigzag(reader.run(int(lengths.sum()), 2 * _MOST_WEIGHT_CODE))
    codes, last = np.zeros((CONTEXTS, _BUCKETS), np.int64), np.zeros(_BUCKETS, np.int64)
    for row, length in zip(codes, lengths.tolist(), strict=True):
        if length:
            row[:length] = last[:length] + steps[:length]
            last, steps = row, steps[length:]
    if codes.min() < 0 or codes.max() > _MOST_WEIGHT_CODE:
        raise damaged("a weight is out of range")
    return codes


def _frequencies_of(codes: Array) -> Array:
    """Share each context's slots out. A rare symbol gets one, and the commonest what is left."""
    weights = (16 * _WEIGHT_OF[codes] // _BUCKET_SIZES).repeat(_BUCKET_SIZES, axis=1)
    totals = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    is_rare = (weights > 0) & (weights * (_SLOTS - SYMBOLS) < totals)
    shared = _SLOTS - is_rare.sum(axis=1, keepdims=True)
    frequencies = np.where(is_rare, 1, weights * shared // totals)
    frequencies[np.arange(CONTEXTS), frequencies.argmax(axis=1)] += _SLOTS - frequencies.sum(axis=1)
    return frequencies


def _encode_each(starts: Array, frequencies: Array, lanes: int) -> tuple[Array, Array]:
    states, words = [_LEAST_STATE] * lanes, []
    steps = zip(starts[::-1].tolist(), frequencies[::-1].tolist(), strict=True)
    for index, (start, frequency) in enumerate(steps, 1 - starts.size):
        state = states[lane := -index % lanes]
        if state >> 20 >= frequency:
            words.append(state & 0xFFFF)
            state >>= 16
        states[lane] = (state // frequency << _SLOT_BITS) + state % frequency + start
    return np.array(states), np.array(words[::-1], np.int64)


def _decode_each(
    tables: Array, frequencies: Array, places: Array, at: Array, words: Array
) -> Array:
    """Return each symbol's slot, counted through all contexts. `at` holds the lanes' states."""
    slots, states, unread = tables.tolist(), at.tolist(), words[::-1].tolist()
    frequency_of, place_of, lanes = frequencies.tolist(), places.tolist(), at.size
    for index, table in enumerate(slots):
        state = states[lane := index % lanes]
        slots[index] = slot = table + state % _SLOTS
        state = frequency_of[slot] * (state >> _SLOT_BITS) + place_of[slot]
        states[lane] = state << 16 | unread.pop() if state < _LEAST_STATE else state
    return np.array(slots)


def _encode_lanes(starts: Array, frequencies: Array, lanes: int) -> tuple[Array, Array]:
    """Like `_encode_each`, with all lanes at once."""
    states, words = np.full(lanes, _LEAST_STATE), []
    limits, gains = frequencies << 20, _SLOTS - frequencies
    for first in reversed(range(0, starts.size, lanes)):
        span = slice(first, first + lanes)
        state = states[: starts.size - first]
        full = (state >= limits[span]).nonzero()[0]
        words.append(state[full])
        state[full] = words[-1] >> 16
        state += state // frequencies[span] * gains[span] + starts[span]
    return states, np.concatenate(words[::-1])


def _decode_lanes(
    tables: Array, frequencies: Array, places: Array, at: Array, words: Array
) -> Array:
    """Like `_decode_each`, with all lanes at once."""
    for first in range(0, tables.size, at.size):
        state, slots = at[: tables.size - first], tables[first : first + at.size]
        slots += state & _SLOTS - 1
        state[:] = frequencies[slots] * (state >> _SLOT_BITS) + places[slots]
        low = (state < _LEAST_STATE).nonzero()[0]
        if low.size > words.size:  # a last word would be broadcast
            raise IndexError
        state[low] = state[low] << 16 | words[: low.size]
        words = words[low.size :]
    return tables
