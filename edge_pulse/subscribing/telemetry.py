"""What a device has to report of its episodes and traffic. Any thread may add to it."""

import threading
from collections import OrderedDict
from itertools import count

from msgspec.structs import replace

from edge_pulse.protocol.reports import MAX_RETURN, MAX_TALLIES, Tally


class Logbook:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tallies: OrderedDict[tuple[bytes, bool], Tally] = OrderedDict()
        self._serials = count()
        self.missed_deadlines = self.bytes_received = self.bytes_sent = self.whole_bytes = 0

    @property
    def tallies(self) -> tuple[Tally, ...]:
        with self._lock:
            return tuple(self._tallies.values())

    def add_episode(
        self, tag: bytes, is_mixed: bool, total_reward: float, fell: bool, missed_deadlines: int
    ) -> None:
        value = min(max(total_reward, -MAX_RETURN), MAX_RETURN)
        with self._lock:
            old = self._tallies.pop((tag, is_mixed), None)
            old = old or Tally(next(self._serials), tag, is_mixed)
            step = value - old.mean_return  # Welford's update
            mean = old.mean_return + step / (old.episodes + 1)
            self._tallies[tag, is_mixed] = replace(
                old,
                episodes=old.episodes + 1,
                mean_return=mean,
                squared_deviations=old.squared_deviations + max(step * (value - mean), 0.0),
                falls=old.falls + fell,
            )
            if len(self._tallies) > MAX_TALLIES:
                self._tallies.popitem(last=False)
            self.missed_deadlines += missed_deadlines
