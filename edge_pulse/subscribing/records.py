"""The framing of what a device stores: length, checksum, format, payload."""

import struct
from collections.abc import Iterable, Iterator
from functools import partial

from blake3 import blake3

from edge_pulse.codec.wire import Buffer, Reader, Stretch
from edge_pulse.disk import Disk
from edge_pulse.errors import StoreError

RECORD_FORMAT = 1
_HEADER = struct.Struct("<Q8sB")
HEADER_BYTES = _HEADER.size


def header_for(payload: Buffer | Stretch) -> bytes:
    blocks = payload.blocks() if isinstance(payload, Stretch) else [payload]
    return _HEADER.pack(len(payload), _checksum(RECORD_FORMAT, blocks), RECORD_FORMAT)


def file_of(disk: Disk, name: str) -> Stretch:
    return Stretch(partial(disk.read, name), disk.size(name))


def whole_records(data: Buffer | Stretch) -> Iterator[memoryview]:
    """Yield each payload, up to the first that is torn or damaged."""
    reader = Reader(data)
    while reader.left_bytes >= HEADER_BYTES:
        size, checksum, found = _HEADER.unpack(reader.take(HEADER_BYTES))
        if size > reader.left_bytes:
            return
        # A damaged length must not decide how much is read at once.
        if size > Stretch.BLOCK_BYTES:
            stretch = reader.skip(size)
            if not _is_whole(stretch.blocks(), checksum, found):
                return
            yield memoryview(stretch.read(0, size))
        elif _is_whole([payload := reader.take(size)], checksum, found):
            yield payload
        else:
            return


def large_record(file: Stretch) -> Stretch | None:
    """Check a file's first record without holding it, and return where its payload is."""
    if len(file) < HEADER_BYTES:
        return None
    size, checksum, found = _HEADER.unpack(file.read(0, HEADER_BYTES))
    payload = file.part(HEADER_BYTES, size)
    is_whole = len(payload) == size and _is_whole(payload.blocks(), checksum, found)
    return payload if is_whole else None


def read_record(disk: Disk, name: str) -> memoryview | None:
    """Return the payload of a small file, unless that is missing or damaged."""
    try:
        return next(whole_records(disk.read(name)), None)
    except OSError:
        return None


def write_record(disk: Disk, name: str, payload: bytes) -> None:
    """Replace a small file durably. A power cut leaves the old one or the new one."""
    unfinished = f"{name}.unfinished"
    disk.remove(unfinished)
    disk.append(unfinished, header_for(payload) + payload)
    disk.sync(unfinished)
    disk.rename(unfinished, name)
    disk.sync_names()


def _is_whole(payload: Iterable[Buffer], checksum: bytes, record_format: int) -> bool:
    if checksum != _checksum(record_format, payload):
        return False
    if record_format != RECORD_FORMAT:
        raise StoreError(
            f"the device folder has format {record_format}; upgrade edge-pulse to read it"
        )
    return True


def _checksum(record_format: int, payload: Iterable[Buffer]) -> bytes:
    hasher = blake3(bytes([record_format]))
    for block in payload:
        hasher.update(block)
    return hasher.digest(8)
