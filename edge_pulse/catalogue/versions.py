"""What a channel's version numbers stand for: published, reissued, or kept beyond the history."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.schema import ADD_ACTION_ERRORS, ADD_LEAST_FORMATS, ADD_SUBMISSIONS
from edge_pulse.errors import StoreError
from edge_pulse.protocol.messages import COMMON_FORMAT, MAX_VERSION

MAX_ALIASES = 1024
MAX_PUBLISHED_ENTRIES = 100_000  # per channel
MAX_SUBMISSIONS = 10_000  # per channel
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


class Publication(NamedTuple):
    """What is remembered of a release long after its content is gone."""

    version: int
    tag: bytes
    at: float
    who: str
    patch_bytes: int
    whole_bytes: int | None


class Versions:
    def __init__(self, database: Database, channel: str) -> None:
        self._db, self._channel = database, channel

    def top(self) -> int:
        """The highest that was ever issued, or seen elsewhere."""
        return self._highest(
            "SELECT version FROM floors WHERE channel = ?1 "
            "UNION ALL SELECT coalesce(max(version), 0) FROM releases WHERE channel = ?1"
        )

    def next(self) -> int:
        version = self.top() + 1
        if version > MAX_VERSION:
            raise StoreError(f"channel {self._channel!r} has no versions left; use another channel")
        return version

    def raise_floor(self, version: int) -> None:
        self._db.run(
            "INSERT INTO floors VALUES (?, ?) "
            "ON CONFLICT (channel) DO UPDATE SET version = max(version, excluded.version)",
            self._channel,
            version,
        )

    def alias(self, content: Content) -> int:
        """Issue a content again, above every version so far."""
        version = self.next()
        self.raise_floor(version)
        self._db.run("INSERT INTO aliases VALUES (?, ?, ?, ?)", self._channel, version, *content)
        self._db.run(
            "DELETE FROM aliases WHERE channel = ?1 AND version <= (SELECT version FROM aliases "
            "WHERE channel = ?1 ORDER BY version DESC LIMIT 1 OFFSET ?2)",
            self._channel,
            MAX_ALIASES,
        )
        return version

    def highest_alias(self) -> int:
        return self._highest("SELECT coalesce(max(version), 0) FROM aliases WHERE channel = ?1")

    def highest_of(self, digest: bytes) -> int:
        return self._highest(f"SELECT version FROM {_VERSIONS} WHERE digest = ?2", digest)

    def had(self, digest: bytes, by_version: int) -> bool:
        earlier = f"{_VERSIONS} WHERE digest = ?2 AND origin <= ?3"
        return self._db.exists(earlier, self._channel, digest, by_version)

    def content_of(self, version: int) -> Content | None:
        return self._content(f"{_VERSIONS} WHERE version = ?2", version)

    def content_with(self, digest: bytes) -> Content | None:
        return self._content(f"{_VERSIONS} WHERE digest = ?2", digest)

    def kept_with(self, digest: bytes) -> Content | None:
        return self._content("kept WHERE channel = ?1 AND digest = ?2", digest)

    def content_before(self, content: Content, only_stable: bool) -> Content | None:
        among = (
            "kept WHERE channel = ?1 AND was_stable AND" if only_stable else f"{_VERSIONS} WHERE"
        )
        return self._content(f"{among} origin < ?2 AND digest != ?3", *content)

    def origins(self) -> list[int]:
        """The published versions that can still be served, in order."""
        query = f"SELECT DISTINCT origin FROM {_VERSIONS} ORDER BY 1"
        return self._db.column(int, query, self._channel)

    def origin_of(self, version: int = 0, tag: bytes = b"") -> int | None:
        """Either may be left out. One content can have been published under several versions."""
        [(origin,)] = self._db.rows(
            tuple[int | None],
            """SELECT coalesce(
                (SELECT origin FROM aliases WHERE channel = ?1 AND version = ?2
                    AND substr(digest, 1, 8) = coalesce(?3, substr(digest, 1, 8))),
                (SELECT version FROM published WHERE channel = ?1 AND version = ?2
                    AND tag = coalesce(?3, tag)),
                (SELECT max(version) FROM published WHERE channel = ?1 AND tag = ?3))""",
            self._channel,
            version,
            tag or None,
        )
        return origin

    def first_with(self, tag: bytes) -> int | None:
        query = "SELECT min(version) FROM published WHERE channel = ? AND tag = ?"
        return self._db.rows(tuple[int | None], query, self._channel, tag)[0][0]

    def tag_before(self, version: int) -> bytes | None:
        """Of the last release that was published before this one, though it may not be kept."""
        query = """SELECT tag FROM published WHERE channel = ? AND version < ?
            ORDER BY version DESC LIMIT 1"""
        return next(iter(self._db.column(bytes, query, self._channel, version)), None)

    def note_published(self, publication: Publication) -> None:
        channel, too_old = self._channel, publication.version - MAX_PUBLISHED_ENTRIES
        self._db.run(
            "INSERT OR REPLACE INTO published VALUES (?, ?, ?, ?, ?, ?, ?)", channel, *publication
        )
        self._db.run("DELETE FROM published WHERE channel = ? AND version <= ?", channel, too_old)

    def note_action_error(self, version: int, error: float) -> None:
        channel, too_old = self._channel, version - MAX_PUBLISHED_ENTRIES
        self._db.run(ADD_ACTION_ERRORS)
        self._db.run("REPLACE INTO action_errors VALUES (?, ?, ?)", channel, version, error)
        self._db.run(
            "DELETE FROM action_errors WHERE channel = ? AND version <= ?", channel, too_old
        )

    def action_errors(self, versions: Iterable[int]) -> dict[int, float]:
        if not self._db.exists("sqlite_master WHERE name = 'action_errors'"):
            return {}
        query = (
            "SELECT version, error FROM action_errors WHERE channel = ? "
            "AND version IN (SELECT value FROM json_each(?))"
        )
        listed = msgspec.json.encode(list(versions)).decode()
        return dict(self._db.rows(tuple[int, float], query, self._channel, listed))

    def note_least_format(self, tag: bytes, number: int) -> None:
        self._db.run(ADD_LEAST_FORMATS)
        self._db.run("REPLACE INTO least_formats VALUES (?, ?, ?)", self._channel, tag, number)
        self._db.keep_last(MAX_PUBLISHED_ENTRIES, "least_formats", "channel = ?", self._channel)

    def least_format(self, tag: bytes) -> int:
        """The oldest patch format that can carry a content."""
        if not self._db.exists("sqlite_master WHERE name = 'least_formats'"):
            return COMMON_FORMAT
        query = "SELECT format FROM least_formats WHERE channel = ?1 AND tag = ?2"
        return max(self._highest(query, tag), COMMON_FORMAT)

    def note_submitted(self, trainer: str, id: bytes, content: Content) -> None:
        self._db.run(ADD_SUBMISSIONS)
        row = self._channel, trainer, id, *content
        self._db.run("INSERT INTO submissions VALUES (?, ?, ?, ?, ?)", *row)
        self._db.keep_last(MAX_SUBMISSIONS, "submissions", "channel = ?", self._channel)

    def submitted(self, trainer: str, id: bytes | None = None) -> Content | None:
        """The release that a trainer's submission became. Without an id, its last one."""
        if not self._db.exists("sqlite_master WHERE name = 'submissions'"):
            return None
        which, values = ("AND id = ?3", [id]) if id is not None else ("", [])
        rows = f"submissions WHERE channel = ?1 AND trainer = ?2 {which}"
        return self._content(f"(SELECT version AS origin, digest FROM {rows})", trainer, *values)

    def published_count(self) -> int:
        return self._highest("SELECT count(*) FROM published WHERE channel = ?1")

    def newest_published(self, limit: int) -> list[int]:
        query = "SELECT version FROM published WHERE channel = ? ORDER BY version DESC LIMIT ?"
        return self._db.column(int, query, self._channel, limit)

    def publications(self, versions: Iterable[int]) -> list[Publication]:
        """Newest first."""
        return self._db.rows(
            Publication,
            f"SELECT {', '.join(Publication._fields)} FROM published WHERE channel = ? "
            "AND version IN (SELECT value FROM json_each(?)) ORDER BY version DESC",
            self._channel,
            msgspec.json.encode(list(versions)).decode(),
        )

    def note_kept(self, content: Content, was_stable: bool) -> None:
        self._db.run(
            "INSERT INTO kept VALUES (?, ?, ?, ?, (SELECT max(number) FROM revision)) "
            "ON CONFLICT (channel, digest) DO UPDATE SET used_at = excluded.used_at, "
            "was_stable = was_stable OR excluded.was_stable",
            self._channel,
            *content,
            was_stable,
        )

    def drop_unused(self) -> None:
        """Keep what rules name, and a few spares for devices that still hold those."""
        unused = (
            "SELECT origin FROM kept WHERE channel = ?1 AND was_stable = ?2 AND digest NOT IN "
            "(SELECT digest FROM rules WHERE channel = ?1) ORDER BY used_at DESC LIMIT -1 OFFSET ?3"
        )
        for was_stable in (False, True):
            for origin in self._db.column(int, unused, self._channel, was_stable, MAX_SPARES):
                for rows in ("kept WHERE origin", "blobs WHERE kind = 'kept' AND version"):
                    self._db.run(f"DELETE FROM {rows} = ? AND channel = ?", origin, self._channel)

    def _content(self, source: str, *values: object) -> Content | None:
        query = f"SELECT origin, digest FROM {source} ORDER BY origin DESC LIMIT 1"
        return next(iter(self._db.rows(Content, query, self._channel, *values)), None)

    def _highest(self, query: str, *values: object) -> int:
        return max(self._db.column(int, query, self._channel, *values), default=0)
