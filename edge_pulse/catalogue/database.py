"""Opens a fleet's SQLite files, and turns their failures into the project's errors."""

import os
import sqlite3
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from edge_pulse.catalogue.schema import CATALOGUE, Schema
from edge_pulse.errors import DamageError, StoreError

_BUSY_TIMEOUT_S = 120.0
_READER_TIMEOUT_S = 5.0
_MOST_RESTARTS = 8  # after these the lock is kept, so that a busy channel cannot starve a write
# SQLite has no checksums. Damage can give a value another type, or make an error quote bad text.
_DAMAGE = (msgspec.ValidationError, UnicodeDecodeError)
_FAILURES = (sqlite3.Error, *_DAMAGE)

_T = TypeVar("_T")


class _Restart(Exception):
    """Ends a write, so that something slow can be computed without its lock."""

    def __init__(self, key: Hashable, compute: Callable[[], object]) -> None:
        self.key, self.compute = key, compute


class Database:
    """One connection, for one thread at a time. A transaction inside another joins it."""

    def __init__(
        self,
        connection: sqlite3.Connection,
        name: str,
        schema: Schema = CATALOGUE,
        is_read_only: bool = False,
    ) -> None:
        self._connection, self._name, self._schema = connection, name, schema
        self._computed: dict[Hashable, Any] = {}
        self._may_restart = False
        connection.isolation_level = None
        if not is_read_only:
            self._migrate()

    @classmethod
    def open(cls, fleet_folder: Path, schema: Schema = CATALOGUE) -> Self:
        path = fleet_folder / schema.file
        with ExitStack() as on_failure:
            try:
                if not path.exists():  # it holds plain weights
                    os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
                connection = sqlite3.connect(path, _BUSY_TIMEOUT_S, check_same_thread=False)
                on_failure.callback(connection.close)
                _use_write_ahead_log(connection)
                connection.execute(
                    f"PRAGMA synchronous = {'FULL' if schema.is_synced else 'NORMAL'}"
                )
                connection.execute(f"PRAGMA journal_size_limit = {16 * 2**20}")
            except (*_FAILURES, OSError) as error:
                raise _explained(str(path), schema, error) from error
            database = cls(connection, str(path), schema)
            on_failure.pop_all()
        return database

    @classmethod
    def read_only(cls, fleet_folder: Path, schema: Schema = CATALOGUE) -> Self:
        """A file that nobody has made yet reads as an empty one."""
        path, found = fleet_folder / schema.file, 0
        with ExitStack() as unused:
            if path.exists():
                try:
                    connection = sqlite3.connect(_uri_of(path), _READER_TIMEOUT_S, uri=True)
                    unused.callback(connection.close)
                    # Unlike mode=ro, this removes the write-ahead log if it is the last to close.
                    connection.execute("PRAGMA query_only = ON")
                    found = connection.execute("PRAGMA user_version").fetchone()[0]
                except _FAILURES as error:
                    raise StoreError(
                        f"cannot read {path} ({error}); check that this user may read it, "
                        f"or {schema.remedy}"
                    ) from error
            if found == 0:
                return cls(sqlite3.connect(":memory:"), str(path), schema)
            if found != len(schema.migrations):
                convert = "run edge-pulse serve once to convert it"
                remedy = convert if found < len(schema.migrations) else "upgrade edge-pulse"
                raise StoreError(f"{path} has format {found}; {remedy}")
            unused.pop_all()
        return cls(connection, str(path), schema, is_read_only=True)

    def close(self) -> None:
        self._connection.close()

    def reading(self) -> AbstractContextManager[None]:
        return self._transaction("BEGIN")

    def writing(self) -> AbstractContextManager[None]:
        return self._transaction("BEGIN IMMEDIATE")

    def write(self, work: Callable[[], _T]) -> _T:
        """Run `work` in one transaction. It may be undone and run again; see `unlocked`."""
        try:
            while True:
                self._may_restart = len(self._computed) < _MOST_RESTARTS
                try:
                    with self.writing():
                        return work()
                except _Restart as restart:
                    self._computed[restart.key] = restart.compute()
        finally:
            self._computed, self._may_restart = {}, False

    def unlocked(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        """Get something slow within `write`, while other writers, of any channel, go on.

        The transaction is undone, `compute` runs, and the work starts again with its result at
        hand. `key` must name all that the result depends on.
        """
        if key in self._computed:
            result: _T = self._computed[key]
            return result
        if self._may_restart:
            raise _Restart(key, compute)
        return compute()

    def run(self, statement: str, *values: object) -> int:
        """Return how many rows it changed."""
        with self.writing():
            return self._connection.execute(statement, values).rowcount

    def keep_last(self, count: int, table: str, where: str, *values: object) -> None:
        """Bound a table: of the rows that match, delete all but those added last."""
        self.run(
            f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {where} "
            f"ORDER BY rowid DESC LIMIT -1 OFFSET {count:d})",
            *values,
        )

    def stream(self, kind: type[_T], query: str, *values: object) -> Iterator[_T]:
        """Like `rows`, within the caller's transaction, for results that may be left unread."""
        return (msgspec.convert(row, kind) for row in self._connection.execute(query, values))

    def rows(self, kind: type[_T], query: str, *values: object) -> list[_T]:
        try:
            found = self._connection.execute(query, values).fetchall()
            return msgspec.convert(found, list[kind], builtin_types=[bytes])  # type: ignore[valid-type]
        except _FAILURES as error:
            raise _explained(self._name, self._schema, error) from error

    def column(self, kind: type[_T], query: str, *values: object) -> list[_T]:
        return [value for (value,) in self.rows(tuple[kind], query, *values)]  # type: ignore[valid-type]

    def exists(self, source: str, *values: object) -> bool:
        return bool(self.column(int, f"SELECT 1 FROM {source} LIMIT 1", *values))

    def is_intact(self) -> bool:
        return self.column(str, "PRAGMA integrity_check") == ["ok"]

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        try:
            if self._connection.in_transaction:
                yield
            else:
                self._connection.execute(begin)
                with self._connection:
                    yield
        except _FAILURES as error:
            raise _explained(self._name, self._schema, error) from error

    def _migrate(self) -> None:
        if self._missing():
            with self.writing():
                for statement in self._missing():
                    self.run(statement)

    def _missing(self) -> list[str]:
        """The statements that would bring the file up to date."""
        migrations = self._schema.migrations
        [found] = self.column(int, "PRAGMA user_version")
        if not 0 <= found <= len(migrations):
            raise StoreError(f"{self._name} has format {found}; upgrade edge-pulse to read it")
        statements = [statement for migration in migrations[found:] for statement in migration]
        return [*statements, f"PRAGMA user_version = {len(migrations)}"] if statements else []


OpenDatabase = Callable[[Path, Schema], Database]


def _uri_of(path: Path) -> str:
    # SQLite needs a write-ahead log, which it cannot make in a read-only folder such as a backup.
    is_frozen = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    return f"{path.as_uri()}?{'immutable=1' if is_frozen else 'mode=rw'}"


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    # This switch ignores the busy timeout, and two processes may open a new fleet at once.
    give_up_at = time.monotonic() + _BUSY_TIMEOUT_S
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if _code_of(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                raise
            time.sleep(0.02)


def _code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _explained(name: str, schema: Schema, error: Exception) -> StoreError:
    problem, code = f"cannot use {name} ({error})", _code_of(error)
    if isinstance(error, _DAMAGE) or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return DamageError(f"{problem}; {schema.remedy}")
    remedy = {
        sqlite3.SQLITE_FULL: "free some room on its disk; nothing was lost",
        sqlite3.SQLITE_BUSY: "another process has held it for too long; try again",
    }.get(code, "check that the folder is writable and that its disk has room")
    return StoreError(f"{problem}; {remedy}")
