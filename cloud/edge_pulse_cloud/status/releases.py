"""Reads a channel's releases, and what each device should run, from the catalogue."""

from collections import Counter
from collections.abc import Iterable, Mapping
from sqlite3 import Connection

import msgspec
from msgspec.structs import replace

from edge_pulse.catalogue.channel import Kind, Rule, Steering, group_members, strongest_rules
from edge_pulse.protocol.publisher.plan import Entry
from edge_pulse.protocol.reports import tag_of
from edge_pulse_cloud.status.model import Published, Returns, Target, Version, Why

_WHY: dict[Kind, Why] = {"canary": "canary", "group": "group_pin", "device": "device_pin"}
_Row = tuple[int, bytes, float, str, int, int | None]


class Releases:
    """Lives for one transaction."""

    def __init__(self, sql: Connection, steering: Steering) -> None:
        self._sql, self._channel = sql, steering.catalogue.channel
        self._kept = set(steering.catalogue.shelf.origins(sql))
        self._origins: dict[tuple[int, bytes], int | None] = {}
        rules, self.is_staged = steering.rules(sql), steering.is_staged(sql)
        groups = group_members(sql)
        self._own_rules = strongest_rules(rules, groups)
        self.groups: dict[str, list[str]] = {}
        for group, members in groups.items():
            for device in members:
                self.groups.setdefault(device, []).append(group)

        rule = steering.channel_rule(sql, rules, self.is_staged)
        why: Why = "stable" if self.is_staged else "newest"
        if rule and rule.kind == "channel":
            why = "channel_pin"
        elif rule and not self.is_staged and rule.origin not in self.newest(1):
            why = "rollback"
        entry = steering.channel_entry(sql, rules, self.is_staged)
        self.channel_target = self._target(entry, why) if entry else None

    def target_of(self, device: str) -> Target | None:
        rule = self._own_rules.get(device)
        if rule is None:
            return self.channel_target
        return self._target(rule, _WHY[rule.kind], rule.name if rule.kind == "group" else None)

    def version(self, number: int, tag: bytes) -> Version | None:
        return Version(number, self.origin_of(number, tag), tag.hex()) if number else None

    def origin_of(self, version: int = 0, tag: bytes = b"") -> int | None:
        """Either may be left out. One content can have been published under several versions."""
        if (version, tag) not in self._origins:
            found = self._sql.execute(
                """SELECT coalesce(
                    (SELECT origin FROM aliases WHERE channel = ?1 AND version = ?2
                        AND substr(digest, 1, 8) = coalesce(?3, substr(digest, 1, 8))),
                    (SELECT version FROM published WHERE channel = ?1 AND version = ?2
                        AND tag = coalesce(?3, tag)),
                    (SELECT max(version) FROM published WHERE channel = ?1 AND tag = ?3))""",
                (self._channel, version, tag or None),
            )
            self._origins[version, tag] = msgspec.convert(found.fetchone(), tuple[int | None])[0]
        return self._origins[version, tag]

    def count(self) -> int:
        query = "SELECT count(*) FROM published WHERE channel = ?"
        return int(self._sql.execute(query, (self._channel,)).fetchone()[0])

    def newest(self, limit: int) -> list[int]:
        found = self._sql.execute(
            "SELECT version FROM published WHERE channel = ? ORDER BY version DESC LIMIT ?",
            (self._channel, limit),
        )
        return msgspec.convert([version for (version,) in found], list[int])

    def describe(
        self, versions: Iterable[int], devices: Counter[int], returns: Mapping[bytes, Returns]
    ) -> list[Published]:
        """Newest first."""
        found = self._sql.execute(
            "SELECT version, tag, at, who, patch_bytes, whole_bytes FROM published WHERE "
            "channel = ? AND version IN (SELECT value FROM json_each(?)) ORDER BY version DESC",
            (self._channel, msgspec.json.encode(list(versions)).decode()),
        )
        rows = msgspec.convert(found.fetchall(), list[_Row], builtin_types=[bytes])
        return [
            Published(
                version,
                tag.hex(),
                at,
                who,
                patch_bytes,
                whole_bytes,
                version in self._kept,
                devices[version],
                replace(returns[tag], origin=version) if tag in returns else None,
            )
            for version, tag, at, who, patch_bytes, whole_bytes in rows
        ]

    def _target(self, wanted: Entry | Rule, why: Why, group: str | None = None) -> Target:
        tag = tag_of(wanted.digest)
        return Target(wanted.version, self.origin_of(wanted.version, tag), tag.hex(), why, group)
