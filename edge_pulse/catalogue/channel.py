"""Who runs what on a channel: its newest release, unless a pin, a rollback or a rollout says else.

From strongest to weakest: a device's pin, its group's latest pin, the channel's pin, a canary's
candidate, the stable release, the newest release.
"""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, TypeVar

from edge_pulse.catalogue.audit import operator
from edge_pulse.catalogue.cache import ContentCache
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.provenance import Provenances
from edge_pulse.catalogue.releases import Releases
from edge_pulse.catalogue.rollouts import Rollouts
from edge_pulse.catalogue.schema import ADD_BOOKMARKS, ADD_ROLLBACKS, MIGRATE_ROLLBACKS
from edge_pulse.catalogue.versions import Content, Versions
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.protocol.publisher.plan import Assignment, Entry, Plan, Route
from edge_pulse.protocol.reports import tag_of

MAX_ROLLBACKS = 100_000  # per channel
MAX_BOOKMARKS = 64  # per channel

# "channel" and "stable" have no name. "stable" is what the channel runs instead of its newest.
Kind = Literal["device", "group", "channel", "canary", "stable"]
_T = TypeVar("_T")


class Rule(NamedTuple):
    kind: Kind
    name: str
    version: int  # under which devices get it
    origin: int  # under which it was published
    digest: bytes
    is_rollback: int  # SQLite has no booleans
    # A stable release yields to a release above this one, unless the channel is staged.
    newest_version: int

    @property
    def content(self) -> Content:
        return Content(self.origin, self.digest)


class Rollback(NamedTuple):
    from_version: int
    to_version: int


class Channel:
    """One channel of a catalogue. It is the sender's `Releases`, and the means to change them."""

    def __init__(self, catalogue: Catalogue, name: str, cache: ContentCache | None = None) -> None:
        self.catalogue, self.name, self._db = catalogue, name, catalogue.database
        self.releases = Releases(self._db, name, cache or ContentCache(), catalogue.wall_clock)
        self.versions, self.rollouts = Versions(self._db, name), Rollouts(self._db, name)
        self.provenances = Provenances(self._db, name)
        self._revision: int | None = None
        self._plan = Plan(None, {}, 0)

    def plan(self) -> Plan:
        """Cheap while neither the rules nor the versions change."""
        with self._db.reading():
            revision, top = self.catalogue.revision(), self.versions.top()
            exceptions = self._plan.exceptions
            if revision != self._revision:
                exceptions = {
                    name: Assignment(rule.version, rule.digest, rule.kind != "canary")
                    for name, rule in self.deciding_rules().items()
                }
            if (revision, top) != (self._revision, self._plan.top_version):
                self._plan, self._revision = Plan(self.entry(), exceptions, top), revision
        return self._plan

    def digest_of(self, version: int) -> bytes | None:
        found = self.versions.content_of(version)
        return found.digest if found else None

    def least_format(self, digest: bytes) -> int:
        return self.versions.least_format(tag_of(digest))

    def route(self, base: bytes, version: int, newest_format: int) -> Route | None:
        return self.releases.route(base, version, newest_format)

    def is_quick(self, base: bytes, version: int, newest_format: int) -> bool:
        return self.releases.is_quick(base, version, newest_format)

    def version_above(self, version: int, digest: bytes) -> int:
        if (found := self.versions.highest_of(digest)) > version:
            return found
        with self._db.writing():
            content = self.versions.content_with(digest)
            if content is None:
                raise StoreError("a release has just left the history; trying again")
            return self.versions.alias(content)

    def continue_above(self, version: int) -> None:
        def reissue() -> None:
            rule = self.rule()
            self.versions.raise_floor(version)
            if rule is None:
                known = self.provenances.of(self.versions.newest_published(1))
                self.releases.reissue_above(version, operator())
                for provenance in known.values():
                    self.provenances.note(self.versions.newest_published(1)[0], provenance)
            elif rule.version <= version:
                self.assign(rule.kind, [""], rule.content, is_anew=True)

        self.change(reissue)

    def change(self, work: Callable[[], _T]) -> _T:
        """Store all that `work` does, or none of it. The lease's holder picks it up by itself.

        It may be undone and run again, so it must change nothing but the catalogue.
        """

        def whole() -> _T:
            before, was_running = self.entry(), self.running()
            result = work()
            after, running = self.entry(), self.running()
            if before and after and running and after.version < before.version:
                self.assign("stable", [""], running, is_anew=True)  # heads never fall
            if was_running and running != was_running and self.rollouts.is_staged():
                self.releases.keep(was_running, was_stable=True)
            self.versions.drop_unused()
            self.catalogue.raise_revision()
            return result

        return self._db.write(whole)

    def rules(self, *kinds: Kind) -> list[Rule]:
        """Of these kinds, or else all. Oldest first."""
        among = f"AND kind IN ({', '.join('?' * len(kinds))})" if kinds else ""
        query = f"SELECT {', '.join(Rule._fields)} FROM rules WHERE channel = ? {among} ORDER BY 3"
        return self._db.rows(Rule, query, self.name, *kinds)

    def deciding_rules(self, without: Kind | None = None) -> dict[str, Rule]:
        """The strongest rule for each device that is singled out."""
        groups, deciding = self.catalogue.groups(), {}
        pins: tuple[Kind, ...] = ("group", "device")
        for kind in pins if self.rules("channel") else ("canary", *pins):
            for rule in self.rules(kind) if kind != without else ():
                for name in groups.get(rule.name, []) if kind == "group" else [rule.name]:
                    deciding[name] = rule
        return deciding

    def rule(self) -> Rule | None:
        """The pin or stable release that is in force for the whole channel, if any."""
        by_kind = {rule.kind: rule for rule in self.rules("channel", "stable")}
        if "channel" in by_kind or "stable" not in by_kind:
            return by_kind.get("channel")
        newest, stable = self.releases.newest(), by_kind["stable"]
        holds = not newest or newest.version <= stable.newest_version or self.rollouts.is_staged()
        return stable if holds else None

    def entry(self) -> Entry | None:
        if rule := self.rule():
            return Entry(rule.version, rule.digest, 0, bool(rule.is_rollback))
        # A staged channel's first release has nothing to be compared with.
        return self.releases.oldest() if self.rollouts.is_staged() else self.releases.newest()

    def running(self) -> Content | None:
        """What devices run that are not singled out."""
        entry = self.entry()
        return self.content(entry.version) if entry else None

    def newest(self) -> Content | None:
        entry = self.releases.newest()
        return Content(entry.version, entry.digest) if entry else None

    def content(self, version: int) -> Content:
        """Raises unless the version, published or reissued, is still kept."""
        if found := self.versions.content_of(version):
            return found
        kept = self.versions.origins()
        nearest = sorted(sorted(kept, key=lambda origin: abs(origin - version))[:3])
        problem = f"has no version {version}, or no longer keeps it"
        if (source := self.provenances.of([version]).get(version)) and source.label:
            origin = f" ({source})" if str(source) else ""
            problem = f"no longer keeps {source.label!r}, which was version {version}{origin}"
        raise EdgePulseError(
            f"channel {self.name!r} {problem}; the nearest that it keeps: "
            f"{', '.join(map(str, nearest))} (see edge-pulse history)"
        )

    def content_before(self, content: Content) -> Content | None:
        """The last other content published before it; on a staged channel, the last stable one."""
        return self.versions.content_before(content, only_stable=self.rollouts.is_staged())

    def assign(
        self, kind: Kind, names: Iterable[str], content: Content, is_anew: bool = False
    ) -> None:
        """Make or replace rules, within a `change`."""
        entry, running, newest = self.entry(), self.running(), self.newest()
        # The content's own version serves if no device that is to take it can be past it.
        own = self.versions.highest_of(content.digest)
        others = (rule.version for rule in self.rules())
        floor = max([*others, self.versions.highest_alias(), entry.version if entry else 0])
        is_pin = kind not in ("canary", "stable")
        version = self.versions.alias(content) if is_pin or is_anew or own < floor else own
        self.releases.keep(content)
        is_rollback = running is not None and content.origin <= running.origin
        for name in names:
            rule = Rule(kind, name, version, *content, is_rollback, newest.origin if newest else 0)
            self._db.run(
                "INSERT OR REPLACE INTO rules VALUES (?, ?, ?, ?, ?, ?, ?, ?)", self.name, *rule
            )

    def clear(self, kind: Kind, name: str | None = None) -> None:
        """Remove one rule, or all of a kind, within a `change`."""
        self._db.run(
            "DELETE FROM rules WHERE channel = ? AND kind = ? AND name = coalesce(?, name)",
            self.name,
            kind,
            name,
        )

    def hold_stable_until_next_release(self) -> None:
        newest = self.newest()
        self._db.run(
            "UPDATE rules SET newest_version = ? WHERE channel = ? AND kind = 'stable'",
            newest.origin if newest else 0,
            self.name,
        )

    def audit(
        self, who: str, action: str, target: str = "", version: int | None = None, detail: str = ""
    ) -> int:
        return self.catalogue.audit.append(who, action, self.name, target, version, detail)

    def rollbacks(self) -> list[Rollback]:
        """Those of the whole channel, latest first. Call it within a `change`."""
        self._migrate_rollbacks()
        query = "SELECT from_version, to_version FROM rollbacks WHERE channel = ? ORDER BY id DESC"
        return self._db.rows(Rollback, query, self.name)

    def note_rollback(self, rollback: Rollback, who: str, detail: str) -> None:
        self._migrate_rollbacks()
        entry_id = self.audit(who, "rollback", "", rollback.to_version, detail)
        self._db.run("INSERT INTO rollbacks VALUES (?, ?, ?, ?)", entry_id, self.name, *rollback)
        self._db.keep_last(MAX_ROLLBACKS, "rollbacks", "channel = ?", self.name)

    def bookmark(self, folder: str) -> bytes:
        """What `watch` last stored for a folder, or nothing."""
        if not self._db.exists("sqlite_master WHERE name = 'bookmarks'"):
            return b""
        query = "SELECT CAST(data AS BLOB) FROM bookmarks WHERE channel = ? AND folder = ?"
        return b"".join(self._db.column(bytes, query, self.name, folder))

    def set_bookmark(self, folder: str, data: bytes) -> None:
        with self._db.writing():
            self._db.run(ADD_BOOKMARKS)
            self._db.run("REPLACE INTO bookmarks VALUES (?, ?, ?)", self.name, folder, data)
            self._db.keep_last(MAX_BOOKMARKS, "bookmarks", "channel = ?", self.name)

    def _migrate_rollbacks(self) -> None:
        self._db.run(ADD_ROLLBACKS)
        self._db.run(MIGRATE_ROLLBACKS, self.name)
