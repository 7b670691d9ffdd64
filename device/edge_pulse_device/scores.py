"""Turns an episode's steps into the scores that the cloud compares releases by."""

import math
from collections.abc import Callable
from typing import NamedTuple

from edge_pulse_device.robot import Outcome


class Score(NamedTuple):
    total_reward: float
    fell: bool
    missed_deadlines: int
    is_mixed: bool  # it is not one policy's doing, so releases are not compared by it


class Scorekeeper:
    """Scores one episode, in windows if it is long, since some robots never end one."""

    def __init__(self, window_steps: int, report: Callable[[Score], None]) -> None:
        self._window_steps, self._report = window_steps, report
        self._missed_reported = 0
        self._steps, self._total_reward = 0, 0.0
        self._fell = self._is_mixed = self._may_restart = False

    def add(self, outcome: Outcome, missed_deadlines: int) -> None:
        """`missed_deadlines` is the episode's count so far."""
        self._steps += 1
        self._fell |= outcome.fell
        if math.isfinite(total := self._total_reward + outcome.reward):
            self._total_reward = total
        else:
            self._is_mixed = True
        if outcome.done or self._steps == self._window_steps:
            self._close(missed_deadlines)

    def exploring(self) -> None:
        """The next step has noise, so its window says little of the release itself."""
        self._is_mixed = True

    def swapped(self) -> None:
        # Only once a window, or a stream of releases would keep it from ever being reported.
        if self._may_restart:
            fell = self._fell
            self._begin(may_restart=False)
            self._fell = self._is_mixed = fell
        else:
            self._is_mixed = True

    def cut_short(self, missed_deadlines: int, fell: bool) -> None:
        """A fault that is no fall is the sensor's, and says nothing of the policy."""
        self._fell |= fell
        self._is_mixed |= not fell
        self._close(missed_deadlines)

    def _close(self, missed_deadlines: int) -> None:
        missed = min(missed_deadlines - self._missed_reported, 2**32 - 1)
        self._report(Score(self._total_reward, self._fell, missed, self._is_mixed))
        self._missed_reported = missed_deadlines
        self._begin(may_restart=True)

    def _begin(self, may_restart: bool) -> None:
        self._steps, self._total_reward = 0, 0.0
        self._fell = self._is_mixed = False
        self._may_restart = may_restart
