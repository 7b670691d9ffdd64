"""What a device has to report of its episodes and traffic. Any thread may add to it."""

import threading
from collections import OrderedDict
from itertools import count

from msgspec.structs import replace

from edge_pulse.protocol.reports import MAX_EPISODE_TOTALS, MAX_RETURN, EpisodeTotals


class Telemetry:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._episode_totals: OrderedDict[tuple[bytes, bool], EpisodeTotals] = OrderedDict()
        self._serials = count()
        self.missed_deadlines = self.bytes_received = self.bytes_sent = self.whole_bytes = 0

    @property
    def episode_totals(self) -> tuple[EpisodeTotals, ...]:
        with self._lock:
            return tuple(self._episode_totals.values())

    def add_episode(
        self, tag: bytes, is_mixed: bool, total_reward: float, fell: bool, missed_deadlines: int
    ) -> None:
        value = min(max(total_reward, -MAX_RETURN), MAX_RETURN)
        with self._lock:
            old = self._episode_totals.pop((tag, is_mixed), None)
            old = old or EpisodeTotals(next(self._serials), tag, is_mixed)
            step = value - old.mean_return  # Welford's update
            mean = old.mean_return + step / (old.episodes + 1)
            self._episode_totals[tag, is_mixed] = replace(
                old,
                episodes=old.episodes + 1,
                mean_return=mean,
                squared_deviations=old.squared_deviations + max(step * (value - mean), 0.0),
                falls=old.falls + fell,
            )
            if len(self._episode_totals) > MAX_EPISODE_TOTALS:
                self._episode_totals.popitem(last=False)
            self.missed_deadlines += missed_deadlines
