"""Writes a stored release a block at a time, since it may be nearly as large as the model."""

from collections.abc import Iterable, Iterator

import msgspec

from edge_pulse.codec.wire import Buffer
from edge_pulse.disk import Disk
from edge_pulse.protocol.messages import transfer_frames
from edge_pulse.protocol.patch_lists import Patches
from edge_pulse.subscribing.records import HEADER_BYTES, file_of, header_for

_GATHERED_BYTES = 2**18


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
