"""A channel's stored patches and snapshots, read and written a part at a time."""

import io
import os
import shutil
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import IO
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
        self._last_read = -1, b""

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def format(self) -> int:
        """Damage counts as the oldest, since no reader does better with it than another."""
        query = f"SELECT substr(data, 1, 2) {_ROWS} AND part = 0 AND length(data) >= 2"
        starts = self._db.column(bytes, query, *self._key)
        found = codec.format_of(starts[0]) if starts else 0
        return found if found <= codec.NEWEST_FORMAT else 0

    def parts(self) -> Iterator[bytes]:
        return map(self._part, range(len(self._sizes)))

    def read(self, start: int, size: int) -> bytes:
        """Reading on from the last call fetches no part twice, unless it steps back over one."""
        pieces, stop = [], min(start + size, len(self))
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            if self._last_read[0] != index:
                self._last_read = index, self._part(index)
            offset = self._starts[index]
            pieces.append(self._last_read[1][start - offset : stop - offset])
            start = self._starts[index + 1]
        if stop == len(self):
            self._last_read = -1, b""  # or a run of patches would hold a part of each
        return b"".join(pieces)

    def write(self, data: Data) -> None:
        for number, part in enumerate(parts_of(data, _PART_BYTES)):
            self._db.run("INSERT INTO blobs VALUES (?, ?, ?, ?, ?)", *self._key, number, part)

    @cached_property
    def _sizes(self) -> list[tuple[int, int]]:
        query = f"SELECT part, length(data) {_ROWS} ORDER BY part"
        return self._db.rows(tuple[int, int], query, *self._key)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(size for _, size in self._sizes)]

    def _part(self, index: int) -> bytes:
        query = f"SELECT data {_ROWS} AND part = ?"
        return b"".join(self._db.column(bytes, query, *self._key, self._sizes[index][0]))


def set_aside(folder: Path, size: int, parts: Callable[[], Iterable[bytes]]) -> Data:
    """Join the parts, in a file without a name if they are large and the disk has ample room."""
    if size > MAX_HELD_BYTES:
        with suppress(OSError):
            if has_ample_room(folder, size):
                with io.BufferedRandom(nameless_file(folder)) as file:
                    file.writelines(parts())
                    return HeldFile(folder, file)
        return memoryview(_joined(size, parts()))
    return b"".join(parts())


def has_ample_room(folder: Path, size: int) -> bool:
    return shutil.disk_usage(folder).free >= 4 * size  # the next release must still fit


def nameless_file(folder: Path) -> io.FileIO:
    return tempfile.TemporaryFile(buffering=0, dir=folder)


class HeldFile:
    """The bytes of a nameless file, which lasts as long as this does."""

    def __init__(self, folder: Path, file: IO[bytes]) -> None:
        file.flush()
        self._folder, self._size = folder, file.seek(0, os.SEEK_END)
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
