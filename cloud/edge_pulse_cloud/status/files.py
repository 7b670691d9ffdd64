"""Looks at a fleet folder's databases without changing them."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.schema import Schema
from edge_pulse.errors import StoreError

_BUSY_TIMEOUT_S = 5.0


@contextmanager
def read_only(folder: Path, schema: Schema) -> Iterator[Database]:
    """A file that nobody has made yet reads as an empty one."""
    path, found = folder / schema.file, 0
    with ExitStack() as stack:
        if path.exists():
            try:
                connection = sqlite3.connect(_uri_of(path), timeout=_BUSY_TIMEOUT_S, uri=True)
                stack.callback(connection.close)
                # Unlike mode=ro, this removes the write-ahead log if it is the last to close.
                connection.execute("PRAGMA query_only = ON")
                found = connection.execute("PRAGMA user_version").fetchone()[0]
            except sqlite3.Error as error:
                raise StoreError(
                    f"cannot read {path} ({error}); check that this user may read it, "
                    "or restore it from a backup"
                ) from error
        if found == 0:
            connection = stack.enter_context(closing(sqlite3.connect(":memory:")))
        elif found != len(schema.migrations):
            is_older = found < len(schema.migrations)
            remedy = "run edge-pulse serve once to convert it" if is_older else "upgrade edge-pulse"
            raise StoreError(f"{path} has format {found}; {remedy}")
        yield Database(connection, str(path), schema)


def _uri_of(path: Path) -> str:
    # SQLite needs a write-ahead log, which it cannot make in a read-only folder such as a backup.
    is_frozen = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    return f"{path.as_uri()}?{'immutable=1' if is_frozen else 'mode=rw'}"
