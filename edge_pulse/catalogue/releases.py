"""One channel's releases as patches and snapshots, and the cheapest route between two of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from edge_pulse import codec
from edge_pulse.bundle.release import action_error_of
from edge_pulse.catalogue.blobs import Blob, set_aside
from edge_pulse.catalogue.cache import ContentCache
from edge_pulse.catalogue.coding import ANY_SIZE, Coder, heap_trimmed, least_format_of
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.positions import Positions
from edge_pulse.catalogue.schema import ADD_RETENTION
from edge_pulse.catalogue.versions import Content, Publication, Versions
from edge_pulse.codec import EMPTY, NEWEST_FORMAT, TensorSet
from edge_pulse.errors import EdgePulseError, PatchError, StoreError
from edge_pulse.protocol.messages import (
    COMMON_FORMAT,
    MAX_PATCH_BYTES,
    MAX_PATCHES,
    MAX_STREAMED_BYTES,
    NO_BASE,
    transfer_frames,
)
from edge_pulse.protocol.publisher.plan import Data, Entry, Route, parts_of
from edge_pulse.protocol.reports import tag_of

MAX_REPLAY = 32  # patches between two stored snapshots
_PART_BYTES = 2**20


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


class _Way(NamedTuple):
    """Patches that are stored, or were just encoded."""

    base: bytes
    patches: Sequence[Blob | Data]

    @property
    def size(self) -> int:
        return sum(map(len, self.patches))


class Releases:
    def __init__(
        self, database: Database, channel: str, cache: ContentCache, wall_clock: Callable[[], float]
    ) -> None:
        self._db, self._channel, self._cache = database, channel, cache
        self._versions, self._wall_clock = Versions(database, channel), wall_clock
        self._coder, self.positions = Coder(database.folder), Positions(database, channel)

    def retention(self) -> Retention:
        return self._stored_retention() or DEFAULT_RETENTION

    def retain(self, releases: int | None, max_bytes: int | None) -> None:
        """Set the channel's retention for every publisher. None leaves a bound as it is."""
        for column, value in zip(Retention._fields, (releases, max_bytes), strict=True):
            if value and (value := min(value, ANY_SIZE)) != getattr(self.retention(), column):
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

    def add(
        self,
        build: Callable[[TensorSet], TensorSet],
        who: str = "",
        newest_format: int = NEWEST_FORMAT,
        then: Callable[[Entry], None] = lambda _: None,
    ) -> Entry:
        """Store `build(previous content)` as the next version. Nothing may write to it again.

        `then` runs in the same transaction, which it undoes by raising.
        """
        previous = EMPTY
        with suppress(StoreError):  # damaged history must not stop new releases
            previous = (self.newest_content() or (None, EMPTY))[1]
        content = build(previous)
        del previous  # another writer may overtake it, and it would be one copy more

        def store() -> Entry:
            then(entry := self._add(content, who, newest_format))
            return entry

        return self._db.write(store)

    def patched(self, base: bytes, transfer: Data, max_bytes: int) -> TensorSet:
        """Apply another's transfer to a content of this channel, or to none."""
        return self._coder.apply(self._tensors(base) if base else EMPTY, transfer, max_bytes)

    def stop(self) -> None:
        """Make another thread's long call fail soon. Nothing can be coded afterwards."""
        self._coder.stop()

    def reissue_above(self, version: int, who: str) -> None:
        """Repeat the newest release under the next version, unless it is above `version`."""
        newest = self.newest()
        if newest and newest.version <= version:
            content = self._db.unlocked(newest.digest, lambda: self._tensors(newest.digest))
            self._add(content, who, COMMON_FORMAT)

    def keep(self, content: Content, was_stable: bool = False) -> None:
        """Store a snapshot that the history's pruning leaves alone."""
        digest = content.digest
        if self._versions.kept_with(digest) is None:
            # Release 0.1.0 may be serving the channel, and would take another format for damage.
            snapshot = self._db.unlocked(
                (NO_BASE, digest),
                lambda: self._coder.encode(EMPTY, self._tensors(digest), COMMON_FORMAT),
            )
            self._blob(content.origin, "kept").write(snapshot)
        self._versions.note_kept(content, was_stable)

    def verify(self, digest: bytes) -> None:
        """Raises StoreError unless this content can be rebuilt, as it must be to be served."""
        self._tensors(digest)

    def is_quick(self, base: bytes, version: int, newest_format: int) -> bool:
        with self._db.reading():
            rows = self._rows(limit=2, up_to=version)
            if len(rows) < 2 or rows[1].version != version or rows[0].digest != base:
                found = self._versions.content_of(version)
                return found is None or found.digest == base
            is_small = 0 < (rows[1].patch_bytes or 0) <= MAX_STREAMED_BYTES
            return is_small and self._blob(version, "patch").format <= newest_format

    def route(self, base: bytes, version: int, newest_format: int = NEWEST_FORMAT) -> Route | None:
        with self._db.reading():
            rows = self._rows()
            end = next((i for i, row in enumerate(rows) if row.version == version), None)
            found = self._versions.content_of(version) if end is None else rows[end]
            if found is None:
                return None
            digest = found.digest
            if base == digest:
                return self._route(_Way(base, []), digest)
            if self._versions.least_format(tag_of(digest)) > newest_format:
                return None
            start = None
            if end is not None:
                oldest = max(end - self.retention().releases, 0)
                start = next(
                    (i for i in range(end, oldest - 1, -1) if rows[i].digest == base), None
                )
            if start is None or end is None:
                is_recent = any(r.digest == base for r in rows[-self.retention().releases - 1 :])
                is_kept = is_recent or self._versions.kept_with(base)
                best = self._direct(base, digest, newest_format) if is_kept else None
                if not best and end is not None and end < self.retention().releases:
                    best = self._from_before(base, rows[: end + 1], newest_format)
            else:
                best = self._patched(rows[start : end + 1], newest_format)
                if best and start == end - 1:
                    return self._route(best, digest)
            # A snapshot is only worth encoding if it has a chance to be smaller.
            usual_bytes = next((r.snapshot_bytes for r in reversed(rows) if r.snapshot_bytes), 0)
            if not (best and best.size < 0.9 * usual_bytes):
                snapshot = _Way(
                    NO_BASE, [self._coder.encode(EMPTY, self._tensors(digest), newest_format)]
                )
                best = best if best and best.size < snapshot.size else snapshot
            return self._route(best, digest)

    def _patched(self, rows: list[_Row], newest_format: int) -> _Way | None:
        """Return the stored patches along these rows or one direct patch, whichever is smaller."""
        base, digest, steps = rows[0].digest, rows[-1].digest, rows[1:]
        if (chain := self._chain(base, steps, newest_format)) is None:
            return self._direct(base, digest, newest_format)
        if len(steps) > 1:
            with suppress(MemoryError):  # the stored patches need none
                direct = self._direct(base, digest, newest_format)
                return direct if direct is None or direct.size <= chain.size else chain
        return chain

    def _from_before(self, base: bytes, rows: list[_Row], newest_format: int) -> _Way | None:
        """The oldest row's patch outlasts its base. For a large model, that may be the only row."""
        is_its_base = self._versions.tag_before(rows[0].version) == tag_of(base)
        return self._chain(base, rows, newest_format) if is_its_base else None

    def _chain(self, base: bytes, steps: list[_Row], newest_format: int) -> _Way | None:
        blobs = [self._blob(row.version, "patch") for row in steps]
        is_whole = len(steps) <= MAX_PATCHES and all(row.patch_bytes for row in steps)
        is_usable = is_whole and all(blob.format <= newest_format for blob in blobs)
        return _Way(base, blobs) if is_usable else None

    def _direct(self, base: bytes, digest: bytes, newest_format: int) -> _Way | None:
        try:
            # The target comes first, since it takes the place of what the cache holds.
            old, new = self._cache.get(base), self._tensors(digest)
            with heap_trimmed(new.nbytes):
                patch = self._coder.encode(old or self._tensors(base), new, newest_format)
        except StoreError:
            return None  # the past is damaged, but a snapshot may still be possible
        return _Way(base, [patch]) if _format_of(patch) <= newest_format else None

    def _route(self, way: _Way, digest: bytes) -> Route:
        sizes = [len(patch) for patch in way.patches]
        opening, *frames = transfer_frames(sizes)

        def parts() -> Iterator[bytes]:
            yield opening
            for frame, patch in zip(frames, way.patches, strict=True):
                yield frame
                yield from (
                    patch.parts() if isinstance(patch, Blob) else parts_of(patch, _PART_BYTES)
                )

        size = len(opening) + sum(map(len, frames)) + sum(sizes)
        data = set_aside(self._db.folder, size, parts)
        return Route(way.base, digest, data, max([COMMON_FORMAT, *map(_format_of, way.patches)]))

    def _add(self, content: TensorSet, who: str, newest_format: int) -> Entry:
        rows, digest = self._rows(), content.digest
        blobs: dict[str, Data] = {}
        retention = self._stored_retention() or self._inherited_retention(rows)
        if rows:
            base = rows[-1].digest
            if patch := self._db.unlocked(
                (base, digest), lambda: self._patch(base, content, newest_format)
            ):
                blobs["patch"] = patch
        least_format = least_format_of(content)
        # Release 0.1.0 can serve the channel again from a snapshot on, if it reads all after that.
        is_step_back = least_format <= newest_format and self._replays_beyond(rows, newest_format)
        if not blobs or is_step_back or _needs_snapshot(rows, retention):
            blobs["snapshot"] = self._db.unlocked(
                (NO_BASE, digest), lambda: self._coder.encode(EMPTY, content, newest_format)
            )
        if (largest := max(map(len, blobs.values()))) > MAX_PATCH_BYTES:
            raise EdgePulseError(
                f"the release takes {largest} bytes when coded, and a device can fetch at most "
                f"{MAX_PATCH_BYTES}; publish it at a lower precision, or in parts on two channels"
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
            self._blob(row.version, kind).write(blob)
        self._versions.note_published(
            Publication(
                row.version, tag_of(digest), now, who, row.entry.patch_bytes, content.nbytes
            )
        )
        if (error := action_error_of(content)) is not None:
            self._versions.note_action_error(row.version, error)
        if least_format > COMMON_FORMAT:
            self._versions.note_least_format(tag_of(digest), least_format)
        self.positions.note(content)
        self._cache.put(content, row.version)
        return row.entry

    def _replays_beyond(self, rows: list[_Row], newest_format: int) -> bool:
        """Whether rebuilding the last of these rows takes a later format."""
        for row in reversed(rows if newest_format < NEWEST_FORMAT else []):
            kind = "snapshot" if row.snapshot_bytes else "patch"
            if self._blob(row.version, kind).format > newest_format:
                return True
            if row.snapshot_bytes:
                break
        return False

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

    def _patch(self, base: bytes, content: TensorSet, newest_format: int) -> Data | None:
        try:
            return self._coder.encode(self._from_history(base), content, newest_format)
        except StoreError:
            return None  # a snapshot starts the history anew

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

    def _rows(self, limit: int = -1, up_to: int | None = None) -> list[_Row]:
        """Return the newest `limit` rows, oldest first."""
        bound = "" if up_to is None else f"AND version <= {up_to:d}"
        query = (
            "SELECT version, digest, patch_bytes, snapshot_bytes FROM releases "
            f"WHERE channel = ? {bound} ORDER BY version DESC LIMIT ?"
        )
        return self._db.rows(_Row, query, self._channel, limit)[::-1]

    def _tensors(self, digest: bytes) -> TensorSet:
        if (content := self._cache.get(digest)) is not None:
            return content
        if kept := self._versions.kept_with(digest):
            with suppress(PatchError), self._db.reading():
                content = self._coder.replay(EMPTY, [self._blob(kept.origin, "kept")])
                if content.digest == digest:
                    self._cache.put(content, version=0)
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
        """Call it within the transaction that gave the rows."""
        start = index
        while (content := self._cache.get(rows[start].digest)) is None:
            if rows[start].snapshot_bytes or start == 0:
                break
            start -= 1
        blobs = [self._blob(rows[start].version, "snapshot")] if content is None else []
        blobs += [self._blob(row.version, "patch") for row in rows[start + 1 : index + 1]]
        try:
            content = self._coder.replay(content or EMPTY, blobs)
            if content.digest != rows[index].digest:
                raise PatchError("its digest is wrong")
        except PatchError as error:
            raise StoreError(
                f"version {rows[index].version} of channel {self._channel!r} is damaged in the "
                f"catalogue ({error}); publish again, or restore the fleet folder from a backup"
            ) from error
        self._cache.put(content, rows[index].version)
        return content

    def _blob(self, version: int, kind: str) -> Blob:
        return Blob(self._db, self._channel, version, kind)


def _format_of(patch: Blob | Data) -> int:
    return patch.format if isinstance(patch, Blob) else codec.format_of(patch[:2])


def _needs_snapshot(rows: list[_Row], retention: Retention) -> bool:
    last = max((i for i, row in enumerate(rows) if row.snapshot_bytes), default=None)
    if last is None:
        return True  # only damage leaves a history without one
    since = rows[last + 1 :]
    return (
        len(since) + 1 >= min(MAX_REPLAY, retention.releases)
        or sum(row.entry.patch_bytes for row in since) > retention.max_bytes / 4
    )
