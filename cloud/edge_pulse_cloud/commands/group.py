"""Name groups of devices, to pin or roll back together.

Groups belong to the fleet, not to a channel. A device may be in several.
"""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from edge_pulse.catalogue.audit import operator
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.names import checked_name
from edge_pulse_cloud.commands.options import add_fleet_argument, add_reason_argument
from edge_pulse_cloud.operations.folder import (
    fleet_folder,
    has_catalogue,
    known_devices,
    known_group,
)
from edge_pulse_cloud.operations.outcome import outcome
from edge_pulse_cloud.operations.wording import listed, say, unknown
from edge_pulse_cloud.tables import table

JSON_FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(required=True, dest="verb", metavar="add|remove|list")
    add = verbs.add_parser("add", help="add devices to a group, making it if need be")
    remove = verbs.add_parser("remove", help="remove devices from a group, or the whole group")
    show = verbs.add_parser("list", help="show groups, their members and their pins")
    for verb, count in ((add, "+"), (remove, "*")):
        verb.add_argument("name", metavar="GROUP", help="the group's name")
        verb.add_argument(
            "devices", nargs=count, default=[], metavar="DEVICE", help="enrolled devices"
        )
        add_reason_argument(verb)
    show.add_argument("--json", action="store_true", help="print one JSON object")
    for verb in (add, remove, show):
        add_fleet_argument(verb)


def run(args: argparse.Namespace) -> int:
    folder = fleet_folder(args.fleet)
    if args.verb == "list":
        found = _all_groups(folder)
        say(_as_json(found) if args.json else _as_table(found))
    else:
        edit = _add if args.verb == "add" else _remove
        say(edit(folder, args.name, args.devices, args.reason))
    return 0


class Group(NamedTuple):
    name: str
    devices: list[str]
    pins: dict[str, int]  # versions by channel


def _add(folder: Path, group: str, devices: list[str], reason: str) -> list[str]:
    group, devices = checked_name("group", group), known_devices(folder, devices)
    with Catalogue.open(folder) as catalogue, catalogue.writing():
        members = set(catalogue.groups().get(group, ()))
        joining = [name for name in devices if name not in members]
        if not joining:
            return [f"Nothing changed: group {group!r} has {listed(devices)} already."]
        for name in joining:
            catalogue.join_group(group, name)
            _audit(catalogue, "group_add", group, name, reason)
        lines = [f"Added {listed(joining)} to {'group' if members else 'the new group'} {group!r}."]
        return lines + _outcomes(folder, catalogue, catalogue.pins_of_group(group), joining)


def _remove(folder: Path, group: str, devices: list[str], reason: str) -> list[str]:
    """Without devices, remove them all. A group's pins go with its last member."""
    if not has_catalogue(folder):
        known_group(group, ())
    with Catalogue.open(folder) as catalogue, catalogue.writing():
        groups = catalogue.groups()
        group = known_group(group, groups)
        members, pins = set(groups[group]), catalogue.pins_of_group(group)
        leaving = sorted({checked_name("device", name) for name in devices} or members)
        for name in leaving:
            if name not in members:
                problem = f"{name!r} is not in group {group!r}"
                raise unknown(problem, name, members, "see edge-pulse group list")
            catalogue.leave_group(group, name)
            _audit(catalogue, "group_remove", group, name, reason)
        lines = [f"Removed {listed(leaving) or 'no one'} from group {group!r}."]
        if len(leaving) == len(members):
            lines.append(f"The group is gone{', and so are its pins' if pins else ''}.")
            for name, version in pins.items():
                channel = Channel(catalogue, name)
                channel.clear("group", group)
                channel.audit(operator(), "unpin", f"group {group}", version, "it was removed")
            catalogue.raise_revision()
        return lines + _outcomes(folder, catalogue, pins, leaving)


def _all_groups(folder: Path) -> list[Group]:
    if not has_catalogue(folder):
        return []
    with Catalogue.open(folder) as catalogue, catalogue.reading():
        return [
            Group(group, members, catalogue.pins_of_group(group))
            for group, members in sorted(catalogue.groups().items())
        ]


def _as_json(groups: list[Group]) -> list[str]:
    return [json.dumps({"format": JSON_FORMAT, "groups": [group._asdict() for group in groups]})]


def _as_table(groups: list[Group]) -> list[str]:
    if not groups:
        return ["There are no groups. Make one with: edge-pulse group add GROUP DEVICE..."]
    rows = [
        (
            group.name,
            ", ".join(f"{version} on {channel}" for channel, version in group.pins.items()) or "-",
            ", ".join(group.devices) or "-",
        )
        for group in groups
    ]
    return table([("GROUP", "PINNED TO", "DEVICES"), *rows])


def _audit(catalogue: Catalogue, action: str, group: str, device: str, reason: str) -> None:
    detail = ": ".join(filter(None, (f"group {group}", reason)))
    catalogue.audit.append(operator(), action, None, device, detail=detail)


def _outcomes(
    folder: Path, catalogue: Catalogue, channels: Iterable[str], moved: list[str]
) -> list[str]:
    return [line for name in channels for line in outcome(folder, Channel(catalogue, name), moved)]
