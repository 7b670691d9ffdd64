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

    def fine_widths(self, ranks: Array, floors: Array) -> tuple[Array, Array]:
        """Return which floats may have low bits that their rank leaves out, and how many."""
        counts = _counts(ranks)
        fine = (counts < 1 << self.mantissa_bits).nonzero()[0]
        counts = counts.take(fine)
        _, lengths = np.frexp(counts.astype(np.float64))
        widths = np.minimum(
            (self.mantissa_bits + 1 - lengths).astype(ranks.dtype), floors.take(fine) - 1
        )
        widths[counts == 0] = self.sign_bit
        return fine, widths

    def words(
        self, ranks: Array, floors: Array, fine: Array, widths: Array, fine_bits: Array
    ) -> Array:
        counts = _counts(ranks)
        words: Array = counts + ((floors - 1) << self.mantissa_bits)
        counts = counts.take(fine)
        coarse = (counts << widths) + ((floors.take(fine) - 1 - widths) << self.mantissa_bits)
        coarse[counts == 0] = 0
        words[fine] = coarse | fine_bits
        words |= ranks >> (8 * ranks.itemsize - 1) << self.sign_bit
        return words


def _counts(ranks: Array) -> Array:
    counts: Array = ranks ^ -(ranks >> (8 * ranks.itemsize - 1))
    return counts
