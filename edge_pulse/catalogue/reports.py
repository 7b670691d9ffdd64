"""Reads what a channel's devices have reported."""

from collections.abc import Collection
from typing import NamedTuple

import msgspec

from edge_pulse.catalogue.database import Database
from edge_pulse.protocol.messages import COMMON_FORMAT

COUNTS = ("bytes_received", "bytes_sent", "whole_bytes", "missed_deadlines")
_AMONG = "device IN (SELECT value FROM json_each(?2))"
_SUMS = """sum(episodes), total(episodes * mean_return),
    total(squared_deviations + episodes * mean_return * mean_return), sum(falls)"""


class LastReport(NamedTuple):
    name: str
    instance: bytes
    run: int
    sequence: int
    connection: int
    is_online: int
    seen_at: float
    epoch: int
    held_version: int
    held_tag: bytes
    active_version: int
    active_tag: bytes
    is_stale: int
    rejected_version: int | None
    rejected_tag: bytes | None
    rejection: str | None
    rejected_at: float | None
    last_event: str | None
    last_event_at: float | None
    # Over all of the device's runs.
    bytes_received: float
    bytes_sent: float
    whole_bytes: float
    missed_deadlines: float
    # None if a publisher of release 0.1.0 stored the report.
    software: str | None
    newest_format: int | None
    duplicated_at: float | None  # when two agents last reported under its name


class Link(NamedTuple):
    holder: str
    is_connected: int
    since: float
    problem: str


class RunTotals(NamedTuple):
    """One device's episodes of one content, in one run."""

    device: str
    episodes: int
    mean_return: float
    squared_deviations: float
    falls: int


class Sums(NamedTuple):
    """Episodes of one content, added up over runs."""

    device: str  # "" if over devices too
    tag: bytes
    is_mixed: int
    episodes: int
    returns: float
    squared_returns: float
    falls: int


class DeviceEvent(NamedTuple):
    device: str
    at: float
    kind: str
    version: int
    reason: str


def reporting_channels(database: Database) -> list[str]:
    return database.column(str, "SELECT DISTINCT channel FROM devices")


class Reports:
    def __init__(self, database: Database, channel: str) -> None:
        self._db, self._channel = database, channel

    def devices(self) -> list[LastReport]:
        """By name."""
        columns = LastReport._fields[: LastReport._fields.index("last_event")]
        counts = (f"earlier_{name} + {name}" for name in COUNTS)
        return self._db.rows(
            LastReport,
            f"""SELECT {", ".join((*columns, "kind", "at", *counts))}, software, newest_format,
            (SELECT duplicated_at FROM {self._runs()} WHERE runs.channel = ?1
                AND runs.name = devices.name)
            FROM {self._with_software()} LEFT JOIN events
            ON id = (SELECT max(id) FROM events WHERE channel = ?1 AND device = name)
            WHERE devices.channel = ?1 ORDER BY name""",
            self._channel,
        )

    def formats_below(self, newest_format: int, since: float) -> list[tuple[int, str]]:
        """The devices heard since then that may read only older patches, with their formats."""
        query = f"""SELECT coalesce(newest_format, ?4) AS number, name FROM {self._with_software()}
            WHERE devices.channel = ?1 AND number < ?2 AND seen_at > ?3 ORDER BY 1"""
        values = self._channel, newest_format, since, COMMON_FORMAT
        return self._db.rows(tuple[int, str], query, *values)

    def last_channels(self) -> dict[str, str]:
        """Where each device of the fleet last reported."""
        query = "SELECT name, channel FROM devices ORDER BY seen_at"
        return dict(self._db.rows(tuple[str, str], query))

    def moved_to(self) -> dict[str, str]:
        """The devices that began a run on another channel after their last report on this one.

        One that follows two channels at once has not, even if it dies on one of them.
        """
        query = f"""SELECT own.name, other.channel FROM devices own
            JOIN devices other ON other.name = own.name AND other.channel != ?1
            LEFT JOIN {self._runs()} ON runs.channel = other.channel AND runs.name = other.name
                AND runs.instance = other.instance
            WHERE own.channel = ?1 AND coalesce(began_at, other.seen_at) > own.seen_at
            ORDER BY other.seen_at"""
        return dict(self._db.rows(tuple[str, str], query, self._channel))

    def link(self) -> Link | None:
        if not self._db.exists("sqlite_master WHERE name = 'links'"):
            return None
        query = f"SELECT {', '.join(Link._fields)} FROM links WHERE channel = ?"
        return next(iter(self._db.rows(Link, query, self._channel)), None)

    def totals_of(self, tag: bytes) -> list[RunTotals]:
        """Of the episodes that ran wholly on this content."""
        return self._db.rows(
            RunTotals,
            f"SELECT {', '.join(RunTotals._fields)} FROM tallies INDEXED BY tallies_by_content "
            "WHERE channel = ? AND tag = ? AND NOT is_mixed AND episodes > 0",
            self._channel,
            tag,
        )

    def sums_by_content(self, devices: Collection[str]) -> list[Sums]:
        """First those of the contents that had episodes most recently."""
        query = f"""SELECT '', tag, is_mixed, {_SUMS} FROM tallies WHERE channel = ?1
            AND episodes > 0 AND {_AMONG} GROUP BY tag, is_mixed ORDER BY max(updated_at) DESC"""
        return self._db.rows(Sums, query, self._channel, _json(devices))

    def sums_by_device(self) -> dict[str, Sums]:
        """On each one's active content, or else the last that had episodes. Mixed if need be."""
        query = """SELECT name, active_tag, coalesce((SELECT tag FROM tallies WHERE channel = ?1
                AND device = name AND episodes > 0 ORDER BY run DESC, serial DESC LIMIT 1), x'')
            FROM devices WHERE channel = ?1"""
        wanted = self._db.rows(tuple[str, bytes, bytes], query, self._channel)
        # Few contents are in use at once, so this reads few of each device's totals.
        query = f"""SELECT device, tag, is_mixed, {_SUMS} FROM tallies INDEXED BY tallies_by_content
            WHERE channel = ? AND tag = ? AND episodes > 0
            GROUP BY device, is_mixed ORDER BY is_mixed DESC"""
        found = {
            (sums.device, tag): sums
            for tag in {tag for _, *tags in wanted for tag in tags}
            for sums in self._db.rows(Sums, query, self._channel, tag)
        }
        best = (
            found.get((name, active)) or found.get((name, last)) for name, active, last in wanted
        )
        return {sums.device: sums for sums in best if sums}

    def events(self, devices: Collection[str], limit: int) -> list[DeviceEvent]:
        """Newest first."""
        query = f"""SELECT device, at, kind, version, reason FROM events WHERE id IN (SELECT id
            FROM events WHERE channel = ?1 AND {_AMONG} ORDER BY id DESC LIMIT ?3)
            ORDER BY id DESC"""
        return self._db.rows(DeviceEvent, query, self._channel, _json(devices), limit)

    def _runs(self) -> str:
        if self._db.exists("sqlite_master WHERE name = 'runs'"):
            return "runs"
        columns = ("channel", "name", "instance", "began_at", "duplicated_at")
        return f"(SELECT {', '.join(f'NULL AS {name}' for name in columns)}) runs"

    def _with_software(self) -> str:
        if self._db.exists("sqlite_master WHERE name = 'software'"):
            return "devices LEFT JOIN software USING (channel, name, instance)"
        return "devices JOIN (SELECT NULL AS software, NULL AS newest_format)"


def _json(names: Collection[str]) -> str:
    return msgspec.json.encode(list(names)).decode()
