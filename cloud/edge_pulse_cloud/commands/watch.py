"""Publish each new checkpoint of a running job.

It starts with the newest, goes by training order, and never publishes backwards. It also answers
the fleet's devices for as long as it runs. One file of probes fits only one checkpoint, so it
refuses `--probes` and ignores `--probe-tolerance`.
"""

import argparse
import time
from pathlib import Path

from edge_pulse import EdgePulseError
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.cli.options import broker_from, number
from edge_pulse.cli.signals import stop_signals
from edge_pulse.events import emit
from edge_pulse.keys.folders import path_of
from edge_pulse_cloud.checkpoints import add_read_arguments, read_options_from
from edge_pulse_cloud.commands.options import (
    FLEET_OR_TRAINER,
    STOP_WAIT_S,
    add_fleet_argument,
    add_precision_arguments,
    add_provenance_arguments,
    add_publisher_arguments,
    channel_budget_from,
    imply_files,
    precision_from,
    provenance_from,
    publisher_from,
)
from edge_pulse_cloud.watch.folder import JobFolder
from edge_pulse_cloud.watch.watcher import Watcher

_POLL_S = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="where the job saves; it need not exist yet")
    add_fleet_argument(parser, FLEET_OR_TRAINER)
    add("--pattern", metavar="GLOB", help="such as 'model_*.pt' or '*/pretrained_model'")
    add(
        "--settle",
        type=number(0, 3600),
        default=1.0,
        metavar="SECONDS",
        help="how long a checkpoint must stay unchanged (default: %(default)s)",
    )
    add("--start-over", action="store_true", help="publish the newest, even if that is backwards")
    add_precision_arguments(parser)
    add_provenance_arguments(parser)
    add_read_arguments(parser, offer_probes=False)
    add_publisher_arguments(parser)


def run(args: argparse.Namespace) -> int:
    imply_files(args, args.pattern)
    options = read_options_from(args)
    precision = precision_from(args)
    if options.probes:
        raise EdgePulseError(
            "one file of probes fits only one checkpoint, so robots would reject the others; "
            "leave out --probes"
        )
    folder = JobFolder(args.folder, args.pattern, options.files)
    budget = channel_budget_from(args)
    with (
        stop_signals() as stopping,
        publisher_from(args, broker_from(args), **precision, **provenance_from(args)) as publisher,
        Catalogue.open(path_of(args.fleet)) as catalogue,
    ):
        channel = Channel(catalogue, args.channel)
        watcher = Watcher(
            folder,
            options,
            publisher,
            channel,
            settle_s=args.settle,
            start_over=args.start_over,
            budget=budget,
        )
        state = "" if folder.path.exists() else ", which does not exist yet"
        emit("watching", f"watching {folder.path}{state}; stop with Ctrl-C")
        while not stopping():
            watcher.poll(time.monotonic(), stopping)
            time.sleep(_POLL_S)
        publisher.close(timeout=STOP_WAIT_S)
    return 0
