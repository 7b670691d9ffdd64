"""A channel's lease: of the processes that share a fleet folder, only its holder sends."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from edge_pulse.catalogue.room import unwritable
from edge_pulse.disk import FileLock, is_locked, make_folder
from edge_pulse.names import escaped

# It ends the holder's text, where release 0.1.0 takes it for one more broker's address.
HOLDER_MARK = ",format 3"


class Holder(NamedTuple):
    text: str  # as it is in the lease

    @property
    def pid(self) -> str:
        return self.text.partition(" ")[0]

    @property
    def brokers(self) -> str:
        return self.text.removesuffix(HOLDER_MARK).partition(" ")[2]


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


def holder_of(folder: Path, channel: str) -> Holder | None:
    if not is_served(folder, channel):
        return None
    with suppress(OSError):
        return Holder(lease_path(folder, channel).read_text("utf-8", "replace"))
    return Holder("")


def lease_path(folder: Path, channel: str) -> Path:
    return folder / "leases" / escaped(channel)
