"""Show every enrolled device: whether it is online, what it runs, and how well.

It only reads the fleet folder. Reports arrive there while `serve` or any Publisher runs.
"""

import argparse
import sys
from pathlib import Path

_WATCH_EVERY_S = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--fleet", type=Path, required=True, metavar="FLEET_DIR", help="the fleet folder")
    add("--channel", help="the line of releases (default: default, or else one that is in use)")
    add("--json", action="store_true", help="print one line of JSON")
    add("--watch", action="store_true", help=f"show it every {_WATCH_EVERY_S:g} s until Ctrl-C")


def run(args: argparse.Namespace) -> int:
    from edge_pulse_cloud.status.screen import show, watch
    from edge_pulse_cloud.status.text import as_json, status_lines
    from edge_pulse_cloud.status.view import FleetView

    view = FleetView(args.fleet, args.channel)

    def read() -> list[str]:
        status = view.status()
        return [as_json(status)] if args.json else status_lines(status)

    if args.watch:
        watch(read, _WATCH_EVERY_S, redraws=sys.stdout.isatty() and not args.json)
    else:
        show(read())
    return 0
