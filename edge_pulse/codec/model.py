"""What both ends expect of each word in a block, and the groups that follow from it.

A float's *excess* is the block's scale, plus its row's and its column's level, minus four times its
old exponent: it is expected to move 2 ** (excess / 4) representable values. Words of like excess
form a group, and each group is coded with its own statistics.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from edge_pulse.codec import bits, scales, scan
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.floats import FloatFormat
from edge_pulse.codec.integers import read_integers, write_integers
from edge_pulse.codec.scales import Levels
from edge_pulse.codec.wire import Reader, damaged, varint

# Smaller blocks would save a few bytes for thrice the time. Short floats gain most from a model.
_LEAST_MODELLED_WORDS = 512
_LEAST_MODELLED_SHORT_FLOATS = 192
_LEAST_MODELLED_CHANGES = 24
_LEAST_LEVELLED_CHANGES = 128
_LEAST_SPARSE_WORDS = 1 << 17
MOST_SPARSE_SHARE = 0.03
_SPARSE_OCTAVES = 4  # group the floats that change more often than about one time in 2 ** this

_FLOOR_OCTAVES = 2  # the floor's spacing is a quarter to an eighth of the expected move
_LEAST_EXCESS = -48
FIRST_BUSY_GROUP = 11  # excess -4. Below it groups span an octave, and from it half of one
_FIRST_FLOORED_GROUP = 19  # excess 12: two groups for the floats that lie below their floor
_ZERO_GROUP = 21  # old zeros and subnormals, which often stay put
_INTEGER_SCALE_BIAS = 64


class Style(IntEnum):
    PLAIN = 0  # one group, and words taken as integers
    FULL = 1  # every word is grouped
    SPARSE = 2  # only the small floats are grouped


def _group_table() -> Array:
    excess = np.arange(_LEAST_EXCESS, 4 * scales.MOST_SCALE)
    quiet = (excess - _LEAST_EXCESS) >> 2
    busy = FIRST_BUSY_GROUP + ((excess + 4) >> 1)
    floored = _FIRST_FLOORED_GROUP + (excess >> 1 & 1)
    return np.select([excess < -4, excess < 12], [quiet, busy], floored).astype(np.uint8)


_GROUP_OF_EXCESS = _group_table()
_EVERY_LABEL = np.arange(_ZERO_GROUP + 2, dtype=np.uint8)


def _float_labels(scale: Array | int, exponents: Array) -> Array:
    labels: Array = _GROUP_OF_EXCESS.take(scale - _LEAST_EXCESS - 4 * exponents, mode="clip")
    labels[exponents == 0] = _ZERO_GROUP
    return labels


@lru_cache(maxsize=64)
def _labels_by_exponent(scale: int, top_exponent: int) -> Array:
    return _float_labels(scale, np.arange(top_exponent + 1))


class Groups(NamedTuple):
    members: Array | None  # the rising positions of the words that are grouped, if not all are
    order: Array  # indices of the members, group after group
    sizes: dict[int, int]  # by label, for each group that has any
    scale: Array  # by position, or one for all


@dataclass
class Model:
    style: Style
    columns: int
    form: FloatFormat | None = None  # of the words as they are stored
    idle_bits: int = 0  # low bits that are zero in every float that changed, before and after
    scale: int = 0
    exponent_limit: int = 0
    levels: list[Levels | None] = field(default_factory=lambda: [None, None])

    def groups(self, old: Array) -> Groups:
        scale = self._scales(old.size)
        members = None
        if self.form and self.style == Style.SPARSE:
            members, old = scan.small_floats(old, self.exponent_limit << self.form.mantissa_bits)
        if self.form and scale.size == 1 and old.size > self.form.top_exponent:
            by_exponent = _labels_by_exponent(int(scale[0]), self.form.top_exponent)
            labels = by_exponent.take(self.form.exponents(old).astype(np.intp))
        elif self.form:
            labels = _float_labels(scale, self.form.exponents(old).astype(np.int16))
        else:
            excess = np.broadcast_to(scale - _INTEGER_SCALE_BIAS, old.shape)
            labels = _GROUP_OF_EXCESS.take(excess - _LEAST_EXCESS, mode="clip")
        order = labels.argsort(kind="stable")
        edges = labels.searchsorted(_EVERY_LABEL, sorter=order)
        spans = enumerate(pairwise(edges.tolist()))
        sizes = {label: end - start for label, (start, end) in spans if end > start}
        return Groups(members, order, sizes, scale)

    def _scales(self, size: int) -> Array:
        scale = np.array([self.scale], np.int16)
        if not any(self.levels):
            return scale
        for levels, shape in zip(self.levels, ((-1, 1), (1, -1)), strict=True):
            if levels:
                scale = scale + (levels.pitch * levels.steps).reshape(shape)
        return np.broadcast_to(scale, (size // self.columns, self.columns)).reshape(-1)

    def write(self) -> bytes:
        out = bytes([self.idle_bits << 2 | self.style])
        if self.style == Style.SPARSE:
            out += varint(self.scale) + varint(self.exponent_limit)
        elif self.style == Style.FULL:
            row_pitch, column_pitch = (levels.pitch if levels else 0 for levels in self.levels)
            out += varint(self.scale) + bytes([row_pitch << 4 | column_pitch])
            for levels in filter(None, self.levels):
                out += write_integers(bits.zigzag(levels.steps.view(np.uint16)))
        return out


def floors_of(
    scale: Array, positions: Array, form: FloatFormat, word: np.dtype[np.generic]
) -> Array:
    """Return the floor at each position. They are repeated, since NumPy is slower with a scalar."""
    if scale.size == 1:
        floor = min(max((int(scale[0]) >> 2) - _FLOOR_OCTAVES, 1), form.top_exponent)
        return np.full(positions.size, floor, word)
    floors = (scale.take(positions) >> 2) - _FLOOR_OCTAVES
    return np.asarray(floors.clip(1, form.top_exponent), word)


def read_model(reader: Reader, old: Array, columns: int, mantissa_bits: int) -> Model:
    idle_bits, style = divmod(reader.byte(), 4)
    if style == Style.PLAIN:
        return Model(Style.PLAIN, columns)
    form = FloatFormat(mantissa_bits, 8 * old.itemsize - 1) if mantissa_bits else None
    if style > (Style.SPARSE if form else Style.FULL) or idle_bits > mantissa_bits:
        raise damaged("a block's model does not fit its dtype")
    model = Model(Style(style), columns, form, idle_bits, reader.varint(scales.MOST_SCALE))
    if form and style == Style.SPARSE:
        model.exponent_limit = reader.varint(form.top_exponent)
        return model
    pitches = divmod(reader.byte(), 16)
    for axis, count in enumerate((old.size // columns, columns)):
        if pitches[axis]:
            codes = read_integers(reader, count, np.dtype(np.uint16))
            if int(codes.max()) * pitches[axis] > 2 * scales.MOST_LEVEL:
                raise damaged("a level is out of range")
            model.levels[axis] = Levels(pitches[axis], bits.unzigzag(codes).view(np.int16))
    return model


def fit_model(old: Array, changes: scan.Changes, columns: int, mantissa_bits: int) -> Model:
    positions, before, after = changes
    count = positions.size
    levelled = 1 < columns < old.size and count >= _LEAST_LEVELLED_CHANGES
    short = mantissa_bits and old.itemsize == 2
    least_words = _LEAST_MODELLED_SHORT_FLOATS if short else _LEAST_MODELLED_WORDS
    too_few = old.size < least_words or count < _LEAST_MODELLED_CHANGES
    if too_few or not (mantissa_bits or levelled):
        return Model(Style.PLAIN, columns)
    moved = scales.distances(before, after, mantissa_bits)
    mean = float(moved.sum(dtype=np.float64)) / old.size
    model = Model(Style.FULL, columns)
    if mantissa_bits:
        used = int(np.bitwise_or.reduce(before | after)) | 1 << mantissa_bits
        idle_bits = model.idle_bits = (used & -used).bit_length() - 1
        model.form = FloatFormat(mantissa_bits, 8 * old.itemsize - 1)
        model.scale = max(scales.float_scale(mean, model.form) - 4 * idle_bits, 0)
        if old.size >= _LEAST_SPARSE_WORDS and count < MOST_SPARSE_SHARE * old.size:
            model.style = Style.SPARSE
            model.exponent_limit = min(model.scale // 4 + _SPARSE_OCTAVES, model.form.top_exponent)
            return model
    else:
        # Integers have no floor, so large moves are centred on the groups that exist.
        excess = min(max(round(4 * np.log2(mean)), -_INTEGER_SCALE_BIAS), 2)
        model.scale = excess + _INTEGER_SCALE_BIAS
    if levelled and mean > 0:
        model.levels = _fit_levels(model, old, positions, moved, mean)
    return model if model.form or any(model.levels) else Model(Style.PLAIN, columns)


def _fit_levels(
    model: Model, old: Array, positions: Array, moved: Array, mean: float
) -> list[Levels | None]:
    # A word that rarely changes says little about its row, so it is weighted by that chance.
    if model.form:
        octaves = model.scale / 4 - np.arange(model.form.top_exponent + 1)
        chances = np.exp2(np.clip(octaves, -60, 0)).astype(np.float32)
        expected = chances.take(model.form.exponents(old).astype(np.int16))
    else:
        expected = np.full(old.size, min(mean, 1), np.float32)
    weighted = np.zeros(old.size, np.float32)
    with np.errstate(all="ignore"):
        weighted[positions] = moved / mean
        weighted *= expected
        shape = (-1, model.columns)
        dense = 2 * positions.size > old.size
        return scales.fit_levels(weighted.reshape(shape), expected.reshape(shape), dense)
