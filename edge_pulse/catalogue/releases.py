"""One channel's releases in the fleet's catalogue, and the cheapest route between two of them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from sqlite3 import Connection
from typing import NamedTuple

import msgspec

from edge_pulse import codec
from edge_pulse.catalogue.audit import MAX_PUBLISHED_ENTRIES
from edge_pulse.catalogue.cache import ContentCache
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.versions import Content, Shelf
from edge_pulse.codec import EMPTY, TensorSet
from edge_pulse.errors import PatchError, StoreError
from edge_pulse.protocol.messages import MAX_PATCHES, MAX_VERSION, NO_BASE
from edge_pulse.protocol.publisher.plan import Entry, Route
from edge_pulse.protocol.reports import tag_of

MAX_REPLAY = 32  # patches between two stored snapshots
_PART_BYTES = 8 * 2**20
_ANY_SIZE = 2**62  # our own patches; the size was checked when they were published


@dataclass(frozen=True)
class History:
    """How much of the past is kept for devices that are behind. The newest is always kept."""

    releases: int = 64
    max_bytes: int = 2**30


class _Row(NamedTuple):
    version: int
    digest: bytes
    patch_bytes: int | None
    snapshot_bytes: int | None

    @property
    def entry(self) -> Entry:
        return Entry(self.version, self.digest, self.patch_bytes or self.snapshot_bytes or 0)


class Catalogue:
    only_snapshots = False  # a benchmark sets this on the class, for its baseline

    def __init__(
        self,
        database: Database,
        channel: str,
        history: History,
        contents: ContentCache,
        wall_clock: Callable[[], float],
        who: str = "",
    ) -> None:
        self.database, self.channel, self._history = database, channel, history
        self._contents, self.wall_clock, self._who = contents, wall_clock, who
        self.shelf = Shelf(channel)

    def newest(self) -> Entry | None:
        with self.database.reading() as sql:
            return self.newest_in(sql)

    def newest_in(self, sql: Connection) -> Entry | None:
        rows = self._rows(sql, limit=1)
        return rows[0].entry if rows else None

    def oldest_in(self, sql: Connection) -> Entry | None:
        rows = self._rows(sql)
        return rows[0].entry if rows else None

    def newest_content(self) -> tuple[Entry, TensorSet] | None:
        with self.database.reading() as sql:
            rows = self._rows(sql)
            return (rows[-1].entry, self._content(sql, rows, len(rows) - 1)) if rows else None

    def contents(self) -> Iterator[TensorSet]:
        """Yield every release that is still kept, oldest first."""
        with self.database.reading() as sql:
            rows = self._rows(sql)
            for index in range(len(rows)):
                yield self._content(sql, rows, index)

    def add(self, build: Callable[[TensorSet], TensorSet]) -> Entry:
        """Store `build(previous content)` as the next version."""
        with self.database.writing() as sql:
            return self._add(sql, build)

    def reissue_above(self, sql: Connection, version: int) -> None:
        """Number all later releases above `version`, and repeat the newest there."""
        self.raise_floor(sql, version)
        rows = self._rows(sql)
        if rows and rows[-1].version <= version:
            content = self._content(sql, rows, len(rows) - 1)
            self._add(sql, lambda _: content)

    def raise_floor(self, sql: Connection, version: int) -> None:
        sql.execute(
            "INSERT INTO floors VALUES (?, ?) "
            "ON CONFLICT (channel) DO UPDATE SET version = max(version, excluded.version)",
            (self.channel, version),
        )

    def top_version(self, sql: Connection) -> int:
        found = sql.execute(
            "SELECT version FROM floors WHERE channel = ?1 "
            "UNION ALL SELECT coalesce(max(version), 0) FROM releases WHERE channel = ?1",
            (self.channel,),
        )
        return max(msgspec.convert([version for (version,) in found], list[int]))

    def next_version(self, sql: Connection) -> int:
        version = self.top_version(sql) + 1
        if version > MAX_VERSION:
            raise StoreError(f"channel {self.channel!r} has no versions left; use another channel")
        return version

    def alias(self, sql: Connection, content: Content) -> int:
        """Issue a content again, above every version so far."""
        version = self.next_version(sql)
        self.raise_floor(sql, version)
        self.shelf.add_alias(sql, version, content)
        return version

    def keep(self, sql: Connection, content: Content, was_stable: bool = False) -> None:
        """Store a snapshot that the history's pruning leaves alone."""
        if self.shelf.kept_with(sql, content.digest) is None:
            snapshot = codec.encode(EMPTY, self.tensors(sql, content.digest))
            self._add_blob(sql, content.origin, "kept", snapshot)
        self.shelf.note_kept(sql, content, was_stable)

    def tensors(self, sql: Connection, digest: bytes) -> TensorSet:
        if (content := self._contents.get(digest)) is not None:
            return content
        if kept := self.shelf.kept_with(sql, digest):
            with suppress(PatchError):
                blob = self._blob(sql, kept.origin, "kept")
                content = codec.decode(EMPTY, blob, max_bytes=_ANY_SIZE)
                if content.digest == digest:
                    self._contents.put(content, is_newest=False)
                    return content
        rows = self._rows(sql)
        index = max((i for i, row in enumerate(rows) if row.digest == digest), default=None)
        if index is None:
            raise StoreError(
                f"a release that channel {self.channel!r} is to run is damaged in the catalogue; "
                "pin or publish another, or restore the fleet folder from a backup"
            )
        return self._content(sql, rows, index)

    def route(self, base: bytes, version: int) -> Route | None:
        with self.database.reading() as sql:
            rows = self._rows(sql)
            end = next((i for i, row in enumerate(rows) if row.version == version), None)
            found = self.shelf.content_of(sql, version) if end is None else rows[end]
            if found is None:
                return None
            digest = found.digest
            if base == digest:
                return Route(base, digest, [])
            if self.only_snapshots:
                base = NO_BASE
            start = None
            if end is not None:
                oldest = max(end - self._history.releases, 0)
                start = next(
                    (i for i in range(end, oldest - 1, -1) if rows[i].digest == base), None
                )
            if start is None or end is None:
                best = self._direct_route(sql, rows, base, digest)
            else:
                best = self._patched_route(sql, rows, start, end)
                if best and start == end - 1:
                    return best
            # A snapshot is only worth encoding if it has a chance to be smaller.
            usual_bytes = next((r.snapshot_bytes for r in reversed(rows) if r.snapshot_bytes), 0)
            if best and _bytes_of(best) < 0.9 * usual_bytes:
                return best
            snapshot = Route(NO_BASE, digest, [codec.encode(EMPTY, self.tensors(sql, digest))])
            return best if best and _bytes_of(best) < _bytes_of(snapshot) else snapshot

    def _direct_route(
        self, sql: Connection, rows: list[_Row], base: bytes, digest: bytes
    ) -> Route | None:
        """Return one patch that leads backwards, or from or to a kept content."""
        is_recent = any(row.digest == base for row in rows[-self._history.releases - 1 :])
        if not is_recent and self.shelf.kept_with(sql, base) is None:
            return None
        try:
            patch = codec.encode(self.tensors(sql, base), self.tensors(sql, digest))
        except StoreError:
            return None
        return Route(base, digest, [patch])

    def _patched_route(
        self, sql: Connection, rows: list[_Row], start: int, end: int
    ) -> Route | None:
        """Return the stored patches or one direct patch, whichever is smaller."""
        base, digest, steps = rows[start].digest, rows[end].digest, rows[start + 1 : end + 1]
        is_chained = len(steps) <= MAX_PATCHES and all(row.patch_bytes for row in steps)
        if len(steps) > 1 or not is_chained:
            try:
                direct = codec.encode(
                    self._content(sql, rows, start), self._content(sql, rows, end)
                )
            except StoreError:
                return None  # the past is damaged, but a snapshot may still be possible
            if not is_chained or len(direct) <= sum(row.entry.patch_bytes for row in steps):
                return Route(base, digest, [direct])
        return Route(base, digest, [self._blob(sql, row.version, "patch") for row in steps])

    def _add(self, sql: Connection, build: Callable[[TensorSet], TensorSet]) -> Entry:
        rows = self._rows(sql)
        try:
            previous = self._content(sql, rows, len(rows) - 1) if rows else None
        except StoreError:
            previous = None  # damaged history must not stop new releases
        content = build(EMPTY if previous is None else previous)
        version = self.next_version(sql)

        blobs = {} if previous is None else {"patch": codec.encode(previous, content)}
        if previous is None or self._needs_snapshot(rows):
            blobs["snapshot"] = codec.encode(EMPTY, content)
        sizes = {kind: len(blob) for kind, blob in blobs.items()}
        row = _Row(version, content.digest, sizes.get("patch"), sizes.get("snapshot"))
        self._prune(sql, [*rows, row])  # first, so that the new rows reuse the freed pages
        sql.execute(
            "INSERT INTO releases (channel, published_at, version, digest, patch_bytes, "
            "snapshot_bytes) VALUES (?, ?, ?, ?, ?, ?)",
            (self.channel, self.wall_clock(), *row),
        )
        for kind, blob in blobs.items():
            self._add_blob(sql, version, kind, blob)
        sql.execute(
            "INSERT OR REPLACE INTO published VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                self.channel,
                version,
                tag_of(row.digest),
                self.wall_clock(),
                self._who,
                row.entry.patch_bytes,
                content.nbytes,
            ),
        )
        sql.execute(
            "DELETE FROM published WHERE channel = ? AND version <= ?",
            (self.channel, version - MAX_PUBLISHED_ENTRIES),
        )
        self._contents.put(content, is_newest=True)
        return row.entry

    def _needs_snapshot(self, rows: list[_Row]) -> bool:
        last = max((i for i, row in enumerate(rows) if row.snapshot_bytes), default=None)
        if last is None:
            return True  # only damage leaves a history without one
        since = rows[last + 1 :]
        return (
            len(since) + 1 >= min(MAX_REPLAY, self._history.releases)
            or sum(row.entry.patch_bytes for row in since) > self._history.max_bytes / 4
        )

    def _prune(self, sql: Connection, rows: list[_Row]) -> None:
        """Drop the oldest rows, always up to a snapshot, from which the rest can be rebuilt."""
        first, total_bytes = None, 0
        for age, row in enumerate(reversed(rows)):
            total_bytes += (row.patch_bytes or 0) + (row.snapshot_bytes or 0)
            if first and total_bytes > self._history.max_bytes:
                break
            if row.snapshot_bytes:
                first = row.version
                if age >= self._history.releases:
                    break
        for rows_of in ("releases WHERE", "blobs WHERE kind != 'kept' AND"):
            sql.execute(f"DELETE FROM {rows_of} channel = ? AND version < ?", (self.channel, first))

    def _rows(self, sql: Connection, limit: int = -1) -> list[_Row]:
        """Return the newest `limit` rows, oldest first."""
        found = sql.execute(
            "SELECT version, digest, patch_bytes, snapshot_bytes FROM releases "
            "WHERE channel = ? ORDER BY version DESC LIMIT ?",
            (self.channel, limit),
        )
        return msgspec.convert(found.fetchall(), list[_Row], builtin_types=[bytes])[::-1]

    def _content(self, sql: Connection, rows: list[_Row], index: int) -> TensorSet:
        start = index
        while (content := self._contents.get(rows[start].digest)) is None:
            if rows[start].snapshot_bytes or start == 0:
                break
            start -= 1
        try:
            if content is None:
                snapshot = self._blob(sql, rows[start].version, "snapshot")
                content = codec.decode(EMPTY, snapshot, max_bytes=_ANY_SIZE)
            for row in rows[start + 1 : index + 1]:
                patch = self._blob(sql, row.version, "patch")
                content = codec.decode(content, patch, max_bytes=_ANY_SIZE)
            if content.digest != rows[index].digest:
                raise PatchError("its digest is wrong")
        except PatchError as error:
            raise StoreError(
                f"version {rows[index].version} of channel {self.channel!r} is damaged in the "
                f"catalogue ({error}); publish again, or restore the fleet folder from a backup"
            ) from error
        self._contents.put(content, is_newest=index == len(rows) - 1)
        return content

    def _add_blob(self, sql: Connection, version: int, kind: str, blob: bytes) -> None:
        for part, offset in enumerate(range(0, len(blob), _PART_BYTES)):
            sql.execute(
                "INSERT INTO blobs VALUES (?, ?, ?, ?, ?)",
                (self.channel, version, kind, part, blob[offset : offset + _PART_BYTES]),
            )

    def _blob(self, sql: Connection, version: int, kind: str) -> bytes:
        parts = sql.execute(
            "SELECT data FROM blobs WHERE channel = ? AND version = ? AND kind = ? ORDER BY part",
            (self.channel, version, kind),
        )
        # A part of another type is damage, which shows when the patch is decoded.
        return b"".join([data for (data,) in parts if isinstance(data, bytes)])


def _bytes_of(route: Route) -> int:
    return sum(len(patch) for patch in route.patches)
