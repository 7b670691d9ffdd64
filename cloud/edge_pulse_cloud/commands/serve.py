"""Stay up to send a fleet's releases and answer its devices."""

import argparse
import time
from pathlib import Path

from edge_pulse import Publisher
from edge_pulse.cli.options import add_broker_arguments, broker_from
from edge_pulse.cli.signals import stop_signals
from edge_pulse.events import emit
from edge_pulse.store.catalogue import History

_STOP_POLL_S = 0.1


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
    with (
        stop_signals() as stopping,
        Publisher(args.fleet, broker_from(args), args.channel, history=args.history),
    ):
        emit("serving", f"serving channel {args.channel!r} of {args.fleet}; stop with Ctrl-C")
        while not stopping():
            time.sleep(_STOP_POLL_S)
    return 0
