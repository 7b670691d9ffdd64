"""Publish one checkpoint from any trainer, or files as they are.

It reads safetensors, torch, npz, Stable-Baselines3 and rsl_rl files, and runs no code from them.
"""

import argparse
from pathlib import Path

from edge_pulse import Publisher
from edge_pulse.bundle.precision import Precision
from edge_pulse.cli.options import (
    add_broker_arguments,
    add_chunk_argument,
    add_history_arguments,
    add_precision_arguments,
    broker_from,
    number,
)
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import printable
from edge_pulse_cloud.checkpoints import add_read_arguments, read_checkpoint, read_options_from
from edge_pulse_cloud.fetching import wait_while_devices_fetch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, metavar="PATH", help="a checkpoint; with --files, any file or folder")
    add("--fleet", type=Path, metavar="FLEET_DIR", help="the fleet folder")
    add("--dry-run", action="store_true", help="say what would ship; needs no fleet or broker")
    add(
        "--wait",
        type=number(0),
        default=600,
        metavar="SECONDS",
        help="the longest to stay for online robots that are fetching it (default: %(default)s)",
    )
    add_read_arguments(parser)
    add_precision_arguments(parser)
    add_history_arguments(parser)
    add_chunk_argument(parser)
    add_broker_arguments(parser, required=False)  # a dry run needs none


def run(args: argparse.Namespace) -> int:
    if args.files and args.precision != "exact":
        raise EdgePulseError("--files ships bytes as they are; leave out --precision")
    if not args.dry_run and not (args.fleet and args.broker):
        raise EdgePulseError("publishing needs --fleet and --broker; --dry-run needs neither")
    broker = None if args.dry_run else broker_from(args)
    checkpoint = read_checkpoint(args.path, read_options_from(args))
    for note in checkpoint.notes:
        print(printable(note), flush=True)
    keep_exact, allow_infinite = args.keep_exact or (), args.allow_infinite or ()
    if broker is None:
        Precision(args.precision, keep_exact, allow_infinite).prepare(checkpoint.weights)
        print("dry run: nothing was published")
        return 0

    with Publisher(
        args.fleet,
        broker,
        args.channel,
        precision=args.precision,
        keep_exact=keep_exact,
        allow_infinite=allow_infinite,
        history=args.history,
        history_bytes=args.history_bytes,
        chunk_bytes=args.chunk_bytes,
        keep_gpu_copy=False,
    ) as publisher:
        receipt = publisher.publish(
            checkpoint.weights,
            files=checkpoint.files,
            metadata=checkpoint.metadata,
            gates=checkpoint.gates,
        )
        print(
            f"published version {receipt.version} on channel {args.channel!r}: "
            f"{receipt.patch_bytes:,} bytes",
            flush=True,
        )
        wait_while_devices_fetch(args.fleet, broker, args.channel, receipt.patch_bytes, args.wait)
    print("robots that come online later get it from `edge-pulse serve`")
    return 0
