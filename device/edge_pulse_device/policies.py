"""Builds a release's policy and checks it against the robot, off the control loop."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from edge_pulse import Release
from edge_pulse.bundle.gates import Gates, check_release
from edge_pulse.bundle.policy import POLICY_FILE, OnnxDescription, onnx_files, parse_description
from edge_pulse.containers.split import named_tensors
from edge_pulse.errors import EdgePulseError
from edge_pulse_device.exploring.noise import Noise, prepare_noise
from edge_pulse_device.mlp import MlpPolicy
from edge_pulse_device.onnx_policy import OnnxPolicy
from edge_pulse_device.robot import Robot, Settings, Vector


class Policy(Protocol):
    """What the control loop needs from a runtime."""

    @property
    def observation_size(self) -> int: ...

    @property
    def action_size(self) -> int: ...

    def reset(self) -> None:
        """Forget recurrent state. Called when an episode starts, and at a swap to new content."""

    def __call__(self, observation: Vector, /) -> Vector: ...


@dataclass(frozen=True)
class ReadyPolicy:
    """A policy that has passed its checks, and the release that it came from."""

    version: int
    digest: str
    policy: Policy
    noise: Noise | None = None  # only if the operator allows it, and the release asks for it
    settings: Settings | None = None


def load_policy(release: Release) -> Policy:
    """The runtime for a release's `policy.json`, or else for its ONNX file."""
    if POLICY_FILE in release.files:
        description = parse_description(release.files[POLICY_FILE])
        if isinstance(description, OnnxDescription):
            return OnnxPolicy(release, description.action_output)
        if not release.weights:  # a folder that is shipped as it is has its tensors in files
            release = replace(release, weights=named_tensors(release.files))
        return MlpPolicy(release)
    if onnx_files(release.files):
        return OnnxPolicy(release)
    raise EdgePulseError(
        f"the release has no {POLICY_FILE} and no .onnx file, so nothing says how to run it; "
        "publish one with either (see docs/guides/runtimes.md)"
    )


def prepare_policy(
    release: Release, robot: Robot | Settings, own: Gates, may_explore: bool = False
) -> ReadyPolicy:
    """Build the release's policy, or say why `robot`, which `own` names, cannot run it."""
    policy = load_policy(release)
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
    check_release(release, robot=own.robot, joints=own.joints, policy=policy)
    # The trial also pays for the first touch of the weights' pages.
    if not np.isfinite(policy(np.zeros(robot.observation_size, np.float32))).all():
        raise EdgePulseError("the policy's action for an observation of zeros is not finite")
    policy.reset()
    noise = prepare_noise(release, policy) if may_explore else None
    return ReadyPolicy(release.version, release.digest, policy, noise)
