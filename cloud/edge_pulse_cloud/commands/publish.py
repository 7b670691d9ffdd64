"""Publish one checkpoint from any trainer, or files as they are.

It reads safetensors, torch, npz, Stable-Baselines3 and rsl_rl files, and runs no code from them.
"""

import argparse
from collections import defaultdict
from pathlib import Path

from edge_pulse import Delivery
from edge_pulse.bundle.precision import Precision
from edge_pulse.cli.options import broker_from, number
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import printable
from edge_pulse.names import some_names
from edge_pulse.publishing.base_core import WAIT_S
from edge_pulse_cloud.checkpoints import (
    Checkpoint,
    add_read_arguments,
    read_checkpoint,
    read_options_from,
)
from edge_pulse_cloud.commands.options import (
    FLEET_OR_TRAINER,
    add_precision_arguments,
    add_provenance_arguments,
    add_publisher_arguments,
    budget_from,
    channel_budget_from,
    imply_files,
    precision_from,
    provenance_from,
    publisher_from,
    released_version,
)

_LABELS = {
    "running": "running it",
    "stored": "stored, but not running yet",
    "rejected": "rejected it",
    "pending": "no answer yet",
    "offline": "offline",
    "pinned": "pinned to another release",
    "withheld": "withheld, for a rollout or a newer release",
}
_NOT_DELIVERED = 3
_MOST_NAMES = 50  # on one line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, metavar="PATH", help="a checkpoint; with --files, any file or folder")
    add("--fleet", type=Path, metavar="FLEET_DIR", help=FLEET_OR_TRAINER)
    add("--dry-run", action="store_true", help="say what would ship; needs no fleet or broker")
    add(
        "--wait",
        type=number(0),
        default=round(WAIT_S),
        metavar="SECONDS",
        help="the longest to wait for online robots to answer (default: %(default)s)",
    )
    add(
        "--require",
        type=str.lower,
        choices=("online", "all"),
        help=f"exit with {_NOT_DELIVERED} unless every online robot, or every robot, comes to run "
        "it; pinned ones do not count, and at least one must run it",
    )
    add_read_arguments(parser)
    add_precision_arguments(parser)
    add_provenance_arguments(parser)
    add_publisher_arguments(parser, needs_broker=False)  # a dry run needs none


def run(args: argparse.Namespace) -> int:
    imply_files(args, args.path)
    precision, source = precision_from(args), provenance_from(args)
    if not args.dry_run and not (args.fleet and args.broker):
        raise EdgePulseError("publishing needs --fleet and --broker; --dry-run needs neither")
    broker = None if args.dry_run else broker_from(args)
    checkpoint = read_checkpoint(args.path, read_options_from(args))
    for note in checkpoint.notes:
        print(printable(note), flush=True)
    if broker is None:
        rules = Precision(args.precision, precision["keep_exact"], precision["allow_infinite"])
        rules.prepare(checkpoint.weights)
        _preview_budget(args, checkpoint)
        print("dry run: nothing was published")
        return 0

    budget = channel_budget_from(args)
    with publisher_from(args, broker, **precision, **source, keep_gpu_copy=False) as publisher:
        if budget:
            receipt, error, advice = budget.publish(publisher, checkpoint)
            lines = [_error_line(args, error), *advice]
        else:
            receipt, lines = checkpoint.publish_to(publisher), []
        version = released_version(publisher, receipt, args.wait or WAIT_S)
        print(
            f"published version {version} on channel {args.channel!r}: "
            f"{receipt.patch_bytes:,} bytes",
            *map(printable, lines),
            sep="\n",
            flush=True,
        )
        if not (args.wait or args.require):
            publisher.close(timeout=0)
            print("did not wait for robots; they get it from `edge-pulse serve`")
            return 0
        delivery = publisher.wait(receipt, args.wait, until_running=bool(args.require))
        publisher.close(timeout=0)
    for line in _summary(delivery):
        print(printable(line))
    is_met = delivery.is_complete and not (
        args.require == "all" and "offline" in delivery.states.values()
    )
    if args.require and not is_met:
        print(f"failed: version {version} is stored, but --require {args.require} is not met")
        return _NOT_DELIVERED
    return 0


def _preview_budget(args: argparse.Namespace, checkpoint: Checkpoint) -> None:
    if args.fleet and (of_channel := channel_budget_from(args)):
        print(_error_line(args, of_channel.preview(checkpoint).error))
    elif given := budget_from(args):
        budget, sample = given
        if sample is None:
            raise EdgePulseError(
                "--action-error needs --observations FILE, or a --fleet whose robots upload theirs"
            )
        print(_error_line(args, budget.round(checkpoint, sample, None).error))


def _error_line(args: argparse.Namespace, error: float) -> str:
    source = printable(str(args.observations or "the robots' observations"))
    return (
        f"rounded: the action error is {error:g} on {source}, for a budget of {args.action_error:g}"
    )


def _summary(delivery: Delivery) -> list[str]:
    groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, state in delivery.states.items():
        groups[state, delivery.reasons.get(name, "")].append(name)
    lines = [f"not delivered: {delivery.problem}"] if delivery.problem else []
    for kind, reason in sorted(groups, key=lambda group: list(_LABELS).index(group[0])):
        names = groups[kind, reason]
        line = f"{_LABELS[kind]} ({len(names):,}): {some_names(names, _MOST_NAMES)}"
        lines.append(f"{line}: {reason}" if reason else line)
    if not groups:
        lines.append("no robot follows this channel yet; see `edge-pulse enroll`")
    if not groups or {"pending", "offline", "withheld"} & set(delivery.states.values()):
        lines.append("keep `edge-pulse serve` running, so that robots can get it later")
    return lines
