"""Chooses the recurrent state that a policy starts with when it takes over in mid-episode.

Its predecessor's state is best after a small update, and worse than zeros after another training
run. Warming it on past observations suits both, unless their layout has changed. Nothing in a
release says which case it is, so each start is tried on the last ticks, off the control thread,
and is used only if it gives about the actions that the robot got. See docs/results/swaps.md.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from edge_pulse.errors import EdgePulseError
from edge_pulse_device.policies import Policy
from edge_pulse_device.robot import Vector
from edge_pulse_device.state import State, shapes_of

HISTORY_TICKS = 100
MAX_TICK_BYTES = 2**18
REHEARSAL_S = 3.0
# A warmed state that is later than this is out of step with a gait, and no better than zeros.
MAX_MISSED_TICKS = 2
_LEAST_SPARE_S, _POLL_S = 0.004, 0.002
_PROBES, _PROBE_EVERY = 10, 5
_ERROR_SHARE = 0.7  # of the error from zeros, which another start must stay under

Start = Literal["carried", "warmed", "zeroed"]


class _Tick(NamedTuple):
    number: int
    observation: Vector
    action: Vector
    state: State  # after the action


class _Plan(NamedTuple):
    policy: Policy
    last_seen: int  # the number of a tick
    warmed: State | None = None  # and otherwise it takes the running policy's


class StateTransfer:
    """`rehearse` is for the thread that prepares releases, and the rest for the control loop."""

    def __init__(self) -> None:
        self._ticks: tuple[_Tick, ...] = ()  # replaced whole, so that reading needs no lock
        self._count = self._forgotten = 0
        self._is_too_large = False
        self._plan: _Plan | None = None
        self._free_until = math.inf

    def resting(self, spare_s: float) -> None:
        """A rehearsal keeps to the first half of each rest, so that no tick waits for the GIL.

        A loop that hardly rests, such as a simulator's at full speed, has to share.
        """
        has_rest = spare_s >= _LEAST_SPARE_S
        self._free_until = time.monotonic() + spare_s / 2 if has_rest else math.inf

    def record(self, policy: Policy, observation: Vector, action: Vector) -> None:
        if self._is_too_large:
            return
        self._count += 1
        state = policy.state
        size = sum(array.nbytes for array in (observation, action, *state.values()))
        self._is_too_large = size > MAX_TICK_BYTES
        tick = _Tick(self._count, observation.copy(), action.copy(), state)
        self._ticks = () if self._is_too_large else (*self._ticks, tick)[-HISTORY_TICKS:]

    def forget(self) -> None:
        """What comes next does not follow from the ticks so far."""
        self._ticks, self._forgotten, self._is_too_large = (), self._count, False
        self._free_until = math.inf

    def rehearse(self, policy: Policy) -> None:
        """Plan how a policy that is not yet running will start."""
        ticks = self._ticks
        if len(ticks) < 2 or not policy.state:
            return
        sizes = policy.observation_size, policy.action_size
        # It may fail on another layout's observations, which is no reason to reject it.
        with suppress(EdgePulseError, TimeoutError), np.errstate(all="ignore"):
            if sizes == (ticks[0].observation.size, ticks[0].action.size):
                self._plan = self._plan_for(_Rehearsal(policy, lambda: self._free_until), ticks)

    def start(self, policy: Policy) -> Start:
        """Give a policy that was just reset its planned state. This only copies arrays."""
        plan = self._plan if self._plan and self._plan.policy is policy else None
        self._plan = None if plan else self._plan  # or it would keep a replaced policy in memory
        if plan and plan.last_seen > self._forgotten and self._ticks:
            with suppress(EdgePulseError):  # a program's state can change its shape
                if plan.warmed is None:
                    policy.state = self._ticks[-1].state
                    return "carried"
                if self._count - plan.last_seen <= MAX_MISSED_TICKS:
                    policy.state = plan.warmed
                    self.forget()
                    return "warmed"
        self.forget()
        return "zeroed"

    def _plan_for(self, rehearsal: "_Rehearsal", ticks: Sequence[_Tick]) -> _Plan | None:
        policy, seen = rehearsal.policy, ticks[-1].number
        probes = range(len(ticks) - 1, 0, -_PROBE_EVERY)[:_PROBES]
        limit = _ERROR_SHARE * sum(rehearsal.error_from(None, ticks[i]) for i in probes)
        fits = shapes_of(policy.state) == shapes_of(ticks[0].state)
        if fits and sum(rehearsal.error_from(ticks[i - 1].state, ticks[i]) for i in probes) < limit:
            return _Plan(policy, seen)
        policy.reset()
        errors = [rehearsal.error(tick) for tick in ticks]
        if not sum(errors[i] for i in probes) < limit:
            return None
        while missed := [tick for tick in self._ticks if tick.number > seen]:
            for tick in missed:
                rehearsal.error(tick)
            seen = missed[-1].number
        # Unless the history was forgotten meanwhile, and these ticks are of two runs.
        return _Plan(policy, seen, policy.state) if ticks[0].number > self._forgotten else None


class _Rehearsal:
    def __init__(self, policy: Policy, free_until: Callable[[], float]) -> None:
        self.policy, self._free_until = policy, free_until
        self._give_up_at = time.monotonic() + REHEARSAL_S

    def error(self, tick: _Tick) -> float:
        """Step it, and return how far its action is from the one that was taken."""
        while self._free_until() < time.monotonic() <= self._give_up_at:
            time.sleep(_POLL_S)
        if time.monotonic() > self._give_up_at:
            raise TimeoutError
        return float(np.linalg.norm(self.policy(tick.observation) - tick.action))

    def error_from(self, state: State | None, tick: _Tick) -> float:
        self.policy.reset()
        if state is not None:
            self.policy.state = state
        return self.error(tick)
