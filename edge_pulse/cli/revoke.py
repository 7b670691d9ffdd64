"""Stop trusting a device: ignore its messages, and keep later keys from it."""

import argparse

from edge_pulse.cli.options import add_trust_arguments
from edge_pulse.keys.rotation import revoke_device
from edge_pulse.names import checked_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trust_arguments(parser)
    parser.add_argument("name", metavar="NAME", help="the device")


def run(args: argparse.Namespace) -> int:
    name = checked_name("device", args.name)
    fleet = revoke_device(args.fleet, name, args.root_key, args.reason)
    print(f"Revoked {name}. Fleet {fleet.id} is now at trust epoch {fleet.trust.epoch}.")
    print("Its messages are ignored, and its pins and group memberships are gone.")
    if fleet.content_key:
        print("It keeps the releases that it has, and can decrypt no later one.")
    else:
        print("This fleet is not encrypted, so it can read releases until it loses its login.")
    print("The other devices learn this from a running publisher or edge-pulse serve.")
    print("Next: remove its broker login (run edge-pulse mosquitto again, and reload the broker),")
    print("and back the fleet folder up again.")
    return 0
