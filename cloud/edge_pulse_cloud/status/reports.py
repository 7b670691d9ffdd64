"""Describes a channel's devices from their reports."""

import math

from msgspec.structs import replace

from edge_pulse.catalogue.reports import COUNTS, LastReport, Reports, Sums
from edge_pulse_cloud.status.model import (
    SILENT_AFTER_S,
    Counts,
    Device,
    Event,
    Presence,
    Problem,
    Rejection,
    Returns,
)
from edge_pulse_cloud.status.releases import Releases


class Devices:
    """Lives for one transaction. Only enrolled devices count, so a revoked one leaves no mark."""

    def __init__(self, reports: Reports, names: list[str], releases: Releases) -> None:
        self._reports, self._names, self._releases = reports, names, releases

    def describe(self, now: float, epoch: int, is_served: bool) -> list[Device]:
        rows = {row.name: row for row in self._reports.devices()}
        on_any_channel, releases = self._reports.names_on_any_channel(), self._releases
        sums = self._reports.sums_by_device(self._names)
        returns = {each.device: self._returns(each) for each in sums}
        devices = []
        for name in self._names:
            unseen: Presence = "elsewhere" if name in on_any_channel else "never"
            target = releases.target_of(name) if name in rows or unseen == "never" else None
            device = Device(name, unseen, releases.groups.get(name, []), target)
            if row := rows.get(name):
                presence = _presence(row, now, is_served)
                device = replace(device, presence=presence, returns=returns.get(name))
                device = _judged(self._with_report(device, row), row, epoch)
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

    def _with_report(self, device: Device, row: LastReport) -> Device:
        version = self._releases.version
        rejected = version(row.rejected_version or 0, row.rejected_tag or b"")
        return replace(
            device,
            seen_at=row.seen_at,
            epoch=row.epoch,
            held=version(row.held_version, row.held_tag),
            active=version(row.active_version, row.active_tag),
            rejection=rejected and Rejection(rejected, row.rejection or "", row.rejected_at or 0),
            counts=Counts(*(int(getattr(row, name)) for name in COUNTS)),
        )

    def _returns(self, sums: Sums) -> Returns:
        episodes, mean = sums.episodes, sums.returns / sums.episodes
        spread = max(0.0, sums.squared_returns - sums.returns * mean)
        deviation = math.sqrt(spread / (episodes - 1)) if episodes > 1 else None
        origin = self._releases.origin_of(0, sums.tag)
        return Returns(origin, episodes, mean, deviation, sums.falls, bool(sums.is_mixed))


def _presence(row: LastReport, now: float, is_served: bool) -> Presence:
    if not row.is_online:
        return "stopped" if row.last_event == "stopped" else "offline"
    if now - row.seen_at <= SILENT_AFTER_S:
        return "online"
    return "silent" if is_served else "unknown"  # nobody hears a report, or a will


def _judged(device: Device, row: LastReport, epoch: int) -> Device:
    wanted = device.target.tag if device.target else None
    is_behind = wanted is not None and (device.running is None or device.running.tag != wanted)
    # Without an active release, it has not shown that it got over its rejection.
    is_rejecting = (
        device.rejection is not None
        and device.rejection.release.tag == wanted
        and (is_behind or device.active is None)
    )
    found: dict[Problem, bool] = {
        "rejected": is_rejecting,
        "offline": device.presence == "offline",
        "silent": device.presence == "silent",
        "stale": bool(row.is_stale),
        "old_keys": row.epoch < epoch,
    }
    problems = [problem for problem, is_found in found.items() if is_found]
    return replace(device, problems=problems, is_behind=is_behind or is_rejecting)
