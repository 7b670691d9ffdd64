"""Builds a release's policy and checks it against the robot, off the control loop."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Protocol

import numpy as np

from edge_pulse import Release
from edge_pulse.bundle.gates import Gates, check_release
from edge_pulse.bundle.policy import (
    POLICY_FILE,
    OnnxDescription,
    onnx_files,
    parse_description,
    torchscript_file,
    torchscript_files,
)
from edge_pulse.containers.split import named_tensors
from edge_pulse.errors import EdgePulseError
from edge_pulse_device.exploring.noise import Noise, prepare_noise
from edge_pulse_device.mlp import MlpPolicy
from edge_pulse_device.onnx_policy import OnnxPolicy
from edge_pulse_device.robot import Robot, Settings, Vector
from edge_pulse_device.state import State


class Policy(Protocol):
    """What the control loop needs from a runtime."""

    # A copy of its recurrent state, empty if it has none. It can be set to one of the same shapes.
    state: State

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


def load_policy(
    release: Release, *, allow_torchscript: bool = False, observation_size: int | None = None
) -> Policy:
    """The runtime for a release's `policy.json`, or else for its ONNX or TorchScript file.

    TorchScript is code, so it runs only if allowed. It alone needs `observation_size`.
    """
    if POLICY_FILE in release.files:
        description = parse_description(release.files[POLICY_FILE])
        if isinstance(description, OnnxDescription):
            return OnnxPolicy(release, description.action_output)
        if not release.weights:  # a folder that is shipped as it is has its tensors in files
            release = replace(release, weights=named_tensors(release.files))
        return MlpPolicy(release)
    # Isaac Lab exports both, and a device may have only torch.
    prefers_torch = allow_torchscript and not find_spec("onnxruntime")
    if onnx_files(release.files) and not (prefers_torch and torchscript_files(release.files)):
        return OnnxPolicy(release)
    if torchscript_files(release.files):
        return _load_torchscript(release, allow_torchscript, observation_size)
    raise EdgePulseError(
        f"the release has no {POLICY_FILE} and no .onnx file or TorchScript, so nothing says how "
        "to run it; publish it with one of them (see docs/guides/runtimes.md)"
    )


def _load_torchscript(release: Release, is_allowed: bool, observation_size: int | None) -> Policy:
    name = torchscript_file(release.files)
    if not is_allowed:
        raise EdgePulseError(
            f"{name} is TorchScript, which is code; start the agent with --allow-torchscript "
            "to run it, or publish an ONNX export"
        )
    if not find_spec("torch"):
        raise EdgePulseError(
            f"{name} is TorchScript, and torch is not installed on this device; "
            "run `pip install torch` there, or publish an ONNX export"
        )
    if observation_size is None:
        raise EdgePulseError(f"{name} does not state its input size; give observation_size")
    from edge_pulse_device.torchscript_policy import TorchScriptPolicy

    return TorchScriptPolicy(name, release.files[name], observation_size)


def prepare_policy(
    release: Release,
    robot: Robot | Settings,
    own: Gates,
    may_explore: bool = False,
    allow_torchscript: bool = False,
) -> ReadyPolicy:
    """Build the release's policy, or say why `robot`, which `own` names, cannot run it."""
    policy = load_policy(
        release, allow_torchscript=allow_torchscript, observation_size=robot.observation_size
    )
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
