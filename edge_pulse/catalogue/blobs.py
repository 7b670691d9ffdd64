"""A channel's stored patches and snapshots, read and written a part at a time."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from weakref import finalize

from edge_pulse import codec
from edge_pulse.catalogue.database import Database
from edge_pulse.errors import StoreError
from edge_pulse.protocol.publisher.plan import Data, parts_of

MAX_HELD_BYTES = 4 * 2**20  # anything larger waits on disk
# A part of another type is damage, which shows when the patch is decoded.
_ROWS = "FROM blobs WHERE channel = ? AND version = ? AND kind = ? AND typeof(data) = 'blob'"
_PART_BYTES = 8 * 2**20


class Blob:
    """Use it within one transaction."""

    def __init__(self, database: Database, channel: str, version: int, kind: str) -> None:
        self._db, self._key = database, (channel, version, kind)

    def __len__(self) -> int:
        return sum(self._db.column(int, f"SELECT length(data) {_ROWS}", *self._key))

    @property
    def format(self) -> int:
        """Damage counts as the oldest, since no reader does better with it than another."""
        query = f"SELECT substr(data, 1, 2) {_ROWS} AND part = 0 AND length(data) >= 2"
        starts = self._db.column(bytes, query, *self._key)
        found = codec.format_of(starts[0]) if starts else 0
        return found if found <= codec.NEWEST_FORMAT else 0

    def parts(self) -> Iterator[bytes]:
        for part in self._db.column(int, f"SELECT part {_ROWS} ORDER BY part", *self._key):
            yield from self._db.column(bytes, f"SELECT data {_ROWS} AND part = ?", *self._key, part)

    def read(self) -> bytearray:
        return _joined(len(self), self.parts())

    def write(self, data: Data) -> None:
        for number, part in enumerate(parts_of(data, _PART_BYTES)):
            self._db.run("INSERT INTO blobs VALUES (?, ?, ?, ?, ?)", *self._key, number, part)


def set_aside(folder: Path, size: int, parts: Callable[[], Iterable[bytes]]) -> Data:
    """Join the parts, in a file without a name if they are large and the disk has ample room."""
    if size > MAX_HELD_BYTES:
        with suppress(OSError):
            if shutil.disk_usage(folder).free >= 4 * size:  # the next release must still fit
                return _File(folder, size, parts())
        return memoryview(_joined(size, parts()))
    return b"".join(parts())


class _File:
    def __init__(self, folder: Path, size: int, parts: Iterable[bytes]) -> None:
        self._folder, self._size = folder, size
        with tempfile.TemporaryFile(dir=folder) as file:
            file.writelines(parts)
            file.flush()
            self._descriptor = os.dup(file.fileno())
        finalize(self, os.close, self._descriptor).atexit = False  # an exit handler may still send

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self._size)
        try:
            return os.pread(self._descriptor, stop - start, start)
        except OSError as error:
            raise StoreError(
                f"cannot read back a patch in {self._folder} ({error.strerror}); check its disk"
            ) from error


def _joined(size: int, parts: Iterable[bytes]) -> bytearray:
    """Unlike `join`, it never holds all the parts beside the whole."""
    whole, end = bytearray(size), 0
    for part in parts:
        whole[end : end + len(part)] = part
        end += len(part)
    return whole
