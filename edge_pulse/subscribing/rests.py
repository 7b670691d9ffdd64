"""Keeps background work to the times when a control loop sleeps.

A tick needs the GIL again after every NumPy call. If the system has just suspended the thread that
holds it, the tick waits until that thread runs again, which on busy cores can take a whole period.
"""

import math
import threading
from time import monotonic

_LEAST_REST_S = 0.004  # a loop that hardly rests, such as a simulator's at full speed, has to share
_MOST_MARGIN_S = 0.02
_LONGEST_TICK_S = 0.1  # a loop that has not rested again by then is doing something else


class Rests:
    def __init__(self) -> None:
        self._has_begun = threading.Event()
        self._quiet = math.inf, math.inf  # from, until

    def begin(self, duration_s: float) -> None:
        """The control loop is about to sleep this long. It never waits."""
        tick_at = monotonic() + duration_s
        quiet_from = tick_at - min(duration_s / 2, _MOST_MARGIN_S)
        is_long = duration_s >= _LEAST_REST_S
        self._quiet = quiet_from if is_long else math.inf, tick_at + _LONGEST_TICK_S
        self._has_begun.set()

    def wait(self) -> None:
        """Return at once, or when the tick that is near is over."""
        quiet, now = self._quiet, monotonic()
        if quiet[0] <= now < quiet[1]:
            self._has_begun.clear()
            if self._quiet is quiet:
                self._has_begun.wait(quiet[1] - now)
