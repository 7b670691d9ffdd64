"""The MessagePack around the patches of a transfer or a stored release.

msgspec needs a whole message in memory, and these may be nearly as large as the model.
"""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from edge_pulse.codec.wire import Buffer, Reader, Stretch
from edge_pulse.disk import Disk
from edge_pulse.errors import MessageError
from edge_pulse.protocol.messages import MAX_MESSAGE_BYTES, MAX_PATCHES, transfer_frames
from edge_pulse.subscribing.records import HEADER_BYTES, file_of, header_for

Patches = Sequence[Stretch]

_GATHERED_BYTES = 2**18
_FIXED_ARRAYS = range(0x90, 0xA0)
_ARRAYS, _BINS = {0xDC: 2, 0xDD: 4}, {0xC4: 1, 0xC5: 2, 0xC6: 4}  # code -> bytes of the length


def read_transfer(data: Stretch) -> Patches:
    """`[[patch, ...]]`"""
    return _read_patches(_fields(data, 1))


def read_release(data: Stretch) -> tuple[bytes, Patches]:
    """`[signed head, [patch, ...]]`"""
    reader = _fields(data, 2)
    return bytes(reader.take(_length(reader, _BINS, MAX_MESSAGE_BYTES))), _read_patches(reader)


def write_release(disk: Disk, name: str, head: bytes, patches: Patches | Iterator[Buffer]) -> int:
    """Write a new file of one record, and return the size of its patches.

    An iterator gives one patch in parts, whose size is known only at its end.
    """
    start = bytes(HEADER_BYTES) + b"\x92" + msgspec.msgpack.encode(head)
    if isinstance(patches, Iterator):
        start += b"\x91\xc6" + bytes(4)
        _append(disk, name, start, patches)
        size = disk.size(name) - len(start)
        disk.overwrite(name, len(start) - 4, size.to_bytes(4, "big"))
    else:
        _append(disk, name, start, _framed(patches))
        size = sum(map(len, patches))
    file = file_of(disk, name)
    disk.overwrite(name, 0, header_for(file.part(HEADER_BYTES, len(file))))
    return size


def _append(disk: Disk, name: str, start: bytes, parts: Iterable[Buffer]) -> None:
    pending = bytearray(start)
    for part in parts:
        if len(pending) + len(part) <= _GATHERED_BYTES:
            pending += part
            continue
        disk.append(name, pending)
        disk.append(name, part)
        pending.clear()
    disk.append(name, pending)


def _framed(patches: Patches) -> Iterator[Buffer]:
    opening, *frames = transfer_frames([len(patch) for patch in patches])
    yield opening[1:]
    for frame, patch in zip(frames, patches, strict=True):
        yield frame
        yield from patch.blocks()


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
