"""Says what will run where on a channel, and why."""

from collections.abc import Collection
from pathlib import Path

from edge_pulse.catalogue.channel import Change, Kind, Rule, group_members, strongest_rules
from edge_pulse.keys.folders import enrolled_names
from edge_pulse.protocol.reports import tag_of
from edge_pulse_cloud.operations.folder import is_served, last_rejections
from edge_pulse_cloud.operations.wording import MAX_LISTED, listed, table

_CAUSES: dict[Kind, str] = {
    "device": "pinned by name",
    "group": "the pin of group {!r}",
    "canary": "the rollout's candidate",
    "channel": "the channel's pin",
    "stable": "the stable release",
}


def cause_of(rule: Rule) -> str:
    return _CAUSES[rule.kind].format(rule.name)


def outcome(
    folder: Path, channel: str, change: Change, is_staged: bool, moved: Collection[str]
) -> list[str]:
    """`moved` are the devices that have just come under another rule."""
    enrolled, running = set(enrolled_names(folder)), change.channel_content()
    if running is None:
        return []
    deciding = strongest_rules(change.rules(), group_members(change.sql))
    alike: dict[tuple[int, str], list[str]] = {}
    for name in sorted(enrolled.intersection(deciding)):
        alike.setdefault((deciding[name].origin, cause_of(deciding[name])), []).append(name)
    rows = [(f"version {origin}", listed(names), cause) for (origin, cause), names in alike.items()]
    everyone = "every other device" if rows else "every device"
    rows.append((f"version {running.origin}", everyone, _channel_cause(change, is_staged)))
    lines = [f"Channel {channel!r} is to run:", *(f"  {row}" for row in table(rows))]

    warnings = []
    for name, (tag, reason) in last_rejections(folder, channel).items():
        wanted = deciding.get(name, running)
        if name in enrolled and tag == tag_of(wanted.digest):
            effect = (
                "this pin makes it try again"
                if name in moved and isinstance(wanted, Rule) and wanted.kind != "canary"
                else "it runs another until you pin it with --device"
            )
            warnings.append(f"{name} rejected version {wanted.origin} ({reason}); {effect}.")
    lines += warnings[:MAX_LISTED]
    if len(warnings) > MAX_LISTED:
        lines.append(f"{len(warnings) - MAX_LISTED:,} more rejected theirs; see edge-pulse status.")
    if not is_served(folder, channel):
        lines.append(
            f"Nothing is sending channel {channel!r}, so devices hear of this only once "
            "edge-pulse serve or a Publisher runs for it."
        )
    return lines


def _channel_cause(change: Change, is_staged: bool) -> str:
    rule = change.channel_rule()
    if rule and rule.kind == "channel":
        return cause_of(rule)
    if is_staged:
        return _CAUSES["stable"]
    is_newest = change.channel_content() == change.newest_content()
    return "the newest release" if is_newest else "until the next publish"
