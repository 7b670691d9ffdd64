"""The chunks of one unfinished download on disk, so that a restart resumes it.

A small download is also in memory, and is kept here as the signed messages that came. A large one
is only here: one signed message says what it is, and each chunk is a record of its plain data,
which is read back with no key or signature check. Nothing is synced; what is lost is fetched again.
"""

import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from edge_pulse.codec.wire import Buffer, Stretch
from edge_pulse.disk import Disk
from edge_pulse.errors import DamageError
from edge_pulse.protocol.download import Download
from edge_pulse.subscribing.records import HEADER_BYTES, file_of, header_for, whole_records

_NAME = "download"
_PLAIN = struct.Struct("<BI")  # a zero, which starts no message, and the chunk's index
_FRAME_BYTES = HEADER_BYTES + _PLAIN.size
_BATCH_BYTES = 2**17  # of a large download, the most that a kill loses


class Spool:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self.download: Download | None = None
        self.error: OSError | None = None  # why a large download's chunks wait in memory
        self._size = 0  # of the file's whole records
        self._messages: list[bytes] = []  # that are yet to be written
        self._has_failed = False

    def restore(self, take_back: Callable[[bytes], Download | None]) -> None:
        """Show the Receiver what was kept before a restart."""
        with suppress(OSError):
            if _NAME not in self._disk.names():
                return
            places: dict[int, tuple[int, int]] = {}
            messages = []
            for place, record in self._records():
                self._size = place + HEADER_BYTES + len(record)
                if place and len(record) > _PLAIN.size and not record[0]:
                    places[_PLAIN.unpack_from(record)[1]] = place, len(record) - _PLAIN.size
                elif place:
                    messages.append((place + HEADER_BYTES, len(record)))
            self._disk.truncate(_NAME, self._size)  # a torn tail would hide all that follows it
            for start, size in messages:
                download = take_back(self._disk.read(_NAME, start, size))
                if download and self.download is None:
                    self.download = download
                    self._take_places(download, places)
                self._flush_if_due()  # version 0.1.0 kept large ones as messages too
            if places and self.download is None:
                self.clear()

    def keep(self, download: Download, message: bytes) -> None:
        """Call it with each chunk's message, once the chunk is added."""
        before = self.download
        if download is not before:
            if before and before.is_large and not download.is_large:
                return
            if not (before and before.is_large and before.chunks is download.chunks):
                self.clear()
                self._messages.append(download.transfer.id)
            self.download = download
            if download.target.head.audience:
                self._messages.append(download.target.message)
        if not download.is_large:
            self._messages.append(message)
            self._has_failed = self._has_failed or self._append([]) is not None
            self._messages.clear()
            return
        if download is not before:
            self._messages.append(message)
        self._flush_if_due()

    def flush(self) -> None:
        """Move a large download's chunks from memory to the disk, or set `error`."""
        if (download := self.download) and download.is_large:
            held = download.held.items()
            records = [_PLAIN.pack(0, index) + data for index, data in held]
            self.error = self._append(records)
            if self.error is None:
                place = self._size - sum(HEADER_BYTES + len(record) for record in records)
                for index, record in zip(list(download.held), records, strict=True):
                    download.note_place(index, place)
                    place += HEADER_BYTES + len(record)

    def bytes_of(self, download: Download) -> Stretch:
        """A complete download's. Reading them raises DamageError if the disk has not kept them."""
        return Stretch(partial(self._read, download), download.transfer.size)

    def forget_unless_among(self, downloads: Collection[Download]) -> None:
        ours = self.download
        if ours and ours.is_large and not any(ours.chunks is each.chunks for each in downloads):
            self.clear()

    def discard(self, download: Download) -> None:
        if self.download and self.download.chunks is download.chunks:
            self.clear()

    def make_room(self) -> None:
        if not (self.download and self.download.is_large):
            self.clear()

    def clear(self) -> None:
        self.download, self.error, self._size, self._has_failed = None, None, 0, False
        self._messages.clear()
        with suppress(OSError):
            self._disk.remove(_NAME)

    def _records(self) -> Iterator[tuple[int, memoryview]]:
        place = 0
        for record in whole_records(file_of(self._disk, _NAME)):
            yield place, record
            place += HEADER_BYTES + len(record)

    def _take_places(self, download: Download, places: dict[int, tuple[int, int]]) -> None:
        for index, (place, size) in places.items():
            if download.is_large and size == len(download.transfer.span(index)):
                download.note_place(index, place)
                download.is_doubtful = True  # no signature vouches for it now

    def _flush_if_due(self) -> None:
        if self.download and self.download.held_bytes >= _BATCH_BYTES and not self.error:
            self.flush()

    def _append(self, records: list[bytes]) -> OSError | None:
        data = b"".join([header_for(each) + each for each in (*self._messages, *records)])
        try:
            if self.error:  # that write may have left a part
                with suppress(FileNotFoundError):
                    self._disk.truncate(_NAME, self._size)
            self._disk.append(_NAME, data)
        except OSError as error:
            return error.with_traceback(None)
        self._size += len(data)
        self._messages.clear()
        return None

    def _read(self, download: Download, start: int, size: int) -> Buffer:
        step = download.transfer.chunk_bytes
        indexes = range(start // step, -(-(start + size) // step))
        parts: list[Buffer] = []
        while len(parts) < len(indexes):
            rest = indexes[len(parts) :]
            held = download.held.get(rest[0])
            parts += self._read_run(download, rest) if held is None else [held]
        # NumPy copies without the GIL, which `join` holds while the system finds it pages.
        joined = np.concatenate([np.frombuffer(part, np.uint8) for part in parts])
        return joined.data[start % step :][:size]

    def _read_run(self, download: Download, indexes: range) -> list[memoryview]:
        """Read the first of these chunks, and as many more as follow it in the file."""
        stride = _FRAME_BYTES + download.transfer.chunk_bytes
        first, count = download.chunks[indexes[0]], 1
        assert first is not None
        while count < len(indexes) and download.chunks[indexes[count]] == first + count * stride:
            count += 1
        size = (count - 1) * stride + _FRAME_BYTES + len(download.transfer.span(indexes[count - 1]))
        try:
            records = list(whole_records(self._disk.read(_NAME, first, size)))
        except OSError as error:
            raise DamageError(f"its download cannot be read back ({error.strerror})") from None
        found = [bytes(record[: _PLAIN.size]) for record in records]
        if found != [_PLAIN.pack(0, index) for index in indexes[:count]]:
            raise DamageError(f"its download is damaged in {self._disk}")
        return [record[_PLAIN.size :] for record in records]
