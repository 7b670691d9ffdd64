"""One tensor as a run of blocks, each in the mode that takes the fewest bytes."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from edge_pulse.codec import grid, scan, zstd
from edge_pulse.codec.changes import read_changes, write_changes
from edge_pulse.codec.dtypes import BY_DTYPE, Array, words_of
from edge_pulse.codec.model import MOST_SPARSE_SHARE
from edge_pulse.codec.positions import counts_in
from edge_pulse.codec.wire import Reader, damaged, varint

BLOCK_WORDS = 1 << 19
_MOST_JOINED_BLOCKS = 4
_JOINING_SAMPLE_WORDS = 256
_SAMPLE_WORDS = 4096
_LEAST_PLANES_BYTES = 64
_LEAST_PLANES_WORDS = 160
_FEW_BYTES_WORDS = 16  # to beat a byte for this many words, planes need a few repeated values


class Mode(IntEnum):
    SAME_AS_BASE = 0  # these two stand for a whole tensor, the others for one block
    SAME_AS_EARLIER = 1
    UNCHANGED = 2
    RAW = 3
    PLANES = 4
    BYTES = 5
    CHANGES = 6
    GRID = 7
    JOINED = 8  # several blocks


Coded = tuple[Mode, bytes]


def write_blocks(old: Array | None, new: Array) -> Iterator[Coded]:
    words, base = words_of(new), _aligned_words(old, new)
    mantissa_bits = BY_DTYPE[new.dtype].mantissa_bits
    step, columns = _block_shape(new)
    for first in range(0, words.size, _MOST_JOINED_BLOCKS * step):
        starts = range(first, words.size, step)[:_MOST_JOINED_BLOCKS]
        if len(starts) > 1 and base is not None and mantissa_bits:
            span = slice(first, starts[-1] + step)
            pair = _native(base[span]), _native(words[span])
            if body := _write_joined(*pair, step, columns, mantissa_bits):
                yield Mode.JOINED, varint(len(starts)) + body
                continue
        for start in starts:
            after = _native(words[start : start + step])
            options: list[Coded] = []
            before = None if base is None else _native(base[start : start + step])
            changed = None if before is None else scan.changes(before, after)
            changed_count = after.size if changed is None else changed.positions.size
            if not changed_count:
                yield Mode.UNCHANGED, b""
                continue
            if old is not None and _is_byte_string(old) and _is_byte_string(new):
                options.append((Mode.BYTES, zstd.write_bytes(old, after, start, new.size)))
            if on_grid := grid.write_grid(before, after, columns, mantissa_bits):
                options.append((Mode.GRID, on_grid))
            # Other codings rarely match a mode that has reached two bits for each changed byte.
            enough_bytes = 8 + changed_count * after.itemsize // 4
            settled = any(len(body) <= enough_bytes for _, body in options)
            if before is not None and changed is not None and not settled:
                body = write_changes(before, changed, columns, mantissa_bits)
                options.append((Mode.CHANGES, body))
            yield _cheapest(options, after, mantissa_bits)


def _write_joined(
    old: Array, new: Array, block_words: int, columns: int, mantissa_bits: int
) -> bytes | None:
    """Code blocks as one if each changed sparsely, since a list's fixed cost then dominates."""
    sample = slice(None, None, old.size // _JOINING_SAMPLE_WORDS | 1)
    if np.count_nonzero(old[sample] != new[sample]) > 2 * MOST_SPARSE_SHARE * _JOINING_SAMPLE_WORDS:
        return None
    if _has_repeats(new) or grid.is_on_grid(new, mantissa_bits):
        return None
    most = int(MOST_SPARSE_SHARE * block_words)
    changed = scan.few_changes(old, new, _MOST_JOINED_BLOCKS * most)
    if not changed or max(counts_in(changed.positions, [block_words] * _MOST_JOINED_BLOCKS)) > most:
        return None
    return write_changes(old, changed, columns, mantissa_bits)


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
    if words.size <= _SAMPLE_WORDS or best_bytes >= words.nbytes:
        return True
    if best_bytes < words.size // _FEW_BYTES_WORDS and not _has_repeats(words):
        return False
    sample = words[:: words.size // _SAMPLE_WORDS | 1].copy()
    return (
        len(zstd.write_planes(sample, mantissa_bits)) / sample.size < 1.1 * best_bytes / words.size
    )


def _has_repeats(words: Array) -> bool:
    sample = words[:: words.size // 64 | 1].tolist()
    return 2 * len(set(sample)) < len(sample)


def read_blocks(reader: Reader, mode: int, old: Array | None, new: Array) -> None:
    """Fill `new`. The first block's mode has been read already."""
    words, base = words_of(new), _aligned_words(old, new)
    mantissa_bits = BY_DTYPE[new.dtype].mantissa_bits
    step, columns = _block_shape(new)
    span = slice(0, 0)
    while span.stop < words.size:
        if span.stop:
            mode = reader.byte()
        count = reader.varint(_MOST_JOINED_BLOCKS) if mode == Mode.JOINED else 1
        span = slice(span.stop, span.stop + count * step)
        if not count or span.stop - step >= words.size:
            raise damaged("joined blocks do not fit their tensor")
        block = _native(words[span])
        if mode == Mode.RAW:
            block[:] = np.frombuffer(reader.take(block.nbytes), block.dtype)
        elif mode == Mode.PLANES:
            zstd.read_planes(reader, block, mantissa_bits)
        elif mode == Mode.BYTES and old is not None and all(map(_is_byte_string, (old, new))):
            zstd.read_bytes(reader, old, block)
        elif mode == Mode.UNCHANGED and base is not None:
            block[:] = base[span]
        elif mode in (Mode.CHANGES, Mode.JOINED) and base is not None:
            block[:] = base[span]
            read_changes(reader, block, columns, mantissa_bits)
        elif mode == Mode.GRID and mantissa_bits in grid.MANTISSA_BITS:
            block[:] = 0 if base is None else base[span]
            grid.read_grid(reader, block, columns)
        else:
            raise damaged(f"mode {mode} does not fit its tensor")
        if not words.dtype.isnative:
            words[span] = block


def _block_shape(array: Array) -> tuple[int, int]:
    """Return the words in a full block and in a row. A block holds whole rows."""
    size = array.nbytes // BY_DTYPE[array.dtype].word.itemsize
    columns = size // array.shape[0] if size and array.ndim > 1 else 1
    if columns > BLOCK_WORDS:
        columns = 1
    return BLOCK_WORDS - BLOCK_WORDS % columns, columns


def _aligned_words(old: Array | None, new: Array) -> Array | None:
    """Return the old words if there is one for each new word."""
    if old is None or old.dtype != new.dtype or old.size != new.size:
        return None
    return words_of(old)


def _native(words: Array) -> Array:
    return words if words.dtype.isnative else words.astype(words.dtype.newbyteorder())


def _is_byte_string(array: Array) -> bool:
    return array.ndim == 1 and array.dtype == np.uint8
