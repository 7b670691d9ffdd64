"""Make a new fleet and its keys."""

import argparse
import shlex
from pathlib import Path

from edge_pulse.events import printable
from edge_pulse.keys.enrolment import init_fleet
from edge_pulse.keys.folders import ROOT_KEY_FILE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fleet", type=Path, metavar="FLEET_DIR", help="the folder to make")
    parser.add_argument(
        "--encrypt",
        action="store_true",
        help="also hide tensors, names and metadata from the broker",
    )


def run(args: argparse.Namespace) -> int:
    fleet = init_fleet(args.fleet, encrypt=args.encrypt)
    folder = printable(shlex.quote(str(args.fleet)))
    protection = "signed and encrypted" if args.encrypt else "signed"
    print(f"Made fleet {fleet.id} in {folder}. Its releases will be {protection}.")
    print(
        f"Back the folder up. {ROOT_KEY_FILE} is needed only to enroll, rotate and revoke, and is "
        "safest kept offline."
    )
    print(f"Next: edge-pulse enroll {folder} robot-1 --out robot-1")
    return 0
