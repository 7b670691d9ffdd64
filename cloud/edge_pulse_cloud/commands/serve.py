"""Stay up to send a fleet's releases and answer its devices, with a dashboard and metrics."""

import argparse
import time
from contextlib import ExitStack

from edge_pulse.cli.options import broker_from
from edge_pulse.cli.signals import stop_signals
from edge_pulse.events import emit
from edge_pulse.keys.folders import load_fleet
from edge_pulse_cloud.commands.options import (
    add_fleet_argument,
    add_publisher_arguments,
    publisher_from,
)
from edge_pulse_cloud.dashboard.address import DEFAULT_ADDRESS, address_in, host_name_in

_STOP_POLL_S = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_fleet_argument(parser)
    add_publisher_arguments(parser)
    add = parser.add_argument_group("read-only dashboard and Prometheus metrics").add_argument
    add("--dashboard", action=argparse.BooleanOptionalAction, default=True, help="default: on")
    add(
        "--listen",
        type=address_in,
        metavar="HOST:PORT",
        help=f"it has no login (default: {DEFAULT_ADDRESS}, or a free port if that is taken)",
    )
    add(
        "--allow-host",
        type=host_name_in,
        action="append",
        metavar="NAME",
        help="another host name under which it is opened, such as a proxy's; repeatable",
    )


def run(args: argparse.Namespace) -> int:
    from edge_pulse_cloud.dashboard.server import Dashboard
    from edge_pulse_cloud.status.view import FleetView

    load_fleet(args.fleet)  # a Publisher would take a trainer's folder too
    with stop_signals() as stopping, ExitStack() as stack:
        # Downloads resume when it is started again.
        stack.callback(publisher_from(args, broker_from(args)).close, timeout=0)
        if args.dashboard:
            view = FleetView(args.fleet, args.channel)
            url = stack.enter_context(Dashboard(view, args.listen, args.allow_host or ())).url
            emit("dashboard", f"dashboard at {url} and metrics at {url}metrics", url=url)
        emit("serving", f"serving channel {args.channel!r} of {args.fleet}; stop with Ctrl-C")
        while not stopping():
            time.sleep(_STOP_POLL_S)
    return 0
