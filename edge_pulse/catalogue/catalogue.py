"""The catalogue as a whole: what belongs to the fleet, rather than to one of its channels."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from typing_extensions import Self

from edge_pulse.catalogue.audit import Audit
from edge_pulse.catalogue.database import Database


class Catalogue:
    """For one thread at a time. Each call is a transaction, unless the caller has begun one."""

    def __init__(self, database: Database, wall_clock: Callable[[], float] = time.time) -> None:
        self.database, self.wall_clock = database, wall_clock
        self.audit = Audit(database, wall_clock)

    @classmethod
    def open(cls, fleet_folder: Path) -> Self:
        return cls(Database.open(fleet_folder))

    @classmethod
    def read_only(cls, fleet_folder: Path) -> Self:
        return cls(Database.read_only(fleet_folder))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    def reading(self) -> AbstractContextManager[None]:
        return self.database.reading()

    def writing(self) -> AbstractContextManager[None]:
        return self.database.writing()

    def channels(self) -> list[str]:
        """Those that have releases."""
        return self.database.column(str, "SELECT DISTINCT channel FROM releases")

    def revision(self) -> int:
        """Rises whenever rules, groups or rollout settings change, on any channel."""
        return self.database.column(int, "SELECT max(number) FROM revision")[0]

    def raise_revision(self) -> None:
        self.database.run("UPDATE revision SET number = number + 1")

    def groups(self) -> dict[str, list[str]]:
        """Members by group. A pinned group stays, empty, when its last member is revoked."""
        pinned = self.database.column(str, "SELECT name FROM rules WHERE kind = 'group'")
        members: dict[str, list[str]] = {}
        query = "SELECT name, device FROM groups ORDER BY name, device"
        for name, device in self.database.rows(tuple[str, str], query):
            members.setdefault(name, []).append(device)
        return members | {name: [] for name in pinned if name not in members}

    def pins_of_group(self, group: str) -> dict[str, int]:
        """Versions by channel."""
        query = "SELECT channel, origin FROM rules WHERE kind = 'group' AND name = ? ORDER BY 1"
        return dict(self.database.rows(tuple[str, int], query, group))

    def join_group(self, group: str, device: str) -> None:
        self._change("INSERT INTO groups VALUES (?, ?)", group, device)

    def leave_group(self, group: str, device: str) -> None:
        self._change("DELETE FROM groups WHERE name = ? AND device = ?", group, device)

    def forget_device(self, name: str) -> None:
        """Drop what a new device of that name must not inherit."""
        with self.writing():
            self.database.run("DELETE FROM groups WHERE device = ?", name)
            self._change("DELETE FROM rules WHERE kind IN ('device', 'canary') AND name = ?", name)

    def _change(self, statement: str, *values: object) -> None:
        with self.writing():
            self.database.run(statement, *values)
            self.raise_revision()
