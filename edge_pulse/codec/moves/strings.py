"""Bit strings that hold fields and runs of numbers. Bits fill each byte from its low end."""

import numpy as np
from numpy.typing import ArrayLike

from edge_pulse.codec import bits
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.wire import Buffer, damaged

_UNARY_QUOTIENTS = 4  # beyond these, each further zero doubles the quotient's range
_MOST_ZEROS = _UNARY_QUOTIENTS + 32


def bit_lengths(values: Array) -> Array:
    return np.frexp(values.astype(np.float64))[1].astype(np.int64)


def zigzag(values: Array) -> Array:
    return values << 1 ^ values >> 63


def unzigzag(codes: Array) -> Array:
    return codes >> 1 ^ -(codes & 1)


def zeros_of(values: Array, low_bits: int) -> Array:
    """Return the zeros that start each number's code."""
    quotients = values >> low_bits
    doubling = _UNARY_QUOTIENTS - 1 + bit_lengths(quotients - _UNARY_QUOTIENTS + 1)
    return np.where(quotients < _UNARY_QUOTIENTS, quotients, doubling)


def ranges_of(zeros: Array, low_bits: int) -> tuple[Array, Array]:
    """Return the least number with so many zeros, and the width of the field that adds to it."""
    extra_bits = np.maximum(zeros - _UNARY_QUOTIENTS, 0)
    quotients = np.minimum(zeros, _UNARY_QUOTIENTS) + (1 << extra_bits) - 1
    return quotients << low_bits, low_bits + extra_bits


def low_bits_for(values: Array) -> int:
    """Return the low bits that suit a run: one less than its median's length."""
    middle = (values.size - 1) // 2
    return max(int(np.partition(values, middle)[middle]).bit_length() - 1, 0)


class BitWriter:
    def __init__(self) -> None:
        self._values: list[Array] = []
        self._widths: list[Array] = []

    def fields(self, values: ArrayLike, widths: ArrayLike) -> None:
        self._values.append(np.atleast_1d(values).astype(np.uint64))
        self._widths.append(np.broadcast_to(widths, self._values[-1].shape).astype(np.uint64))

    def numbers(self, values: ArrayLike, low_bits: int) -> None:
        """Write every number's zeros and a one, and then every number's field."""
        numbers = np.atleast_1d(values).astype(np.int64)
        zeros = zeros_of(numbers, low_bits)
        firsts, widths = ranges_of(zeros, low_bits)
        self.fields(1 << zeros, zeros + 1)
        self.fields(numbers - firsts, widths)

    def run(self, values: Array) -> None:
        low_bits = low_bits_for(values)
        self.numbers(low_bits, 0)
        self.numbers(values, low_bits)

    def padded(self) -> bytes:
        return bits.write_fields(np.concatenate(self._values), np.concatenate(self._widths))


class BitReader:
    def __init__(self, data: Buffer) -> None:
        self._bytes = np.frombuffer(bytes(data) + bytes(8), np.uint8)
        # The 64 bits that start at each byte.
        self._words: Array = np.ndarray(len(data) + 1, "<i8", self._bytes, strides=(1,))
        self._at, self._end = 0, 8 * len(data)

    @property
    def bytes_taken(self) -> int:
        return (self._at + 7) // 8

    def fields(self, widths: Array) -> Array:
        starts = self._at + widths.cumsum() - widths
        self._skip(int(widths.sum()))
        fields: Array = self._words[starts >> 3] >> (starts & 7) & (1 << widths) - 1
        return fields

    def field(self, width: int) -> int:
        return int(self.fields(np.array([width]))[0])

    def numbers(self, count: int, low_bits: int, highest: int) -> Array:
        if not count:
            return np.zeros(0, np.int64)
        first, passed = divmod(self._at, 8)
        window = self._bytes[first : first + count * (_MOST_ZEROS + 1) // 8 + 2].copy()
        window[0] = int(window[0]) >> passed << passed
        stops = bits.first_ones(window, count) - passed
        self._skip(int(stops[-1]) + 1)
        firsts, widths = ranges_of(np.minimum(bits.gaps_between(stops), _MOST_ZEROS + 1), low_bits)
        if widths.max() > 32 or (values := firsts + self.fields(widths)).max() > highest:
            raise damaged("a number is out of range")
        return np.asarray(values)

    def number(self, low_bits: int, highest: int) -> int:
        return int(self.numbers(1, low_bits, highest)[0])

    def run(self, count: int, highest: int) -> Array:
        return self.numbers(count, self.number(0, 31), highest)

    def whole_bytes(self, size: int) -> Array:
        """Skip the padding, and return the bytes that follow it."""
        start = self.bytes_taken
        self._skip(8 * (start + size) - self._at)
        return self._bytes[start : start + size]

    def _skip(self, width: int) -> None:
        self._at += width
        if self._at > self._end:
            raise damaged("it ends early")
