"""Which releases are still to be tried, and the rules that follow from a rollout's record."""

from sqlite3 import Connection
from typing import NamedTuple

import msgspec

from edge_pulse.catalogue.channel import Change
from edge_pulse.catalogue.rollouts import RolloutProgress, save_rollout
from edge_pulse.catalogue.versions import Content
from edge_pulse.protocol.publisher.plan import Entry

MAX_BARS = 10_000  # per channel


class Mark(NamedTuple):
    origin: int  # of the stable release, so that a change by anyone else shows
    digest: bytes
    settled_version: int  # no release up to this one is rolled out by itself


def mark_of(sql: Connection, channel: str) -> Mark | None:
    found = sql.execute(
        "SELECT origin, digest, settled_version FROM rollout_marks WHERE channel = ?", (channel,)
    ).fetchone()
    return msgspec.convert(found, Mark, builtin_types=[bytes]) if found else None


def set_mark(sql: Connection, channel: str, mark: Mark) -> None:
    sql.execute("INSERT OR REPLACE INTO rollout_marks VALUES (?, ?, ?, ?)", (channel, *mark))


def bar(sql: Connection, channel: str, digest: bytes) -> None:
    sql.execute("INSERT OR REPLACE INTO rollout_bars VALUES (?, ?)", (channel, digest))
    sql.execute(
        "DELETE FROM rollout_bars WHERE rowid IN (SELECT rowid FROM rollout_bars "
        "WHERE channel = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
        (channel, MAX_BARS),
    )


def is_due(sql: Connection, channel: str, newest: Entry, mark: Mark) -> bool:
    if newest.version <= mark.settled_version or newest.digest == mark.digest:
        return False
    query = "SELECT 1 FROM rollout_bars WHERE channel = ? AND digest = ?"
    return sql.execute(query, (channel, newest.digest)).fetchone() is None


def make_stable(change: Change, channel: str, content: Content, settled_version: int) -> None:
    change.assign("stable", [""], content)
    set_mark(change.sql, channel, Mark(*content, settled_version))


def enact(change: Change, channel: str, rollout: RolloutProgress) -> None:
    """Store the record, and make the rules match it."""
    candidate = Content(rollout.candidate, rollout.candidate_digest)
    save_rollout(change.sql, channel, rollout)
    if rollout.is_open:
        have = {rule.name for rule in change.rules() if rule.kind == "canary"}
        if joining := set(rollout.canaries) - have:
            change.assign("canary", sorted(joining), candidate)
        for name in have.difference(rollout.canaries):
            change.clear("canary", name)
        return
    if rollout.state == "promoted":
        make_stable(change, channel, candidate, candidate.origin)
    else:
        bar(change.sql, channel, candidate.digest)
    change.clear("canary")
