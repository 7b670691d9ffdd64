"""Floats as integers that count representable values, using integer arithmetic only.

Representable values crowd together near zero, so a step of ordinary size would cross a huge number
of them there. Below a *floor* exponent, floats are therefore counted at the floor's spacing, as if
they were its subnormals, and the finer bits travel as they are.
"""

from dataclasses import dataclass

import numpy as np

from edge_pulse.codec.dtypes import Array


@dataclass(frozen=True)
class FloatFormat:
    mantissa_bits: int
    sign_bit: int

    @property
    def top_exponent(self) -> int:
        return (1 << (self.sign_bit - self.mantissa_bits)) - 1

    def magnitudes(self, words: Array) -> Array:
        return words & ((1 << self.sign_bit) - 1)

    def exponents(self, words: Array) -> Array:
        return self.magnitudes(words) >> self.mantissa_bits

    def ranks(self, words: Array, floors: Array) -> Array:
        """Return each float's place in rising order, in two's complement; -0 is -1."""
        magnitudes = self.magnitudes(words)
        exponents = np.minimum(np.maximum(magnitudes >> self.mantissa_bits, 1), floors)
        dropped = np.minimum(floors - exponents, self.mantissa_bits + 1)
        counts = (magnitudes - ((exponents - 1) << self.mantissa_bits)) >> dropped
        ranks: Array = counts ^ -(words >> self.sign_bit)
        return ranks

    def fine_widths(self, ranks: Array, floors: Array) -> Array:
        """Return how many low bits of each float its rank leaves out."""
        counts = _counts(ranks)
        _, lengths = np.frexp(np.minimum(counts, 1 << self.mantissa_bits).astype(np.float64))
        widths: Array = np.minimum(
            (self.mantissa_bits + 1 - lengths).astype(ranks.dtype), floors - 1
        )
        widths[counts == 0] = self.sign_bit
        return widths

    def words(self, ranks: Array, floors: Array, widths: Array, fine_bits: Array) -> Array:
        counts = _counts(ranks)
        coarse = (counts << widths) + ((floors - 1 - widths) << self.mantissa_bits)
        coarse[counts == 0] = 0
        signs = ranks >> (8 * ranks.itemsize - 1)
        words: Array = coarse | fine_bits | signs << self.sign_bit
        return words


def _counts(ranks: Array) -> Array:
    counts: Array = ranks ^ -(ranks >> (8 * ranks.itemsize - 1))
    return counts
