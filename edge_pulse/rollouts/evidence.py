"""What a channel's devices have reported that bears on one rollout."""

from collections.abc import Collection
from dataclasses import dataclass, field

from edge_pulse.catalogue.reports import Reports
from edge_pulse.catalogue.rollouts import RolloutProgress
from edge_pulse.protocol.reports import tag_of
from edge_pulse.rollouts.comparison import Sample

SILENT_AFTER_S = 180.0  # an idle device reports every minute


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
    reports: Reports,
    rollout: RolloutProgress,
    enrolled: Collection[str],
    pinned: Collection[str],
    now: float,
    least_format: int,
) -> Evidence:
    """A device that cannot read the candidate's `least_format` is no use as a canary."""
    evidence, tag = Evidence(), tag_of(rollout.candidate_digest)
    for device in reports.devices():
        name, quiet_s = device.name, now - device.seen_at
        if name in enrolled and device.rejected_tag == tag and device.rejection is not None:
            evidence.rejections[name] = device.rejection
        if name in enrolled and name not in pinned:
            evidence.quiet_s[name] = quiet_s
            is_live = device.is_online and not device.is_stale and quiet_s < SILENT_AFTER_S
            if is_live and (device.newest_format or least_format) >= least_format:
                evidence.live.add(name)
            if device.active_tag == tag and device.last_event_at is not None:
                evidence.served_s[name] = device.seen_at - device.last_event_at
    for episodes, digest in (
        (evidence.baseline, rollout.baseline_digest),
        (evidence.candidate, rollout.candidate_digest),
    ):
        for name, count, mean, deviations, falls in reports.totals_of(tag_of(digest)):
            if name in enrolled:
                episodes.add(name, Sample(count, mean, deviations), falls)
    return evidence
