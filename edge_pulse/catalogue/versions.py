"""A channel's contents by version: those in its history, reissued, or kept beyond it."""

from sqlite3 import Connection
from typing import NamedTuple

import msgspec

MAX_ALIASES = 1024
MAX_SPARES = 4  # former stable releases that no rule names, and as many others

# Every version that can still be served, with the version under which its content was published.
_VERSIONS = """(
    SELECT version, version AS origin, digest FROM releases WHERE channel = ?1
    UNION ALL SELECT origin, origin, digest FROM kept WHERE channel = ?1
    UNION ALL SELECT version, origin, digest FROM rules WHERE channel = ?1
    UNION ALL SELECT version, origin, digest FROM aliases WHERE channel = ?1 AND digest IN (
        SELECT digest FROM releases WHERE channel = ?1
        UNION SELECT digest FROM kept WHERE channel = ?1))"""


class Content(NamedTuple):
    origin: int  # the version under which it was published
    digest: bytes


class Shelf:
    """Each call joins the caller's transaction."""

    def __init__(self, channel: str) -> None:
        self._channel = channel

    def content_of(self, sql: Connection, version: int) -> Content | None:
        return self._content(sql, f"{_VERSIONS} WHERE version = ?2", version)

    def content_with(self, sql: Connection, digest: bytes) -> Content | None:
        return self._content(sql, f"{_VERSIONS} WHERE digest = ?2", digest)

    def kept_with(self, sql: Connection, digest: bytes) -> Content | None:
        return self._content(sql, "kept WHERE channel = ?1 AND digest = ?2", digest)

    def content_before(
        self, sql: Connection, content: Content, only_stable: bool
    ) -> Content | None:
        among = (
            "kept WHERE channel = ?1 AND was_stable AND" if only_stable else f"{_VERSIONS} WHERE"
        )
        return self._content(sql, f"{among} origin < ?2 AND digest != ?3", *content)

    def origins(self, sql: Connection) -> list[int]:
        """The published versions that can still be served, in order."""
        found = sql.execute(f"SELECT DISTINCT origin FROM {_VERSIONS} ORDER BY 1", (self._channel,))
        return msgspec.convert([origin for (origin,) in found], list[int])

    def highest_version_of(self, sql: Connection, digest: bytes) -> int:
        return self._number(sql, f"max(version) FROM {_VERSIONS} WHERE digest = ?2", digest)

    def highest_alias(self, sql: Connection) -> int:
        return self._number(sql, "max(version) FROM aliases WHERE channel = ?1")

    def add_alias(self, sql: Connection, version: int, content: Content) -> None:
        sql.execute("INSERT INTO aliases VALUES (?, ?, ?, ?)", (self._channel, version, *content))
        sql.execute(
            "DELETE FROM aliases WHERE channel = ?1 AND version <= (SELECT version FROM aliases "
            "WHERE channel = ?1 ORDER BY version DESC LIMIT 1 OFFSET ?2)",
            (self._channel, MAX_ALIASES),
        )

    def note_kept(self, sql: Connection, content: Content, was_stable: bool) -> None:
        sql.execute(
            "INSERT INTO kept VALUES (?, ?, ?, ?, (SELECT max(number) FROM revision)) "
            "ON CONFLICT DO UPDATE SET used_at = excluded.used_at, "
            "was_stable = was_stable OR excluded.was_stable",
            (self._channel, *content, was_stable),
        )

    def drop_unused(self, sql: Connection) -> None:
        """Keep what rules name, and a few spares for devices that still hold those."""
        for was_stable in (False, True):
            unused = sql.execute(
                "SELECT origin FROM kept WHERE channel = ?1 AND was_stable = ?2 AND digest NOT IN "
                "(SELECT digest FROM rules WHERE channel = ?1) "
                "ORDER BY used_at DESC LIMIT -1 OFFSET ?3",
                (self._channel, was_stable, MAX_SPARES),
            )
            for (origin,) in unused.fetchall():
                for rows in ("kept WHERE origin", "blobs WHERE kind = 'kept' AND version"):
                    sql.execute(f"DELETE FROM {rows} = ? AND channel = ?", (origin, self._channel))

    def _content(self, sql: Connection, source: str, *values: object) -> Content | None:
        query = f"SELECT origin, digest FROM {source} ORDER BY origin DESC LIMIT 1"
        found = sql.execute(query, (self._channel, *values)).fetchone()
        return msgspec.convert(found, Content, builtin_types=[bytes]) if found else None

    def _number(self, sql: Connection, selection: str, *values: object) -> int:
        found = sql.execute(f"SELECT {selection}", (self._channel, *values)).fetchone()
        return msgspec.convert(found[0] or 0, int)
