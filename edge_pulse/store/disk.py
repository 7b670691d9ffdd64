"""The few file operations under a device's store, kept apart so that a simulator can fail them."""

import fcntl
import os
from pathlib import Path
from typing import Protocol


class Disk(Protocol):
    """One flat folder. Any call may raise OSError, and nothing is durable until it is synced."""

    def names(self) -> list[str]: ...

    def read(self, name: str) -> bytes: ...

    def append(self, name: str, data: bytes) -> None:
        """Add to a file, creating it if need be."""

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

    def read(self, name: str) -> bytes:
        return (self._folder / name).read_bytes()

    def append(self, name: str, data: bytes) -> None:
        with open(self._folder / name, "ab", opener=_open_private) as file:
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

    def __init__(self, path: Path) -> None:
        self._file = os.fdopen(_open_private(path, os.O_RDWR | os.O_CREAT), "rb")

    def acquire(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        if not self._file.closed:
            # Closing alone would leave the lock with any forked worker.
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self._file.close()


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
