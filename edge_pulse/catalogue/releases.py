"""One channel's releases as patches and snapshots, and the cheapest route between two of them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from edge_pulse import codec
from edge_pulse.bundle.release import action_error_of
from edge_pulse.catalogue.cache import ContentCache
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.schema import ADD_RETENTION
from edge_pulse.catalogue.versions import Content, Publication, Versions
from edge_pulse.codec import EMPTY, TensorSet
from edge_pulse.errors import PatchError, StoreError
from edge_pulse.protocol.messages import MAX_PATCHES, NO_BASE
from edge_pulse.protocol.publisher.plan import Entry, Route
from edge_pulse.protocol.reports import tag_of

MAX_REPLAY = 32  # patches between two stored snapshots
_PART_BYTES = 8 * 2**20
_ANY_SIZE = 2**62  # our own patches; the size was checked when they were published


class Retention(NamedTuple):
    """How much of the past is kept for devices that are behind. The newest is always kept."""

    releases: int
    max_bytes: int


DEFAULT_RETENTION = Retention(releases=64, max_bytes=2**30)


class _Row(NamedTuple):
    version: int
    digest: bytes
    patch_bytes: int | None
    snapshot_bytes: int | None

    @property
    def entry(self) -> Entry:
        return Entry(self.version, self.digest, self.patch_bytes or self.snapshot_bytes or 0)


class Releases:
    def __init__(
        self, database: Database, channel: str, cache: ContentCache, wall_clock: Callable[[], float]
    ) -> None:
        self._db, self._channel, self._cache = database, channel, cache
        self._versions, self._wall_clock = Versions(database, channel), wall_clock

    def retention(self) -> Retention:
        return self._stored_retention() or DEFAULT_RETENTION

    def retain(self, releases: int | None, max_bytes: int | None) -> None:
        """Set the channel's retention for every publisher. None leaves a bound as it is."""
        for column, value in zip(Retention._fields, (releases, max_bytes), strict=True):
            if value and (value := min(value, _ANY_SIZE)) != getattr(self.retention(), column):
                self._db.run(ADD_RETENTION)
                self._db.run(
                    f"INSERT INTO retention (channel, {column}) VALUES (?1, ?2) "
                    f"ON CONFLICT (channel) DO UPDATE SET {column} = ?2",
                    self._channel,
                    value,
                )

    def newest(self) -> Entry | None:
        return next((row.entry for row in self._rows(limit=1)), None)

    def oldest(self) -> Entry | None:
        return next((row.entry for row in self._rows()), None)

    def newest_content(self) -> tuple[Entry, TensorSet] | None:
        with self._db.reading():
            rows = self._rows()
            return (rows[-1].entry, self._content(rows, len(rows) - 1)) if rows else None

    def contents(self, after: int = 0) -> Iterator[tuple[Entry, TensorSet]]:
        """Yield every release of the history above the version `after`, oldest first."""
        with self._db.reading():
            rows = self._rows()
            for index, row in enumerate(rows):
                if row.version > after:
                    yield row.entry, self._content(rows, index)

    def add(self, build: Callable[[TensorSet], TensorSet], who: str = "") -> Entry:
        """Store `build(previous content)` as the next version."""
        newest = None
        with suppress(StoreError):  # damaged history must not stop new releases
            newest = self.newest_content()
        content = build(newest[1] if newest else EMPTY)
        return self._db.write(lambda: self._add(content, who))

    def reissue_above(self, version: int, who: str) -> None:
        """Repeat the newest release under the next version, unless it is above `version`."""
        newest = self.newest()
        if newest and newest.version <= version:
            content = self._db.unlocked(newest.digest, lambda: self._tensors(newest.digest))
            self._add(content, who)

    def keep(self, content: Content, was_stable: bool = False) -> None:
        """Store a snapshot that the history's pruning leaves alone."""
        digest = content.digest
        if self._versions.kept_with(digest) is None:
            snapshot = self._db.unlocked((NO_BASE, digest), lambda: self._snapshot_of(digest))
            self._add_blob(content.origin, "kept", snapshot)
        self._versions.note_kept(content, was_stable)

    def verify(self, digest: bytes) -> None:
        """Raises StoreError unless this content can be rebuilt, as it must be to be served."""
        self._tensors(digest)

    def route(self, base: bytes, version: int) -> Route | None:
        with self._db.reading():
            rows = self._rows()
            end = next((i for i, row in enumerate(rows) if row.version == version), None)
            found = self._versions.content_of(version) if end is None else rows[end]
            if found is None:
                return None
            digest = found.digest
            if base == digest:
                return Route(base, digest, [])
            start = None
            if end is not None:
                oldest = max(end - self.retention().releases, 0)
                start = next(
                    (i for i in range(end, oldest - 1, -1) if rows[i].digest == base), None
                )
            if start is None or end is None:
                best = self._direct_route(rows, base, digest)
            else:
                best = self._patched_route(rows, start, end)
                if best and start == end - 1:
                    return best
            # A snapshot is only worth encoding if it has a chance to be smaller.
            usual_bytes = next((r.snapshot_bytes for r in reversed(rows) if r.snapshot_bytes), 0)
            if best and _bytes_of(best) < 0.9 * usual_bytes:
                return best
            snapshot = Route(NO_BASE, digest, [self._snapshot_of(digest)])
            return best if best and _bytes_of(best) < _bytes_of(snapshot) else snapshot

    def _direct_route(self, rows: list[_Row], base: bytes, digest: bytes) -> Route | None:
        """Return one patch that leads backwards, or from or to a kept content."""
        is_recent = any(row.digest == base for row in rows[-self.retention().releases - 1 :])
        if not is_recent and self._versions.kept_with(base) is None:
            return None
        try:
            patch = codec.encode(self._tensors(base), self._tensors(digest))
        except StoreError:
            return None
        return Route(base, digest, [patch])

    def _patched_route(self, rows: list[_Row], start: int, end: int) -> Route | None:
        """Return the stored patches or one direct patch, whichever is smaller."""
        base, digest, steps = rows[start].digest, rows[end].digest, rows[start + 1 : end + 1]
        is_chained = len(steps) <= MAX_PATCHES and all(row.patch_bytes for row in steps)
        if len(steps) > 1 or not is_chained:
            try:
                direct = codec.encode(self._content(rows, start), self._content(rows, end))
            except StoreError:
                return None  # the past is damaged, but a snapshot may still be possible
            if not is_chained or len(direct) <= sum(row.entry.patch_bytes for row in steps):
                return Route(base, digest, [direct])
        return Route(base, digest, [self._blob(row.version, "patch") for row in steps])

    def _add(self, content: TensorSet, who: str) -> Entry:
        rows, digest, blobs = self._rows(), content.digest, {}
        retention = self._stored_retention() or self._inherited_retention(rows)
        if rows:
            base = rows[-1].digest
            if patch := self._db.unlocked((base, digest), lambda: self._patch(base, content)):
                blobs["patch"] = patch
        if not blobs or _needs_snapshot(rows, retention):
            blobs["snapshot"] = self._db.unlocked(
                (NO_BASE, digest), lambda: codec.encode(EMPTY, content)
            )
        sizes, now = {kind: len(blob) for kind, blob in blobs.items()}, self._wall_clock()
        row = _Row(self._versions.next(), digest, sizes.get("patch"), sizes.get("snapshot"))
        self._prune([*rows, row], retention)  # first, so that the new rows reuse the freed pages
        self._db.run(
            "INSERT INTO releases (channel, published_at, version, digest, patch_bytes, "
            "snapshot_bytes) VALUES (?, ?, ?, ?, ?, ?)",
            self._channel,
            now,
            *row,
        )
        for kind, blob in blobs.items():
            self._add_blob(row.version, kind, blob)
        self._versions.note_published(
            Publication(
                row.version, tag_of(digest), now, who, row.entry.patch_bytes, content.nbytes
            )
        )
        if (error := action_error_of(content)) is not None:
            self._versions.note_action_error(row.version, error)
        self._cache.put(content, is_newest=True)
        return row.entry

    def _stored_retention(self) -> Retention | None:
        if not self._db.exists("sqlite_master WHERE name = 'retention'"):
            return None
        query = (
            "SELECT coalesce(releases, ?), coalesce(max_bytes, ?) FROM retention WHERE channel = ?"
        )
        return next(iter(self._db.rows(Retention, query, *DEFAULT_RETENTION, self._channel)), None)

    def _inherited_retention(self, rows: list[_Row]) -> Retention:
        """Release 0.1.0 stored none, but a history beyond the default shows that one was given."""
        size = sum((row.patch_bytes or 0) + (row.snapshot_bytes or 0) for row in rows)
        is_long = len(rows) > DEFAULT_RETENTION.releases + MAX_REPLAY
        is_large = size > DEFAULT_RETENTION.max_bytes and any(r.snapshot_bytes for r in rows[1:])
        self.retain(len(rows) if is_long else None, size if is_large else None)
        return self.retention()

    def _patch(self, base: bytes, content: TensorSet) -> bytes | None:
        try:
            return codec.encode(self._from_history(base), content)
        except StoreError:
            return None  # a snapshot starts the history anew

    def _snapshot_of(self, digest: bytes) -> bytes:
        return codec.encode(EMPTY, self._tensors(digest))

    def _prune(self, rows: list[_Row], retention: Retention) -> None:
        """Drop the oldest rows, always up to a snapshot, from which the rest can be rebuilt."""
        first, total_bytes = None, 0
        for age, row in enumerate(reversed(rows)):
            total_bytes += (row.patch_bytes or 0) + (row.snapshot_bytes or 0)
            if first and total_bytes > retention.max_bytes:
                break
            if row.snapshot_bytes:
                first = row.version
                if age >= retention.releases:
                    break
        for rows_of in ("releases WHERE", "blobs WHERE kind != 'kept' AND"):
            self._db.run(f"DELETE FROM {rows_of} channel = ? AND version < ?", self._channel, first)

    def _rows(self, limit: int = -1) -> list[_Row]:
        """Return the newest `limit` rows, oldest first."""
        query = (
            "SELECT version, digest, patch_bytes, snapshot_bytes FROM releases "
            "WHERE channel = ? ORDER BY version DESC LIMIT ?"
        )
        return self._db.rows(_Row, query, self._channel, limit)[::-1]

    def _tensors(self, digest: bytes) -> TensorSet:
        if (content := self._cache.get(digest)) is not None:
            return content
        if kept := self._versions.kept_with(digest):
            with suppress(PatchError):
                content = codec.decode(EMPTY, self._blob(kept.origin, "kept"), max_bytes=_ANY_SIZE)
                if content.digest == digest:
                    self._cache.put(content, is_newest=False)
                    return content
        return self._from_history(digest)

    def _from_history(self, digest: bytes) -> TensorSet:
        with self._db.reading():
            rows = self._rows()
            index = max((i for i, row in enumerate(rows) if row.digest == digest), default=None)
            if index is None:
                raise StoreError(
                    f"a release that channel {self._channel!r} is to run is damaged in the "
                    "catalogue; pin or publish another, or restore the fleet folder from a backup"
                )
            return self._content(rows, index)

    def _content(self, rows: list[_Row], index: int) -> TensorSet:
        start = index
        while (content := self._cache.get(rows[start].digest)) is None:
            if rows[start].snapshot_bytes or start == 0:
                break
            start -= 1
        try:
            if content is None:
                snapshot = self._blob(rows[start].version, "snapshot")
                content = codec.decode(EMPTY, snapshot, max_bytes=_ANY_SIZE)
            for row in rows[start + 1 : index + 1]:
                patch = self._blob(row.version, "patch")
                content = codec.decode(content, patch, max_bytes=_ANY_SIZE)
            if content.digest != rows[index].digest:
                raise PatchError("its digest is wrong")
        except PatchError as error:
            raise StoreError(
                f"version {rows[index].version} of channel {self._channel!r} is damaged in the "
                f"catalogue ({error}); publish again, or restore the fleet folder from a backup"
            ) from error
        self._cache.put(content, is_newest=index == len(rows) - 1)
        return content

    def _add_blob(self, version: int, kind: str, blob: bytes) -> None:
        for part, offset in enumerate(range(0, len(blob), _PART_BYTES)):
            row = self._channel, version, kind, part, blob[offset : offset + _PART_BYTES]
            self._db.run("INSERT INTO blobs VALUES (?, ?, ?, ?, ?)", *row)

    def _blob(self, version: int, kind: str) -> bytes:
        # A part of another type is damage, which shows when the patch is decoded.
        query = (
            "SELECT data FROM blobs WHERE channel = ? AND version = ? AND kind = ? "
            "AND typeof(data) = 'blob' ORDER BY part"
        )
        return b"".join(self._db.column(bytes, query, self._channel, version, kind))


def _needs_snapshot(rows: list[_Row], retention: Retention) -> bool:
    last = max((i for i, row in enumerate(rows) if row.snapshot_bytes), default=None)
    if last is None:
        return True  # only damage leaves a history without one
    since = rows[last + 1 :]
    return (
        len(since) + 1 >= min(MAX_REPLAY, retention.releases)
        or sum(row.entry.patch_bytes for row in since) > retention.max_bytes / 4
    )


def _bytes_of(route: Route) -> int:
    return sum(len(patch) for patch in route.patches)
