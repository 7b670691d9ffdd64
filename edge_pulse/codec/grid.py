"""Floats that are whole multiples of one step, coded as moves along that grid.

Decoding divides, rounds, adds and multiplies once each in the tensor's own precision. IEEE 754
rounds all four exactly, so every processor gets the same bits.
"""

import numpy as np

from edge_pulse.codec import scan
from edge_pulse.codec.changes import read_changes, write_changes
from edge_pulse.codec.dtypes import Array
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
_LEAST_FRESH_WORDS = 160  # for fewer values, a second search costs more time than it saves bytes


def write_grid(old: Array | None, new: Array, columns: int, mantissa_bits: int) -> bytes | None:
    """Return the block's grid coding, or None if its values lie on no grid."""
    if mantissa_bits not in MANTISSA_BITS:
        return None
    with np.errstate(all="ignore"):
        step = _find_step(old, new)
        if step is None:
            return None
        old = np.zeros_like(new) if old is None else old
        indices = _indices(old, step)
        moves = (_indices(new, step) - indices).astype(np.int32)
    moved = (moves != 0).nonzero()[0]
    steps = moves.take(moved)
    stride = max(int(np.gcd.reduce(steps)), 1)
    strides, moves = (steps // stride).view(np.uint32), moves.view(np.uint32)
    from_zero = scan.Changes(moved, np.zeros_like(strides), strides)
    flags, body = 0, write_changes(np.zeros_like(moves), from_zero, columns, 0)
    if stride > 1:
        flags, body = _STRIDED, varint(stride) + body
    if step != _smallest_magnitude(old):
        flags, body = flags | _STEP_SENT, step.tobytes() + body
    reached = _moved(indices, moves, step).view(new.dtype)
    missed = scan.changes(reached, new)
    if missed.positions.size:
        flags, body = flags | _CORRECTED, body + write_changes(reached, missed, columns, 0)
    return bytes([flags]) + body


def is_on_grid(new: Array, mantissa_bits: int) -> bool:
    with np.errstate(all="ignore"):
        return mantissa_bits in MANTISSA_BITS and _find_step(None, new) is not None


def read_grid(reader: Reader, block: Array, columns: int) -> None:
    """Turn the old words in `block` into the new ones."""
    flags = reader.varint(_STEP_SENT | _CORRECTED | _STRIDED)
    if flags & _STEP_SENT:
        step = np.frombuffer(reader.take(block.itemsize), _reals(block).dtype)[0]
    else:
        step = _smallest_magnitude(block)
    stride = reader.varint(2 * _MOST_INDEX) if flags & _STRIDED else 1
    moves = np.zeros(block.size, np.uint32)
    read_changes(reader, moves, columns, 0)
    moves *= np.uint32(stride)
    with np.errstate(all="ignore"):
        if not _LEAST_STEP <= step <= _MOST_STEP:
            raise damaged("a grid step is out of range")
        _reals(block)[:] = _moved(_indices(block, step), moves, step)
    if flags & _CORRECTED:
        read_changes(reader, block, columns, 0)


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


def _find_step(old: Array | None, new: Array) -> np.floating | None:
    stride = new.size // _SAMPLE | 1
    step = None
    if old is not None and new.size <= _SAMPLE:
        # A value and its old self are often the only neighbours on a small tensor's grid.
        step = _common_step(_reals(np.concatenate([old, new])))
    if step is None and new.size >= _LEAST_FRESH_WORDS:
        step = _common_step(_reals(new[::stride]))
    if step is None or stride == 1:
        return step
    # A sample can miss the rare odd multiples, or the rare values, of a mostly zero tensor.
    values = _reals(new)
    missed = values[np.rint(values / step) * step != values]
    if missed.size:
        return _common_step(np.append(missed[:_SAMPLE], values[::stride])) or step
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
