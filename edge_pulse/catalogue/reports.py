"""Keeps what a channel's devices reported, in a file apart from the catalogue.

Apart, so that a long publish does not hold up reports, and reports need not be synced one by one.
"""

from collections import deque
from collections.abc import Callable
from sqlite3 import Connection
from typing import NamedTuple

import msgspec

from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.schema import Schema
from edge_pulse.protocol.publisher.reports import Cursor
from edge_pulse.protocol.reports import Report, ReportBody

MAX_EVENTS_PER_DEVICE = 50
MAX_TOTALS_PER_DEVICE = 200
MAX_UNSAVED = 100_000

REPORTS = Schema(
    "reports.sqlite",
    is_synced=False,
    migrations=(
        (
            # The four counts are those of this run; `earlier_*` sum the runs before it.
            """CREATE TABLE devices (
                channel TEXT NOT NULL, name TEXT NOT NULL, instance BLOB NOT NULL,
                run INTEGER NOT NULL, sequence INTEGER NOT NULL, connection INTEGER NOT NULL,
                is_online INTEGER NOT NULL, seen_at REAL NOT NULL, epoch INTEGER NOT NULL,
                held_version INTEGER NOT NULL, held_tag BLOB NOT NULL,
                active_version INTEGER NOT NULL, active_tag BLOB NOT NULL,
                is_stale INTEGER NOT NULL,
                bytes_received INTEGER NOT NULL, bytes_sent INTEGER NOT NULL,
                whole_bytes INTEGER NOT NULL, missed_deadlines INTEGER NOT NULL,
                earlier_bytes_received REAL NOT NULL DEFAULT 0,
                earlier_bytes_sent REAL NOT NULL DEFAULT 0,
                earlier_whole_bytes REAL NOT NULL DEFAULT 0,
                earlier_missed_deadlines REAL NOT NULL DEFAULT 0,
                rejected_version INTEGER, rejected_tag BLOB, rejection TEXT, rejected_at REAL,
                PRIMARY KEY (channel, name))""",
            """CREATE TABLE tallies (
                channel TEXT NOT NULL, device TEXT NOT NULL, run INTEGER NOT NULL,
                serial INTEGER NOT NULL, tag BLOB NOT NULL, is_mixed INTEGER NOT NULL,
                episodes INTEGER NOT NULL, mean_return REAL NOT NULL,
                squared_deviations REAL NOT NULL, falls INTEGER NOT NULL, updated_at REAL NOT NULL,
                PRIMARY KEY (channel, device, run, serial))""",
            "CREATE INDEX tallies_by_content ON tallies (channel, tag)",
            # Kinds: online, offline, stopped, activated, rejected, stale, fresh.
            """CREATE TABLE events (
                id INTEGER PRIMARY KEY, channel TEXT NOT NULL, device TEXT NOT NULL,
                at REAL NOT NULL, kind TEXT NOT NULL, version INTEGER NOT NULL,
                reason TEXT NOT NULL)""",
            "CREATE INDEX events_by_device ON events (channel, device, id)",
        ),
    ),
)

_COUNTS = ("bytes_received", "bytes_sent", "whole_bytes", "missed_deadlines")
_VITALS = ("held_version", "held_tag", "active_version", "active_tag", "is_stale", *_COUNTS)
_COLUMNS = (*Cursor._fields, "is_online", "seen_at", "epoch", *_VITALS)
_SAVE_DEVICE = (
    f"INSERT INTO devices (channel, name, {', '.join(_COLUMNS)}) "
    f"VALUES (?, ?{', ?' * len(_COLUMNS)}) ON CONFLICT (channel, name) DO UPDATE SET "
    + ", ".join(f"earlier_{c} = earlier_{c} + (run != excluded.run) * {c}" for c in _COUNTS)
    + "".join(f", {column} = excluded.{column}" for column in _COLUMNS)
)


class _Known(NamedTuple):
    cursor: Cursor
    is_online: bool
    active_version: int
    is_stale: bool
    rejected: tuple[int | None, bytes | None, str | None]


_NEVER_SEEN = _Known(Cursor(b"", 0, 0, 0), False, 0, False, (None, None, None))
_Row = tuple[str, bytes, int, int, int, int, int, int, int | None, bytes | None, str | None]


class ReportWriter:
    """For the process that holds the channel's lease. What it records is stored by `save`."""

    def __init__(self, database: Database, channel: str, wall_clock: Callable[[], float]) -> None:
        self._database, self._channel, self._wall_clock = database, channel, wall_clock
        self._unsaved: deque[tuple[str, tuple[object, ...]]] = deque(maxlen=MAX_UNSAVED)
        self._grown: set[str] = set()
        with database.reading() as sql:
            found = sql.execute(
                "SELECT name, instance, run, sequence, connection, is_online, active_version, "
                "is_stale, rejected_version, rejected_tag, rejection FROM devices "
                "WHERE channel = ?",
                (channel,),
            )
            rows = msgspec.convert(found.fetchall(), list[_Row], builtin_types=[bytes])
        self._known = {
            row[0]: _Known(Cursor(*row[1:5]), bool(row[5]), row[6], bool(row[7]), row[8:])
            for row in rows
        }

    def cursor(self, device: str) -> Cursor | None:
        return self._known[device].cursor if device in self._known else None

    def record(self, device: str, report: Report, body: ReportBody) -> bool:
        before, now = self._known.get(device, _NEVER_SEEN), self._wall_clock()
        cursor = Cursor(report.instance, report.run, report.sequence, report.connection)
        rejection = body.rejection
        rejected = msgspec.structs.astuple(rejection) if rejection else before.rejected
        is_news = rejected != before.rejected
        self._known[device] = _Known(
            cursor, not report.is_last, body.active_version, body.is_stale, rejected
        )
        values = (getattr(body, name) for name in _VITALS)
        self._queue(_SAVE_DEVICE, device, *cursor, not report.is_last, now, report.epoch, *values)
        for tally in body.episode_totals:
            self._grown.add(device)
            self._queue(
                "INSERT OR REPLACE INTO tallies VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                device,
                report.run,
                *msgspec.structs.astuple(tally),
                now,
            )
        if not before.is_online or before.cursor.run != report.run:
            self._event(device, "online")
        if is_news and rejection:
            self._event(device, "rejected", rejection.version, rejection.reason)
            self._queue(
                "UPDATE devices SET rejected_version = ?3, rejected_tag = ?4, rejection = ?5, "
                "rejected_at = ?6 WHERE channel = ?1 AND name = ?2",
                device,
                *rejected,
                now,
            )
        if body.active_version not in (0, before.active_version):
            self._event(device, "activated", body.active_version)
        if body.is_stale != before.is_stale:
            self._event(device, "stale" if body.is_stale else "fresh")
        if report.is_last:
            self._event(device, "stopped")
        return is_news

    def record_loss(self, device: str) -> None:
        if self._known[device].is_online:
            self._known[device] = self._known[device]._replace(is_online=False)
            self._queue("UPDATE devices SET is_online = 0 WHERE channel = ? AND name = ?", device)
            self._event(device, "offline")

    def save(self) -> None:
        """If this raises StoreError, the next call tries again."""
        if not self._unsaved:
            return
        with self._database.writing() as sql:
            for statement, values in self._unsaved:
                sql.execute(statement, values)
            for device in self._grown:
                self._prune(sql, device)
        self._unsaved.clear()
        self._grown.clear()

    def _event(self, device: str, kind: str, version: int = 0, reason: str = "") -> None:
        self._grown.add(device)
        self._queue(
            "INSERT INTO events (channel, device, at, kind, version, reason) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            device,
            self._wall_clock(),
            kind,
            version,
            reason,
        )

    def _queue(self, statement: str, device: str, *values: object) -> None:
        self._unsaved.append((statement, (self._channel, device, *values)))

    def _prune(self, sql: Connection, device: str) -> None:
        for table, most in (("events", MAX_EVENTS_PER_DEVICE), ("tallies", MAX_TOTALS_PER_DEVICE)):
            sql.execute(
                f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} "
                "WHERE channel = ? AND device = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                (self._channel, device, most),
            )
