"""The tables of the catalogue. A released format is never edited; a migration follows it."""

from typing import NamedTuple


class Schema(NamedTuple):
    file: str
    is_synced: bool  # whether a commit is durable when it returns
    migrations: tuple[tuple[str, ...], ...]  # the statements that lead to each format in turn


_RELEASES = (
    # A patch leads from the row before. A snapshot is kept now and then, and for the first row.
    """CREATE TABLE releases (
        channel TEXT NOT NULL, version INTEGER NOT NULL, digest BLOB NOT NULL,
        published_at REAL NOT NULL, patch_bytes INTEGER, snapshot_bytes INTEGER,
        PRIMARY KEY (channel, version))""",
    # In parts, because SQLite limits a blob to 1 GB.
    """CREATE TABLE blobs (
        channel TEXT NOT NULL, version INTEGER NOT NULL, kind TEXT NOT NULL,
        part INTEGER NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (channel, version, kind, part))""",
    # The highest version that was reissued, or seen elsewhere as after a restore from a backup.
    "CREATE TABLE floors (channel TEXT PRIMARY KEY, version INTEGER NOT NULL)",
)

_STEERING = (
    # Every release, long after its content is gone. A tag is the start of its digest.
    """CREATE TABLE published (
        channel TEXT NOT NULL, version INTEGER NOT NULL, tag BLOB NOT NULL, at REAL NOT NULL,
        who TEXT NOT NULL, patch_bytes INTEGER NOT NULL, whole_bytes INTEGER,
        PRIMARY KEY (channel, version)) WITHOUT ROWID""",
    "CREATE INDEX published_by_tag ON published (channel, tag)",
    """INSERT INTO published SELECT channel, version, substr(digest, 1, 8), published_at, '',
        coalesce(patch_bytes, snapshot_bytes, 0), NULL FROM releases""",
    # Versions under which the content first published as `origin` was issued again.
    """CREATE TABLE aliases (
        channel TEXT NOT NULL, version INTEGER NOT NULL, origin INTEGER NOT NULL,
        digest BLOB NOT NULL, PRIMARY KEY (channel, version)) WITHOUT ROWID""",
    # Contents that outlive the history. Each is a blob of the kind "kept", under its origin.
    """CREATE TABLE kept (
        channel TEXT NOT NULL, origin INTEGER NOT NULL, digest BLOB NOT NULL,
        was_stable INTEGER NOT NULL, used_at INTEGER NOT NULL,
        PRIMARY KEY (channel, digest)) WITHOUT ROWID""",
    """CREATE TABLE rules (
        channel TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, version INTEGER NOT NULL,
        origin INTEGER NOT NULL, digest BLOB NOT NULL, is_rollback INTEGER NOT NULL,
        newest_version INTEGER NOT NULL, PRIMARY KEY (channel, kind, name)) WITHOUT ROWID""",
    """CREATE TABLE groups (
        name TEXT NOT NULL, device TEXT NOT NULL, PRIMARY KEY (name, device)) WITHOUT ROWID""",
    # Channels whose new releases wait for a rollout, with its settings as JSON.
    "CREATE TABLE staged (channel TEXT PRIMARY KEY, settings TEXT NOT NULL) WITHOUT ROWID",
    # Rises with each change to the three tables above.
    "CREATE TABLE revision (number INTEGER NOT NULL)",
    "INSERT INTO revision VALUES (0)",
    """CREATE TABLE audit (
        id INTEGER PRIMARY KEY, at REAL NOT NULL, who TEXT NOT NULL, action TEXT NOT NULL,
        channel TEXT, target TEXT NOT NULL, version INTEGER, detail TEXT NOT NULL)""",
)

_ROLLOUTS = (
    """CREATE TABLE rollouts (
        channel TEXT NOT NULL, number INTEGER NOT NULL, progress TEXT NOT NULL,
        PRIMARY KEY (channel, number))""",
    # The stable release as rollouts left it, and the version up to which none is to be tried.
    """CREATE TABLE rollout_marks (
        channel TEXT PRIMARY KEY, origin INTEGER NOT NULL, digest BLOB NOT NULL,
        settled_version INTEGER NOT NULL) WITHOUT ROWID""",
    # Contents that were rolled back, under whatever version they are published again.
    """CREATE TABLE rollout_bars (
        channel TEXT NOT NULL, digest BLOB NOT NULL, UNIQUE (channel, digest))""",
)

CATALOGUE = Schema("catalogue.sqlite", is_synced=True, migrations=(_RELEASES, _STEERING, _ROLLOUTS))
