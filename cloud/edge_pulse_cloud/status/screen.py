"""Prints a view once, or again and again."""

import os
import shutil
import sys
import time
from collections.abc import Callable

from edge_pulse.cli.signals import stop_signals

_STOP_POLL_S = 0.1
# On a screen of its own, with no cursor, and with long lines cut instead of wrapped.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"


def show(lines: list[str]) -> bool:
    """Return False if the reader has gone, as `head` does."""
    try:
        print("\n".join(lines), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return False
    return True


def watch(read: Callable[[], list[str]], every_s: float, redraws: bool) -> None:
    """Until a signal. With `redraws`, each view replaces the last; without, it follows it."""
    with stop_signals() as stopping:
        lines = read()
        print(_ENTER if redraws else "", end="")
        try:
            while _draw(lines) if redraws else show(lines):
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
    return show(["\x1b[H" + "".join(f"\x1b[2K{line}\n" for line in lines) + "\x1b[J\x1b[A"])
