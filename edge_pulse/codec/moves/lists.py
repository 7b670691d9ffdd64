"""A list of changes: where they are, their signs, and the sizes of those that are not 1."""

import numpy as np

from edge_pulse.codec import bits
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.moves.strings import BitReader, BitWriter
from edge_pulse.codec.moves.words import Form
from edge_pulse.codec.positions import complement, gap_bits
from edge_pulse.codec.wire import damaged


def write_list(writer: BitWriter, form: Form, old: Array, new: Array, is_listed: Array) -> None:
    positions = is_listed.nonzero()[0]
    before, after = (words[positions].astype(np.int64) >> form.idle for words in (old, new))
    moves = form.moves(before, after)
    _write_positions(writer, positions, old.size)
    writer.fields(moves < 0, 1)
    large = (abs(moves) > 1).nonzero()[0]
    _write_positions(writer, large, moves.size)
    if large.size:
        writer.run(abs(moves[large]) - 2)


def read_list(reader: BitReader, form: Form, words: Array) -> None:
    """Turn the old words into the new ones."""
    positions = _read_positions(reader, words.size)
    moves = np.ones(positions.size, np.int64)
    signs = 1 - 2 * reader.fields(moves)
    large = _read_positions(reader, moves.size)
    if large.size:
        moves[large] = reader.run(large.size, 2**32 - 1) + 2
    words[positions] += (signs * moves << form.idle).astype(words.dtype)


def _write_positions(writer: BitWriter, positions: Array, size: int) -> None:
    is_inverted = 2 * positions.size > size
    listed = complement(positions, 0, size) if is_inverted else positions
    writer.fields(is_inverted, 1)
    writer.numbers(listed.size, 1)
    writer.numbers(bits.gaps_between(listed), gap_bits(listed.size, size))


def _read_positions(reader: BitReader, size: int) -> Array:
    is_inverted, count = reader.field(1), reader.number(1, size // 2)
    listed: Array = (reader.numbers(count, gap_bits(count, size), size) + 1).cumsum() - 1
    if count and listed[-1] >= size:
        raise damaged("a position is outside its tensor")
    return complement(listed, 0, size) if is_inverted else listed
