"""What a channel's releases are, which of them each device should run, and why."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property
from typing import Literal

from msgspec import convert
from msgspec.structs import asdict, replace

from edge_pulse.catalogue.channel import Channel, Kind, Rule
from edge_pulse.catalogue.rollouts import RolloutProgress
from edge_pulse.protocol.publisher.plan import Entry
from edge_pulse.protocol.reports import tag_of
from edge_pulse.rollouts.eligibility import due_for_rollout
from edge_pulse_cloud.status.model import (
    Change,
    HeldBack,
    Published,
    Returns,
    Rollout,
    Target,
    Version,
    Why,
)
from edge_pulse_cloud.status.timeline import change_in, change_text

RECENT_ROLLOUTS = 4
_WHY: dict[Kind, Why] = {"canary": "canary", "group": "group_pin", "device": "device_pin"}
_RETRY = "edge-pulse rollout retry tries it all the same"


class Releases:
    """It lives for one transaction."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._versions = channel, channel.versions
        self.is_staged = channel.rollouts.is_staged()
        self.origin_of = cache(channel.versions.origin_of)
        self.first_with = cache(channel.versions.first_with)
        self.least_format = cache(channel.versions.least_format)
        self._own_rules, self._rule = channel.deciding_rules(), channel.rule()
        self._target = cache(self._new_target)
        self.is_pinned = bool(self._rule and self._rule.kind == "channel")
        self.channel_target = self._channel_target()

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for group, members in self._channel.catalogue.groups().items():
            for device in members:
                groups.setdefault(device, []).append(group)
        return groups

    @property
    def next_release(self) -> Literal["everyone", "canaries", "nobody"]:
        has_canaries = self.is_staged and self.channel_target  # the first has nothing to beat
        return "nobody" if self.is_pinned else "canaries" if has_canaries else "everyone"

    def target_of(self, device: str) -> Target | None:
        rule = self._own_rules.get(device)
        if rule is None:
            return self.channel_target
        group = rule.name if rule.kind == "group" else None
        subject = {"device": rule.name, "group": f"group {group}"}.get(rule.kind)
        wanted = Entry(rule.version, rule.digest, 0)
        return self._target(wanted, _WHY[rule.kind], group, self._change(subject, rule))

    def version(self, number: int, tag: bytes) -> Version | None:
        return Version(number, self.origin_of(number, tag), tag.hex()) if number else None

    def rollouts(self, limit: int = RECENT_ROLLOUTS) -> list[Rollout]:
        """Newest first."""
        progress = self._channel.rollouts.recent(limit)
        return [self._rollout(each, progress) for each in progress]

    def _rollout(self, progress: RolloutProgress, recent: list[RolloutProgress]) -> Rollout:
        known = {**asdict(progress), **asdict(progress.figures)}
        known |= {"is_open": progress.is_open, "canaries": progress.canaries}
        rollout = convert(known, Rollout)
        later = [r for r in recent if r.state == "promoted" and r.number > progress.number]
        if progress.state != "promoted" or not (undoing := self._undoing(progress, later)):
            return rollout
        reason = f"it was promoted, and then {change_text(undoing)}"
        return replace(rollout, state="rolled_back", reason=reason, undone_by=undoing)

    @cached_property
    def held_back(self) -> HeldBack | None:
        channel, target = self._channel, self.channel_target
        newest, rollout = channel.newest(), channel.rollouts.under_way()
        if not (newest and target) or target.origin == newest.origin:
            return None
        version, tag = newest.origin, tag_of(newest.digest)
        if rollout and rollout.candidate == version:
            return None
        if target.tag == tag.hex():
            return HeldBack(
                version, "withheld", f"the channel runs it already, as v{target.origin}"
            )
        if rollout and rollout.candidate_digest == newest.digest:
            return HeldBack(version, "withheld", f"it is being tried as v{rollout.candidate}")
        last = next(iter(self.rollouts(1)), None)
        if last and last.candidate == version and last.state != "promoted":
            is_only_pinned = last.undone_by and last.undone_by.action == "pin"
            if not (is_only_pinned or self._is_due):
                return HeldBack(version, "withdrawn", last.reason)
        if self.is_staged and channel.rollouts.is_withdrawn(newest.digest):
            first = self.first_with(tag)
            return HeldBack(version, "withheld", f"its content was withdrawn as v{first}; {_RETRY}")
        if self.is_pinned:
            return HeldBack(version, "waiting", f"the channel is pinned to v{target.origin}")
        if self._is_due:
            other = f"the rollout of v{rollout.candidate} must end first" if rollout else ""
            return HeldBack(version, "waiting", other or "its rollout has yet to start")
        if change := target.change:
            left = self._rollback(lambda each: each.from_version == version)
            state: Literal["withdrawn", "withheld"] = "withdrawn" if left else "withheld"
            return HeldBack(version, state, change_text(left or change))
        if self.is_staged:
            return HeldBack(version, "withheld", f"the channel was rolled back past it; {_RETRY}")
        return HeldBack(version, "withheld", "rollouts were disabled before it was tried")

    def describe(
        self,
        versions: Collection[int],
        devices: Counter[int],
        returns: Mapping[bytes, Returns],
        in_service: Collection[int | None],
    ) -> list[Published]:
        """Newest first. A content's episodes count for a repeat of it only while that serves."""
        kept, errors = set(self._versions.origins()), self._versions.action_errors(versions)
        provenances, described = self._channel.provenances.of(versions), []
        for version, tag, at, who, patch_bytes, whole in self._versions.publications(versions):
            first = self.first_with(tag)
            is_credited = tag in returns and (first == version or version in in_service)
            release = Published(
                version,
                tag.hex(),
                at,
                who,
                patch_bytes,
                whole,
                is_kept=version in kept,
                devices=devices[version],
                returns=replace(returns[tag], origin=version) if is_credited else None,
                action_error=errors.get(version),
                provenance=provenances.get(version),
                same_as=None if first == version else first,
            )
            described.append(release)
        return described

    @cached_property
    def _is_due(self) -> bool:
        """Whether the engine is going to try the newest release."""
        eligibility = self._channel.rollouts.eligibility()
        if not (self.is_staged and eligibility):
            return self.is_staged
        stable = next(iter(self._channel.rules("stable")), None)
        if stable and stable.digest != eligibility.digest:  # a rollback that it has yet to see
            eligibility = eligibility._replace(settled_version=stable.newest_version)
        return due_for_rollout(self._channel, eligibility) is not None

    @cached_property
    def _last_changes(self) -> dict[str, Change | None]:
        entries = self._channel.catalogue.audit.last_assignments(self._channel.name)
        return {entry.target: change_in(entry) for entry in entries}

    def _change(self, subject: str | None, rule: Rule) -> Change | None:
        change = None if subject is None else self._last_changes.get(subject)
        return change if change and change.to_version == rule.origin else None

    def _channel_target(self) -> Target | None:
        rule, entry = self._rule, self._channel.entry()
        if entry is None:
            return None
        change = self._change("", rule) if rule else None
        why: Why = "stable" if self.is_staged else "newest"
        if self.is_pinned:
            why = "channel_pin"
        elif rule and not self.is_staged and rule.origin not in self._versions.newest_published(1):
            change = change or self._rollback(lambda each: each.to_version == rule.origin)
            why = "rollback" if change else "stable"
        return self._target(entry, why, None, change)

    def _undoing(self, promoted: RolloutProgress, later: list[RolloutProgress]) -> Change | None:
        target, candidate = self.channel_target, promoted.candidate
        digest = promoted.candidate_digest
        is_retried = any(each.candidate_digest == digest for each in later)
        if target is None or (target.tag == tag_of(digest).hex() and not is_retried):
            return None
        rollback = self._rollback(
            lambda each: (
                each.at >= (promoted.ended_at or 0)
                and each.to_version < candidate <= (each.from_version or 0)
            )
        )
        is_pinned_back = not later and self.is_pinned and (target.origin or 0) < candidate
        return rollback or (target.change if is_pinned_back else None)

    def _rollback(self, fits: Callable[[Change], bool]) -> Change | None:
        """The latest of the whole channel that fits."""
        return next(filter(fits, self._rollbacks), None)

    @cached_property
    def _rollbacks(self) -> list[Change]:
        entries = self._channel.catalogue.audit.rollbacks(self._channel.name)
        return [change for entry in entries if (change := change_in(entry))]

    def _new_target(
        self, wanted: Entry, why: Why, group: str | None, change: Change | None
    ) -> Target:
        tag = tag_of(wanted.digest)
        origin = self.origin_of(wanted.version, tag)
        return Target(wanted.version, origin, tag.hex(), why, group, change)
