"""What a channel's reports say of each device, and what they leave unknown."""

import math
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from edge_pulse.catalogue.reports import COUNTS, LastReport, Reports, Sums
from edge_pulse.catalogue.room import has_room
from edge_pulse.mqtt.session import cause_of
from edge_pulse.protocol.publisher.sender import NO_ECHO
from edge_pulse.publishing.lease import holder_of
from edge_pulse_cloud.status.model import (
    SILENT_AFTER_S,
    STALLED_AFTER_S,
    BrokerLink,
    Counts,
    Device,
    Event,
    Presence,
    Problem,
    Rejection,
    Returns,
    Version,
)
from edge_pulse_cloud.status.releases import Releases

_COUNTS_OF = attrgetter(*COUNTS)


def broker_link(folder: Path, channel: str, reports: Reports, now: float) -> BrokerLink | None:
    """A stored link counts only while the process that stored it holds the lease, and can write."""
    if (holder := holder_of(folder, channel)) is None:
        return None
    link = reports.link()
    if link is None or link.holder != holder.text or not has_room(folder):
        return BrokerLink("unknown", address=holder.brokers)
    if now - holder.beat_at > STALLED_AFTER_S:
        problem = f"process {holder.pid} holds the channel, and does nothing; resume it, or end it"
        return BrokerLink("stalled", holder.beat_at, holder.brokers, problem=problem)
    if link.problem == NO_ECHO:
        return BrokerLink("unreachable", link.since, holder.brokers, "access", link.problem)
    if link.problem:
        cause = cause_of(link.problem)
        return BrokerLink("unreachable", link.since, holder.brokers, cause, link.problem)
    return BrokerLink(
        "connected" if link.is_connected else "connecting", link.since, holder.brokers
    )


class Devices:
    """Lives for one transaction. Only enrolled devices count, so a revoked one leaves no mark."""

    def __init__(
        self,
        reports: Reports,
        names: list[str],
        releases: Releases,
        broker: BrokerLink | None,
        is_disk_full: bool,
    ) -> None:
        self._reports, self._names, self._releases = reports, names, releases
        self._broker, self._is_disk_full = broker, is_disk_full

    def reporting(self, now: float, epoch: int) -> dict[str, Device]:
        """Those that have ever reported on this channel, without their returns."""
        enrolled, moved, devices = set(self._names), self._reports.moved_to(), {}
        for row in self._reports.devices():
            if (name := row.name) not in enrolled:
                continue
            presence = self._presence(row, now)
            if presence != "online" and name in moved:
                counts, groups = _counts(row), self._releases.groups.get(name, [])
                device = Device(name, "elsewhere", groups, None, counts=counts, channel=moved[name])
            else:
                device = self._judged(row, presence, now, epoch)
            devices[name] = device
        return devices

    def describe(self, reporting: dict[str, Device]) -> list[Device]:
        """Every enrolled one."""
        channels, releases, devices = self._reports.last_channels(), self._releases, []
        sums = self._reports.sums_by_device()
        for name in self._names:
            groups = releases.groups.get(name, [])
            if (device := reporting.get(name)) is None:
                device = (
                    Device(name, "elsewhere", groups, None, channel=channels[name])
                    if name in channels
                    else Device(name, "never", groups, releases.target_of(name))
                )
            elif name in sums and device.presence != "elsewhere":
                device = replace(device, returns=self._returns(sums[name], device.running))
            devices.append(device)
        return devices

    def returns_by_tag(self, limit: int) -> dict[bytes, Returns]:
        """Of the contents that had episodes most recently."""
        returns: dict[bytes, Returns] = {}
        for sums in self._reports.sums_by_content(self._names):
            if not sums.is_mixed if sums.tag in returns else len(returns) < limit:
                returns[sums.tag] = self._returns(sums)
        return returns

    def events(self, limit: int) -> list[Event]:
        """Newest first."""
        return [
            Event(device, at, kind, version or None, self._releases.origin_of(version), reason)
            for device, at, kind, version, reason in self._reports.events(self._names, limit)
        ]

    def _presence(self, row: LastReport, now: float) -> Presence:
        broker = self._broker
        if not row.is_online and row.last_event == "stopped":
            return "stopped"
        if broker and broker.state in ("connecting", "unreachable", "stalled"):
            return "unknown"
        if not row.is_online:
            return "offline"
        if broker is None:
            return "unknown"  # nobody hears a report, or a will
        heard_since = broker.since or -math.inf  # a will from before that was missed
        if now - max(row.seen_at, heard_since) > SILENT_AFTER_S:
            return "unknown" if self._is_disk_full else "silent"
        return "online" if row.seen_at >= heard_since else "unknown"

    def _judged(self, row: LastReport, presence: Presence, now: float, epoch: int) -> Device:
        releases, target = self._releases, self._releases.target_of(row.name)
        held = releases.version(row.held_version, row.held_tag)
        active = releases.version(row.active_version, row.active_tag)
        rejected = releases.version(row.rejected_version or 0, row.rejected_tag or b"")
        # A program that never confirms a release is taken to run the one that it holds.
        running = active or (None if held and rejected and rejected.tag == held.tag else held)
        wanted = target.tag if target else None
        is_behind = wanted is not None and (running is None or running.tag != wanted)
        is_rejecting = bool(rejected and rejected.tag == wanted and is_behind)
        if rejected and not rejected.tag:  # it could not store that version
            is_rejecting = is_behind and row.active_version < rejected.version
        least_format = releases.least_format(bytes.fromhex(wanted or ""))
        found: dict[Problem, bool] = {
            "duplicate": now - (row.duplicated_at or -math.inf) <= SILENT_AFTER_S,
            "rejected": is_rejecting,
            "needs_upgrade": (row.newest_format or least_format) < least_format,
            "offline": presence == "offline",
            "silent": presence == "silent",
            "stale": bool(row.is_stale),
            "old_keys": row.epoch < epoch,
        }
        return Device(
            row.name,
            presence,
            releases.groups.get(row.name, []),
            target,
            problems=[problem for problem, is_found in found.items() if is_found],
            is_behind=is_behind,
            seen_at=row.seen_at,
            epoch=row.epoch,
            held=held,
            active=active,
            rejection=Rejection(rejected, row.rejection or "", row.rejected_at or 0)
            if rejected
            else None,
            counts=_counts(row),
            software=row.software,
            running=running,
        )

    def _returns(self, sums: Sums, running: Version | None = None) -> Returns:
        episodes, mean = sums.episodes, sums.returns / sums.episodes
        spread = max(0.0, sums.squared_returns - sums.returns * mean)
        deviation = math.sqrt(spread / (episodes - 1)) if episodes > 1 else None
        origin = self._releases.first_with(sums.tag)
        if running and running.tag == sums.tag.hex():
            origin = running.origin
        return Returns(origin, episodes, mean, deviation, sums.falls, bool(sums.is_mixed))


def _counts(row: LastReport) -> Counts:
    return Counts(*map(int, _COUNTS_OF(row)))
