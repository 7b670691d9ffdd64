"""List a channel's releases, with who published each and how the devices did on it.

A release that is still kept can be pinned, or rolled back to.
"""

import argparse
from pathlib import Path

from edge_pulse.catalogue.versions import MAX_PUBLISHED_ENTRIES
from edge_pulse.cli.options import whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--fleet", type=Path, required=True, metavar="FLEET_DIR", help="the fleet folder")
    add("--channel", help="the line of releases (default: default, or else one that is in use)")
    add("--json", action="store_true", help="print one line of JSON")
    add(
        "--limit",
        type=whole_number(1, MAX_PUBLISHED_ENTRIES),
        default=20,
        metavar="N",
        help="the newest N releases (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    from edge_pulse_cloud.status.screen import show
    from edge_pulse_cloud.status.text import as_json, history_lines
    from edge_pulse_cloud.status.view import FleetView

    history = FleetView(args.fleet, args.channel).history(args.limit)
    show([as_json(history)] if args.json else history_lines(history))
    return 0
