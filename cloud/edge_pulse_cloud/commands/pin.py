"""Hold a channel, a group or devices on one release, whatever is published later.

A device's pin is stronger than its group's, and that than the channel's.
"""

import argparse

from edge_pulse_cloud.operations.arguments import add_steering_arguments, version_number
from edge_pulse_cloud.operations.pins import change_pins


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "version",
        nargs="?",
        type=version_number,
        metavar="VERSION",
        help="from edge-pulse history (default: what they are meant to run now)",
    )
    add_steering_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return change_pins(args, lambda pins: pins.pin(args.version))
