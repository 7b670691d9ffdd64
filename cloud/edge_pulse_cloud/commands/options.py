"""Options that several of the cloud's commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_pulse import EdgePulseError, Publisher, Receipt
from edge_pulse.bundle.precision import PRECISIONS
from edge_pulse.catalogue.provenance import guessed, provenance_of
from edge_pulse.cli.options import add_broker_arguments, add_chunk_argument, number, whole_number
from edge_pulse.events import printable
from edge_pulse.extras import require_extra
from edge_pulse.keys.changes import MAX_REASON_CHARS
from edge_pulse.keys.folders import path_of
from edge_pulse.keys.trainers import is_trainer_folder
from edge_pulse.mqtt.broker import Broker
from edge_pulse.names import DEFAULT_CHANNEL, checked_name

if TYPE_CHECKING:
    from edge_pulse_cloud.rounding.channel_budget import ChannelBudget
    from edge_pulse_cloud.rounding.checkpoint_budget import CheckpointBudget
    from edge_pulse_cloud.rounding.observations import Sample

STOP_WAIT_S = 10.0  # for robots to get the last release, once a signal has asked for a stop
FLEET_OR_TRAINER = "the fleet folder, or a trainer's"


def add_fleet_argument(parser: argparse.ArgumentParser, help: str = "the fleet folder") -> None:
    parser.add_argument("--fleet", type=Path, required=True, metavar="FLEET_DIR", help=help)


def add_reason_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reason", type=_reason, default="", metavar="TEXT", help="why, for the audit log"
    )


def _reason(text: str) -> str:
    if len(text) > MAX_REASON_CHARS:
        raise argparse.ArgumentTypeError(f"use at most {MAX_REASON_CHARS} characters")
    return printable(text.strip())


def add_precision_arguments(parser: argparse.ArgumentParser) -> None:
    """For commands that publish checkpoints."""
    group = parser.add_argument_group("numbers")
    add_rival = group.add_mutually_exclusive_group().add_argument
    add_rival(
        "--precision",
        type=str.lower,
        choices=PRECISIONS,
        default="exact",
        help="bf16 and fp16 round the published copy of the weights (default: %(default)s)",
    )
    add = group.add_argument
    add_budget_arguments(add, add_rival, " (default: what robots have uploaded)")
    add("--allow-infinite", action="append", metavar="PATTERN", help="tensors that may hold one")


def add_budget_arguments(
    add: Callable[..., object], add_rival: Callable[..., object], default: str = ""
) -> None:
    """`add_rival` adds --action-error, which may exclude other options."""
    add_rival(
        "--action-error",
        type=number(1e-9, 10**6),
        metavar="E",
        help="round to the fewest bytes that keep actions within this RMS error, such as 0.01",
    )
    add(
        "--observations",
        type=Path,
        metavar="FILE",
        help=f"an npy, or an npz with `observations`, to measure that error on{default}",
    )
    add("--keep-exact", action="append", metavar="PATTERN", help="tensors never to round")


def budget_from(args: argparse.Namespace) -> "tuple[CheckpointBudget, Sample | None] | None":
    """torch takes seconds to load, so only --action-error loads it."""
    if not args.action_error:
        if args.observations:
            raise EdgePulseError("--observations is for an action budget; pass --action-error too")
        return None
    require_extra("cloud", "torch")
    from edge_pulse_cloud.rounding.checkpoint_budget import CheckpointBudget
    from edge_pulse_cloud.rounding.observations import read_sample

    sample = read_sample(args.observations) if args.observations else None
    return CheckpointBudget(args.action_error, args.keep_exact or ()), sample


def channel_budget_from(args: argparse.Namespace) -> "ChannelBudget | None":
    if (given := budget_from(args)) is None:
        return None
    from edge_pulse_cloud.rounding.channel_budget import ChannelBudget

    if given[1] is None and is_trainer_folder(path_of(args.fleet)):
        raise EdgePulseError(
            "robots upload their observations to the fleet folder, which a trainer cannot read; "
            "pass --observations FILE"
        )
    return ChannelBudget(*given, path_of(args.fleet), checked_name("channel", args.channel))


def imply_files(args: argparse.Namespace, name: object) -> None:
    """Under a budget, an ONNX model needs no --files."""
    args.files = args.files or bool(args.action_error and str(name).lower().endswith(".onnx"))


def precision_from(args: argparse.Namespace) -> dict[str, Any]:
    """As keyword arguments for a Publisher."""
    if args.files and args.precision != "exact":
        raise EdgePulseError("--files ships bytes as they are; leave out --precision")
    return {
        "precision": args.precision,
        "keep_exact": args.keep_exact or (),
        "allow_infinite": args.allow_infinite or (),
    }


def add_publisher_arguments(
    parser: argparse.ArgumentParser,
    needs_broker: bool = True,
    default_channel: str | None = DEFAULT_CHANNEL,
) -> None:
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
    add_broker_arguments(parser, needs_broker, default_channel)


def add_provenance_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for operators; robots get neither").add_argument
    add("--label", metavar="TEXT", help="a name for the release, which pin and rollback take")
    add(
        "--metadata",
        type=_pair,
        action="append",
        metavar="KEY=VALUE",
        help="to show with the release; repeatable. The keys file, step, run and trainer replace "
        "what edge-pulse finds",
    )


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KEY=VALUE")
    return key.strip(), value.strip()


def provenance_from(args: argparse.Namespace, **known: object) -> dict[str, Any]:
    """As keyword arguments for a Publisher."""
    provenance = guessed(known) | dict(args.metadata or ())
    provenance_of(provenance, args.label)  # so that a mistake shows before any slow work
    return {"label": args.label, "provenance": provenance}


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


def released_version(publisher: Publisher, receipt: Receipt, wait_s: float) -> int:
    """A trainer's command fails unless the fleet has its release, and does not wait twice."""
    try:
        return publisher.version_of(receipt, wait_s)
    except EdgePulseError:
        publisher.close(timeout=0)
        raise
