"""A folder that loses what was not synced, tears writes, fills up and rots."""

import errno
import os
from math import inf
from random import Random


class PowerCut(BaseException):
    """Ends the device in mid-operation. No handler of the code under test may catch it."""


class _File:
    def __init__(self) -> None:
        self.data = self.synced = b""


class SimulatedDisk:
    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._files: dict[str, _File] = {}
        self._synced_files: dict[str, _File] = {}
        self._unsynced_changes: list[dict[str, _File | None]] = []
        self.capacity_bytes = inf
        self.writes_until_cut = inf
        self.bytes_written = 0

    def __str__(self) -> str:
        return "the simulated disk"

    @property
    def used_bytes(self) -> int:
        return sum(len(file.data) for file in self._files.values())

    def names(self) -> list[str]:
        return list(self._files)

    def size(self, name: str) -> int:
        return len(self._file(name).data)

    def read(self, name: str, start: int = 0, most_bytes: int | None = None) -> bytes:
        return self._file(name).data[start : None if most_bytes is None else start + most_bytes]

    def append(self, name: str, data: bytes | bytearray | memoryview) -> None:
        self._count_write()
        if name not in self._files:
            self._change({name: _File()})
        room = int(max(min(self.capacity_bytes - self.used_bytes, len(data)), 0))
        self._files[name].data += data[:room]
        self.bytes_written += room
        if room < len(data):
            raise _error(errno.ENOSPC)

    def overwrite(self, name: str, start: int, data: bytes) -> None:
        self._count_write()
        file = self._file(name)
        file.data = file.data[:start] + data + file.data[start + len(data) :]
        self.bytes_written += len(data)

    def truncate(self, name: str, size: int) -> None:
        self._count_write()
        self._file(name).data = self.read(name)[:size]

    def rename(self, name: str, new_name: str) -> None:
        self._count_write()
        self._change({name: None, new_name: self._file(name)})

    def remove(self, name: str) -> None:
        if name in self._files:
            self._count_write()
            self._change({name: None})

    def sync(self, name: str) -> None:
        self._count_write()
        self._file(name).synced = self.read(name)

    def sync_names(self) -> None:
        self._count_write()
        self._synced_files, self._unsynced_changes = dict(self._files), []

    def lose_power(self) -> None:
        """Keep any subset of the unsynced changes of name, and any part of the unsynced bytes."""
        for change in self._unsynced_changes:
            if self._rng.random() < 0.5:
                _apply(change, self._synced_files)
        self._files, self._unsynced_changes = dict(self._synced_files), []
        for file in self._files.values():
            if file.data != file.synced:
                torn = file.data[: self._rng.randint(0, len(file.data))]
                torn += file.synced[len(torn) :]
                outcomes = [file.synced, torn, torn.ljust(len(file.data), b"\0"), file.data]
                file.data = file.synced = self._rng.choice(outcomes)

    def rot(self, name: str) -> None:
        file = self._file(name)
        if data := bytearray(file.data):
            data[self._rng.randrange(len(data))] ^= 1 << self._rng.randrange(8)
            file.data = file.synced = bytes(data)

    def _count_write(self) -> None:
        self.writes_until_cut -= 1
        if self.writes_until_cut < 0:
            self.writes_until_cut = inf
            raise PowerCut

    def _change(self, change: dict[str, _File | None]) -> None:
        _apply(change, self._files)
        self._unsynced_changes.append(change)

    def _file(self, name: str) -> _File:
        if name not in self._files:
            raise _error(errno.ENOENT)
        return self._files[name]


def _apply(change: dict[str, _File | None], files: dict[str, _File]) -> None:
    for name, file in change.items():
        if file is None:
            files.pop(name, None)
        else:
            files[name] = file


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
