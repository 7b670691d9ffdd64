"""Stay up to send a fleet's releases and answer its devices."""

import argparse
import signal
import threading
from pathlib import Path

from edge_pulse import Publisher
from edge_pulse.cli.options import add_broker_arguments, broker_from
from edge_pulse.events import emit
from edge_pulse.store.catalogue import History


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fleet", type=Path, required=True, metavar="FLEET_DIR")
    parser.add_argument(
        "--history",
        type=int,
        default=History.releases,
        metavar="N",
        help="a device further behind than this gets a snapshot (default: %(default)s)",
    )
    add_broker_arguments(parser)


def run(args: argparse.Namespace) -> int:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with Publisher(args.fleet, broker_from(args), args.channel, history=args.history):
        emit("serving", f"serving channel {args.channel!r} of {args.fleet}; stop with Ctrl-C")
        stop.wait()
    return 0
