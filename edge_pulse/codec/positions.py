"""Which members of each group changed, as Rice-coded gaps.

A group's size and its count of changes fix its Rice parameter, so there is no table to send.
Where most members changed, the gaps lead to those that did not.
"""

import numpy as np

from edge_pulse.codec import bits
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.wire import Reader, damaged, varint


def write_positions(groups: list[Array], sizes: list[int]) -> bytes:
    """`groups` holds the rising positions of the changes within each group."""
    head, gaps = [], []
    for positions, size in zip(groups, sizes, strict=True):
        inverted = 2 * positions.size > size
        listed = _complement(positions, size) if inverted else positions
        head.append(varint(2 * listed.size + inverted))
        gaps.append(bits.gaps_between(listed) if listed.size else listed)
    counts = [group.size for group in gaps]
    if any(counts):
        head.append(bits.write_rice(np.concatenate(gaps).view(np.uint64), _widths(counts, sizes)))
    return b"".join(head)


def read_positions(reader: Reader, sizes: list[int]) -> list[Array]:
    heads = [divmod(reader.varint(size + 1), 2) for size in sizes]
    counts = [count for count, _ in heads]
    steps = np.empty(0, np.int64)
    if any(counts):
        gaps = bits.read_rice(reader, sum(counts), _widths(counts, sizes))
        steps = np.minimum(gaps, max(sizes)).view(np.int64) + 1
    groups, start = [], 0
    for (count, inverted), size in zip(heads, sizes, strict=True):
        listed = steps[start : start + count]
        start += count
        if count:
            listed = listed.cumsum() - 1
            if listed[-1] >= size:
                raise damaged("a position is outside its tensor")
        groups.append(_complement(listed, size) if inverted else listed)
    return groups


def _complement(positions: Array, size: int) -> Array:
    if positions.size in (0, size):
        return np.arange(size - positions.size)
    absent = np.ones(size, np.bool_)
    absent[positions] = False
    return absent.nonzero()[0]


def _widths(counts: list[int], sizes: list[int]) -> Array:
    # The best Rice divisor for geometric gaps is the power of two just above half their mean.
    widths = [
        max(((size - count // 2) * 25 // (26 * count)).bit_length() - 1, 0) if count else 0
        for count, size in zip(counts, sizes, strict=True)
    ]
    return np.array(widths, np.uint64).repeat(counts)
