"""Bit fields and Rice codes, a whole array at a time. Bits fill each byte from its low end."""

import numpy as np

from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.wire import Reader, damaged

# A Rice quotient this large goes in a plain field, so that an outlier costs little.
RICE_ESCAPE = 20

_ONE = np.uint64(1)


def write_fields(values: Array, widths: Array) -> bytes:
    """Pack the low `widths` bits of each value. Widths are uint64, from 0 to 64."""
    ends = widths.cumsum()
    total_bits = int(ends[-1]) if ends.size else 0
    if not total_bits:
        return b""
    starts = ends - widths
    slots, shifts = (starts >> 6).view(np.int64), starts & 63
    fields = values & ((_ONE << widths) - _ONE)  # NumPy defines a shift by 64 as 0
    packed = np.zeros(total_bits // 64 + 2, np.uint64)
    np.add.at(packed, slots, fields << shifts)
    np.add.at(packed[1:], slots, fields >> (64 - shifts))
    return packed.tobytes()[: (total_bits + 7) // 8]


def read_fields(reader: Reader, widths: Array) -> Array:
    ends = widths.cumsum()
    size = (int(ends[-1]) + 7) // 8 if ends.size else 0
    packed = np.frombuffer(bytes(reader.take(size)) + bytes(16 - size % 8), np.uint64)
    starts = ends - widths
    slots, shifts = (starts >> 6).view(np.int64), starts & 63
    fields: Array = packed.take(slots) >> shifts | packed[1:].take(slots) << (64 - shifts)
    fields &= (_ONE << widths) - _ONE
    return fields


def same_width(count: int, width: int) -> Array:
    return np.full(count, width, np.uint64)


def write_rice(values: Array, widths: Array) -> bytes:
    """Write every quotient in unary, then every remainder, then the escaped quotients."""
    quotients = values >> widths
    stops = (np.minimum(quotients, RICE_ESCAPE).view(np.int64) + 1).cumsum()
    unary = np.zeros(stops[-1] + 1, np.uint8)
    unary[stops] = 1
    out = np.packbits(unary[1:], bitorder="little").tobytes() + write_fields(values, widths)
    escaped = quotients[quotients >= RICE_ESCAPE]
    if escaped.size:
        width = int(escaped.max()).bit_length()
        out += bytes([width]) + write_fields(escaped, same_width(escaped.size, width))
    return out


def read_rice(reader: Reader, widths: Array) -> Array:
    count = widths.size
    window = np.frombuffer(reader.peek(count * (RICE_ESCAPE + 1) // 8 + 1), np.uint8)
    size = int(np.bitwise_count(window).cumsum(dtype=np.int64).searchsorted(count)) + 1
    unary = np.unpackbits(np.frombuffer(reader.take(size), np.uint8), bitorder="little")
    stops = unary.view(np.bool_).nonzero()[0][:count]
    if stops.size < count:
        raise damaged("a Rice code is too long")
    quotients = gaps_between(stops).view(np.uint64)
    values = read_fields(reader, widths)
    escaped = (quotients >= RICE_ESCAPE).nonzero()[0]
    if escaped.size:
        quotients[escaped] = read_fields(reader, same_width(escaped.size, reader.varint(64)))
    values |= quotients << widths
    return values


def gaps_between(positions: Array) -> Array:
    """Return how many positions are passed over before each of these rising ones."""
    gaps = positions.copy()
    gaps[1:] -= positions[:-1] + 1
    return gaps


def zigzag(differences: Array) -> Array:
    """Map unsigned words that hold 0, -1, 1, -2... to 0, 1, 2, 3..."""
    return differences << 1 ^ -(differences >> (8 * differences.itemsize - 1))


def unzigzag(codes: Array) -> Array:
    return codes >> 1 ^ -(codes & 1)
