"""Says what will run where on a channel, and why."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from edge_pulse.catalogue.channel import Channel, Kind, Rule
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.reports import LastReport, Reports
from edge_pulse.catalogue.schema import REPORTS
from edge_pulse.errors import StoreError
from edge_pulse.keys.folders import enrolled_names
from edge_pulse.protocol.reports import tag_of
from edge_pulse.publishing.lease import is_served
from edge_pulse_cloud.operations.wording import MAX_LISTED, listed
from edge_pulse_cloud.tables import table

_CAUSES: dict[Kind, str] = {
    "device": "pinned by name",
    "group": "the pin of group {!r}",
    "canary": "the rollout's candidate",
    "channel": "the channel's pin",
    "stable": "the stable release",
}


def cause_of(rule: Rule) -> str:
    return _CAUSES[rule.kind].format(rule.name)


def outcome(folder: Path, channel: Channel, moved: Collection[str]) -> list[str]:
    """`moved` are the devices that have just come under another rule."""
    enrolled, running = set(enrolled_names(folder)), channel.running()
    if running is None:
        return []
    deciding = channel.deciding_rules()
    alike: dict[tuple[int, str], list[str]] = {}
    for name in sorted(enrolled.intersection(deciding)):
        alike.setdefault((deciding[name].origin, cause_of(deciding[name])), []).append(name)
    rows = [(f"version {origin}", listed(names), cause) for (origin, cause), names in alike.items()]
    everyone = "every other device" if rows else "every device"
    rows.append((f"version {running.origin}", everyone, _channel_cause(channel)))
    lines = [f"Channel {channel.name!r} is to run:", *(f"  {row}" for row in table(rows))]

    warnings = []
    for report in _last_reports(folder, channel.name):
        name, wanted = report.name, deciding.get(report.name, running)
        if name in enrolled and tag_of(wanted.digest) == report.rejected_tag != report.active_tag:
            effect = (
                "this pin makes it try again"
                if name in moved and isinstance(wanted, Rule) and wanted.kind != "canary"
                else "it runs another until you pin it with --device"
            )
            rejection = f"{name} rejected version {wanted.origin} ({report.rejection})"
            warnings.append(f"{rejection}; {effect}.")
    lines += warnings[:MAX_LISTED]
    if len(warnings) > MAX_LISTED:
        lines.append(f"{len(warnings) - MAX_LISTED:,} more rejected theirs; see edge-pulse status.")
    if not is_served(folder, channel.name):
        lines.append(
            f"Nothing is sending channel {channel.name!r}, so devices hear of this only once "
            "edge-pulse serve or a Publisher runs for it."
        )
    return lines


def _channel_cause(channel: Channel) -> str:
    if channel.rules("channel"):
        return _CAUSES["channel"]
    if channel.rollouts.is_staged():
        return _CAUSES["stable"]
    is_newest = channel.running() == channel.newest()
    return "the newest release" if is_newest else "until the next publish"


def _last_reports(folder: Path, channel: str) -> list[LastReport]:
    try:
        with closing(Database.read_only(folder, REPORTS)) as database:
            return Reports(database, channel).devices()
    except StoreError:
        return []  # damaged reports must not stand in the way of a rollback
