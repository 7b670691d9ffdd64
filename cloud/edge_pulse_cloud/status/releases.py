"""Reads a channel's releases, and what each device should run, from the catalogue."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache

from msgspec.structs import replace

from edge_pulse.catalogue.channel import Channel, Kind, Rule
from edge_pulse.protocol.publisher.plan import Entry
from edge_pulse.protocol.reports import tag_of
from edge_pulse_cloud.status.model import Published, Returns, Target, Version, Why

_WHY: dict[Kind, Why] = {"canary": "canary", "group": "group_pin", "device": "device_pin"}


class Releases:
    """Lives for one transaction."""

    def __init__(self, channel: Channel) -> None:
        self._versions, self.is_staged = channel.versions, channel.rollouts.is_staged()
        self.origin_of = cache(channel.versions.origin_of)
        self._own_rules = channel.deciding_rules()
        self.groups: dict[str, list[str]] = {}
        for group, members in channel.catalogue.groups().items():
            for device in members:
                self.groups.setdefault(device, []).append(group)

        rule = channel.rule()
        why: Why = "stable" if self.is_staged else "newest"
        if rule and rule.kind == "channel":
            why = "channel_pin"
        elif rule and not self.is_staged and rule.origin not in self._versions.newest_published(1):
            why = "rollback"
        entry = channel.entry()
        self.channel_target = self._target(entry, why) if entry else None

    def target_of(self, device: str) -> Target | None:
        rule = self._own_rules.get(device)
        if rule is None:
            return self.channel_target
        return self._target(rule, _WHY[rule.kind], rule.name if rule.kind == "group" else None)

    def version(self, number: int, tag: bytes) -> Version | None:
        return Version(number, self.origin_of(number, tag), tag.hex()) if number else None

    def describe(
        self, versions: Iterable[int], devices: Counter[int], returns: Mapping[bytes, Returns]
    ) -> list[Published]:
        """Newest first."""
        kept = set(self._versions.origins())
        return [
            Published(
                version,
                tag.hex(),
                at,
                who,
                patch_bytes,
                whole_bytes,
                version in kept,
                devices[version],
                replace(returns[tag], origin=version) if tag in returns else None,
            )
            for version, tag, at, who, patch_bytes, whole_bytes in self._versions.publications(
                versions
            )
        ]

    def _target(self, wanted: Entry | Rule, why: Why, group: str | None = None) -> Target:
        tag = tag_of(wanted.digest)
        return Target(wanted.version, self.origin_of(wanted.version, tag), tag.hex(), why, group)
