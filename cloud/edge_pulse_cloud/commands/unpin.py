"""Remove the pin of a channel, a group or devices."""

import argparse

from edge_pulse_cloud.operations.arguments import add_steering_arguments
from edge_pulse_cloud.operations.pins import change_pins


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_steering_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return change_pins(args, lambda pins: pins.unpin())
