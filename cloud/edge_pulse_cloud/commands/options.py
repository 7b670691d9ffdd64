"""Options that several of the cloud's commands share."""

import argparse
from pathlib import Path
from typing import Any

from edge_pulse import EdgePulseError, Publisher
from edge_pulse.bundle.precision import PRECISIONS
from edge_pulse.cli.options import add_broker_arguments, add_chunk_argument, whole_number
from edge_pulse.events import printable
from edge_pulse.keys.changes import MAX_REASON_CHARS
from edge_pulse.mqtt.broker import Broker

STOP_WAIT_S = 10.0  # for robots to get the last release, once a signal has asked for a stop


def add_fleet_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fleet", type=Path, required=True, metavar="FLEET_DIR", help="the fleet folder"
    )


def add_reason_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reason", type=_reason, default="", metavar="TEXT", help="why, for the audit log"
    )


def _reason(text: str) -> str:
    if len(text) > MAX_REASON_CHARS:
        raise argparse.ArgumentTypeError(f"use at most {MAX_REASON_CHARS} characters")
    return printable(text.strip())


def add_precision_arguments(parser: argparse.ArgumentParser) -> None:
    """For commands that publish checkpoints, which cannot be put under an action budget."""
    add = parser.add_argument_group("numbers").add_argument
    add(
        "--precision",
        type=str.lower,
        choices=PRECISIONS,
        default="exact",
        help="bf16 and fp16 round the published copy of the weights (default: %(default)s)",
    )
    add("--keep-exact", action="append", metavar="PATTERN", help="tensors never to round")
    add("--allow-infinite", action="append", metavar="PATTERN", help="tensors that may hold one")


def precision_from(args: argparse.Namespace) -> dict[str, Any]:
    """As keyword arguments for a Publisher."""
    if args.files and args.precision != "exact":
        raise EdgePulseError("--files ships bytes as they are; leave out --precision")
    return {
        "precision": args.precision,
        "keep_exact": args.keep_exact or (),
        "allow_infinite": args.allow_infinite or (),
    }


def add_publisher_arguments(parser: argparse.ArgumentParser, needs_broker: bool = True) -> None:
    parser.add_argument(
        "--history",
        type=whole_number(1),
        metavar="N",
        help="releases that the channel keeps from now on; a device further behind gets a "
        "snapshot (default: as last given, or else 64)",
    )
    parser.add_argument(
        "--history-bytes",
        type=whole_number(1),
        metavar="N",
        help="the most that those releases may take (default: as last given, or else 1 GiB)",
    )
    add_chunk_argument(parser)
    add_broker_arguments(parser, required=needs_broker)


def publisher_from(args: argparse.Namespace, broker: Broker, **more: Any) -> Publisher:
    return Publisher(
        args.fleet,
        broker,
        args.channel,
        history=args.history,
        history_bytes=args.history_bytes,
        chunk_bytes=args.chunk_bytes,
        **more,
    )
