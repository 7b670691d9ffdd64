"""What a change of trust writes to the catalogue. The keys change first, and never wait for it."""

import logging
import time
from contextlib import closing
from pathlib import Path

from edge_pulse.catalogue.audit import append_audit, operator
from edge_pulse.catalogue.database import Database
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.events import emit

MAX_REASON_CHARS = 500


def checked_reason(reason: str) -> str:
    reason = " ".join(reason.split())
    if len(reason) > MAX_REASON_CHARS:
        raise EdgePulseError(f"the reason is too long; use at most {MAX_REASON_CHARS} characters")
    return reason.encode(errors="replace").decode()


def log_change(folder: Path, action: str, target: str, detail: str) -> None:
    try:
        with closing(Database.open(folder)) as database, database.writing() as sql:
            append_audit(sql, time.time(), operator(), action, None, target, detail=detail)
    except StoreError as error:
        emit("store_error", f"the change is made, but not logged: {error}", logging.WARNING)


def forget_device(folder: Path, name: str, detail: str) -> None:
    """Log a revocation, and drop what a new device of that name must not inherit."""
    with closing(Database.open(folder)) as database, database.writing() as sql:
        sql.execute("DELETE FROM rules WHERE kind IN ('device', 'canary') AND name = ?", (name,))
        sql.execute("DELETE FROM groups WHERE device = ?", (name,))
        sql.execute("UPDATE revision SET number = number + 1")
        append_audit(sql, time.time(), operator(), "revoke", None, name, detail=detail)
