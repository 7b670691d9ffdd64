"""Reads the MessagePack around the patches of a transfer or a stored release.

msgspec needs a whole message in memory, and these may be nearly as large as the model.
"""

from collections.abc import Sequence

from edge_pulse.codec.wire import Reader, Stretch
from edge_pulse.errors import MessageError
from edge_pulse.protocol.messages import MAX_MESSAGE_BYTES, MAX_PATCHES

Patches = Sequence[Stretch]

_FIXED_ARRAYS = range(0x90, 0xA0)
_ARRAYS, _BINS = {0xDC: 2, 0xDD: 4}, {0xC4: 1, 0xC5: 2, 0xC6: 4}  # code -> bytes of the length


def read_transfer(data: Stretch) -> Patches:
    """`[[patch, ...]]`"""
    return _read_patches(_fields(data, 1))


def read_release(data: Stretch) -> tuple[bytes, Patches]:
    """`[signed head, [patch, ...]]`"""
    reader = _fields(data, 2)
    return bytes(reader.take(_length(reader, _BINS, MAX_MESSAGE_BYTES))), _read_patches(reader)


def _fields(data: Stretch, count: int) -> Reader:
    reader = Reader(data)
    if _length(reader, _ARRAYS, len(data)) < count:  # a later version may add some
        raise _malformed()
    return reader


def _read_patches(reader: Reader) -> Patches:
    count = _length(reader, _ARRAYS, MAX_PATCHES)
    return [reader.skip(_length(reader, _BINS, reader.left_bytes)) for _ in range(count)]


def _length(reader: Reader, codes: dict[int, int], most: int) -> int:
    code = reader.byte()
    if codes is _ARRAYS and code in _FIXED_ARRAYS:
        return _FIXED_ARRAYS.index(code)
    if code not in codes or (length := int.from_bytes(reader.take(codes[code]), "big")) > most:
        raise _malformed()
    return length


def _malformed() -> MessageError:
    return MessageError("its list of patches is malformed")
