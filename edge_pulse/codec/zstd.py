"""Blocks that zstd codes: byte planes of new values, and bytes against the old bytes."""

import numpy as np
import zstandard

from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.wire import Reader, damaged, varint

_WINDOW_LOG = 22
_DICTIONARY_BYTES = 2 << 20


def write_planes(words: Array, mantissa_bits: int) -> bytes:
    if mantissa_bits:
        # With the sign moved to the bottom, the exponent starts the top byte.
        words = words << 1 | words >> (8 * words.itemsize - 1)
    planes = words.view(np.uint8).reshape(-1, words.itemsize).T
    return b"".join(_write_frame(np.ascontiguousarray(plane), level=1) for plane in planes)


def read_planes(reader: Reader, words: Array, mantissa_bits: int) -> None:
    plane = np.empty(words.size, np.uint8)
    for column in words.view(np.uint8).reshape(-1, words.itemsize).T:
        _read_frame(reader, plane)
        column[:] = plane
    if mantissa_bits:
        words[:] = words >> 1 | words << (8 * words.itemsize - 1)


def write_bytes(old: Array, block: Array, start: int, new_size: int) -> bytes:
    """Code the block at `start` of a byte string, with a stretch of all of `old` as dictionary."""
    centred = start - (_DICTIONARY_BYTES - block.size) // 2
    last = max(old.size - _DICTIONARY_BYTES, 0)
    # Bytes before an insertion line up with the old start, and bytes after it with the old end.
    growth = new_size - old.size
    shifts = (0, growth) if abs(growth) > _DICTIONARY_BYTES // 4 else (0,)
    offsets = sorted({min(max(centred - shift, 0), last) for shift in shifts})
    return min(
        (varint(at) + _write_frame(block, 3, old[at : at + _DICTIONARY_BYTES]) for at in offsets),
        key=len,
    )


def read_bytes(reader: Reader, old: Array, block: Array) -> None:
    offset = reader.varint(old.size)
    _read_frame(reader, block, old[offset : offset + _DICTIONARY_BYTES])


def _dictionary(content: Array | None) -> zstandard.ZstdCompressionDict | None:
    if content is None or not content.size:
        return None
    return zstandard.ZstdCompressionDict(content.tobytes(), zstandard.DICT_TYPE_RAWCONTENT)


def _write_frame(data: Array, level: int, history: Array | None = None) -> bytes:
    reach = {}
    if history is not None:
        # The level's own tables would forget most of a large dictionary.
        size_log = max((history.size + data.size).bit_length(), 10)
        reach = {"window_log": size_log, "hash_log": max(size_log - 2, 10)}
    parameters = zstandard.ZstdCompressionParameters.from_level(
        level,
        source_size=data.size,
        format=zstandard.FORMAT_ZSTD1_MAGICLESS,
        write_content_size=False,
        **reach,
    )
    compressor = zstandard.ZstdCompressor(
        dict_data=_dictionary(history), compression_params=parameters
    )
    frame = compressor.compress(data.data)
    if len(frame) >= data.size:
        return varint(0) + data.tobytes()
    return varint(len(frame)) + frame


def _read_frame(reader: Reader, out: Array, history: Array | None = None) -> None:
    frame_bytes = reader.varint(out.size)
    if not frame_bytes:
        out[:] = np.frombuffer(reader.take(out.size), np.uint8)
        return
    try:
        decompressor = zstandard.ZstdDecompressor(
            dict_data=_dictionary(history),
            max_window_size=1 << _WINDOW_LOG,
            format=zstandard.FORMAT_ZSTD1_MAGICLESS,
        )
        # Streaming into our own buffer means that no size in the frame is ever trusted.
        stream = decompressor.stream_reader(reader.take(frame_bytes))
        fits = stream.readinto(out.data) == out.size and not stream.read(1)
    except zstandard.ZstdError as error:
        raise damaged(str(error)) from None
    if not fits:
        raise damaged("a zstd frame has the wrong length")
