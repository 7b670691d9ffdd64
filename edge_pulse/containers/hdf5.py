"""Finds the datasets of an HDF5 file, in the format's first version, which Keras writes.

Not with h5py: a few damaged bytes can make it crash or hang, and take the trainer with it.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from edge_pulse.containers.safetensors import DTYPES
from edge_pulse.containers.spans import BYTE, CutShortError, MalformedError, Span, span_of

MAGIC = b"\x89HDF\r\n\x1a\n"
_MAX_RECORDS = 1 << 20  # a Keras tensor takes about 20, with its share of the groups
_LEAST_RECORD_BYTES = 8
_MAX_NAME_BYTES = 512  # a longer one is cut, since it serves only for order and messages
_OPEN_FOR_WRITING = (1, 5)  # alone, or with readers

_DATASPACE, _DATATYPE, _LAYOUT, _CONTINUATION, _SYMBOL_TABLE = 1, 3, 8, 16, 17  # kinds of message
_INTEGER, _FLOAT, _OPAQUE = 0, 1, 5  # classes of datatype; h5py writes BF16 as opaque
_CONTIGUOUS = 1


def resembles(data: bytes) -> bool:
    return data.startswith(MAGIC)


def find_spans(data: bytes | memoryview) -> list[Span]:
    """Return the contiguous datasets in order of name. Later versions of the format give none."""
    root = _root_of(data)
    if root is None:
        return []
    try:
        return sorted(_Reader(data).datasets(root), key=lambda span: span.name)
    except (struct.error, OverflowError):
        raise MalformedError("a record lies outside the file") from None


def _root_of(data: bytes | memoryview) -> int | None:
    """Check in the superblock that the file is whole, and return the root group's address."""
    try:
        version = data[8]
        if version == 0 and data[13] == data[14] == 8:  # the sizes of addresses and lengths
            flags, end, root = struct.unpack_from("<20xI16xQ16xQ", data)
        elif version in (2, 3) and data[9] == 8:
            (flags, end), root = struct.unpack_from("<11xB16xQ", data), None
        else:
            return None
    except (IndexError, struct.error):
        raise CutShortError from None
    # The stated end is only that of the last flush, so an open file may seem long enough.
    if flags in _OPEN_FOR_WRITING or end > len(data):
        raise CutShortError
    return None if root is None else int(root)


class _Reader:
    def __init__(self, data: bytes | memoryview) -> None:
        self._data = data
        self._records_left = min(len(data) // _LEAST_RECORD_BYTES, _MAX_RECORDS)

    def datasets(self, root: int) -> Iterator[Span]:
        pending, seen = [(b"", root)], set()
        while pending:
            path, address = pending.pop()
            if address in seen:  # an object may have several names, even inside itself
                continue
            seen.add(address)
            messages = dict(self._messages(address))
            if _SYMBOL_TABLE in messages:
                for name, member in self._members(messages[_SYMBOL_TABLE]):
                    pending.append(((path + b"/" + name)[:_MAX_NAME_BYTES], member))
            elif messages.keys() >= {_DATASPACE, _DATATYPE, _LAYOUT}:
                version, layout, offset, size_bytes = self._read("<BBQQ", messages[_LAYOUT])
                if (version, layout) == (3, _CONTIGUOUS) and offset + size_bytes <= len(self._data):
                    dtype = self._dtype(messages[_DATATYPE])
                    span = span_of(offset, size_bytes, dtype, self._shape(messages[_DATASPACE]))
                    yield span._replace(name=path[1:].decode(errors="replace"))

    def _read(self, fields: str, address: int) -> tuple[Any, ...]:
        """Every read counts, so that records which point in a circle come to an end."""
        self._records_left -= 1
        if self._records_left < 0:
            raise MalformedError("it has too many records")
        return struct.unpack_from(fields, self._data, address)

    def _messages(self, address: int) -> Iterator[tuple[int, int]]:
        """The kind and address of each message in an object's header."""
        version, size_bytes = self._read("<B7xI", address)
        blocks = [(address + 16, size_bytes)] if version == 1 else []
        while blocks:
            address, size_bytes = blocks.pop()
            end = address + size_bytes
            while address + 8 <= end:
                kind, size_bytes, flags = self._read("<HHB", address)
                if kind == _CONTINUATION:
                    blocks.append(self._read("<QQ", address + 8))
                elif not flags & 2:  # a shared message only points to its content
                    yield kind, address + 8
                address += 8 + size_bytes

    def _members(self, table: int) -> Iterator[tuple[bytes, int]]:
        """A group is a B-tree whose leaves list its members, with their names in a heap."""
        tree, heap = self._read("<QQ", table)
        (names,) = self._read("<24xQ", heap)
        nodes = [tree]
        while nodes:
            node = nodes.pop()
            signature, count = self._read("<4s2xH", node)
            if signature == b"TREE":
                nodes += (self._read("<Q", node + 32 + 16 * n)[0] for n in range(count))
            elif signature == b"SNOD":
                for number in range(count):
                    start, member, cached = self._read("<QQI", node + 8 + 40 * number)
                    name = bytes(self._data[names + start : names + start + _MAX_NAME_BYTES])
                    if cached != 2:  # a soft link
                        yield name.partition(b"\0")[0], member
            else:
                raise MalformedError("a group is damaged")

    def _shape(self, address: int) -> tuple[int, ...] | None:
        version, rank = self._read("<BB", address)
        return self._read(f"<{rank}Q", address + 8) if version == 1 else None

    def _dtype(self, address: int) -> np.dtype[Any]:
        kind, bits, size_bytes = self._read("<BB2xI", address)
        is_big_endian, is_signed = bits & 1, bits & 8
        prefix = {_INTEGER: "I" if is_signed else "U", _FLOAT: "F", _OPAQUE: "BF"}.get(kind & 15)
        return BYTE if is_big_endian else DTYPES.get(f"{prefix}{8 * size_bytes}", BYTE)
