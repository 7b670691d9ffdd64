"""Publish one checkpoint from any trainer, or files as they are.

It reads safetensors, torch, npz, Stable-Baselines3 and rsl_rl files, and runs no code from them.
"""

import argparse
import logging
import time
from contextlib import closing, suppress
from pathlib import Path

from edge_pulse.bundle.precision import Precision
from edge_pulse.cli.options import broker_from, number
from edge_pulse.errors import EdgePulseError, MessageError
from edge_pulse.events import emit, printable
from edge_pulse.keys.folders import load_publisher, path_of
from edge_pulse.mqtt.broker import Broker, endpoints_of
from edge_pulse.mqtt.connection import Connection
from edge_pulse.protocol.actions import Subscribe
from edge_pulse.protocol.messages import Fetch
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import kind_of
from edge_pulse_cloud.checkpoints import add_read_arguments, read_checkpoint, read_options_from
from edge_pulse_cloud.commands.options import (
    add_precision_arguments,
    add_publisher_arguments,
    precision_from,
    publisher_from,
)

_FIRST_REQUEST_S = 3.0  # a head may be held for 2 s, and a device asks within 0.6 s of it
_NEXT_REQUEST_S = 5.0
_PREPARED_BYTES_PER_S = 20e6  # a transfer is read and hashed before it is offered
_POLL_S = 0.1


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
    add_publisher_arguments(parser, needs_broker=False)  # a dry run needs none


def run(args: argparse.Namespace) -> int:
    precision = precision_from(args)
    if not args.dry_run and not (args.fleet and args.broker):
        raise EdgePulseError("publishing needs --fleet and --broker; --dry-run needs neither")
    broker = None if args.dry_run else broker_from(args)
    checkpoint = read_checkpoint(args.path, read_options_from(args))
    for note in checkpoint.notes:
        print(printable(note), flush=True)
    if broker is None:
        rules = Precision(args.precision, precision["keep_exact"], precision["allow_infinite"])
        rules.prepare(checkpoint.weights)
        print("dry run: nothing was published")
        return 0

    with publisher_from(args, broker, **precision, keep_gpu_copy=False) as publisher:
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


class _Listener:
    """Signatures go unchecked: a forged request can only use up the time allowed."""

    def __init__(self, connection: Connection, topic: str, first_request_s: float) -> None:
        self._connection, self._topic, self._first_request_s = connection, topic, first_request_s
        self.quiet_at_s = time.monotonic() + first_request_s
        self.has_heard = False

    def connected(self, now: float) -> None:
        self._connection.perform([Subscribe((self._topic,))])
        self.quiet_at_s = now + self._first_request_s

    def disconnected(self) -> None:
        pass

    def receive(self, now: float, topic: str, payload: bytes) -> None:
        with suppress(MessageError):
            if kind_of(payload) is Fetch:
                if not self.has_heard:
                    emit("fetching", "robots are fetching it; waiting for them")
                self.has_heard, self.quiet_at_s = True, now + _NEXT_REQUEST_S


def wait_while_devices_fetch(
    fleet: Path, broker: Broker, channel: str, patch_bytes: int, most_s: float
) -> None:
    """Online devices fetch what a push cannot give them. Return once none asks for chunks.

    An open `Publisher` does the answering.
    """
    if not most_s:
        return
    fleet_id, give_up_at_s = load_publisher(path_of(fleet)).fleet.id, time.monotonic() + most_s
    with closing(Connection(endpoints_of(broker), f"ep-{fleet_id}-listener")) as connection:
        first_request_s = _FIRST_REQUEST_S + patch_bytes / _PREPARED_BYTES_PER_S
        listener = _Listener(connection, Topics(fleet_id, channel).from_any_device, first_request_s)
        while time.monotonic() < listener.quiet_at_s:
            if connection.problem and not listener.has_heard:
                return
            if time.monotonic() > give_up_at_s:
                if listener.has_heard:
                    message = (
                        f"robots may still be fetching after {most_s:g} s; they resume once "
                        "`edge-pulse serve` runs, or raise --wait"
                    )
                    emit("still_fetching", message, logging.WARNING)
                return
            connection.deliver(listener, _POLL_S)
