"""Replace the fleet's signing key, and optionally its root key, over the air."""

import argparse

from edge_pulse.cli.options import add_trust_arguments
from edge_pulse.cli.parser import CommandLineOnly
from edge_pulse.events import printable
from edge_pulse.keys.folders import root_key_path
from edge_pulse.keys.rotation import rotate_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trust_arguments(parser)
    # Inherited, it would void every backup of the root key at each rotation.
    parser.add_argument(
        "--root",
        action=CommandLineOnly,
        nargs=0,
        default=False,
        help="also replace the root key, in its file",
    )


def run(args: argparse.Namespace) -> int:
    fleet = rotate_keys(args.fleet, args.root_key, args.root, args.reason)
    keys = "signing and content keys" if fleet.content_key else "signing key"
    print(f"Replaced the {keys} of fleet {fleet.id}, now at trust epoch {fleet.trust.epoch}.")
    if args.root:
        path = printable(str(root_key_path(args.fleet, args.root_key)))
        print(f"Replaced the root key too. {path} is the only copy of the new one: back it up now.")
    print("Devices learn this from a running publisher or edge-pulse serve, on each channel.")
    print("Until a device has, it still trusts the old key.")
    print("Back the fleet folder up again: earlier backups can no longer publish.")
    return 0
