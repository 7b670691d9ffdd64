"""The framing of what a device stores: length, checksum, format, payload."""

import struct
from collections.abc import Iterator

from blake3 import blake3

from edge_pulse.disk import Disk
from edge_pulse.errors import StoreError

RECORD_FORMAT = 1
_HEADER = struct.Struct("<Q8sB")
HEADER_BYTES = _HEADER.size


def header_for(*parts: bytes | memoryview) -> bytes:
    """Return the header of the payload that these parts make up."""
    size = sum(len(part) for part in parts)
    return _HEADER.pack(size, _checksum(RECORD_FORMAT, *parts), RECORD_FORMAT)


def whole_records(data: bytes) -> Iterator[memoryview]:
    """Yield each payload, up to the first that is torn or damaged."""
    rest = memoryview(data)
    while len(rest) >= HEADER_BYTES:
        size, checksum, found = _HEADER.unpack_from(rest)
        payload = rest[HEADER_BYTES : HEADER_BYTES + size]
        if len(payload) != size or checksum != _checksum(found, payload):
            return
        if found != RECORD_FORMAT:
            raise StoreError(f"the device folder has format {found}; upgrade edge-pulse to read it")
        yield payload
        rest = rest[HEADER_BYTES + size :]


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


def _checksum(record_format: int, *parts: bytes | memoryview) -> bytes:
    hasher = blake3(bytes([record_format]))
    for part in parts:
        hasher.update(part)
    return hasher.digest(8)
