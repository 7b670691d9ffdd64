"""Decides whether a device takes every step patch, or fetches several steps at a time.

A backlog is invisible from inside it: patches keep arriving in order, only later and later. So
each chunk carries the sender's clock, and the device watches the difference from its own grow.
Neither clock has to be right. Only the wait before a transfer's first chunk is a backlog: its later
chunks wait for the earlier ones, which the device needs in any case.
"""

from math import inf
from random import Random

from edge_pulse.protocol.pacing import Backoff

MAX_BACKLOG_S = 4.0
_DRIFT = 0.001  # how fast two clocks may part without looking like a backlog
_STABLE_S = 60.0
_IDLE_S = 0.5  # a newer head may be queued right behind a transfer's last chunk


class StreamChoice:
    def __init__(self, rng: Random, allowed: bool) -> None:
        self.on = self._allowed = allowed
        self._retry = Backoff(rng, first_s=15.0, most_s=240.0)
        self._changed_at = self._retry_at = self._stored_at = -inf
        self._keeps_up = False
        self.restart()

    def restart(self) -> None:
        """Forget the delays of an earlier session."""
        self._least_delay_s, self._sampled_at, self._late_chunks = inf, inf, 0

    def is_backlogged(self, now: float, sent_ms: int, is_first: bool) -> bool:
        """Take note of a pushed chunk, which may be the first to arrive of its transfer."""
        delay_s = now - sent_ms / 1000
        drift_s = _DRIFT * max(now - self._sampled_at, 0)
        self._least_delay_s, self._sampled_at = min(self._least_delay_s + drift_s, delay_s), now
        late = delay_s > self._least_delay_s + MAX_BACKLOG_S
        self._late_chunks = self._late_chunks + 1 if late and (is_first or self._late_chunks) else 0
        return self._late_chunks >= 2  # one alone may just have been overtaken

    def leave(self, now: float) -> None:
        if now - self._changed_at >= _STABLE_S:
            self._retry.reset()
        self.on, self._changed_at = False, now
        self._retry_at = now + self._retry.next_delay_s()

    def stored(self, now: float) -> None:
        self._keeps_up, self._stored_at = now - self._stored_at < MAX_BACKLOG_S, now

    def retry_at(self, is_behind: bool) -> float:
        """When to try the step patches again: once fetches are quick, or the link falls idle."""
        if self.on or not self._allowed:
            return inf
        if is_behind:
            return self._retry_at if self._keeps_up and self._retry_at <= self._stored_at else inf
        return max(self._retry_at, self._stored_at + _IDLE_S)

    def rejoin(self, now: float) -> None:
        self.on, self._changed_at = True, now
        self.restart()
