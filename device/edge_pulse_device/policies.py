"""Builds a release's policy and checks it against the robot, off the control loop."""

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
