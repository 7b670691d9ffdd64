"""Every word as a symbol in a context, and fine bits."""

import numpy as np

from edge_pulse.codec import bits
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.moves import ans
from edge_pulse.codec.moves.strings import BitReader, BitWriter, unzigzag, zigzag
from edge_pulse.codec.moves.words import Form, signed

_SAME, _ESCAPE, _FIRST_MOVE = range(3)  # symbols; an escape's fine bits are the whole word
_ZERO_CONTEXT = 19  # old zeros and subnormals, which often stay put


def write_words(writer: BitWriter, form: Form, old: Array, new: Array, scales: Array) -> bytes:
    """Write the tables, and return the bytes that follow the writer's padding."""
    before, after = (words.astype(np.int64) >> form.idle for words in (old, new))
    contexts, floors = _contexts_and_floors(form, before, scales)
    if form.is_float:
        ranks = form.ranks(after, floors)
        moves, fines = signed(ranks - form.ranks(before, floors)), after
        widths = form.fine_widths(ranks, floors)
    else:
        fines = signed(form.moves(before, after) + (1 << floors >> 1))
        moves, widths = fines >> floors, floors
    symbols = _FIRST_MOVE + zigzag(moves)
    is_far, is_same = symbols >= ans.SYMBOLS, old == new
    symbols[is_far], fines[is_far], widths[is_far] = _ESCAPE, after[is_far], form.bits
    symbols[is_same], widths[is_same] = _SAME, 0
    fine_bits = bits.write_fields(fines.view(np.uint64), widths.view(np.uint64))
    # A lane costs three bytes, so there is one for about 2 KiB of output.
    changed = old.size - int(np.count_nonzero(is_same))
    wanted = max((len(fine_bits) + changed // 2) // 2048, old.size // 32768, 1)
    lane_bits = min(wanted.bit_length() - 1, ans.MOST_LANE_BITS)
    return ans.write_symbols(writer, contexts, symbols, lane_bits) + fine_bits


def read_words(reader: BitReader, form: Form, old: Array, scales: Array) -> Array:
    before = old.astype(np.int64) >> form.idle
    contexts, floors = _contexts_and_floors(form, before, scales)
    symbols = ans.read_symbols(reader, contexts)
    moves = unzigzag(symbols - _FIRST_MOVE)
    ranks = signed(form.ranks(before, floors) + moves) if form.is_float else moves
    widths = form.fine_widths(ranks, floors) if form.is_float else floors.copy()
    widths[symbols == _ESCAPE], widths[symbols == _SAME] = form.bits, 0
    fines = reader.fields(widths)
    if form.is_float:
        after = form.floats(ranks, floors, widths, fines)
    else:
        after = before + (moves << floors) + fines - (1 << floors >> 1)
    after = np.where(symbols == _ESCAPE, fines, after) << form.idle
    return np.where(symbols == _SAME, old, after.astype(old.dtype))


def _contexts_and_floors(form: Form, old: Array, scales: Array) -> tuple[Array, Array]:
    # Below its floor a word counts in steps of a quarter to an eighth of the expected move.
    highest = form.top_exponent if form.is_float else form.bits - 1
    floors = ((scales >> 2) - 2).clip(int(form.is_float), highest)
    exponents = form.exponents(old) if form.is_float else 0
    excess = (scales - 4 * np.maximum(exponents, floors)).clip(-48, 11)
    # Quiet contexts span an octave of the expected move, and busy ones half of one.
    contexts = np.maximum(excess + 48 >> 2, excess + 26 >> 1)
    if form.is_float:
        contexts[exponents == 0] = _ZERO_CONTEXT
    return contexts, floors
