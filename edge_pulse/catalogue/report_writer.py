"""Stores what a channel's devices report. Trouble with that file never stops the publishing."""

import fcntl
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from typing import NamedTuple

import msgspec

from edge_pulse.catalogue.database import Database, OpenDatabase
from edge_pulse.catalogue.reports import COUNTS, Link, Reports
from edge_pulse.catalogue.schema import ADD_LINKS, ADD_RUNS, ADD_SOFTWARE, REPORTS
from edge_pulse.errors import DamageError, StoreError
from edge_pulse.protocol.publisher.reports import Cursor
from edge_pulse.protocol.reports import Report, ReportBody

MAX_EVENTS_PER_DEVICE = 50
MAX_TOTALS_PER_DEVICE = 200
MAX_UNSAVED = 100_000
_BLAMELESS_S = 5.0  # a broker that shuts down first sends every client's will
_DUPLICATE_TOLD_S = 150.0

_REPORTED = ("held_version", "held_tag", "active_version", "active_tag", "is_stale", *COUNTS)
_COLUMNS = (*Cursor._fields, "is_online", "seen_at", "epoch", *_REPORTED)
_SAVE_DEVICE = (
    f"INSERT INTO devices (channel, name, {', '.join(_COLUMNS)}) "
    f"VALUES (?, ?{', ?' * len(_COLUMNS)}) ON CONFLICT (channel, name) DO UPDATE SET "
    + ", ".join(f"earlier_{c} = earlier_{c} + (run != excluded.run) * {c}" for c in COUNTS)
    + "".join(f", {column} = excluded.{column}" for column in _COLUMNS)
)
_SAVE_RUN = """INSERT INTO runs VALUES (?, ?, ?, ?, NULL) ON CONFLICT (channel, name) DO UPDATE
    SET instance = excluded.instance, began_at = excluded.began_at
    WHERE instance != excluded.instance"""


class _Known(NamedTuple):
    cursor: Cursor
    is_online: bool
    active_version: int
    is_stale: bool
    rejected: tuple[int | None, bytes | None, str | None]
    described: bytes | None = None  # the instance whose software is stored
    displaced: Cursor | None = None  # of the run before, if that never said that it had stopped
    duplicated_at: float = -inf


_NEVER_SEEN = _Known(Cursor(b"", 0, 0, 0), False, 0, False, (None, None, None))


class SetAside(StoreError):
    """The file was damaged, and the next call starts a new one."""


class ReportWriter:
    """For the holder of the channel's lease. `save` opens the file, and stores what it records."""

    def __init__(
        self,
        fleet_folder: Path,
        channel: str,
        wall_clock: Callable[[], float],
        open_database: OpenDatabase = Database.open,
    ) -> None:
        self._path, self._channel = fleet_folder / REPORTS.file, channel
        self._aside = fleet_folder / f"{REPORTS.file}.damaged"
        self._wall_clock, self._open_database = wall_clock, open_database
        self._database: Database | None = None
        self._inode: int | None = None
        self._known: dict[str, _Known] = {}
        self._unsaved: deque[tuple[str, tuple[object, ...]]] = deque(maxlen=MAX_UNSAVED)
        self._grown: set[str] = set()
        self._losses: deque[tuple[float, str, Cursor]] = deque(maxlen=MAX_UNSAVED)
        self._link: Link | None = None
        self._is_link_saved = True
        self.files_left = 0  # how often it has had to start a new file

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved) or not self._is_link_saved or self._database is None

    @property
    def lost_at(self) -> float:
        """When a damaged file was last set aside, by any process."""
        with suppress(OSError):
            return self._aside.stat().st_mtime
        return -inf

    def cursor(self, device: str) -> Cursor | None:
        return self._known[device].cursor if device in self._known else None

    def may_have_rival(self, device: str) -> bool:
        known = self._known[device]
        is_told = self._wall_clock() <= known.duplicated_at + _DUPLICATE_TOLD_S
        return known.displaced is not None and not is_told

    def cursors(self) -> dict[str, Cursor]:
        """Of every device that has reported, the online ones last."""
        ordered = sorted(self._known.items(), key=lambda item: item[1].is_online)
        return {name: known.cursor for name, known in ordered}

    def record(self, device: str, report: Report, body: ReportBody) -> bool:
        before, now = self._known.get(device, _NEVER_SEEN), self._wall_clock()
        cursor = Cursor(report.instance, report.run, report.sequence, report.connection)
        rejection = body.rejection
        rejected = msgspec.structs.astuple(rejection) if rejection else before.rejected
        is_news = rejected != before.rejected
        displaced = before.displaced
        if before.cursor.instance != report.instance:
            displaced = before.cursor if before.is_online else None
        self._known[device] = _Known(
            cursor,
            not report.is_last,
            body.active_version,
            body.is_stale,
            rejected,
            report.instance,
            displaced,
            before.duplicated_at,
        )
        values = (getattr(body, name) for name in _REPORTED)
        self._queue(_SAVE_DEVICE, device, *cursor, not report.is_last, now, report.epoch, *values)
        if before.described != report.instance:
            software = report.instance, report.software, report.newest_format
            self._queue("REPLACE INTO software VALUES (?, ?, ?, ?, ?)", device, *software)
            self._queue(_SAVE_RUN, device, report.instance, now)
        for totals in body.episode_totals:
            self._grown.add(device)
            self._queue(
                "INSERT OR REPLACE INTO tallies VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                device,
                report.run,
                *msgspec.structs.astuple(totals),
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
            self._losses.append((self._wall_clock(), device, self._known[device].cursor))

    def record_rival(self, device: str, report: Report) -> bool:
        known, now = self._known[device], self._wall_clock()
        earlier = known.displaced
        if not (earlier and earlier.instance == report.instance and known.is_online):
            return False
        if report.is_last or report.sequence <= earlier.sequence:
            return False
        displaced = earlier._replace(sequence=report.sequence)
        self._known[device] = known._replace(displaced=displaced, duplicated_at=now)
        query = "UPDATE runs SET duplicated_at = ?3 WHERE channel = ?1 AND name = ?2"
        self._queue(query, device, now)
        if is_news := now > known.duplicated_at + _DUPLICATE_TOLD_S:
            self._event(device, "duplicate")
        return is_news

    def record_link(self, holder: str, is_connected: bool, problem: str = "") -> None:
        before, now = self._link, self._wall_clock()
        goes_on = before and not before.is_connected and not is_connected
        link = Link(holder, is_connected, before.since if before and goes_on else now, problem)
        if link != before:
            self._link, self._is_link_saved = link, False
        while not is_connected and self._losses and self._losses[-1][0] > now - _BLAMELESS_S:
            self._take_back_loss(*self._losses.pop()[1:])

    def _take_back_loss(self, device: str, cursor: Cursor) -> None:
        if self._known[device].cursor == cursor:  # or a report has said more since
            self._known[device] = self._known[device]._replace(is_online=True)
            self._queue("UPDATE devices SET is_online = 1 WHERE channel = ? AND name = ?", device)
            self._queue(
                "DELETE FROM events WHERE id = (SELECT max(id) FROM events WHERE channel = ?1 "
                "AND device = ?2) AND kind = 'offline'",
                device,
            )

    def save(self) -> None:
        """If this raises StoreError, the next call tries again."""
        with self._opened() as database:
            if self._is_link_saved and not self._unsaved:
                return
            with database.writing():
                for table in (ADD_SOFTWARE, ADD_RUNS, ADD_LINKS):
                    database.run(table)
                if self._link and not self._is_link_saved:
                    row = self._channel, *self._link
                    database.run("REPLACE INTO links VALUES (?, ?, ?, ?, ?)", *row)
                for statement, values in self._unsaved:
                    database.run(statement, *values)
                for device in self._grown:
                    whose = "channel = ? AND device = ?", self._channel, device
                    database.keep_last(MAX_EVENTS_PER_DEVICE, "events", *whose)
                    database.keep_last(MAX_TOTALS_PER_DEVICE, "tallies", *whose)
        self._unsaved.clear()
        self._grown.clear()
        self._is_link_saved = True

    @contextmanager
    def reading(self) -> Iterator[Reports]:
        with self._opened() as database, database.reading():
            yield Reports(database, self._channel)

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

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

    @contextmanager
    def _opened(self) -> Iterator[Database]:
        if self._database and self._inode != _inode_of(self._path):
            self._start_over()  # an operator, or another channel's publisher, has moved the file
        try:
            yield self._database or self._open()
        except DamageError as error:
            self._set_aside()
            cause = error.__cause__ or "it has no format"
            raise SetAside(
                f"{self._path} was damaged ({cause}), and is now {self._aside.name}; "
                "devices will report again, but their earlier events and returns are lost"
            ) from error

    def _open(self) -> Database:
        self._inode = _inode_of(self._path)
        database = self._open_database(self._path.parent, REPORTS)
        self._inode = self._inode or _inode_of(self._path)
        try:
            stored = Reports(database, self._channel).devices()
        except StoreError:
            database.close()
            raise
        for row in stored:
            cursor = Cursor(row.instance, row.run, row.sequence, row.connection)
            rejected = row.rejected_version, row.rejected_tag, row.rejection
            known = _Known(
                cursor, bool(row.is_online), row.active_version, bool(row.is_stale), rejected
            )
            self._known.setdefault(row.name, known)
        self._database = database
        return database

    def _start_over(self) -> None:
        """All that devices say is news to a new file. Their cursors still defeat replays."""
        self.close()
        self.files_left += 1
        self._losses.clear()
        self._is_link_saved = self._link is None
        self._known = {n: _NEVER_SEEN._replace(cursor=k.cursor) for n, k in self._known.items()}

    def _set_aside(self) -> None:
        try:
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)  # another channel's publisher may be doing this
                if self._inode == _inode_of(self._path):
                    for log in ("-wal", "-shm"):  # first, or a new file could get the old log
                        Path(f"{self._path}{log}").unlink(missing_ok=True)
                    self._path.replace(self._aside)
                    os.utime(self._aside, (self._wall_clock(),) * 2)
            finally:
                os.close(folder)
        except OSError as error:
            raise StoreError(
                f"{self._path} is damaged, and cannot be moved ({error.strerror}); {REPORTS.remedy}"
            ) from error
        self._start_over()


def _inode_of(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_ino
    return None
