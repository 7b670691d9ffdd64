"""A channel's lease: of the processes that share a fleet folder, only its holder sends."""

import fcntl
from pathlib import Path

from edge_pulse.catalogue.room import unwritable
from edge_pulse.disk import FileLock, make_folder
from edge_pulse.names import escaped


def open_lease(folder: Path, channel: str) -> FileLock:
    path = _path_of(folder, channel)
    try:
        make_folder(path.parent)
        return FileLock(path)
    except OSError as error:
        raise unwritable(folder, error) from error


def is_served(folder: Path, channel: str) -> bool:
    """Whether a process holds the lease."""
    try:
        with _path_of(folder, channel).open("rb") as lease:
            fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _path_of(folder: Path, channel: str) -> Path:
    return folder / "leases" / escaped(channel)
