"""Opens a fleet folder for steering, without making anything for a mistyped name."""

import fcntl
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from sqlite3 import Connection

import msgspec

from edge_pulse.catalogue.cache import ContentCache
from edge_pulse.catalogue.channel import Steering, group_members
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.releases import Catalogue, History
from edge_pulse.catalogue.reports import REPORTS
from edge_pulse.catalogue.schema import CATALOGUE
from edge_pulse.errors import StoreError
from edge_pulse.keys.folders import enrolled_names, load_fleet, path_of
from edge_pulse.names import checked_name, escaped
from edge_pulse_cloud.operations.wording import unknown


def fleet_folder(given: Path) -> Path:
    load_fleet(given)
    return path_of(given)


def has_catalogue(folder: Path) -> bool:
    return (folder / CATALOGUE.file).exists()


def steering_of(database: Database, channel: str) -> Steering:
    return Steering(Catalogue(database, channel, History(), ContentCache(), time.time))


@contextmanager
def opened_channel(folder: Path, name: str) -> Iterator[Steering]:
    if not has_catalogue(folder):
        known_channel(name, [])
    with closing(Database.open(folder)) as database:
        with database.reading() as sql:
            channel = known_channel(name, texts(sql, "SELECT DISTINCT channel FROM releases"))
        yield steering_of(database, channel)


def texts(sql: Connection, query: str, *values: object) -> list[str]:
    return msgspec.convert([text for (text,) in sql.execute(query, values)], list[str])


def groups_in(sql: Connection) -> dict[str, list[str]]:
    """Members by group. A pinned group stays, empty, when its last member is revoked."""
    pinned = texts(sql, "SELECT name FROM rules WHERE kind = 'group'")
    return {name: [] for name in pinned} | group_members(sql)


def known_channel(name: str, channels: list[str]) -> str:
    name = checked_name("channel", name)
    if name not in channels:
        raise unknown(f"channel {name!r} has no releases", name, channels, "publish to it first")
    return name


def known_group(name: str, groups: Iterable[str]) -> str:
    name, groups = checked_name("group", name), set(groups)
    if name not in groups:
        remedy = "make it with: edge-pulse group add GROUP DEVICE..."
        raise unknown(f"there is no group {name!r}", name, groups, remedy)
    return name


def known_devices(folder: Path, names: list[str], also: Iterable[str] = ()) -> list[str]:
    """`also` are names that count even if their devices were revoked."""
    known = {*enrolled_names(folder), *also}
    names = list(dict.fromkeys(checked_name("device", name) for name in names))
    for name in names:
        if name not in known:
            remedy = "put VERSION before --device" if name.isdigit() else "enroll it first"
            raise unknown(f"no device {name!r} is enrolled", name, known, remedy)
    return names


def is_served(folder: Path, channel: str) -> bool:
    """Whether a process holds the channel's lease. One that wants it just now tries again."""
    try:
        with (folder / "leases" / escaped(channel)).open("rb") as lease:
            fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def last_rejections(folder: Path, channel: str) -> dict[str, tuple[bytes, str]]:
    """The tag and the reason, for devices that have not gone on to run that content after all."""
    if not (folder / REPORTS.file).exists():
        return {}
    try:
        with closing(Database.open(folder, REPORTS)) as database, database.reading() as sql:
            found = sql.execute(
                "SELECT name, rejected_tag, rejection FROM devices "
                "WHERE channel = ? AND rejected_tag != active_tag ORDER BY name",
                (channel,),
            )
            rows = msgspec.convert(
                found.fetchall(), list[tuple[str, bytes, str]], builtin_types=[bytes]
            )
    except StoreError:
        return {}  # damaged reports must not stand in the way of a rollback
    return {name: (tag, reason) for name, tag, reason in rows}
