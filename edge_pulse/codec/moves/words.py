"""A block's words as int64, and the arithmetic that floats and integers share."""

from dataclasses import dataclass

import numpy as np

from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.moves.strings import bit_lengths


def signed(values: Array, width: int = 32) -> Array:
    """Wrap to so many bits, in two's complement."""
    return values << (64 - width) >> (64 - width)


@dataclass(frozen=True)
class Form:
    """Its methods take words without their idle bits. `floats.py` explains ranks and floors."""

    is_float: bool
    idle: int  # low bits that are zero in every word that changed, before and after
    bits: int  # in a word, without the idle ones
    mantissa: int  # likewise

    @classmethod
    def of(cls, size: int, mantissa: int, idle: int) -> "Form":
        return cls(mantissa > 0, idle, 8 * size - idle, mantissa - idle)

    @property
    def top_exponent(self) -> int:
        return (1 << (self.bits - 1 - self.mantissa)) - 1

    def exponents(self, words: Array) -> Array:
        return words >> self.mantissa & self.top_exponent

    def moves(self, old: Array, new: Array) -> Array:
        """Return the difference of integers, wrapping at their width."""
        return signed(new - old, self.bits)

    def ranks(self, words: Array, floors: Array | int) -> Array:
        exponents = self.exponents(words).clip(1, floors)
        counts = (words & (1 << self.bits - 1) - 1) - (exponents - 1 << self.mantissa)
        ranks: Array = counts >> np.minimum(floors - exponents, 31) ^ -(words >> self.bits - 1)
        return ranks

    def rank_moves(self, old: Array, new: Array, floors: Array | int) -> Array:
        return signed(self.ranks(new, floors) - self.ranks(old, floors))

    def fine_widths(self, ranks: Array, floors: Array) -> Array:
        """Return how many low bits of each float its rank leaves out."""
        counts = ranks ^ ranks >> 63
        widths = np.maximum(self.mantissa + 1 - bit_lengths(counts), 0)
        widths = np.minimum(widths, floors - 1)
        return np.where(widths > self.mantissa, self.bits - 1, widths)

    def floats(self, ranks: Array, floors: Array, widths: Array, fines: Array) -> Array:
        counts = ranks ^ ranks >> 63
        coarse = np.where(counts, (counts << widths) + (floors - 1 - widths << self.mantissa), 0)
        words: Array = coarse | fines | (ranks >> 63 & 1) << self.bits - 1
        return words
