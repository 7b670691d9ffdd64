"""Opens a fleet's SQLite files, and turns their failures into the project's errors."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from edge_pulse.catalogue.schema import CATALOGUE, Schema
from edge_pulse.errors import StoreError

_BUSY_TIMEOUT_S = 120.0
# SQLite has no checksums. Damage can give a value another type, or make an error quote bad text.
_DAMAGE = (msgspec.ValidationError, UnicodeDecodeError)
_FAILURES = (sqlite3.Error, *_DAMAGE)


class Database:
    """One connection, for one thread at a time."""

    def __init__(
        self, connection: sqlite3.Connection, name: str, schema: Schema = CATALOGUE
    ) -> None:
        self._connection, self._name = connection, name
        connection.isolation_level = None
        with self.reading() as database:
            if _format_of(database) == len(schema.migrations):
                return
        with self.writing() as database:
            found = _format_of(database)
            if not 0 <= found <= len(schema.migrations):
                raise StoreError(f"{name} has format {found}; upgrade edge-pulse to read it")
            for migration in schema.migrations[found:]:
                for statement in migration:
                    database.execute(statement)
            database.execute(f"PRAGMA user_version = {len(schema.migrations)}")

    @classmethod
    def open(cls, fleet_folder: Path, schema: Schema = CATALOGUE) -> "Database":
        path = fleet_folder / schema.file
        try:
            if not path.exists():
                os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))  # it holds plain weights
            connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S, check_same_thread=False)
            _use_write_ahead_log(connection)
            connection.execute(f"PRAGMA synchronous = {'FULL' if schema.is_synced else 'NORMAL'}")
            connection.execute(f"PRAGMA journal_size_limit = {16 * 2**20}")
        except (*_FAILURES, OSError) as error:
            raise _explained(str(path), error) from error
        return cls(connection, str(path), schema)

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        yield from self._transaction("BEGIN")

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        yield from self._transaction("BEGIN IMMEDIATE")

    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        try:
            self._connection.execute(begin)
            with self._connection:
                yield self._connection
        except _FAILURES as error:
            raise _explained(self._name, error) from error


def _format_of(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    # This switch ignores the busy timeout, and two processes may open a new fleet at once.
    give_up_at = time.monotonic() + _BUSY_TIMEOUT_S
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if (
                error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY
                or time.monotonic() > give_up_at
            ):
                raise
            time.sleep(0.02)


def _explained(name: str, error: Exception) -> StoreError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if isinstance(error, _DAMAGE):
        code = sqlite3.SQLITE_CORRUPT
    remedy = {
        sqlite3.SQLITE_FULL: "free some room on its disk; nothing was lost",
        sqlite3.SQLITE_BUSY: "another process has held it for too long; try again",
        sqlite3.SQLITE_CORRUPT: "restore it from a backup, or move it away to start a new history",
        sqlite3.SQLITE_NOTADB: "restore it from a backup, or move it away to start a new history",
    }.get(code, "check that the folder is writable and that its disk has room")
    return StoreError(f"cannot use {name} ({error}); {remedy}")
