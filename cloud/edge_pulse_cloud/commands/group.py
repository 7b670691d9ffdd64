"""Name groups of devices, to pin or roll back together.

Groups belong to the fleet, not to a channel. A device may be in several.
"""

import argparse

from edge_pulse_cloud.operations import groups
from edge_pulse_cloud.operations.arguments import add_fleet_argument, add_reason_argument
from edge_pulse_cloud.operations.folder import fleet_folder
from edge_pulse_cloud.operations.wording import say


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
        found = groups.all_groups(folder)
        say(groups.as_json(found) if args.json else groups.as_table(found))
    else:
        edit = groups.add if args.verb == "add" else groups.remove
        say(edit(folder, args.name, args.devices, args.reason))
    return 0
