"""Words and tables for terminals. Whatever a device or a user wrote is made printable here."""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from edge_pulse.catalogue.provenance import Provenance
from edge_pulse.events import printable
from edge_pulse.names import some_names
from edge_pulse.protocol.publisher.plan import NEEDS_UPGRADE
from edge_pulse_cloud.status.model import (
    BrokerLink,
    ChannelStatus,
    ChannelSummary,
    Device,
    Published,
    ReleaseHistory,
    Returns,
    Rollout,
    Target,
    Version,
)
from edge_pulse_cloud.status.timeline import change_text
from edge_pulse_cloud.tables import table

_STATUS_COLUMNS = (
    *("DEVICE", "PRESENCE", "SEEN>", "ACTIVE", "HELD", "DIGEST", "SHOULD RUN", "RETURN>"),
    *("EPISODES>", "FALLS>", "MISSED>", "RECEIVED>", "SOFTWARE", "GROUPS", "SOURCE", "NOTES"),
)
_HISTORY_COLUMNS = (
    *("VERSION>", "PUBLISHED", "BY", "DIGEST", "PATCH>", "WHOLE>", "KEPT", "DEVICES>"),
    *("EPISODES>", "RETURN>", "FALLS>", "ACTION ERROR>", "LABEL", "SOURCE", "NOTES"),
)
_FULL = "The fleet folder's disk is full, so no release or report is stored; free some room on it."
NEXT_RELEASE = {
    "everyone": "the next release goes to everyone",
    "canaries": "the next release goes to canaries first",
    "nobody": "the next release waits until the channel is unpinned",
}
_OUTAGES = {"unreachable": "broker unreachable", "stalled": "stalled"}
_MIXED = "~ These episodes began on another release."


def as_json(value: ChannelStatus | ReleaseHistory) -> str:
    """One line of ASCII, since JSON lets some of a terminal's control characters through."""
    return json.dumps(msgspec.to_builtins(value))


def status_lines(status: ChannelStatus) -> list[str]:
    devices = sorted(status.devices, key=lambda d: (not d.problems, not d.is_behind))
    lines = [*_header(status), *[_FULL] * status.is_disk_full, ""]
    if not devices:
        return [*lines, "No device is enrolled; add one with: edge-pulse enroll"]
    sources = {each.version: each.provenance for each in status.releases if each.provenance}
    lines += _table(_STATUS_COLUMNS, [_device_row(each, status.at, sources) for each in devices])
    if shared := [device.name for device in devices if "duplicate" in device.problems]:
        remedy = "two agents report under each such name; revoke it, and enroll each by its own"
        lines += ["", printable(f"Duplicate identity: {some_names(shared)}: {remedy}")]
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
    rows = [_release_row(release, history) for release in history.releases]
    lines = [f"Channel {name!r}: {shown:,} of {history.total:,} releases, newest first"]
    lines += [*notes, "", *_table(_HISTORY_COLUMNS, rows)]
    is_mixed = any(each.returns and each.returns.is_mixed for each in history.releases)
    return [*lines, _MIXED] if is_mixed else lines


def _header(status: ChannelStatus) -> list[str]:
    target, totals = status.release, status.totals
    release = f"{_target(target)}, digest {target.tag}" if target else "nothing is published"
    published = next((r for r in status.releases if target and r.version == target.origin), None)
    change, held = target and target.change, status.held_back
    presences = Counter(device.presence for device in status.devices)
    counts = [f"{len(status.devices):,} enrolled"]
    counts += [f"{count:,} {_presence(name)}" for name, count in presences.most_common()]
    counts.append(f"{sum(device.is_behind for device in status.devices):,} behind")
    fields = {
        "Channel": f"{status.channel} (fleet {status.fleet}, trust epoch {status.epoch})",
        "Release": release,
        "Source": _source(published.provenance) if published else "",
        "Change": f"{_age(status.at - change.at)} ago, {change_text(change)}" if change else "",
        "Newest": f"v{held.version} is {held.state}: {held.reason}" if held else "",
        "Rollout": _rollout(status.rollouts[0], status.at) if status.rollouts else "",
        "Next": NEXT_RELEASE[status.next_release],
        "Serving": _serving(status.broker, status.at),
        "Devices": ", ".join(counts),
        "Traffic": f"{_size(totals.bytes_received)} received, against {_size(totals.whole_bytes)} "
        "with each release sent whole"
        if totals.whole_bytes
        else "",
    }
    lines = [printable(f"{name:7}  {text}") for name, text in fields.items() if text]
    others = [_summary(each) for each in status.channels if each.channel != status.channel]
    return lines + _others(others)


def _serving(broker: BrokerLink | None, now: float) -> str:
    if broker is None:
        return "nobody, so no report is heard; run edge-pulse serve"
    if broker.state in _OUTAGES:
        since = f"{_time(broker.since or now)} ({_age(now - (broker.since or now))} ago)"
        what = "it has stalled" if broker.state == "stalled" else "the broker is unreachable"
        return f"no: {what} since {since}: {broker.problem}"
    if broker.state == "unknown":
        return "yes, but it has not said whether it reaches the broker; see its log"
    return f"not yet: connecting to {broker.address}" if broker.state == "connecting" else "yes"


def _summary(channel: ChannelSummary) -> str:
    notes = [f"{channel.troubled:,} in need of attention"] if channel.troubled else []
    if channel.broker is None or channel.broker.state in _OUTAGES:
        notes.append(_OUTAGES[channel.broker.state] if channel.broker else "not served")
    return f"{channel.channel} ({', '.join(notes)})" if notes else channel.channel


def _source(provenance: Provenance | None) -> str:
    return ": ".join(filter(None, (provenance.label, str(provenance)))) if provenance else ""


def _others(channels: list[str]) -> list[str]:
    names = printable(", ".join(channels))
    return [f"Other channels, shown with --channel: {names}"] if channels else []


def _rollout(rollout: Rollout, now: float) -> str:
    text = f"v{rollout.candidate} against v{rollout.baseline}, {rollout.state.replace('_', ' ')}"
    if rollout.is_open:
        text += f", stage {rollout.stage} of {rollout.stages}"
        text += f" on {len(rollout.canaries):,} of the devices"
        text += f" ({some_names(rollout.canaries)})" if rollout.canaries else ""
    elif rollout.undone_by:
        text += f" {_age(now - rollout.undone_by.at)} ago"
    return f"{text}: {rollout.reason}" if rollout.reason else text


def _device_row(device: Device, now: float, sources: Mapping[int, Provenance]) -> list[str]:
    returns, running, is_seen = device.returns, device.running, device.seen_at is not None
    notes = [p.replace("_", " ") for p in device.problems if p != device.presence]
    notes += ["behind"] if device.is_behind else []
    if returns and returns.origin and running and returns.origin != running.origin:
        notes.append(f"return on v{returns.origin}")
    if device.rejection and not running:
        notes.append("runs nothing")
    if (
        device.target
        and device.target.why in ("device_pin", "group_pin")
        and (pin := device.target.change)
    ):
        why = f": {pin.reason}" if pin.reason else ""
        notes.append(f"pinned by {pin.who} {_age(now - pin.at)} ago{why}")
    source = sources.get(running.origin or 0) if running else None
    return [
        device.name,
        f"on channel {device.channel}" if device.channel else _presence(device.presence),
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
        _source(source and replace(source, run=None, trainer=None, metadata={})) or "-",
        ", ".join(notes),
    ]


def _release_row(release: Published, history: ReleaseHistory) -> list[str]:
    returns, current, held = release.returns, history.release, history.held_back
    notes = ["the channel's release"] if current and current.origin == release.version else []
    notes += [f"{held.state}: {held.reason}"] if held and held.version == release.version else []
    notes += [f"same content as v{release.same_as}"] if release.same_as else []
    spread = f" +/- {_number(returns.deviation)}" if returns and returns.deviation else ""
    return [
        str(release.version),
        _time(release.at),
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
        (release.provenance and release.provenance.label) or "-",
        str(release.provenance or "") or "-",
        "; ".join(notes),
    ]


def _presence(name: str) -> str:
    return {"never": "never seen", "elsewhere": "on another channel"}.get(name, name)


def _version(version: Version | None) -> str:
    if version is None:
        return "-"
    return f"v{version.origin}" if version.origin else f"v? (as {version.version})"


def _time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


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
