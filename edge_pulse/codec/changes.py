"""A block coded against its base: a model, the positions that changed, and how far each moved."""

from collections.abc import Iterator

import numpy as np

from edge_pulse.codec import bits
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.floats import FloatFormat
from edge_pulse.codec.integers import read_integers, write_integers
from edge_pulse.codec.model import (
    FIRST_BUSY_GROUP,
    Groups,
    Style,
    fit_model,
    floors_of,
    read_model,
)
from edge_pulse.codec.positions import counts_in, read_positions, write_positions
from edge_pulse.codec.scan import Changes
from edge_pulse.codec.wire import Reader

_LEAST_RUN = 256  # a group with fewer changes shares the next group's statistics
_BATCH = 1 << 14  # changes handled at once, so that their temporaries stay in the cache
_WHOLE_BLOCK = -1  # labels the group that spans every position


def write_changes(old: Array, changes: Changes, columns: int, mantissa_bits: int) -> bytes:
    positions, before, after = changes
    model = fit_model(old, changes, columns, mantissa_bits)
    if model.style == Style.PLAIN:
        out = model.write() + write_positions(positions, [positions.size], [old.size])
        if positions.size:
            out += write_integers(bits.zigzag(after - before))
        return out

    groups = model.groups(old)
    labels, sizes = _layout(groups, old)
    if model.form and groups.members is not None:
        is_small = model.form.exponents(before) < model.exponent_limit
        small, large = is_small.nonzero()[0], (~is_small).nonzero()[0]
        hits, order = _hits(groups, groups.members.searchsorted(positions.take(small)))
        hits = np.concatenate([positions.take(large), hits + old.size])
        order = np.concatenate([large, small.take(order)])
    else:
        hits, order = _hits(groups, positions)
    positions, before, after = positions.take(order), before.take(order), after.take(order)
    counts = counts_in(hits, sizes)
    parts = [model.write(), write_positions(hits, counts, sizes)]
    moves, fine_bits = np.empty(positions.size, old.dtype), []
    for span, batch in _batches(positions):
        start, end = before[span], after[span]
        if model.form:
            form = _without_idle_bits(model.form, model.idle_bits)
            floors = floors_of(groups.scale, batch, form, old.dtype)
            words = end >> model.idle_bits
            start, end = form.ranks(start >> model.idle_bits, floors), form.ranks(words, floors)
            fine, widths = form.fine_widths(end, floors)
            fine_bits.append(bits.write_fields(words.take(fine), widths.astype(np.uint64)))
        moves[span] = bits.zigzag(end - start)
    parts += [write_integers(moves[run]) for run in _runs(labels, counts)]
    return b"".join(parts + fine_bits)


def _hits(groups: Groups, changed_members: Array) -> tuple[Array, Array]:
    """Return the hits, and for each its index in `changed_members`."""
    if changed_members.size == groups.order.size:
        return changed_members, groups.order
    indices = np.full(groups.order.size, -1, np.int32)
    indices[changed_members] = np.arange(changed_members.size, dtype=np.int32)
    indices = indices.take(groups.order)
    hits = (indices >= 0).nonzero()[0]
    return hits, indices.take(hits).astype(np.intp)


def read_changes(reader: Reader, block: Array, columns: int, mantissa_bits: int) -> None:
    """Turn the old words in `block` into the new ones."""
    model = read_model(reader, block, columns, mantissa_bits)
    if model.style == Style.PLAIN:
        positions, _ = read_positions(reader, [block.size])
        if positions.size:
            block[positions] += bits.unzigzag(read_integers(reader, positions.size, block.dtype))
        return

    groups = model.groups(block)
    labels, sizes = _layout(groups, block)
    hits, counts = read_positions(reader, sizes)
    positions = _positions(groups, hits, counts[0], block)
    moves = np.empty(positions.size, block.dtype)
    for run in _runs(labels, counts):
        moves[run] = read_integers(reader, run.stop - run.start, block.dtype)
    if not model.form:
        block[positions] += bits.unzigzag(moves)
        return
    form = _without_idle_bits(model.form, model.idle_bits)
    for span, batch in _batches(positions):
        floors = floors_of(groups.scale, batch, form, block.dtype)
        ranks = form.ranks(block.take(batch) >> model.idle_bits, floors)
        ranks += bits.unzigzag(moves[span])
        fine, widths = form.fine_widths(ranks, floors)
        fine_bits = bits.read_fields(reader, widths.astype(np.uint64)).astype(block.dtype)
        block[batch] = form.words(ranks, floors, fine, widths, fine_bits) << model.idle_bits


def _batches(positions: Array) -> Iterator[tuple[slice, Array]]:
    for start in range(0, positions.size, _BATCH):
        span = slice(start, start + _BATCH)
        yield span, positions[span]


def _layout(groups: Groups, block: Array) -> tuple[list[int], list[int]]:
    """Return the label and the size of every group."""
    labels, sizes = list(groups.sizes), list(groups.sizes.values())
    if groups.members is None:
        return labels, sizes
    return [_WHOLE_BLOCK, *labels], [block.size, *sizes]


def _positions(groups: Groups, hits: Array, first_count: int, block: Array) -> Array:
    """Turn hits, which count through the groups laid end to end, into positions in the block."""
    if groups.members is None:
        return groups.order.take(hits)
    grouped = groups.members.take(groups.order.take(hits[first_count:] - block.size))
    return np.concatenate([hits[:first_count], grouped])


def _runs(labels: list[int], counts: list[int]) -> Iterator[slice]:
    """Split the changes into runs that share statistics. Quiet groups all move by about 1."""
    start = end = 0
    for label, count in zip(labels, counts, strict=True):
        if label >= FIRST_BUSY_GROUP and end - start >= _LEAST_RUN:
            yield slice(start, end)
            start = end
        end += count
    if end > start:
        yield slice(start, end)


def _without_idle_bits(form: FloatFormat, idle_bits: int) -> FloatFormat:
    return FloatFormat(form.mantissa_bits - idle_bits, form.sign_bit - idle_bits)
