"""How far each word is expected to move, in quarters of an octave, and the encoder's fit of that.

A word of exponent e moves about 2 ** ((scale + row level + column level) / 4 - e) values. The fit
uses integers and exactly rounded operations in a fixed order, so that C can repeat it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.moves import strings
from edge_pulse.codec.moves.words import Form

LEAST_SCALE, _MOST_SCALE = -64, 1200
MOST_PITCH = 8
LEAST_LEVEL, _MOST_LEVEL = -32, 24
_STILL_LEVEL = -4096  # stands for every level below the least: the line did not move
MOST_LINES = 16384
_SAMPLE = 256
_UNIT_BITS = 8  # of a sum of distances, below the expected move
_LEAST_LEVELLED_CHANGES = 128
_ROOTS = np.array([1, 1.1892, 1.4142, 1.6818])


class Axis(NamedTuple):
    pitch: int
    steps: Array  # one for each row, or for each column

    @property
    def levels(self) -> Array:
        levels = self.steps * self.pitch
        return np.where(levels < LEAST_LEVEL, _STILL_LEVEL, levels)


@dataclass
class Model:
    scale: int
    axes: list[Axis | None] = field(default_factory=lambda: [None, None])  # rows, then columns

    def scales(self, count: int, columns: int) -> Array:
        scales = np.full((count // columns, columns), self.scale)
        for axis, shape in zip(self.axes, ((-1, 1), (1, -1)), strict=True):
            if axis:
                scales += axis.levels.reshape(shape)
        return scales.reshape(-1)


def fit_scale(form: Form, old: Array, new: Array, changed: Array) -> tuple[int, bool]:
    """Estimate the scale from the first change in each of some stretches.

    Changes that are mostly long were not thinned out by rounding. The unchanged words are then
    *masked*, and say nothing of the scale. The second result says whether that is so.
    """
    stretch = old.size // _SAMPLE + 1
    firsts = changed.searchsorted(np.arange(0, changed[-1] + 1, stretch))
    sample = changed[np.unique(firsts)]
    before, after = (words[sample].astype(np.int64) >> form.idle for words in (old, new))
    if form.is_float:
        octaves = np.maximum(form.exponents(before), form.exponents(after)).clip(1)
        moves = abs(form.rank_moves(before, after, octaves)).clip(1)
    else:
        octaves, moves = np.zeros_like(before), abs(form.moves(before, after))
    # Nine in ten are below 2 ** top, and 16 times that is the most that counts.
    top = int(np.sort(strings.bit_lengths(moves) + octaves)[(9 * moves.size - 1) // 10])
    total = int(np.minimum(moves << 20 >> (top + 4 - octaves).clip(0, 63), 1 << 20).sum())
    is_masked = 2 * int(np.count_nonzero(moves >= 8)) > moves.size
    mean = (total + 1) / moves.size * (old.size if is_masked else changed.size) / old.size
    return _bounded(int(_quarters(mean)) + 4 * (top - 16)), is_masked


def fit_levels(
    form: Form, old: Array, new: Array, columns: int, scale: int, is_masked: bool
) -> Model:
    is_changed, rows = old != new, old.size // columns
    changed = int(np.count_nonzero(is_changed))
    if min(rows, columns) < 2 or changed < _LEAST_LEVELLED_CHANGES:
        return Model(scale)
    before, after = (words.astype(np.int64) >> form.idle for words in (old, new))
    octave = scale >> 2
    if form.is_float:
        floor = min(max(octave - _UNIT_BITS, 1), form.top_exponent)
        moves = form.rank_moves(before, after, floor)
        quiet = np.maximum(form.exponents(before), floor) - octave
    else:
        floor = max(octave - _UNIT_BITS, 0)
        moves, quiet = form.moves(before, after) >> floor, np.array(floor - octave)
    moved = np.minimum(abs(moves), 1 << 14) << (quiet + _UNIT_BITS).clip(0, _UNIT_BITS)
    moved = moved.clip(is_changed, 1 << 14).reshape(rows, columns)
    # A word that rarely changes tells little.
    muted = np.where(is_changed, 0, 6 * is_masked)
    expected = (65536 >> quiet.clip(0, 16) + muted).reshape(rows, columns)
    is_dense = is_masked or 2 * changed > old.size
    axes = [
        _fit_axis(moved.sum(axis=along), expected.sum(axis=along), length, is_dense, is_masked)
        for along, length in ((1, columns), (0, rows))
    ]
    if not any(axes):
        return Model(scale)
    shift = int(_quarters(float(moved.sum()) * (65536 >> _UNIT_BITS) / float(expected.sum())))
    return Model(_bounded((scale & ~3) + shift), axes)


def _fit_axis(
    sums: Array, weights: Array, length: int, is_dense: bool, is_masked: bool
) -> Axis | None:
    """Give the lines levels, if those save more than they cost."""
    all_moved, all_expected, lines = int(sums.sum()), int(weights.sum()), sums.size
    # Both are brought to one total: that of the words for distances, or of the changes.
    total = all_expected / 65536 if is_dense else all_moved / (1 << _UNIT_BITS)
    if lines > MOST_LINES or not all_moved or not all_expected or total < lines:
        return None
    moved, expected = sums * (total / all_moved), weights * (total / all_expected)
    pitch = 1
    while pitch < MOST_PITCH and (pitch + 0.5) * (pitch + 0.5) * total < 128 * lines:
        pitch += 1
    lowest, highest = -(-LEAST_LEVEL // pitch), _MOST_LEVEL // pitch
    guess = np.trunc(_quarters((moved + 0.0625) / (expected + 0.0625)) / pitch).astype(np.int64)
    steps = np.stack([0 * guess, guess - 1, guess, guess + 1]).clip(lowest, highest)
    logs = steps * pitch * 0.1733
    if is_dense:  # distances are about exponential
        nats = expected * logs + moved * _factors(-steps * pitch)
    else:  # changes are about Poisson
        nats = expected * _factors(steps * pitch) - moved * logs
    choice = (nats + 0.69 * strings.zeros_of(strings.zigzag(steps), 0)).argmin(axis=0)
    best, saved = steps[choice, np.arange(lines)], nats[0] - nats[choice, np.arange(lines)]
    is_still = (sums == 0) & (is_masked | (expected >= 16))
    best[is_still] = lowest - 1
    saved[is_still] = length / 2 if is_masked else expected[is_still]
    low_bits = strings.low_bits_for(codes := strings.zigzag(best))
    zeros = strings.zeros_of(codes, low_bits)
    code_bits = zeros + 1 + strings.ranges_of(zeros, low_bits)[1]
    gain = (16 * saved).astype(np.int64).sum() - 11 * code_bits.sum()  # in sixteenths of a nat
    return Axis(pitch, best) if gain > 16 * 60 else None  # more contexts need more weights


def _quarters(values: ArrayLike) -> Array:
    """Return 4 * log2, rounded."""
    bits = np.asarray(values, np.float64).view(np.int64)
    within = np.searchsorted([23, 76, 139, 213], bits >> 44 & 255, side="right")
    return np.asarray(4 * ((bits >> 52) - 1023) + within)


def _factors(levels: Array) -> Array:
    return np.asarray(_ROOTS[levels & 3] * (1 << (levels >> 2) + 12) / 4096)


def _bounded(scale: int) -> int:
    return min(max(scale, LEAST_SCALE), _MOST_SCALE)
