"""The log of who changed what. Publishing is logged apart, so that it cannot push the rest out."""

import getpass
import os
import socket
from collections.abc import Callable, Iterator
from typing import NamedTuple

from edge_pulse.catalogue.database import Database
from edge_pulse.events import printable

PUBLISH = "publish"
MAX_AUDIT_ENTRIES = 100_000
_MAX_WHO_CHARS = 200


def operator() -> str:
    """Who is acting, by their own word."""
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid {os.getuid()}"
    who = os.environ.get("EDGE_PULSE_OPERATOR") or f"{user}@{socket.gethostname()}"
    return printable(who)[:_MAX_WHO_CHARS]


class AuditEntry(NamedTuple):
    at: float
    who: str
    action: str
    channel: str | None  # None for what concerns the whole fleet
    target: str
    version: int | None
    detail: str


class Audit:
    def __init__(self, database: Database, wall_clock: Callable[[], float]) -> None:
        self._db, self._wall_clock = database, wall_clock

    def append(
        self,
        who: str,
        action: str,
        channel: str | None,
        target: str = "",
        version: int | None = None,
        detail: str = "",
    ) -> int:
        """Return the entry's id."""
        entry = AuditEntry(self._wall_clock(), who, action, channel, target, version, detail)
        with self._db.writing():
            self._db.run("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", *entry)
            [added] = self._db.column(int, "SELECT last_insert_rowid()")
            self._db.run("DELETE FROM audit WHERE id <= ?", added - MAX_AUDIT_ENTRIES)
        return added

    def entries(self) -> Iterator[AuditEntry]:
        """Publishes too, newest first. Read them within a transaction."""
        return self._db.stream(
            AuditEntry,
            """SELECT at, who, action, channel, target, version, detail FROM (
                SELECT at, who, action, channel, target, version, detail, id AS place FROM audit
                UNION ALL SELECT at, who, ?1, channel, '', version, '', version FROM published)
            ORDER BY at DESC, action = ?1, place DESC""",
            PUBLISH,
        )

    def recent(self, channel: str, limit: int) -> list[AuditEntry]:
        """Of a channel and of the whole fleet, without publishes. Newest first."""
        return self._newest("coalesce(channel, ?1) = ?1", channel, limit)

    def rollbacks(self, channel: str) -> list[AuditEntry]:
        """The last hundred of the whole channel, newest first."""
        return self._newest("channel = ?1 AND action = 'rollback' AND target = ''", channel, 100)

    def last_assignments(self, channel: str) -> list[AuditEntry]:
        """For each target, the last entry that changed what it runs."""
        last = """SELECT max(id) FROM audit WHERE channel = ?1
            AND action IN ('pin', 'unpin', 'rollback', 'rollout_promoted')
            AND detail NOT GLOB 'from version *, canaries only*' GROUP BY target"""
        return self._newest(f"id IN ({last})", channel, -1)

    def _newest(self, where: str, channel: str, limit: int) -> list[AuditEntry]:
        query = f"SELECT {', '.join(AuditEntry._fields)} FROM audit WHERE {where} ORDER BY id DESC"
        return self._db.rows(AuditEntry, f"{query} LIMIT ?2", channel, limit)

    def actions(self) -> list[str]:
        return self._db.column(str, "SELECT DISTINCT action FROM audit")

    def targets(self) -> list[str]:
        return self._db.column(str, "SELECT DISTINCT target FROM audit WHERE target != ''")

    def channels(self) -> list[str]:
        return self._db.column(
            str,
            "SELECT channel FROM published UNION SELECT channel FROM audit WHERE channel NOT NULL",
        )
