"""Bit fields and Rice codes, a whole array at a time. Bits fill each byte from its low end."""

import numpy as np

from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.wire import Reader, damaged

# A Rice quotient this large goes in a plain field, so that an outlier costs little.
RICE_ESCAPE = 20
_ONES_IN = np.array([byte.bit_count() for byte in range(256)], np.uint8)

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


def write_even_fields(values: Array, width: int) -> bytes:
    """Like `write_fields` with one width, in fewer steps."""
    if width <= 1:
        return np.packbits(values.astype(np.uint8) & 1, bitorder="little").tobytes() * width
    rows = values.view(np.uint8).reshape(values.size, values.itemsize)
    digits = np.unpackbits(rows, axis=1, count=width, bitorder="little")
    return np.packbits(digits, bitorder="little").tobytes()


def read_even_fields(reader: Reader, count: int, width: int) -> Array:
    if not width:
        return np.zeros(count, np.uint64)
    packed = np.frombuffer(reader.take((count * width + 7) // 8), np.uint8)
    digits = np.unpackbits(packed, count=count * width, bitorder="little")
    if width == 1:
        return digits.astype(np.uint64)
    rows = np.zeros((count, 8), np.uint8)
    rows[:, : (width + 7) // 8] = np.packbits(digits.reshape(count, width), 1, bitorder="little")
    return rows.view(np.uint64).reshape(count)


def write_rice(values: Array, widths: Array | int) -> bytes:
    """Write every quotient in unary, then every remainder, then the escaped quotients."""
    quotients = values >> widths
    stops = (np.minimum(quotients, RICE_ESCAPE).view(np.int64) + 1).cumsum()
    unary = np.zeros(stops[-1] + 1, np.uint8)
    unary[stops] = 1
    out = np.packbits(unary[1:], bitorder="little").tobytes()
    if isinstance(widths, int):
        out += write_even_fields(values, widths)
    else:
        out += write_fields(values, widths)
    escaped = quotients[quotients >= RICE_ESCAPE]
    if escaped.size:
        width = int(escaped.max()).bit_length()
        out += bytes([width]) + write_even_fields(escaped, width)
    return out


def read_rice(reader: Reader, count: int, widths: Array | int) -> Array:
    window = np.frombuffer(reader.peek(count * (RICE_ESCAPE + 1) // 8 + 1), np.uint8)
    stops = first_ones(window, count)
    reader.take(int(stops[-1]) // 8 + 1)
    quotients = gaps_between(stops).view(np.uint64)
    if isinstance(widths, int):
        values = read_even_fields(reader, count, widths)
    else:
        values = read_fields(reader, widths)
    escaped = (quotients >= RICE_ESCAPE).nonzero()[0]
    if escaped.size:
        quotients[escaped] = read_even_fields(reader, escaped.size, reader.varint(64))
    values |= quotients << widths
    return values


def first_ones(window: Array, count: int) -> Array:
    # Most codes take under four unary bits a value, which spares unpacking the whole window.
    size = count // 2 + 8
    if size < window.size and _ONES_IN.take(window[:size]).sum() < count:
        size = int(_ONES_IN.take(window).cumsum(dtype=np.int64).searchsorted(count)) + 1
    ones = np.unpackbits(window[:size], bitorder="little").view(np.bool_).nonzero()[0]
    if ones.size < count:
        raise damaged("a Rice code does not end")
    return ones[:count]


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
