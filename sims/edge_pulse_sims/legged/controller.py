"""What stands between a policy and the joints. Joints are numbered in the scene's order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

MAX_HISTORY = 128


class Readings(NamedTuple):
    """One tick's, or a row for each of several ticks, oldest first.

    They are unscaled and in no policy's order, so any release can take over another's history.
    """

    time_s: Floats
    command: Floats
    linear_velocity: Floats  # in the frame of the base, as are the next two
    angular_velocity: Floats
    gravity: Floats
    joint_positions: Floats
    joint_velocities: Floats
    last_action: Floats  # by joint


@dataclass(frozen=True)
class Term:
    """A part of the observation."""

    read: Callable[[Readings], Floats]
    scale: Floats
    clip: tuple[float, float] = (-np.inf, np.inf)
    history: int = 1
    is_scaled_first: bool = False

    def frames(self, past: Readings) -> Floats:
        values = self.read(past)[-self.history :]
        if self.is_scaled_first:
            return np.clip(values * self.scale, *self.clip)
        return np.clip(values, *self.clip) * self.scale


@dataclass(frozen=True)
class Actions:
    """Each array has an entry for each of the policy's outputs."""

    joints: Indices
    scale: Floats
    offset: Floats
    clip: Floats  # rows of low and high
    is_velocity: NDArray[np.bool_]


@dataclass(frozen=True)
class Controller:
    """One release's gains, observation and actions."""

    control_period_s: float
    physics_step_s: float | None  # None leaves it to the scene
    stiffness: Floats
    damping: Floats
    default_pose: Floats
    terms: tuple[Term, ...]
    actions: Actions
    is_history_by_tick: bool = False  # and otherwise term by term

    @property
    def observation_size(self) -> int:
        return sum(len(term.scale) * term.history for term in self.terms)

    @property
    def action_size(self) -> int:
        return len(self.actions.joints)

    def observation(self, past: Readings) -> Floats:
        frames = [term.frames(past) for term in self.terms]
        if self.is_history_by_tick:
            return np.hstack(frames).ravel()
        return np.concatenate([rows.ravel() for rows in frames])

    def targets(self, action: Floats) -> tuple[Floats, Floats]:
        """Each joint's position and velocity. Without an action, it keeps the default pose."""
        actions, is_velocity = self.actions, self.actions.is_velocity
        wanted = np.clip(action * actions.scale + actions.offset, *actions.clip.T)
        positions, velocities = self.default_pose.copy(), np.zeros_like(self.default_pose)
        positions[actions.joints[~is_velocity]] = wanted[~is_velocity]
        velocities[actions.joints[is_velocity]] = wanted[is_velocity]
        return positions, velocities


def gait_phase(period_s: float) -> Callable[[Readings], Floats]:
    def read(past: Readings) -> Floats:
        angle = 2 * np.pi * past.time_s / period_s
        return np.hstack([np.sin(angle), np.cos(angle)])

    return read
