"""Words and tables for terminals. Whatever a device or a user wrote is made printable here."""

import json
import time
from collections import Counter
from collections.abc import Sequence

import msgspec

from edge_pulse.events import printable
from edge_pulse.names import some_names
from edge_pulse.protocol.publisher.plan import NEEDS_UPGRADE
from edge_pulse_cloud.status.model import (
    ChannelStatus,
    Device,
    Published,
    ReleaseHistory,
    Returns,
    Rollout,
    Target,
    Version,
)
from edge_pulse_cloud.tables import table

_STATUS_COLUMNS = (
    *("DEVICE", "PRESENCE", "SEEN>", "ACTIVE", "HELD", "DIGEST", "SHOULD RUN", "RETURN>"),
    *("EPISODES>", "FALLS>", "MISSED>", "RECEIVED>", "SOFTWARE", "GROUPS", "NOTES"),
)
_HISTORY_COLUMNS = (
    *("VERSION>", "PUBLISHED", "BY", "DIGEST", "PATCH>", "WHOLE>", "KEPT", "DEVICES>"),
    *("EPISODES>", "RETURN>", "FALLS>", "ACTION ERROR>", "NOTES"),
)
_FULL = "The fleet folder's disk is full, so no release or report is stored; free some room on it."
_MIXED = "~ These episodes began on another release."


def as_json(value: ChannelStatus | ReleaseHistory) -> str:
    """One line of ASCII, since JSON lets some of a terminal's control characters through."""
    return json.dumps(msgspec.to_builtins(value))


def status_lines(status: ChannelStatus) -> list[str]:
    devices = sorted(status.devices, key=lambda d: (not d.problems, not d.is_behind))
    lines = [*_header(status), *[_FULL] * status.is_disk_full, ""]
    if not devices:
        return [*lines, "No device is enrolled; add one with: edge-pulse enroll"]
    lines += _table(_STATUS_COLUMNS, [_device_row(device, status.at) for device in devices])
    if any(device.returns and device.returns.is_mixed for device in devices):
        lines.append(_MIXED)
    if too_old := [device.name for device in devices if "needs_upgrade" in device.problems]:
        lines += ["", printable(f"Needs upgrade: {some_names(too_old)}: {NEEDS_UPGRADE}")]
    rejections = [
        f"  {device.name} rejected {_version(last.release)} "
        f"{_age(status.at - last.at)} ago: {last.reason}"
        for device in devices
        if (last := device.rejection)
    ]
    return [*lines, *(["", "Last rejections:", *map(printable, rejections)] if rejections else [])]


def history_lines(history: ReleaseHistory) -> list[str]:
    name, shown = history.channel, len(history.releases)
    notes = [*_others(history.other_channels), *[_FULL] * history.is_disk_full]
    if not shown:
        return [f"Nothing is published on channel {name!r}.", *notes]
    rows = [_release_row(release, history.release) for release in history.releases]
    lines = [f"Channel {name!r}: {shown:,} of {history.total:,} releases, newest first"]
    lines += [*notes, "", *_table(_HISTORY_COLUMNS, rows)]
    is_mixed = any(each.returns and each.returns.is_mixed for each in history.releases)
    return [*lines, _MIXED] if is_mixed else lines


def _header(status: ChannelStatus) -> list[str]:
    target, totals = status.release, status.totals
    release = f"{_target(target)}, digest {target.tag}" if target else "nothing is published"
    if target and status.newest_version != target.origin:
        release += f"; the newest is v{status.newest_version}"
    presences = Counter(device.presence for device in status.devices)
    counts = [f"{len(status.devices):,} enrolled"]
    counts += [f"{count:,} {_presence(name)}" for name, count in presences.most_common()]
    counts.append(f"{sum(device.is_behind for device in status.devices):,} behind")
    fields = {
        "Channel": f"{status.channel} (fleet {status.fleet}, trust epoch {status.epoch})",
        "Release": release,
        "Rollout": _rollout(status.rollouts[0]) if status.rollouts else "",
        "Serving": "yes"
        if status.is_served
        else "nobody, so no report is heard; run edge-pulse serve",
        "Devices": ", ".join(counts),
        "Traffic": f"{_size(totals.bytes_received)} received, against {_size(totals.whole_bytes)} "
        "with each release sent whole"
        if totals.whole_bytes
        else "",
    }
    lines = [printable(f"{name}  {text}") for name, text in fields.items() if text]
    return lines + _others(status.other_channels)


def _others(channels: list[str]) -> list[str]:
    names = printable(", ".join(channels))
    return [f"Other channels, shown with --channel: {names}"] if channels else []


def _rollout(rollout: Rollout) -> str:
    text = f"v{rollout.candidate} against v{rollout.baseline}, {rollout.state.replace('_', ' ')}"
    if rollout.is_open:
        text += f", stage {rollout.stage} of {rollout.stages}"
        text += f" on {len(rollout.canaries):,} of the devices"
    return f"{text}: {rollout.reason}" if rollout.reason else text


def _device_row(device: Device, now: float) -> list[str]:
    returns, running, is_seen = device.returns, device.running, device.seen_at is not None
    notes = [p.replace("_", " ") for p in device.problems if p != device.presence]
    notes += ["behind"] if device.is_behind else []
    if returns and returns.origin and running and returns.origin != running.origin:
        notes.append(f"return on v{returns.origin}")
    return [
        device.name,
        _presence(device.presence),
        "-" if device.seen_at is None else _age(now - device.seen_at),
        _version(device.active),
        _version(device.held),
        running.tag[:8] if running else "-",
        _target(device.target) if device.target else "-",
        _mean(returns),
        f"{returns.episodes:,}" if returns else "-",
        f"{returns.falls:,}" if returns else "-",
        f"{device.counts.missed_deadlines:,}" if is_seen else "-",
        _size(device.counts.bytes_received) if is_seen else "-",
        device.software or "-",
        ",".join(device.groups) or "-",
        ", ".join(notes),
    ]


def _release_row(release: Published, current: Target | None) -> list[str]:
    returns = release.returns
    spread = f" +/- {_number(returns.deviation)}" if returns and returns.deviation else ""
    return [
        str(release.version),
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(release.at)),
        release.who or "-",
        release.tag[:8],
        _size(release.patch_bytes),
        "-" if release.whole_bytes is None else _size(release.whole_bytes),
        "yes" if release.is_kept else "no",
        f"{release.devices:,}",
        f"{returns.episodes:,}" if returns else "-",
        _mean(returns) + spread,
        f"{returns.falls:,}" if returns else "-",
        "-" if release.action_error is None else f"{release.action_error:.3g}",
        "the channel's release" if current and current.origin == release.version else "",
    ]


def _presence(name: str) -> str:
    return {"never": "never seen", "elsewhere": "on another channel"}.get(name, name)


def _version(version: Version | None) -> str:
    if version is None:
        return "-"
    if version.origin == version.version:
        return f"v{version.version}"
    return f"v{version.origin or '?'} (as {version.version})"


def _target(target: Target) -> str:
    why = f"pin of group {target.group}" if target.group else target.why.replace("_", " ")
    return f"v{target.origin or target.version} ({why})"


def _mean(returns: Returns | None) -> str:
    return "~" * returns.is_mixed + _number(returns.mean) if returns else "-"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _size(byte_count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            return f"{byte_count / scale:,.1f} {unit}"
    return f"{byte_count:.0f} B"


def _age(seconds: float) -> str:
    for unit, scale in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds // scale:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _table(titles: Sequence[str], rows: list[list[str]]) -> list[str]:
    """A title that ends in > aligns its column to the right."""
    right = [place for place, title in enumerate(titles) if title.endswith(">")]
    return table([[title.removesuffix(">") for title in titles], *rows], right)
