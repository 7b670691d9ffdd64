"""Passes over a whole block that find a few words in it. They dominate a sparse patch's time.

Each works a piece at a time, and picks its words out while the piece is still in the cache. Each
first finds the 8-byte *lanes* that hold a match, then the matches within those lanes alone.
"""

from typing import NamedTuple

import numpy as np

from edge_pulse.codec.dtypes import Array

_PIECE_BYTES = 1 << 19
# NumPy searches a mask several times faster if over a tenth of it is set, so masks are padded.
_PADDING_SHARE = 16


class Changes(NamedTuple):
    positions: Array  # rising
    before: Array
    after: Array


def changes(old: Array, new: Array) -> Changes:
    positions = (old != new).nonzero()[0]
    if positions.size == old.size:
        return Changes(positions, old, new)
    return Changes(positions, old.take(positions), new.take(positions))


def small_floats(words: Array, least_large: int) -> tuple[Array, Array]:
    """Return the positions and the words of the floats with a magnitude below `least_large`."""
    step = _PIECE_BYTES // words.itemsize
    unsigned, limit = np.array([(1 << 8 * words.itemsize - 1) - 1, least_large], words.dtype)
    magnitudes, is_small = np.empty(step, words.dtype), np.empty(step, np.bool_)
    mask_lanes = is_small.view(np.uint64)
    occupied = np.ones(mask_lanes.size + mask_lanes.size // _PADDING_SHARE, np.bool_)
    positions, small = [], []
    for start in range(0, words.size, step):
        piece = words[start : start + step]
        np.bitwise_and(piece, unsigned, magnitudes[: piece.size])
        np.less(magnitudes[: piece.size], limit, is_small[: piece.size])
        is_small[piece.size :] = False
        count = np.count_nonzero(np.not_equal(mask_lanes, 0, occupied[: mask_lanes.size]))
        lanes = occupied.nonzero()[0][:count]
        found = _unfolded(lanes, mask_lanes.take(lanes).view(np.bool_).nonzero()[0], 8)
        small.append(piece.take(found))
        positions.append(found + start)
    return np.concatenate(positions), np.concatenate(small)


def _unfolded(lanes: Array, indices: Array, lane_size: int) -> Array:
    """Turn indices into the chosen lanes, laid end to end, into indices into all the lanes."""
    shift = lane_size.bit_length() - 1
    positions: Array = lanes.take(indices >> shift)
    positions <<= shift
    positions |= indices & (lane_size - 1)
    return positions
