"""Transactions on one of a fleet's SQLite files, whose failures become the project's errors."""

import sqlite3
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from typing_extensions import Self

from edge_pulse.catalogue.connections import (
    FAILURES,
    connect_reader,
    connect_writer,
    explained,
    look,
)
from edge_pulse.catalogue.room import NoRoomError
from edge_pulse.catalogue.schema import CATALOGUE, Schema
from edge_pulse.errors import DamageError, StoreError

_MOST_RESTARTS = 8  # after these the lock is kept, so that a busy channel cannot starve a write

_T = TypeVar("_T")


class _Restart(Exception):
    """Ends a write, so that something slow can be computed without its lock."""

    def __init__(self, key: Hashable, compute: Callable[[], object]) -> None:
        self.key, self.compute = key, compute


class Database:
    """One connection, for one thread at a time. A transaction inside another joins it.

    Even a reader's connection needs room on the disk. While there is none, each transaction tries
    to connect, and then makes do with a `look`.
    """

    def __init__(
        self,
        connection: sqlite3.Connection | Callable[[], sqlite3.Connection],
        name: str,
        schema: Schema = CATALOGUE,
        is_read_only: bool = False,
    ) -> None:
        self._connection, self._path, self._schema = connection, Path(name), schema
        self._look: sqlite3.Connection | None = None
        self._computed: dict[Hashable, Any] = {}
        self._may_restart = False
        if isinstance(connection, sqlite3.Connection):
            connection.isolation_level = None
        if not is_read_only:
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                self._migrate()
                on_failure.pop_all()

    @classmethod
    def open(cls, fleet_folder: Path, schema: Schema = CATALOGUE) -> Self:
        path = fleet_folder / schema.file
        return cls(partial(connect_writer, path, schema), str(path), schema)

    @classmethod
    def read_only(cls, fleet_folder: Path, schema: Schema = CATALOGUE) -> Self:
        """A file that nobody has made yet reads as an empty one."""
        path = fleet_folder / schema.file
        database = cls(partial(connect_reader, path), str(path), schema, is_read_only=True)
        return database._unless_new()

    @classmethod
    @contextmanager
    def untouched(cls, fleet_folder: Path, schema: Schema = CATALOGUE) -> Iterator[Self]:
        """Like `read_only`, for one transaction, but a log that a crash left is not folded in."""
        path = fleet_folder / schema.file
        with ExitStack() as stack:
            if all(Path(f"{path}{part}").exists() for part in ("", "-wal", "-shm")):
                try:
                    connection = stack.enter_context(look(path))
                except FAILURES as error:
                    raise explained(path, schema, error) from error
                database = cls(lambda: connection, str(path), schema, True)._unless_new()
            else:
                database = cls.read_only(fleet_folder, schema)
            with closing(database), database.reading():
                yield database

    @property
    def folder(self) -> Path:
        return self._path.parent

    @property
    def lacks_room(self) -> bool:
        """Whether the disk was too full to connect at the last try."""
        return not isinstance(self._connection, sqlite3.Connection)

    def close(self) -> None:
        if isinstance(self._connection, sqlite3.Connection):
            self._connection.close()

    def reading(self) -> AbstractContextManager[None]:
        return self._transaction(is_writing=False)

    def writing(self) -> AbstractContextManager[None]:
        return self._transaction(is_writing=True)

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
        with self.writing(), self._connected() as connection:
            return connection.execute(statement, values).rowcount

    def keep_last(self, count: int, table: str, where: str, *values: object) -> None:
        """Bound a table: of the rows that match, delete all but those added last."""
        self.run(
            f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {where} "
            f"ORDER BY rowid DESC LIMIT -1 OFFSET {count:d})",
            *values,
        )

    def stream(self, kind: type[_T], query: str, *values: object) -> Iterator[_T]:
        """Like `rows`, within the caller's transaction, for results that may be left unread."""
        with self._connected() as connection:
            return (msgspec.convert(row, kind) for row in connection.execute(query, values))

    def rows(self, kind: type[_T], query: str, *values: object) -> list[_T]:
        with self._connected() as connection:
            found = connection.execute(query, values).fetchall()
            return msgspec.convert(found, list[kind], builtin_types=[bytes])  # type: ignore[valid-type]

    def column(self, kind: type[_T], query: str, *values: object) -> list[_T]:
        return [value for (value,) in self.rows(tuple[kind], query, *values)]  # type: ignore[valid-type]

    def exists(self, source: str, *values: object) -> bool:
        return bool(self.column(int, f"SELECT 1 FROM {source} LIMIT 1", *values))

    def is_intact(self) -> bool:
        return self.column(str, "PRAGMA integrity_check") == ["ok"]

    def verify(self) -> None:
        """Read every page, and look for every table and column. Raises DamageError."""
        if not self.is_intact():
            raise DamageError(f"{self._path} fails SQLite's check; {self._schema.remedy}")
        with closing(self._empty()) as model:
            for table in model.column(str, "SELECT name FROM sqlite_master WHERE type = 'table'"):
                columns = model.column(str, "SELECT name FROM pragma_table_info(?)", table)
                self.exists(f"(SELECT {', '.join(columns)} FROM {table})")

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        try:
            if connection := self._look or self._connect():
                yield connection
                return
            try:
                with look(self._path) as self._look:
                    yield self._look
            finally:
                self._look = None
        except FAILURES as error:
            raise explained(self._path, self._schema, error) from error

    def _connect(self) -> sqlite3.Connection | None:
        if not isinstance(self._connection, sqlite3.Connection):
            try:
                self._connection = self._connection()
            except FAILURES as error:
                if not isinstance(explained(self._path, self._schema, error), NoRoomError):
                    raise
                return None
        return self._connection

    @contextmanager
    def _transaction(self, is_writing: bool) -> Iterator[None]:
        with self._connected() as connection:
            if is_writing and self._look:
                raise NoRoomError(self._path.parent)
            if connection.in_transaction:
                yield
                return
            connection.execute("BEGIN IMMEDIATE" if is_writing else "BEGIN")
            try:
                with connection:
                    yield
            except (NoRoomError, sqlite3.OperationalError):
                if is_writing:  # or a release that did not fit would keep all the room, in the log
                    with suppress(sqlite3.Error):
                        _empty_log(connection)
                raise

    def _empty(self) -> Self:
        return type(self)(sqlite3.connect(":memory:"), str(self._path), self._schema)

    def _unless_new(self) -> Self:
        with ExitStack() as unused:
            unused.callback(self.close)
            if not self._path.exists() or (found := self._format()) == 0:
                return self._empty()
            if found < len(self._schema.migrations):
                remedy = "run edge-pulse serve once to convert it"
                raise StoreError(f"{self._path} has format {found}; {remedy}")
            unused.pop_all()
        return self

    def _format(self) -> int:
        with self.reading():
            [found] = self.column(int, "PRAGMA user_version")
            if found == 0 and self.exists("sqlite_master"):
                raise DamageError(f"{self._path} has tables but no format; {self._schema.remedy}")
        if not 0 <= found <= len(self._schema.migrations):
            raise StoreError(f"{self._path} has format {found}; upgrade edge-pulse to read it")
        return found

    def _migrate(self) -> None:
        if self._missing():
            with self.writing():
                for statement in self._missing():
                    self.run(statement)

    def _missing(self) -> list[str]:
        """The statements that would bring the file up to date."""
        migrations, found = self._schema.migrations, self._format()
        statements = [statement for migration in migrations[found:] for statement in migration]
        return [*statements, f"PRAGMA user_version = {len(migrations)}"] if statements else []


OpenDatabase = Callable[[Path, Schema], Database]


def _empty_log(connection: sqlite3.Connection) -> None:
    """It waits for no reader."""
    [timeout_ms] = connection.execute("PRAGMA busy_timeout").fetchone()
    connection.execute("PRAGMA busy_timeout = 0")
    try:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    finally:
        connection.execute(f"PRAGMA busy_timeout = {timeout_ms:d}")
