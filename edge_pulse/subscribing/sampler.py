"""Picks short runs out of a control loop's observations, and keeps them until they are uploaded.

They wait in memory, since new ones soon replace those that a restart loses.
"""

from collections import deque
from collections.abc import Callable
from math import inf
from random import Random

import numpy as np
from numpy.typing import ArrayLike

from edge_pulse.errors import EdgePulseError
from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.messages import Package
from edge_pulse.protocol.runs import MAX_RUN_STEPS, MAX_RUN_VALUES, Run, encode_run

EARLY_RUNS = 16  # come quickly, so that a budget has something to go by
EARLY_GAP_S = 2.0
LATER_GAP_S = 60.0
LATER_BYTES_PER_S = 100
MAX_WAITING_RUNS = 32


class Sampler:
    """The control thread calls `see`, and another thread `next_package`. Neither waits."""

    def __init__(self, rng: Random, notify: Callable[[Notice], None]) -> None:
        self._rng, self._notify = rng, notify
        self._rows: list[Run] = []
        self._waiting: deque[list[Run]] = deque(maxlen=MAX_WAITING_RUNS)
        self._due_at, self._size, self._count = -inf, 0, 0
        self._was_cut = False

    def see(self, now: float, observation: ArrayLike, is_first: bool) -> None:
        if is_first and self._rows:
            # Try once more from an episode's start. If that is cut too, episodes are this short.
            if self._was_cut:
                self._finish(now)
            else:
                self._rows, self._was_cut = [], True
        if now < self._due_at:
            return
        row = _copy_of(observation)
        if not 0 < row.size <= MAX_RUN_VALUES:
            self._rows, self._due_at = [], inf
            message = (
                f"not sharing observations: one has {row.size:,} values, and 1 to "
                f"{MAX_RUN_VALUES:,} fit; give the budget a file of observations instead"
            )
            self._notify(Notice("not_sharing", message, fields={"size": row.size}))
            return
        if row.size != self._size:  # the earlier ones are of no use to this policy
            self._rows, self._size = [], row.size
            self._waiting.clear()
        if not np.isfinite(row).all():
            self._rows = []
            return
        self._rows.append(row)
        if len(self._rows) >= min(MAX_RUN_STEPS, MAX_RUN_VALUES // row.size):
            self._finish(now)

    def next_package(self) -> Package | None:
        """Newest first, since a publisher may stay for only a few."""
        try:
            rows = self._waiting.pop()
        except IndexError:
            return None
        return Package(self._rng.randbytes(12), 1, encode_run(np.stack(rows)))

    def _finish(self, now: float) -> None:
        rows, self._rows, self._was_cut = self._rows, [], False
        self._waiting.append(rows)
        self._count += 1
        later_s = max(LATER_GAP_S, len(rows) * rows[0].nbytes / LATER_BYTES_PER_S)
        gap_s = EARLY_GAP_S if self._count < EARLY_RUNS else later_s
        # Uneven, or every run might catch the same moment of a gait or an episode.
        self._due_at = now + gap_s * self._rng.uniform(1, 1.5)


def _copy_of(observation: ArrayLike) -> Run:
    try:
        with np.errstate(over="ignore"):
            return np.asarray(observation).astype(np.float32, casting="same_kind").ravel()
    except (TypeError, ValueError, RuntimeError) as error:
        raise EdgePulseError(
            f"cannot share this observation ({error}); pass one NumPy array of numbers"
        ) from error
