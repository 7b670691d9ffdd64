"""Stay up to send a fleet's releases and answer its devices, with a dashboard and metrics.

It serves every channel, also those that are added later, unless `--channel` names one. The history
options apply to that channel, or else to `default` alone.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from edge_pulse import Publisher
from edge_pulse.cli.options import broker_from
from edge_pulse.cli.signals import stop_signals
from edge_pulse.events import emit
from edge_pulse.keys.folders import load_fleet, path_of
from edge_pulse.names import DEFAULT_CHANNEL, checked_name
from edge_pulse.publishing.all_channels import AllChannels
from edge_pulse_cloud.commands.options import (
    add_fleet_argument,
    add_publisher_arguments,
    publisher_from,
)
from edge_pulse_cloud.dashboard.address import DEFAULT_ADDRESS, address_in, host_name_in

_STOP_POLL_S = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_fleet_argument(parser)
    add_publisher_arguments(parser, default_channel=None)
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
    folder, broker, only = path_of(args.fleet), broker_from(args), args.channel
    first = checked_name("channel", DEFAULT_CHANNEL if only is None else only)
    with stop_signals() as stopping, ExitStack() as stack:
        args.channel = first
        publisher = publisher_from(args, broker)
        stack.callback(publisher.close, timeout=0)  # downloads resume when it is started again
        wait: Callable[[float], None] = time.sleep
        if only is None:
            open_channel = partial(Publisher, folder, broker, chunk_bytes=args.chunk_bytes)
            wait = stack.enter_context(
                closing(AllChannels(folder, broker, {first: publisher}, open_channel))
            ).turn
        if args.dashboard:
            view = FleetView(folder, only)
            url = stack.enter_context(Dashboard(view, args.listen, args.allow_host or ())).url
            emit("dashboard", f"dashboard at {url} and metrics at {url}metrics", url=url)
        what = "every channel" if only is None else f"channel {first!r}"
        emit("serving", f"serving {what} of {args.fleet}; stop with Ctrl-C")
        while not stopping():
            wait(_STOP_POLL_S)
    return 0
