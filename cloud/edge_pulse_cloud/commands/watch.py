"""Publish each new checkpoint of a running job.

It starts with the newest, goes by the number in the name, and never publishes backwards. It also
answers the fleet's devices for as long as it runs.
"""

import argparse
import time
from pathlib import Path

from edge_pulse import EdgePulseError, Publisher
from edge_pulse.cli.options import (
    add_broker_arguments,
    add_chunk_argument,
    add_history_arguments,
    add_precision_arguments,
    broker_from,
    number,
)
from edge_pulse.cli.signals import stop_signals
from edge_pulse.events import emit
from edge_pulse_cloud.checkpoints import add_read_arguments, read_options_from
from edge_pulse_cloud.watch.folder import JobFolder
from edge_pulse_cloud.watch.watcher import Watcher

_POLL_S = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="where the job saves; it need not exist yet")
    add("--fleet", type=Path, required=True, metavar="FLEET_DIR", help="the fleet folder")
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
    add_read_arguments(parser)
    add_history_arguments(parser)
    add_chunk_argument(parser)
    add_broker_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options = read_options_from(args)
    if options.files and args.precision != "exact":
        raise EdgePulseError("--files ships bytes as they are; leave out --precision")
    if options.probes:
        raise EdgePulseError(
            "one file of probes fits only one checkpoint, so robots would reject the others; "
            "leave out --probes"
        )
    folder = JobFolder(args.folder, args.pattern, options.files)
    with (
        stop_signals() as stopping,
        Publisher(
            args.fleet,
            broker_from(args),
            args.channel,
            precision=args.precision,
            keep_exact=args.keep_exact or (),
            allow_infinite=args.allow_infinite or (),
            history=args.history,
            history_bytes=args.history_bytes,
            chunk_bytes=args.chunk_bytes,
        ) as publisher,
    ):
        watcher = Watcher(
            folder, options, publisher, settle_s=args.settle, start_over=args.start_over
        )
        state = "" if folder.path.exists() else ", which does not exist yet"
        emit("watching", f"watching {folder.path}{state}; stop with Ctrl-C")
        while not stopping():
            watcher.poll(time.monotonic(), stopping)
            time.sleep(_POLL_S)
    return 0
