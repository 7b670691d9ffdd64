"""Durable folders, locks between processes, and a device's disk, which a simulator can replace."""

import errno
import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Protocol
from weakref import WeakSet, finalize

_LOCK_TRIES = 100
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


class Disk(Protocol):
    """One flat folder. Any call may raise OSError, and nothing is durable until it is synced."""

    def names(self) -> list[str]: ...

    def size(self, name: str) -> int: ...

    def read(self, name: str, start: int = 0, most_bytes: int | None = None) -> bytes: ...

    def append(self, name: str, data: bytes | bytearray | memoryview) -> None:
        """Add to a file, creating it if need be."""

    def overwrite(self, name: str, start: int, data: bytes) -> None:
        """Replace bytes that a file has."""

    def truncate(self, name: str, size: int) -> None: ...

    def rename(self, name: str, new_name: str) -> None: ...

    def remove(self, name: str) -> None:
        """Remove a file if it is there."""

    def sync(self, name: str) -> None:
        """Make a file's bytes durable."""

    def sync_names(self) -> None:
        """Make creations, renames and removals durable."""


class FolderDisk:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __str__(self) -> str:
        return str(self._folder)

    def names(self) -> list[str]:
        return [path.name for path in self._folder.iterdir()]

    def size(self, name: str) -> int:
        return (self._folder / name).stat().st_size

    def read(self, name: str, start: int = 0, most_bytes: int | None = None) -> bytes:
        with (self._folder / name).open("rb") as file:
            file.seek(start)
            return file.read(most_bytes)

    def append(self, name: str, data: bytes | bytearray | memoryview) -> None:
        with open(self._folder / name, "ab", opener=_open_private) as file:
            file.write(data)

    def overwrite(self, name: str, start: int, data: bytes) -> None:
        with (self._folder / name).open("r+b") as file:
            file.seek(start)
            file.write(data)

    def truncate(self, name: str, size: int) -> None:
        os.truncate(self._folder / name, size)

    def rename(self, name: str, new_name: str) -> None:
        (self._folder / name).replace(self._folder / new_name)

    def remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def sync(self, name: str) -> None:
        sync_path(self._folder / name)

    def sync_names(self) -> None:
        sync_path(self._folder)


class FileLock:
    """A lock between processes, which the system releases when its holder dies."""

    _open: ClassVar[WeakSet["FileLock"]] = WeakSet()

    def __init__(self, path: Path, *, may_be_read_only: bool = False) -> None:
        """If `may_be_read_only`, and the file can be neither found nor made, lock its folder."""
        try:
            self._descriptor = _open_private(path, os.O_RDWR | os.O_CREAT)
        except OSError as error:
            if not (may_be_read_only and (error.errno in _READ_ONLY or is_full(error))):
                raise
            self._descriptor = os.open(path if path.exists() else path.parent, os.O_RDONLY)
        self._close = finalize(self, os.close, self._descriptor)
        self._close.atexit = False  # an exit handler may still need the lock
        self._open.add(self)

    def acquire(self, holder: str = "") -> bool:
        """Take the lock if it is free, leaving `holder` for those who find it taken."""
        for _ in range(_LOCK_TRIES):
            if self._take(fcntl.LOCK_EX):
                break
            if not self._take(fcntl.LOCK_SH):
                return False
            self.release()  # it is only being looked at, which takes a moment
            time.sleep(0.001)
        else:
            return False
        with suppress(OSError):  # a full disk must not stop the holder
            os.ftruncate(self._descriptor, 0)
            os.pwrite(self._descriptor, holder.encode(), 0)
        return True

    def release(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    @property
    def holder(self) -> str:
        return os.pread(self._descriptor, 1024, 0).decode(errors="replace")

    def close(self) -> None:
        self._descriptor = -1
        self._close()

    def _take(self, kind: int) -> bool:
        try:
            fcntl.flock(self._descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    @classmethod
    def close_all(cls) -> None:
        for lock in cls._open:
            lock.close()


# A forked worker would otherwise keep its parent's locks after the parent has died.
os.register_at_fork(after_in_child=FileLock.close_all)


def is_locked(path: Path) -> bool:
    """Whether a process holds this FileLock. It makes no file."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def is_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, durably and for the owner alone."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        sync_path(folder.parent)


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)
