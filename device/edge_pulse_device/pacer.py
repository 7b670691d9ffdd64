"""Keeps a loop on its period, by the monotonic clock."""

import time
from collections.abc import Callable

STOP_POLL_S = 0.05


class Pacer:
    """Ticks are due one period apart, and each one's deadline is the start of the next.

    After a miss the schedule starts again from the present. Catching up would send a robot a burst
    of actions, and waiting for the old schedule would halve the rate of one that is slightly slow.
    """

    def __init__(
        self,
        period_s: float,
        stopping: Callable[[], bool],
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        """The first tick is now. A period of zero runs flat out, with no deadlines."""
        self.missed_deadlines = 0
        self._period_s = period_s
        self._stopping = stopping
        self._clock = clock
        self._sleep = sleep
        self._due_s = clock() + period_s

    @property
    def spare_s(self) -> float:
        """How long `wait` would sleep."""
        return self._due_s - self._clock()

    def change_period(self, period_s: float) -> None:
        """It applies from the tick that has just begun."""
        self._due_s += period_s - self._period_s
        self._period_s = period_s

    def wait(self) -> float:
        """Sleep until the next tick, or a stop, and return how many seconds late that tick is."""
        if self._period_s == 0:
            return 0.0
        now_s = self._clock()
        overran = now_s > self._due_s
        while now_s < self._due_s and not self._stopping():
            self._sleep(min(self._due_s - now_s, STOP_POLL_S))
            now_s = self._clock()
        lateness_s = max(now_s - self._due_s, 0.0)
        missed = overran + int(lateness_s / self._period_s)
        self.missed_deadlines += missed
        self._due_s = (now_s if missed else self._due_s) + self._period_s
        return lateness_s
