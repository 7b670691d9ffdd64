"""The tables of both files. A released format is never edited; a migration follows it.

A higher format locks older releases out of the folder, though they may share it with this one. So
a table that they can do without is added by its first write, which leaves the format as it is.
"""

from typing import NamedTuple


class Schema(NamedTuple):
    file: str
    is_synced: bool  # whether a commit is durable when it returns
    remedy: str  # for damage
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

_ASSIGNMENTS = (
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
    # Contents that were withdrawn, under whatever version they are published again.
    """CREATE TABLE rollout_bars (
        channel TEXT NOT NULL, digest BLOB NOT NULL, UNIQUE (channel, digest))""",
)

# NULL stands for the default.
ADD_RETENTION = """CREATE TABLE IF NOT EXISTS retention (
    channel TEXT PRIMARY KEY, releases INTEGER, max_bytes INTEGER)"""
# Rollbacks of a whole channel, under the ids of their audit entries.
ADD_ROLLBACKS = """CREATE TABLE IF NOT EXISTS rollbacks (id INTEGER PRIMARY KEY,
    channel TEXT NOT NULL, from_version INTEGER NOT NULL, to_version INTEGER NOT NULL)"""
# The measured errors of the releases that were made under an action budget.
ADD_ACTION_ERRORS = """CREATE TABLE IF NOT EXISTS action_errors (channel TEXT NOT NULL,
    version INTEGER NOT NULL, error REAL NOT NULL, PRIMARY KEY (channel, version)) WITHOUT ROWID"""
# The releases that not every device can read, by their tags, with the patch format that they need.
ADD_LEAST_FORMATS = """CREATE TABLE IF NOT EXISTS least_formats (channel TEXT NOT NULL,
    tag BLOB NOT NULL, format INTEGER NOT NULL, UNIQUE (channel, tag))"""
# The releases that trainers submitted, so that none is released twice.
ADD_SUBMISSIONS = """CREATE TABLE IF NOT EXISTS submissions (channel TEXT NOT NULL,
    trainer TEXT NOT NULL, id BLOB NOT NULL, version INTEGER NOT NULL, digest BLOB NOT NULL,
    UNIQUE (channel, trainer, id))"""
ADD_PROVENANCE = """CREATE TABLE IF NOT EXISTS provenance (channel TEXT NOT NULL,
    version INTEGER NOT NULL, label TEXT, data TEXT NOT NULL, PRIMARY KEY (channel, version))"""
# In the reports' file. Release 0.1.0 leaves it alone, so a row holds only for its own instance.
ADD_SOFTWARE = """CREATE TABLE IF NOT EXISTS software (channel TEXT NOT NULL, name TEXT NOT NULL,
    instance BLOB NOT NULL, software TEXT NOT NULL, newest_format INTEGER NOT NULL,
    PRIMARY KEY (channel, name)) WITHOUT ROWID"""
# There too: when each device's present run was first heard, and when a second one last was.
ADD_RUNS = """CREATE TABLE IF NOT EXISTS runs (channel TEXT NOT NULL, name TEXT NOT NULL,
    instance BLOB NOT NULL, began_at REAL NOT NULL, duplicated_at REAL,
    PRIMARY KEY (channel, name)) WITHOUT ROWID"""
# And the link to the broker, of the process whose text is in the lease.
ADD_LINKS = """CREATE TABLE IF NOT EXISTS links (channel TEXT PRIMARY KEY, holder TEXT NOT NULL,
    is_connected INTEGER NOT NULL, since REAL NOT NULL, problem TEXT NOT NULL) WITHOUT ROWID"""
# The position that `watch` gave a release, by the digest of the rest of it.
ADD_POSITIONS = """CREATE TABLE IF NOT EXISTS positions (channel TEXT NOT NULL,
    digest BLOB NOT NULL, position TEXT NOT NULL, UNIQUE (channel, digest))"""
# How far `watch` has come in each folder, as JSON.
ADD_BOOKMARKS = """CREATE TABLE IF NOT EXISTS bookmarks (
    channel TEXT NOT NULL, folder TEXT NOT NULL, data BLOB NOT NULL, UNIQUE (channel, folder))"""

# Release 0.1.0 records a rollback only in its audit entry, and may still do so in a shared folder.
MIGRATE_ROLLBACKS = """
    INSERT INTO rollbacks SELECT id, channel, CAST(substr(detail, 14) AS INTEGER), version
    FROM audit WHERE channel = ?1 AND action = 'rollback' AND target = '' AND version NOT NULL
    AND detail GLOB 'from version [0-9]*'
    AND id > (SELECT coalesce(max(id), 0) FROM rollbacks WHERE channel = ?1)"""

CATALOGUE = Schema(
    "catalogue.sqlite",
    is_synced=True,
    remedy="restore it from a backup, or move it away to start a new history",
    migrations=(_RELEASES, _ASSIGNMENTS, _ROLLOUTS),
)

# A file apart, so that a publish does not hold up reports, and they need not be synced one by one.
REPORTS = Schema(
    "reports.sqlite",
    is_synced=False,
    remedy="move it away, and devices will report again",
    migrations=(
        (
            # The four counts are those of this run; `earlier_*` sum the runs before it.
            """CREATE TABLE devices (
                channel TEXT NOT NULL, name TEXT NOT NULL, instance BLOB NOT NULL,
                run INTEGER NOT NULL, sequence INTEGER NOT NULL, connection INTEGER NOT NULL,
                is_online INTEGER NOT NULL, seen_at REAL NOT NULL, epoch INTEGER NOT NULL,
                held_version INTEGER NOT NULL, held_tag BLOB NOT NULL,
                active_version INTEGER NOT NULL, active_tag BLOB NOT NULL,
                is_stale INTEGER NOT NULL,
                bytes_received INTEGER NOT NULL, bytes_sent INTEGER NOT NULL,
                whole_bytes INTEGER NOT NULL, missed_deadlines INTEGER NOT NULL,
                earlier_bytes_received REAL NOT NULL DEFAULT 0,
                earlier_bytes_sent REAL NOT NULL DEFAULT 0,
                earlier_whole_bytes REAL NOT NULL DEFAULT 0,
                earlier_missed_deadlines REAL NOT NULL DEFAULT 0,
                rejected_version INTEGER, rejected_tag BLOB, rejection TEXT, rejected_at REAL,
                PRIMARY KEY (channel, name))""",
            """CREATE TABLE tallies (
                channel TEXT NOT NULL, device TEXT NOT NULL, run INTEGER NOT NULL,
                serial INTEGER NOT NULL, tag BLOB NOT NULL, is_mixed INTEGER NOT NULL,
                episodes INTEGER NOT NULL, mean_return REAL NOT NULL,
                squared_deviations REAL NOT NULL, falls INTEGER NOT NULL, updated_at REAL NOT NULL,
                PRIMARY KEY (channel, device, run, serial))""",
            "CREATE INDEX tallies_by_content ON tallies (channel, tag)",
            # Kinds: online, offline, stopped, activated, rejected, stale, fresh, duplicate.
            """CREATE TABLE events (
                id INTEGER PRIMARY KEY, channel TEXT NOT NULL, device TEXT NOT NULL,
                at REAL NOT NULL, kind TEXT NOT NULL, version INTEGER NOT NULL,
                reason TEXT NOT NULL)""",
            "CREATE INDEX events_by_device ON events (channel, device, id)",
        ),
    ),
)
