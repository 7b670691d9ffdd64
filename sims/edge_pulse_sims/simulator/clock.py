"""Simulated time."""

import heapq
from collections.abc import Callable
from itertools import count


class Clock:
    """Runs events in order of time, and those of one time in the order they were scheduled."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._sequence = count()

    def at(self, time_s: float, event: Callable[[], object]) -> None:
        heapq.heappush(self._events, (max(time_s, self.now), next(self._sequence), event))

    def after(self, delay_s: float, event: Callable[[], object]) -> None:
        self.at(self.now + delay_s, event)

    def run(self, duration_s: float, until: Callable[[], object] = lambda: False) -> bool:
        """Run for `duration_s`, or stop early and return True once `until()` holds."""
        end = self.now + duration_s
        while not until():
            if not self._events or self._events[0][0] > end:
                self.now = end
                return False
            self.now, _, event = heapq.heappop(self._events)
            event()
        return True
