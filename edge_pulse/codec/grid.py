"""Floats that are whole multiples of one step, coded as moves along that grid.

Decoding divides, rounds, adds and multiplies once each in the tensor's own precision. IEEE 754
rounds all four exactly, so every processor gets the same bits.
"""

from typing import NamedTuple

import numpy as np

from edge_pulse.codec import scan
from edge_pulse.codec.changes import read_changes, write_changes
from edge_pulse.codec.dtypes import BLOCK_WORDS, Array
from edge_pulse.codec.moves import coder
from edge_pulse.codec.wire import Reader, damaged, varint

MANTISSA_BITS = (23, 52)

_STEP_SENT = 1  # otherwise the step is the smallest old magnitude above zero
_CORRECTED = 2  # a second list of changes follows, for values such as -0
_STRIDED = 4  # every move is a multiple of a stride, which is sent once
_MOST_INDEX = 1 << 22
_MOST_FOUND_INDEX = 1 << 16
# No subnormal or infinity can arise, so a flush-to-zero setting changes nothing.
_LEAST_STEP, _MOST_STEP = 2.0**-100, 2.0**100
_SAMPLE = 1024
_MOST_SEARCHED_WORDS = 1 << 17  # beyond this, the step is sent rather than found
_ZEROS = np.zeros(BLOCK_WORDS, np.uint32)  # never written, so it takes no memory
_LEAST_FRESH_WORDS = 160  # for fewer values, a second search costs more time than it saves bytes


class OnGrid(NamedTuple):
    body: bytes
    has_moves: bool  # in format 3's coding, and not as a change list


def write_grid(
    old: Array | None, new: Array, columns: int, mantissa_bits: int, has_moves: bool
) -> OnGrid | None:
    """Return the block's grid coding, or None if its values lie on no grid."""
    if mantissa_bits not in MANTISSA_BITS:
        return None
    with np.errstate(all="ignore"):
        step = _sampled_step(old, new)
        if step is None:
            return None
        old = np.zeros_like(new) if old is None else old
        on_grid = _write(old, new, step, columns, has_moves=True) if has_moves else None
        return on_grid or _write(old, new, step, columns, has_moves=False)


def _write(
    old: Array, new: Array, step: np.floating, columns: int, has_moves: bool
) -> OnGrid | None:
    positions = _touched(old != new, has_moves)
    before, after = old[positions], new[positions]
    step = _refined_step(step, after, new)
    indices = _indices(before, step)
    moves = (_indices(after, step) - indices).astype(np.int32)
    stride = max(int(np.gcd.reduce(moves[moves != 0])), 1)
    zeros, strides = _ZEROS[: new.size], np.zeros(new.size, np.uint32)
    strides[positions] = moves // stride
    reached = _moved(indices, moves, step).view(new.dtype)
    if has_moves:
        body = coder().write_moves(zeros, strides, columns, 0)
        reached = np.where(moves != 0, reached, before)
    else:
        body = write_changes(zeros, scan.changes(zeros, strides), columns, 0)
    if not body:
        return None
    flags = 0
    if stride > 1:
        flags, body = _STRIDED, varint(stride) + body
    if new.size > _MOST_SEARCHED_WORDS or step != _smallest_magnitude(old):
        flags, body = flags | _STEP_SENT, step.tobytes() + body
    if (reached != after).any():
        block = old.copy()
        block[positions] = reached
        flags |= _CORRECTED
        body += write_changes(block, scan.changes(block, new), columns, 0)
    return OnGrid(bytes([flags]) + body, has_moves)


def read_grid(reader: Reader, block: Array, columns: int, has_moves: bool) -> None:
    """Turn the old words in `block` into the new ones."""
    flags = reader.varint(_STEP_SENT | _CORRECTED | _STRIDED)
    if flags & _STEP_SENT:
        step = np.frombuffer(reader.take(block.itemsize), _reals(block).dtype)[0]
    else:
        step = _smallest_magnitude(block)
    stride = reader.varint(2 * _MOST_INDEX) if flags & _STRIDED else 1
    if has_moves:
        strides = np.empty(block.size, np.uint32)
        coder().read_moves(reader, _ZEROS[: block.size], strides, columns, 0)
    else:
        strides = np.zeros(block.size, np.uint32)
        read_changes(reader, strides, columns, 0)
    positions = _touched(strides != 0, has_moves)
    moves = strides[positions] * np.uint32(stride)
    with np.errstate(all="ignore"):
        if not _LEAST_STEP <= step <= _MOST_STEP:
            raise damaged("a grid step is out of range")
        _reals(block)[positions] = _moved(_indices(block[positions], step), moves, step)
    if flags & _CORRECTED:
        read_changes(reader, block, columns, 0)


def _touched(is_moved: Array, has_moves: bool) -> Array | slice:
    """Format 3 touches only the words that move. Older ones put every word on the grid."""
    return is_moved.nonzero()[0] if has_moves else slice(None)


def _reals(words: Array) -> Array:
    return words.view(f"f{words.itemsize}")


def _indices(words: Array, step: np.floating) -> Array:
    indices: Array = np.rint(_reals(words) / step)
    indices[~(np.abs(indices) <= _MOST_INDEX)] = 0
    return indices


def _moved(indices: Array, moves: Array, step: np.floating) -> Array:
    """Turn `indices`, in place, into the values that the moves lead to."""
    # Adding a zero move would turn -0 into +0.
    positions = (moves != 0).nonzero()[0]
    indices[positions] += moves.view(np.int32).take(positions).astype(indices.dtype)
    indices *= step
    return indices


def _smallest_magnitude(words: Array) -> np.floating:
    # The shift drops the sign, and the subtraction wraps zeros round to the top.
    doubled = ((words << 1) - 1).min(keepdims=True) + 1
    smallest: np.floating = _reals(doubled >> 1)[0]
    return smallest


def _sampled_step(old: Array | None, new: Array) -> np.floating | None:
    step = None
    if old is not None and new.size <= _SAMPLE:
        # A value and its old self are often the only neighbours on a small tensor's grid.
        step = _common_step(_reals(np.concatenate([old, new])))
    if step is None and new.size >= _LEAST_FRESH_WORDS:
        step = _common_step(_sample_of(new))
    return step


def _sample_of(words: Array) -> Array:
    return _reals(words[:: words.size // _SAMPLE | 1])


def _refined_step(step: np.floating, touched: Array, new: Array) -> np.floating:
    """A sample can miss the rare odd multiples, or the rare values, of a mostly zero tensor."""
    if new.size <= _SAMPLE:
        return step
    values = _reals(touched)
    missed = values[np.rint(values / step) * step != values]
    if missed.size:
        return _common_step(np.append(missed[:_SAMPLE], _sample_of(new))) or step
    return step


def _common_step(values: Array) -> np.floating | None:
    """Return a step of which every value is a rounded multiple, if their gaps reveal one."""
    ladder = np.zeros(values.size + 1, values.dtype)
    np.abs(values, out=ladder[1:])
    ladder.sort()
    gaps = ladder[1:] - ladder[:-1]
    gaps = gaps[gaps > 0]
    if not gaps.size:
        return None
    least = gaps.min()
    if not (_LEAST_STEP * 2 <= least <= _MOST_STEP / 2 and ladder[-1] <= least * _MOST_FOUND_INDEX):
        return None
    # The gap nearest zero has the least rounding error.
    ratios = ladder / gaps[(gaps < 1.5 * least).argmax()]
    indices = np.rint(ratios)
    if not np.abs(ratios - indices).max() < 0.25:
        return None
    first = indices.searchsorted(1)
    guess = (ladder[first : first + 1] / indices[first]).view(f"i{values.itemsize}")
    candidates = (guess + np.array([0, -1, 1, -2, 2], guess.dtype)).view(values.dtype)
    exact = (candidates[:, None] * indices == ladder).all(axis=1)
    return candidates[exact.argmax()] if exact.any() else None
