"""What a channel's devices have reported that bears on one rollout."""

from collections.abc import Collection
from dataclasses import dataclass, field
from sqlite3 import Connection

import msgspec

from edge_pulse.catalogue.rollouts import RolloutProgress
from edge_pulse.protocol.reports import tag_of
from edge_pulse.rollouts.comparison import Sample

SILENT_AFTER_S = 180.0  # an idle device reports every minute

_Device = tuple[str, int, float, float | None, str | None]
_Tally = tuple[str, int, float, float, int]


@dataclass
class Episodes:
    """Those of one content, by device."""

    returns: dict[str, Sample] = field(default_factory=dict)
    falls: dict[str, Sample] = field(default_factory=dict)

    def add(self, device: str, returns: Sample, falls: int) -> None:
        fell = Sample.of_events(falls, returns.episodes)
        self.returns[device] = self.returns.get(device, Sample()).merged(returns)
        self.falls[device] = self.falls.get(device, Sample()).merged(fell)

    def count(self, device: str) -> int:
        return self.returns[device].episodes if device in self.returns else 0

    @property
    def total(self) -> int:
        return sum(sample.episodes for sample in self.returns.values())


@dataclass
class Evidence:
    """Revoked devices are in none of these."""

    quiet_s: dict[str, float] = field(default_factory=dict)  # of each that ever reported, unpinned
    live: set[str] = field(default_factory=set)  # unpinned, online, up to date and heard lately
    served_s: dict[str, float] = field(default_factory=dict)  # with the candidate, without a break
    rejections: dict[str, str] = field(default_factory=dict)  # of the candidate
    baseline: Episodes = field(default_factory=Episodes)
    candidate: Episodes = field(default_factory=Episodes)
    group: Collection[str] = ()  # the members of the canary group


def read_evidence(
    reports: Connection,
    channel: str,
    rollout: RolloutProgress,
    enrolled: Collection[str],
    pinned: Collection[str],
    now: float,
) -> Evidence:
    evidence, tag = Evidence(), tag_of(rollout.candidate_digest)
    found = reports.execute(
        "SELECT name, is_online AND NOT is_stale, seen_at, CASE WHEN active_tag = ?2 THEN "
        "(SELECT at FROM events WHERE channel = ?1 AND device = name ORDER BY id DESC LIMIT 1) "
        "END, CASE WHEN rejected_tag = ?2 THEN rejection END FROM devices WHERE channel = ?1",
        (channel, tag),
    )
    for name, is_well, seen_at, since, rejection in msgspec.convert(
        found.fetchall(), list[_Device]
    ):
        if name in enrolled and rejection is not None:
            evidence.rejections[name] = rejection
        if name in enrolled and name not in pinned:
            evidence.quiet_s[name] = now - seen_at
            if is_well and now - seen_at < SILENT_AFTER_S:
                evidence.live.add(name)
            if since is not None:
                evidence.served_s[name] = seen_at - since
    for episodes, digest in (
        (evidence.baseline, rollout.baseline_digest),
        (evidence.candidate, rollout.candidate_digest),
    ):
        found = reports.execute(
            "SELECT device, episodes, mean_return, squared_deviations, falls FROM tallies "
            "INDEXED BY tallies_by_content "
            "WHERE channel = ? AND tag = ? AND NOT is_mixed AND episodes > 0",
            (channel, tag_of(digest)),
        )
        for name, count, mean, deviations, falls in msgspec.convert(found.fetchall(), list[_Tally]):
            if name in enrolled:
                episodes.add(name, Sample(count, mean, deviations), falls)
    return evidence
