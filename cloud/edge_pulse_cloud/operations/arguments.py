"""The options of the steering commands."""

import argparse
import re
from pathlib import Path

from edge_pulse.cli.parser import CommandLineOnly
from edge_pulse.events import printable
from edge_pulse.names import DEFAULT_CHANNEL
from edge_pulse.protocol.messages import MAX_VERSION

MAX_REASON_CHARS = 500


def version_number(text: str) -> int:
    found = re.fullmatch(r"[vV]?([0-9]{1,19})", re.sub("[,_]", "", text.strip()))
    if not found or not 1 <= int(found[1]) <= MAX_VERSION:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a version; give a number from edge-pulse history, and name "
            "devices with --device or --group"
        )
    return int(found[1])


def add_fleet_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fleet", type=Path, required=True, metavar="FLEET_DIR", help="the fleet folder"
    )


def add_reason_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reason", type=_reason, default="", metavar="TEXT", help="why, for the audit log"
    )


def add_steering_arguments(parser: argparse.ArgumentParser) -> None:
    add_fleet_argument(parser)
    parser.add_argument(
        "--channel", default=DEFAULT_CHANNEL, help="the line of releases (default: %(default)s)"
    )
    add_reason_argument(parser)
    targets = parser.add_argument_group("which devices (default: the whole channel)")
    add = targets.add_mutually_exclusive_group().add_argument
    add("--device", action=CommandLineOnly, nargs="+", metavar="NAME", help="these devices")
    add("--group", action=CommandLineOnly, metavar="NAME", help="its members, now and later")


def _reason(text: str) -> str:
    if len(text) > MAX_REASON_CHARS:
        raise argparse.ArgumentTypeError(f"use at most {MAX_REASON_CHARS} characters")
    return printable(text.strip())
