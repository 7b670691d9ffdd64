"""The ways to connect to one of a fleet's SQLite files, and what their failures mean."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec

from edge_pulse.catalogue.room import NoRoomError, has_room, unwritable
from edge_pulse.catalogue.schema import Schema
from edge_pulse.errors import DamageError, StoreError

_BUSY_TIMEOUT_S = 120.0
_READER_TIMEOUT_S = 5.0
# SQLite has no checksums. Damage can give a value another type, or make an error quote bad text.
_DAMAGE = (msgspec.ValidationError, UnicodeDecodeError)
FAILURES = (sqlite3.Error, *_DAMAGE)
# How SQLite's messages begin. Python 3.10 does not give its codes.
_BUSY, _READ_ONLY = "database is locked", "attempt to write a readonly database"
_FULL, _MAYBE_FULL = "database or disk is full", ("disk I/O error", "unable to open database")
_DAMAGED = ("unsupported file format", "no such table", "no such column")

# A process's connections to a file share the index of its log. One that was made during a
# `look` would inherit that index read-only, for good.
_connecting = threading.RLock()


def _renew_lock() -> None:
    global _connecting
    _connecting = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def connect_writer(path: Path, schema: Schema) -> sqlite3.Connection:
    if not path.exists():  # it holds plain weights
        try:
            os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
        except OSError as error:
            raise unwritable(path.parent, error) from error
    # The switch of the journal ignores the busy timeout, and two may open a new fleet at once.
    return _connect(
        f"{path.absolute().as_uri()}?mode=rw",
        _BUSY_TIMEOUT_S,
        _BUSY,
        "PRAGMA journal_mode = WAL",
        f"PRAGMA synchronous = {'FULL' if schema.is_synced else 'NORMAL'}",
        f"PRAGMA journal_size_limit = {16 * 2**20}",
    )


def connect_reader(path: Path) -> sqlite3.Connection:
    # SQLite needs a write-ahead log, which it cannot make in a read-only folder such as a backup.
    is_frozen = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    uri = f"{path.absolute().as_uri()}?{'immutable=1' if is_frozen else 'mode=rw'}"
    # Unlike mode=ro, this removes the write-ahead log if it is the last to close.
    return _connect(uri, _READER_TIMEOUT_S, _BUSY, "PRAGMA query_only = ON")


@contextmanager
def look(path: Path) -> Iterator[sqlite3.Connection]:
    """One reading transaction that writes no byte, since SQLite indexes the log in memory."""
    has_log = False
    with suppress(OSError):
        has_log = Path(f"{path}-wal").stat().st_size > 0 or Path(f"{path}-shm").exists()
    uri = f"{path.absolute().as_uri()}?{'mode=ro&readonly_shm=1' if has_log else 'immutable=1'}"
    # It is refused as read-only for the moment in which another process tries to make the index.
    with (
        _connecting,
        closing(_connect(uri, _READER_TIMEOUT_S, _READ_ONLY, "BEGIN")) as connection,
    ):
        yield connection


def explained(path: Path, schema: Schema, error: Exception) -> StoreError:
    problem, text = f"cannot use {path} ({error})", str(error)
    is_corrupt = type(error) is sqlite3.DatabaseError  # other failures have its subclasses
    if is_corrupt or isinstance(error, _DAMAGE) or text.startswith(_DAMAGED):
        return DamageError(f"{problem}; {schema.remedy}")
    # The log's index cannot grow: the only sign of a quota, which Python 3.10 does not pass on.
    is_over_quota = getattr(error, "sqlite_errorname", "") == "SQLITE_IOERR_SHMSIZE"
    if (
        is_over_quota
        or text == _FULL
        or (text.startswith(_MAYBE_FULL) and not has_room(path.parent))
    ):
        return NoRoomError(path.parent)
    if text == _BUSY:
        return StoreError(f"{problem}; another process has held it for too long, so try again")
    return StoreError(
        f"{problem}; check that this user may write to it and its folder, and that there is room"
    )


def _connect(uri: str, timeout_s: float, passing: str, *set_up: str) -> sqlite3.Connection:
    """Try again, within the timeout, for as long as it fails with the message `passing`."""
    give_up_at = time.monotonic() + timeout_s
    while True:
        try:
            with _connecting, ExitStack() as on_failure:
                connection = sqlite3.connect(
                    uri, timeout_s, isolation_level=None, check_same_thread=False, uri=True
                )
                on_failure.callback(connection.close)
                for statement in (*set_up, "PRAGMA user_version"):  # which opens the log
                    connection.execute(statement).fetchall()
                on_failure.pop_all()
            return connection
        except sqlite3.OperationalError as error:
            if str(error) != passing or time.monotonic() > give_up_at:
                raise
            time.sleep(0.02)
