"""Remove the pin of a channel, a group or devices."""

import argparse

from edge_pulse_cloud.operations.arguments import add_steering_arguments
from edge_pulse_cloud.operations.pins import steering_by


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_steering_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with steering_by(args) as helm:
        helm.unpin()
    return 0
