"""One tensor as a run of blocks, each in the mode that takes the fewest bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import numpy as np

from edge_pulse.codec import grid, moves, scan, zstd
from edge_pulse.codec.changes import read_changes, write_changes
from edge_pulse.codec.dtypes import BLOCK_WORDS, BY_DTYPE, Array, words_of
from edge_pulse.codec.threads import Background
from edge_pulse.codec.wire import Reader, damaged, varint

_MOST_JOINED_BLOCKS = 4
_LEAST_FRAMED_WORDS = 1 << 17  # from here moves state their length, so that threads can share them
_SAMPLE_WORDS = 4096
_LEAST_PLANES_BYTES = 64
_LEAST_PLANES_WORDS = 160


class Mode(IntEnum):
    SAME_AS_BASE = 0  # these two stand for a whole tensor, the others for one block
    SAME_AS_EARLIER = 1
    UNCHANGED = 2
    RAW = 3
    PLANES = 4
    BYTES = 5
    CHANGES = 6
    GRID = 7
    JOINED = 8  # several blocks; only edge-pulse 0.1.0 writes it
    MOVES = 9  # format 3 adds these two
    GRID_MOVES = 10


Coded = tuple[Mode, bytes]


@dataclass
class Tensor:
    """A tensor and its namesake in the base, as words."""

    words: Array
    base: Array | None  # if there is an old word for each new one
    old_bytes: Array | None  # if both are strings of bytes, of any lengths
    mantissa_bits: int
    columns: int

    @classmethod
    def of(cls, old: Array | None, new: Array) -> "Tensor":
        words = words_of(new)
        columns = words.size // new.shape[0] if new.ndim > 1 else 1
        is_aligned = old is not None and old.dtype == new.dtype and old.size == new.size
        return cls(
            words,
            words_of(old) if old is not None and is_aligned else None,
            old if old is not None and _is_byte_string(old) and _is_byte_string(new) else None,
            BY_DTYPE[new.dtype].mantissa_bits,
            columns if columns <= BLOCK_WORDS else 1,
        )

    @property
    def block_words(self) -> int:
        """A block holds whole rows."""
        return BLOCK_WORDS - BLOCK_WORDS % self.columns


def block_writers(tensor: Tensor, has_moves: bool) -> Iterator[tuple[Callable[[], Coded], int]]:
    """Yield a task that codes each block, and the block's bytes."""
    for start in range(0, tensor.words.size, tensor.block_words):
        span = slice(start, start + tensor.block_words)
        yield partial(_write_block, tensor, span, has_moves), tensor.words[span].nbytes


def _write_block(tensor: Tensor, span: slice, has_moves: bool) -> Coded:
    after = _native(tensor.words[span])
    before = None if tensor.base is None else _native(tensor.base[span])
    if before is not None and _are_same(before, after):
        return Mode.UNCHANGED, b""
    options: list[Coded] = []
    if tensor.old_bytes is not None:
        body = zstd.write_bytes(tensor.old_bytes, after, span.start, tensor.words.size)
        options.append((Mode.BYTES, body))
    shape = tensor.columns, tensor.mantissa_bits
    if on_grid := grid.write_grid(before, after, *shape, has_moves):
        options.append((Mode.GRID_MOVES if on_grid.has_moves else Mode.GRID, on_grid.body))
    if before is not None and not _is_settled(options, before, after):
        if not has_moves or after.itemsize > moves.MOST_WORD_BYTES:
            body = write_changes(before, scan.changes(before, after), *shape)
            options.append((Mode.CHANGES, body))
        elif moved := moves.coder().write_moves(before, after, *shape):
            length = varint(len(moved)) if after.size >= _LEAST_FRAMED_WORDS else b""
            options.append((Mode.MOVES, length + moved))
    return _cheapest(options, after, tensor.mantissa_bits)


def _are_same(before: Array, after: Array) -> bool:
    # The first words spare most changed blocks a pass.
    start = slice(_SAMPLE_WORDS // 2)
    return before[start].tobytes() == after[start].tobytes() and bool((before == after).all())


def _is_settled(options: list[Coded], before: Array, after: Array) -> bool:
    """Other codings rarely match a mode that has reached two bits for each changed byte."""
    if not options:
        return False
    enough_bytes = 8 + np.count_nonzero(before != after) * after.itemsize // 4
    return any(len(body) <= enough_bytes for _, body in options)


def _cheapest(options: list[Coded], words: Array, mantissa_bits: int) -> Coded:
    """Return the smallest of the options and of the two modes that need no base."""
    best_bytes = min((len(body) for _, body in options), default=words.nbytes)
    if _planes_may_beat(best_bytes, words, mantissa_bits):
        options.append((Mode.PLANES, zstd.write_planes(words, mantissa_bits)))
    if best_bytes >= words.nbytes:
        options.insert(0, (Mode.RAW, words.tobytes()))
    return min(options, key=lambda option: len(option[1]))


def _planes_may_beat(best_bytes: int, words: Array, mantissa_bits: int) -> bool:
    if best_bytes < _LEAST_PLANES_BYTES:
        return False
    if words.size < _LEAST_PLANES_WORDS:
        # Only repeated values outweigh the frames' headers.
        return words.size > 1 and bool(words[0] == words[-1] or words[0] == words[1])
    # Unless values repeat, planes spend a bit on each of the sign and the mantissa's used bits.
    spread = words[:: words.size // 64 | 1]
    used_bits = int(np.bitwise_or.reduce(spread)) & ((1 << mantissa_bits) - 1)
    if 8 * best_bytes < words.size * (used_bits.bit_count() + 1) and not _has_repeats(spread):
        return False
    if words.size <= _SAMPLE_WORDS or best_bytes >= words.nbytes:
        return True
    sample = words[:: words.size // _SAMPLE_WORDS | 1].copy()
    return (
        len(zstd.write_planes(sample, mantissa_bits)) / sample.size < 1.1 * best_bytes / words.size
    )


def _has_repeats(words: Array) -> bool:
    return 2 * len(set(words.tolist())) < words.size


def read_blocks(reader: Reader, mode: int, tensor: Tensor, background: Background) -> None:
    """Fill the tensor, by when `background` finishes. The first block's mode has been read."""
    span = slice(0, 0)
    while span.stop < tensor.words.size:
        if span.stop:
            mode = reader.byte()
        count = reader.varint(_MOST_JOINED_BLOCKS) if mode == Mode.JOINED else 1
        span = slice(span.stop, span.stop + count * tensor.block_words)
        if not count or span.stop - tensor.block_words >= tensor.words.size:
            raise damaged("joined blocks do not fit their tensor")
        words = tensor.words[span]
        if mode == Mode.MOVES and words.size >= _LEAST_FRAMED_WORDS:
            frame = reader.take(reader.varint(words.nbytes))
            background.start(partial(_read_frame, frame, tensor, span), words.nbytes)
        else:
            _read_block(reader, mode, tensor, span)


def _read_frame(frame: memoryview, tensor: Tensor, span: slice) -> None:
    _read_block(reader := Reader(frame), Mode.MOVES, tensor, span)
    if not reader.at_end:
        raise damaged("a block is longer than its moves")


def _read_block(reader: Reader, mode: int, tensor: Tensor, span: slice) -> None:
    block, mantissa_bits = _native(tensor.words[span]), tensor.mantissa_bits
    before = None if tensor.base is None else tensor.base[span]
    if mode == Mode.RAW:
        block[:] = np.frombuffer(reader.take(block.nbytes), block.dtype)
    elif mode == Mode.PLANES:
        zstd.read_planes(reader, block, mantissa_bits)
    elif mode == Mode.BYTES and tensor.old_bytes is not None:
        zstd.read_bytes(reader, tensor.old_bytes, block)
    elif mode == Mode.UNCHANGED and before is not None:
        block[:] = before
    elif mode in (Mode.CHANGES, Mode.JOINED) and before is not None:
        block[:] = before
        read_changes(reader, block, tensor.columns, mantissa_bits)
    elif mode == Mode.MOVES and before is not None and block.itemsize <= moves.MOST_WORD_BYTES:
        moves.coder().read_moves(reader, _native(before), block, tensor.columns, mantissa_bits)
    elif mode in (Mode.GRID, Mode.GRID_MOVES) and mantissa_bits in grid.MANTISSA_BITS:
        block[:] = 0 if before is None else before
        grid.read_grid(reader, block, tensor.columns, mode == Mode.GRID_MOVES)
    else:
        raise damaged(f"mode {mode} does not fit its tensor")
    if not tensor.words.dtype.isnative:
        tensor.words[span] = block


def _native(words: Array) -> Array:
    return words if words.dtype.isnative else words.astype(words.dtype.newbyteorder())


def _is_byte_string(array: Array) -> bool:
    return array.ndim == 1 and array.dtype == np.uint8
