"""Who runs what on a channel: its newest release, unless a pin, a rollback or a rollout says else.

From strongest to weakest: a device's pin, its group's latest pin, the channel's pin, a canary's
candidate, the stable release, the newest release.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from sqlite3 import Connection
from typing import Literal, NamedTuple

import msgspec

from edge_pulse.catalogue.audit import append_audit
from edge_pulse.catalogue.releases import Catalogue
from edge_pulse.catalogue.versions import Content
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.protocol.publisher.plan import Assignment, Entry, Plan, Route

# "channel" and "stable" have no name. "stable" is what the channel runs instead of its newest.
Kind = Literal["device", "group", "channel", "canary", "stable"]


class Rule(NamedTuple):
    kind: Kind
    name: str
    version: int  # under which devices get it
    origin: int  # under which it was published
    digest: bytes
    is_rollback: bool
    # A stable release yields to a release above this one, unless the channel is staged.
    newest_version: int


class Steering:
    """The sender's `Releases`, and the means to change them."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue, self._channel = catalogue, catalogue.channel
        self._revision: int | None = None
        self._rules: list[Rule] = []
        self._is_staged = False
        self._exceptions: Mapping[str, Assignment] = {}

    def plan(self) -> Plan:
        with self.catalogue.database.reading() as sql:
            revision = sql.execute("SELECT max(number) FROM revision").fetchone()[0]
            if revision != self._revision:
                self._rules, self._is_staged = self.rules(sql), self.is_staged(sql)
                self._exceptions = _exceptions(self._rules, group_members(sql))
                self._revision = revision
            entry = self.channel_entry(sql, self._rules, self._is_staged)
            return Plan(entry, self._exceptions, self.catalogue.top_version(sql))

    def route(self, base: bytes, version: int) -> Route | None:
        return self.catalogue.route(base, version)

    def version_above(self, version: int, digest: bytes) -> int:
        with self.catalogue.database.reading() as sql:
            found = self.catalogue.shelf.highest_version_of(sql, digest)
        if found > version:
            return found
        with self.catalogue.database.writing() as sql:
            content = self.catalogue.shelf.content_with(sql, digest)
            if content is None:
                raise StoreError("a release has just left the history; trying again")
            return self.catalogue.alias(sql, content)

    def continue_above(self, version: int) -> None:
        with self.changing() as change:
            rule = change.channel_rule()
            if rule is None:
                self.catalogue.reissue_above(change.sql, version)
                return
            self.catalogue.raise_floor(change.sql, version)
            if rule.version <= version:
                change.assign(rule.kind, [""], Content(rule.origin, rule.digest), is_anew=True)

    @contextmanager
    def changing(self) -> Iterator["Change"]:
        """All of a change is stored, or none. The lease's holder picks it up by itself."""
        with self.catalogue.database.writing() as sql:
            change = Change(self, sql)
            before, was_running = change.channel_entry(), change.channel_content()
            yield change
            after, running = change.channel_entry(), change.channel_content()
            if before and after and running and after.version < before.version:
                change.assign("stable", [""], running, is_anew=True)  # heads never fall
            if was_running and running != was_running and self.is_staged(sql):
                self.catalogue.keep(sql, was_running, was_stable=True)
            self.catalogue.shelf.drop_unused(sql)
            sql.execute("UPDATE revision SET number = number + 1")

    def rules(self, sql: Connection) -> list[Rule]:
        """Oldest first."""
        found = sql.execute(
            f"SELECT {', '.join(Rule._fields)} FROM rules WHERE channel = ? ORDER BY version",
            (self._channel,),
        )
        return msgspec.convert(found.fetchall(), list[Rule], strict=False, builtin_types=[bytes])

    def is_staged(self, sql: Connection) -> bool:
        """Whether a new release waits for a rollout."""
        found = sql.execute("SELECT 1 FROM staged WHERE channel = ?", (self._channel,))
        return found.fetchone() is not None

    def channel_rule(self, sql: Connection, rules: list[Rule], is_staged: bool) -> Rule | None:
        by_kind = {rule.kind: rule for rule in rules}
        if "channel" in by_kind or "stable" not in by_kind:
            return by_kind.get("channel")
        newest, stable = self.catalogue.newest_in(sql), by_kind["stable"]
        return (
            stable if is_staged or not newest or newest.version <= stable.newest_version else None
        )

    def channel_entry(self, sql: Connection, rules: list[Rule], is_staged: bool) -> Entry | None:
        if rule := self.channel_rule(sql, rules, is_staged):
            return Entry(rule.version, rule.digest, 0, rule.is_rollback)
        # A staged channel's first release has nothing to be compared with.
        return self.catalogue.oldest_in(sql) if is_staged else self.catalogue.newest_in(sql)


class Change:
    """One open transaction on a channel. `sql` may be used for tables of the caller's own."""

    def __init__(self, steering: Steering, sql: Connection) -> None:
        self.sql, self._steering, self._catalogue = sql, steering, steering.catalogue

    def rules(self) -> list[Rule]:
        return self._steering.rules(self.sql)

    def channel_rule(self) -> Rule | None:
        """The pin or stable release that is in force, if any."""
        return self._steering.channel_rule(
            self.sql, self.rules(), self._steering.is_staged(self.sql)
        )

    def channel_entry(self) -> Entry | None:
        is_staged = self._steering.is_staged(self.sql)
        return self._steering.channel_entry(self.sql, self.rules(), is_staged)

    def channel_content(self) -> Content | None:
        """What devices run that are not singled out."""
        entry = self.channel_entry()
        return self.content(entry.version) if entry else None

    def newest_content(self) -> Content | None:
        entry = self._catalogue.newest_in(self.sql)
        return Content(entry.version, entry.digest) if entry else None

    def content(self, version: int) -> Content:
        """Raises unless the version, published or reissued, is still kept."""
        found = self._catalogue.shelf.content_of(self.sql, version)
        if found is None:
            raise EdgePulseError(
                f"channel {self._catalogue.channel!r} has no version {version}, or no longer keeps "
                "it; choose one that edge-pulse history shows as kept"
            )
        return found

    def content_before(self, content: Content) -> Content | None:
        """The last other content published before it; on a staged channel, the last stable one."""
        only_stable = self._steering.is_staged(self.sql)
        return self._catalogue.shelf.content_before(self.sql, content, only_stable)

    def assign(
        self, kind: Kind, names: Iterable[str], content: Content, is_anew: bool = False
    ) -> int:
        """Make or replace rules, and return the version under which devices get the content."""
        sql, catalogue = self.sql, self._catalogue
        entry, running, newest = self.channel_entry(), self.channel_content(), self.newest_content()
        # The content's own version serves if no device that is to take it can be past it.
        own = catalogue.shelf.highest_version_of(sql, content.digest)
        others = (rule.version for rule in self.rules())
        floor = max([*others, catalogue.shelf.highest_alias(sql), entry.version if entry else 0])
        is_pin = kind not in ("canary", "stable")
        version = catalogue.alias(sql, content) if is_pin or is_anew or own < floor else own
        catalogue.keep(sql, content)
        is_rollback = running is not None and content.origin <= running.origin
        values = (
            version,
            content.origin,
            content.digest,
            is_rollback,
            newest.origin if newest else 0,
        )
        sql.executemany(
            "INSERT OR REPLACE INTO rules VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            [(catalogue.channel, kind, name, *values) for name in names],
        )
        return version

    def clear(self, kind: Kind, name: str | None = None) -> int:
        """Remove one rule, or all of a kind, and return how many there were."""
        return self.sql.execute(
            "DELETE FROM rules WHERE channel = ? AND kind = ? AND name = coalesce(?, name)",
            (self._catalogue.channel, kind, name),
        ).rowcount

    def audit(
        self, who: str, action: str, target: str = "", version: int | None = None, detail: str = ""
    ) -> None:
        catalogue = self._catalogue
        append_audit(
            self.sql,
            catalogue.wall_clock(),
            who,
            action,
            catalogue.channel,
            target,
            version,
            detail,
        )


def group_members(sql: Connection) -> dict[str, list[str]]:
    """Groups belong to the fleet. Whoever changes them also raises `revision`."""
    members: dict[str, list[str]] = {}
    found = sql.execute("SELECT name, device FROM groups ORDER BY name, device").fetchall()
    for name, device in msgspec.convert(found, list[tuple[str, str]]):
        members.setdefault(name, []).append(device)
    return members


def strongest_rules(rules: list[Rule], groups: dict[str, list[str]]) -> dict[str, Rule]:
    """The rule that decides for each device that is singled out."""
    is_channel_pinned = any(rule.kind == "channel" for rule in rules)
    strongest = {}
    weakest_first = ["canary", "group", "device"]
    for kind in weakest_first[1:] if is_channel_pinned else weakest_first:
        for rule in rules:
            if rule.kind == kind:
                for name in groups.get(rule.name, []) if kind == "group" else [rule.name]:
                    strongest[name] = rule
    return strongest


def _exceptions(rules: list[Rule], groups: dict[str, list[str]]) -> dict[str, Assignment]:
    return {
        name: Assignment(rule.version, rule.digest, rule.kind != "canary")
        for name, rule in strongest_rules(rules, groups).items()
    }
