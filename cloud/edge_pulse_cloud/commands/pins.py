"""The commands that choose which release a channel, a group or devices run."""

import argparse
from collections.abc import Callable

from edge_pulse.catalogue.provenance import version_in
from edge_pulse.cli.parser import CommandLineOnly
from edge_pulse.names import DEFAULT_CHANNEL
from edge_pulse.protocol.messages import MAX_VERSION
from edge_pulse_cloud.commands.options import add_fleet_argument, add_reason_argument
from edge_pulse_cloud.operations.folder import fleet_folder, opened_channel
from edge_pulse_cloud.operations.pins import Pins
from edge_pulse_cloud.operations.wording import say


def pin(parser: argparse.ArgumentParser) -> None:
    """Hold a channel, a group or devices on one release, whatever is published later.

    A device's pin is stronger than its group's, and that than the channel's.
    """
    parser.add_argument(
        "version",
        nargs="?",
        type=_version_or_label,
        metavar="VERSION",
        help="a number or label from edge-pulse history (default: what they are meant to run now)",
    )
    _add_shared_arguments(parser)
    parser.set_defaults(run=lambda args: _change(args, lambda pins: pins.pin(args.version)))


def unpin(parser: argparse.ArgumentParser) -> None:
    """Remove the pin of a channel, a group or devices."""
    _add_shared_arguments(parser)
    parser.set_defaults(run=lambda args: _change(args, Pins.unpin))


def rollback(parser: argparse.ArgumentParser) -> None:
    """Return a channel, a group or devices to an earlier release.

    A channel moves on with its next release, unless it is pinned. During a rollout, only the
    canaries return, unless --to is given. For a group or devices, a rollback is a pin.
    """
    parser.add_argument(
        "--to",
        action=CommandLineOnly,
        type=_version_or_label,
        metavar="VERSION",
        help="a number or label from edge-pulse history (default: the release before)",
    )
    _add_shared_arguments(parser)
    parser.set_defaults(run=lambda args: _change(args, lambda pins: pins.roll_back(args.to)))


def _change(args: argparse.Namespace, change: Callable[[Pins], None]) -> int:
    """Print what was done only once it is stored."""
    folder = fleet_folder(args.fleet)
    with opened_channel(folder, args.channel) as channel:

        def work() -> list[str]:
            pins = Pins(folder, channel, args)
            change(pins)
            return pins.report()

        say(channel.change(work))
    return 0


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    add_fleet_argument(parser)
    parser.add_argument(
        "--channel", default=DEFAULT_CHANNEL, help="the line of releases (default: %(default)s)"
    )
    add_reason_argument(parser)
    targets = parser.add_argument_group("which devices (default: the whole channel)")
    add = targets.add_mutually_exclusive_group().add_argument
    add("--device", action=CommandLineOnly, nargs="+", metavar="NAME", help="these devices")
    add("--group", action=CommandLineOnly, metavar="NAME", help="its members, now and later")


def _version_or_label(text: str) -> int | str:
    version = version_in(text)
    if version is not None and not 1 <= version <= MAX_VERSION:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a version; give a number or a label from edge-pulse history"
        )
    return text if version is None else version
