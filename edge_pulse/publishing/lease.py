"""A channel's lease: of the processes that share a fleet folder, only its holder sends."""

from pathlib import Path

from edge_pulse.catalogue.room import unwritable
from edge_pulse.disk import FileLock, is_locked, make_folder
from edge_pulse.names import escaped

# It ends the holder's text, where release 0.1.0 takes it for one more broker's address.
HOLDER_MARK = ",format 3"


def open_lease(folder: Path, channel: str) -> FileLock:
    path = lease_path(folder, channel)
    try:
        make_folder(path.parent)
        return FileLock(path)
    except OSError as error:
        raise unwritable(folder, error) from error


def is_served(folder: Path, channel: str) -> bool:
    """Whether a process holds the lease."""
    return is_locked(lease_path(folder, channel))


def lease_path(folder: Path, channel: str) -> Path:
    return folder / "leases" / escaped(channel)
