"""Return a channel, a group or devices to an earlier release.

A channel moves on with its next release, unless it is pinned. During a rollout, only the canaries
return, unless --to is given. For a group or devices, a rollback is a pin.
"""

import argparse

from edge_pulse.cli.parser import CommandLineOnly
from edge_pulse_cloud.operations.arguments import add_steering_arguments, version_number
from edge_pulse_cloud.operations.pins import change_pins


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--to",
        action=CommandLineOnly,
        type=version_number,
        metavar="VERSION",
        help="from edge-pulse history (default: the release before)",
    )
    add_steering_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return change_pins(args, lambda pins: pins.roll_back(args.to))
