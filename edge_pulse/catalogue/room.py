"""Tells that a fleet folder's disk is full, and words that in one way."""

import os
from pathlib import Path

from edge_pulse.disk import is_full
from edge_pulse.errors import StoreError

LEAST_ROOM_BYTES = 128 * 1024  # SQLite's two indexes of its logs, and a small commit in each


class NoRoomError(StoreError):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"the disk of {folder} is full, so nothing new can be stored; free some room on it, "
            "as nothing that it holds is lost"
        )


def has_room(folder: Path) -> bool:
    """A quota does not show here, but only when a write fails."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return True
    blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    # A file system that has no fixed number of blocks or files reports a total of 0.
    lacks_bytes = disk.f_blocks and blocks * disk.f_frsize < LEAST_ROOM_BYTES
    return not (lacks_bytes or (disk.f_files and not disk.f_favail))


def unwritable(folder: Path, error: OSError) -> StoreError:
    if is_full(error):
        return NoRoomError(folder)
    return StoreError(
        f"cannot write in {folder} ({error.strerror}); it must be writable by this user"
    )
