"""The commands that show a channel: its devices and its releases."""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Callable

from edge_pulse.catalogue.versions import MAX_PUBLISHED_ENTRIES
from edge_pulse.cli.options import whole_number
from edge_pulse.cli.signals import stop_signals
from edge_pulse_cloud.commands.options import add_fleet_argument
from edge_pulse_cloud.status.text import as_json, history_lines, status_lines
from edge_pulse_cloud.status.view import FleetView

_WATCH_EVERY_S = 2.0
_STOP_POLL_S = 0.1
# On a screen of its own, with no cursor, and with long lines cut instead of wrapped.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"


def status(parser: argparse.ArgumentParser) -> None:
    """Show every enrolled device: whether it is online, what it runs, and how well.

    It only reads the fleet folder. Reports arrive there while `serve` or any Publisher runs.
    """
    _add_shared_arguments(parser)
    parser.add_argument(
        "--watch", action="store_true", help=f"show it every {_WATCH_EVERY_S:g} s until Ctrl-C"
    )
    parser.set_defaults(run=_status)


def _status(args: argparse.Namespace) -> int:
    view = FleetView(args.fleet, args.channel)

    def read() -> list[str]:
        status = view.status()
        return [as_json(status)] if args.json else status_lines(status)

    if args.watch:
        _watch(read, _WATCH_EVERY_S, redraws=sys.stdout.isatty() and not args.json)
    else:
        _show(read())
    return 0


def history(parser: argparse.ArgumentParser) -> None:
    """List a channel's releases, with who published each and how the devices did on it.

    A release that is still kept can be pinned, or rolled back to.
    """
    _add_shared_arguments(parser)
    parser.add_argument(
        "--limit",
        type=whole_number(1, MAX_PUBLISHED_ENTRIES),
        default=20,
        metavar="N",
        help="the newest N releases (default: %(default)s)",
    )
    parser.set_defaults(run=_history)


def _history(args: argparse.Namespace) -> int:
    history = FleetView(args.fleet, args.channel).history(args.limit)
    _show([as_json(history)] if args.json else history_lines(history))
    return 0


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    add_fleet_argument(parser)
    add = parser.add_argument
    add("--channel", help="the line of releases (default: default, or else one that is in use)")
    add("--json", action="store_true", help="print one line of JSON")


def _show(lines: list[str]) -> bool:
    """Return False if the reader has gone, as `head` does."""
    try:
        print("\n".join(lines), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return False
    return True


def _watch(read: Callable[[], list[str]], every_s: float, redraws: bool) -> None:
    """Until a signal. With `redraws`, each view replaces the last; without, it follows it."""
    with stop_signals() as stopping:
        lines = read()
        print(_ENTER if redraws else "", end="")
        try:
            while _draw(lines) if redraws else _show(lines):
                due_at = time.monotonic() + every_s
                while time.monotonic() < due_at and not stopping():
                    time.sleep(_STOP_POLL_S)
                if stopping():
                    return
                lines = read()
        finally:
            print(_LEAVE if redraws else "", end="", flush=True)


def _draw(lines: list[str]) -> bool:
    rows = shutil.get_terminal_size().lines
    if len(lines) >= rows:
        kept = max(rows - 2, 0)
        lines = [*lines[:kept], f"... and {len(lines) - kept:,} more lines"]
    return _show(["\x1b[H" + "".join(f"\x1b[2K{line}\n" for line in lines) + "\x1b[J\x1b[A"])
