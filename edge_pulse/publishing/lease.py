"""A channel's lease: of the processes that share a fleet folder, only its holder sends."""

import os
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import NamedTuple

from edge_pulse.catalogue.room import unwritable
from edge_pulse.disk import FileLock, is_locked, make_folder
from edge_pulse.names import escaped

# It ends the holder's text, where release 0.1.0 takes it for one more broker's address.
HOLDER_MARK = ",format 3"
BEAT_EVERY_S = 2.0


class Holder(NamedTuple):
    text: str  # as it is in the lease
    beat_at: float = inf  # its last sign of life; release 0.1.0 gives none after the first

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
        path = lease_path(folder, channel)
        return Holder(path.read_text("utf-8", "replace"), path.stat().st_mtime)
    return Holder("")


def beat(folder: Path, channel: str) -> None:
    """A process that is suspended or stuck keeps its lock, so one that works has to show it."""
    with suppress(OSError):
        os.utime(lease_path(folder, channel))


def lease_path(folder: Path, channel: str) -> Path:
    return folder / "leases" / escaped(channel)
