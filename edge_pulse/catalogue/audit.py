"""The log of who changed what. Publishing is logged apart, so that it cannot push the rest out."""

import getpass
import os
import socket
from sqlite3 import Connection

from edge_pulse.events import printable

MAX_AUDIT_ENTRIES = 100_000
MAX_PUBLISHED_ENTRIES = 100_000  # per channel
_MAX_WHO_CHARS = 200


def operator() -> str:
    """Who is acting, by their own word."""
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid {os.getuid()}"
    who = os.environ.get("EDGE_PULSE_OPERATOR") or f"{user}@{socket.gethostname()}"
    return printable(who)[:_MAX_WHO_CHARS]


def append_audit(
    sql: Connection,
    at: float,
    who: str,
    action: str,
    channel: str | None,
    target: str = "",
    version: int | None = None,
    detail: str = "",
) -> None:
    """`channel` is None for what concerns the whole fleet."""
    added = sql.execute(
        "INSERT INTO audit (at, who, action, channel, target, version, detail) "
        "VALUES (?, ?, ?, ?, ?, ?, ?)",
        (at, who, action, channel, target, version, detail),
    )
    sql.execute("DELETE FROM audit WHERE id <= ?", ((added.lastrowid or 0) - MAX_AUDIT_ENTRIES,))
