"""Frees large releases on the background thread, since a control loop cannot spare the time."""

from collections.abc import Collection
from math import inf

from edge_pulse.bundle.memory import trim_heap
from edge_pulse.bundle.release import Release

_GRACE_S = 0.5  # by then the loop has let go of a release that it has replaced


class Retirement:
    """Holds each release until after the program has, and so is the one to free it."""

    def __init__(self) -> None:
        self._free_at: dict[Release, float] = {}

    def hold(self, release: Release) -> None:
        self._free_at[release] = inf

    def holds(self, release: Release) -> bool:
        return release in self._free_at

    def free(self, wanted: Collection[Release], now: float) -> None:
        """Let go of those that have not been wanted for a while."""
        self._free_at = {
            release: inf if release in wanted else min(at, now + _GRACE_S)
            for release, at in self._free_at.items()
        }
        due = [each for each, at in self._free_at.items() if at <= now and each not in wanted]
        if not due:
            return
        parts = [part for each in due for part in (*each.weights.values(), *each.files.values())]
        while due:
            del self._free_at[due.pop()]
        while parts:  # a container would free them all in one go, with the GIL held
            parts.pop()
        trim_heap()
