"""A block coded against its base: a model, the positions that changed, and how far each moved."""

from collections.abc import Iterator

import numpy as np

from edge_pulse.codec import bits
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.floats import FloatFormat
from edge_pulse.codec.integers import read_integers, write_integers
from edge_pulse.codec.model import FIRST_BUSY_GROUP, Style, fit_model, floors_of, read_model
from edge_pulse.codec.positions import read_positions, write_positions
from edge_pulse.codec.wire import Reader

_LEAST_RUN = 256  # a group with fewer changes shares the next group's statistics
_BATCH = 1 << 14  # changes handled at once, so that their temporaries stay in the cache
_WHOLE_BLOCK = -1  # labels the group that spans every position


def write_changes(
    old: Array, new: Array, changed: Array, columns: int, mantissa_bits: int
) -> bytes:
    """Code the words of `new`; `changed` is `old != new`."""
    positions = changed.nonzero()[0]
    model = fit_model(old, new, positions, columns, mantissa_bits)
    if model.style == Style.PLAIN:
        out = model.write() + write_positions([positions], [old.size])
        if positions.size:
            out += write_integers(bits.zigzag((new - old).take(positions)))
        return out

    groups, scale = model.groups(old)
    hits = {label: changed.take(members).nonzero()[0] for label, members in groups.items()}
    if model.form and model.style == Style.SPARSE:
        large = model.form.exponents(old.take(positions)) >= model.exponent_limit
        hits = {_WHOLE_BLOCK: positions[large], **hits}
    parts = [model.write(), write_positions(list(hits.values()), _sizes(model.style, groups, old))]
    positions = _gather(groups, hits)
    moves, fine_bits = np.empty(positions.size, old.dtype), []
    for span, batch in _batches(positions):
        before, after = old.take(batch), new.take(batch)
        if model.form:
            form = _without_idle_bits(model.form, model.idle_bits)
            floors = floors_of(scale, batch, form, old.dtype)
            words = after >> model.idle_bits
            before, after = form.ranks(before >> model.idle_bits, floors), form.ranks(words, floors)
            widths = form.fine_widths(after, floors)
            fine = widths.astype(np.bool_).nonzero()[0]
            fine_bits.append(bits.write_fields(words[fine], widths[fine].astype(np.uint64)))
        moves[span] = bits.zigzag(after - before)
    parts += [write_integers(moves[run]) for run in _runs(hits)]
    return b"".join(parts + fine_bits)


def read_changes(reader: Reader, block: Array, columns: int, mantissa_bits: int) -> None:
    """Turn the old words in `block` into the new ones."""
    model = read_model(reader, block, columns, mantissa_bits)
    if model.style == Style.PLAIN:
        (positions,) = read_positions(reader, [block.size])
        if positions.size:
            block[positions] += bits.unzigzag(read_integers(reader, positions.size, block.dtype))
        return

    groups, scale = model.groups(block)
    labels = [_WHOLE_BLOCK, *groups] if model.style == Style.SPARSE else list(groups)
    hits = dict(
        zip(labels, read_positions(reader, _sizes(model.style, groups, block)), strict=True)
    )
    positions = _gather(groups, hits)
    moves = np.empty(positions.size, block.dtype)
    for run in _runs(hits):
        moves[run] = read_integers(reader, run.stop - run.start, block.dtype)
    if not model.form:
        block[positions] += bits.unzigzag(moves)
        return
    form = _without_idle_bits(model.form, model.idle_bits)
    for span, batch in _batches(positions):
        floors = floors_of(scale, batch, form, block.dtype)
        ranks = form.ranks(block[batch] >> model.idle_bits, floors) + bits.unzigzag(moves[span])
        widths = form.fine_widths(ranks, floors)
        fine = widths.astype(np.bool_).nonzero()[0]
        fine_bits = np.zeros_like(ranks)
        fine_bits[fine] = bits.read_fields(reader, widths[fine].astype(np.uint64))
        block[batch] = form.words(ranks, floors, widths, fine_bits) << model.idle_bits


def _batches(positions: Array) -> Iterator[tuple[slice, Array]]:
    for start in range(0, positions.size, _BATCH):
        span = slice(start, start + _BATCH)
        yield span, positions[span]


def _sizes(style: Style, groups: dict[int, Array], block: Array) -> list[int]:
    sizes = [members.size for members in groups.values()]
    return [block.size, *sizes] if style == Style.SPARSE else sizes


def _gather(groups: dict[int, Array], hits: dict[int, Array]) -> Array:
    """Return the changed positions in the block, group by group."""
    return np.concatenate(
        [
            found if label == _WHOLE_BLOCK else groups[label].take(found)
            for label, found in hits.items()
        ]
    )


def _runs(hits: dict[int, Array]) -> Iterator[slice]:
    """Split the changes into runs that share statistics. Quiet groups all move by about 1."""
    start = end = 0
    for label, found in hits.items():
        if label >= FIRST_BUSY_GROUP and end - start >= _LEAST_RUN:
            yield slice(start, end)
            start = end
        end += found.size
    if end > start:
        yield slice(start, end)


def _without_idle_bits(form: FloatFormat, idle_bits: int) -> FloatFormat:
    return FloatFormat(form.mantissa_bits - idle_bits, form.sign_bit - idle_bits)
