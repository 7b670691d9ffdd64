"""Which members of each group changed, as Rice-coded gaps.

A group's size and its count of changes fix its Rice parameter, so there is no table to send.
Where most members changed, the gaps lead to those that did not.
A *hit* is a changed member's index in all the groups laid end to end.
"""

from itertools import accumulate, pairwise

import numpy as np

from edge_pulse.codec import bits
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.wire import Reader, damaged, varint


def counts_in(hits: Array, sizes: list[int]) -> list[int]:
    """Return how many of the rising hits lie in each group."""
    edges = hits.searchsorted(list(accumulate(sizes, initial=0))).tolist()
    return [end - start for start, end in pairwise(edges)]


def write_positions(hits: Array, counts: list[int], sizes: list[int]) -> bytes:
    head, lists, listed_counts, firsts, first_gaps = [], [], [], [], []
    hit = member = total = 0
    for count, size in zip(counts, sizes, strict=True):
        listed = hits[hit : hit + count]
        inverted = 2 * count > size
        if inverted:
            listed = complement(listed, member, size)
        head.append(varint(2 * listed.size + inverted))
        listed_counts.append(listed.size)
        if listed.size:
            lists.append(listed)
            firsts.append(total)
            first_gaps.append(listed.item(0) - member)
        hit, member, total = hit + count, member + size, total + listed.size
    if lists:
        gaps = bits.gaps_between(np.concatenate(lists))
        gaps[firsts] = first_gaps
        head.append(bits.write_rice(gaps.view(np.uint64), _widths(listed_counts, sizes)))
    return b"".join(head)


def read_positions(reader: Reader, sizes: list[int]) -> tuple[Array, list[int]]:
    """Return the hits, and how many lie in each group."""
    heads = [divmod(reader.varint(size + 1), 2) for size in sizes]
    counts = [count for count, _ in heads]
    walked = np.empty(0, np.int64)
    if any(counts):
        gaps = bits.read_rice(reader, sum(counts), _widths(counts, sizes))
        walked = (np.minimum(gaps, max(sizes)).view(np.int64) + 1).cumsum()
    groups = []
    start = member = origin = 0
    for (count, inverted), size in zip(heads, sizes, strict=True):
        listed = walked[start : start + count]
        if count:
            end = listed.item(-1)
            if end - origin > size:
                raise damaged("a position is outside its tensor")
            listed += member - origin - 1
            origin = end
        groups.append(complement(listed, member, size) if inverted else listed)
        start, member = start + count, member + size
    return np.concatenate(groups), [group.size for group in groups]


def complement(listed: Array, first: int, size: int) -> Array:
    """Return the other numbers among the `size` that start at `first`."""
    if listed.size in (0, size):
        return np.arange(first, first + size - listed.size)
    present = np.zeros(size, np.bool_)
    present[listed - first] = True
    return (~present).nonzero()[0] + first


def gap_bits(count: int, size: int) -> int:
    """The best Rice divisor for geometric gaps is the power of two just above half their mean."""
    return max(((size - count // 2) * 25 // (26 * count)).bit_length() - 1, 0) if count else 0


def _widths(counts: list[int], sizes: list[int]) -> Array:
    return np.array(list(map(gap_bits, counts, sizes)), np.uint64).repeat(counts)
