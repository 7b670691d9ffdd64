"""Make the identity of one device."""

import argparse
import shlex
from pathlib import Path

from edge_pulse.events import printable
from edge_pulse.trust.fleet import enroll_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("fleet", type=Path, metavar="FLEET_DIR", help="the fleet folder")
    add("name", metavar="NAME", help="the device's name, unique in the fleet")
    add("--out", type=Path, required=True, metavar="DEVICE_DIR", help="the folder to make")
    add("--root-key", type=Path, metavar="FILE", help="the root key, if it was moved")


def run(args: argparse.Namespace) -> int:
    device = enroll_device(args.fleet, args.name, args.out, args.root_key)
    folder = printable(shlex.quote(str(args.out)))
    print(f"Enrolled {device.name} in fleet {device.fleet.id}. Copy {folder} to the device.")
    print(f"There, run: edge-pulse agent --identity {folder} --broker URL")
    return 0
