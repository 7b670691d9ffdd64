"""Builds and checks policies off the control loop, and hands them over to it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from edge_pulse import Release
from edge_pulse.errors import EdgePulseError
from edge_pulse_device.mlp import MlpPolicy
from edge_pulse_device.robot import Robot, Vector


class Policy(Protocol):
    """What the control loop needs from a runtime."""

    @property
    def observation_size(self) -> int: ...

    @property
    def action_size(self) -> int: ...

    def reset(self) -> None:
        """Forget recurrent state. Called when an episode starts, and at a swap."""

    def __call__(self, observation: Vector, /) -> Vector: ...


@dataclass(frozen=True)
class ReadyPolicy:
    """A policy that has passed its checks, and the release that it came from."""

    version: int
    digest: str
    policy: Policy


def prepare_policy(release: Release, robot: Robot) -> ReadyPolicy:
    """Build the release's policy, or say why `robot` cannot run it."""
    policy = MlpPolicy(release)
    if policy.observation_size != robot.observation_size:
        raise EdgePulseError(
            f"the policy wants {policy.observation_size} inputs and the robot has "
            f"{robot.observation_size}; publish a policy trained for this robot"
        )
    if policy.action_size != robot.action_size:
        raise EdgePulseError(
            f"the policy gives {policy.action_size} actions and the robot takes "
            f"{robot.action_size}; publish a policy trained for this robot"
        )
    # The trial also pays for the first touch of the weights' pages.
    if not np.isfinite(policy(np.zeros(robot.observation_size, np.float32))).all():
        raise EdgePulseError("the policy overflows float32 on an observation of zeros")
    return ReadyPolicy(release.version, release.digest, policy)


class PolicyShelf:
    """Holds the policies of the current release and of the one that is about to replace it.

    A release is checked before it is stored, and storing can fail, so passing the check is not
    enough to run. One thread adds and another looks up: the tuple is replaced whole, with no lock.
    """

    def __init__(self) -> None:
        self._ready: tuple[ReadyPolicy, ...] = ()

    def add(self, ready: ReadyPolicy, current: Release | None) -> None:
        kept = self.find(current)
        self._ready = (ready,) if kept is None else (kept, ready)

    def find(self, release: Release | None) -> ReadyPolicy | None:
        if release is not None:
            for ready in self._ready:
                if (ready.version, ready.digest) == (release.version, release.digest):
                    return ready
        return None
