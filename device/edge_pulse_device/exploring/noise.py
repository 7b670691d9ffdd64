"""Readies a release for exploring, off the control loop."""

import logging
from dataclasses import dataclass

import numpy as np

from edge_pulse import Release
from edge_pulse.bundle.experience import require_segment_fits
from edge_pulse.bundle.exploration import EXPLORATION_FILE, Exploration, parse_exploration
from edge_pulse.bundle.policy import POLICY_FILE
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import emit
from edge_pulse_device.mlp import MlpPolicy
from edge_pulse_device.robot import Vector


@dataclass(frozen=True)
class Noise:
    """What a release asks for, and the policy whose `unclipped` action it surrounds."""

    asked: Exploration
    policy: MlpPolicy
    std: Vector
    peak_log_prob: float

    def sample(self, mean: Vector, rng: np.random.Generator) -> tuple[Vector, float]:
        """An unclipped action, and its log-density."""
        z = rng.standard_normal(len(mean), dtype=np.float32)
        return mean + self.std * z, self.peak_log_prob - 0.5 * float(np.square(z).sum())


def prepare_noise(release: Release, policy: object) -> Noise | None:
    """A release that cannot be explored is still fit to drive, so it is not rejected."""
    if EXPLORATION_FILE not in release.files:
        return None
    try:
        asked = parse_exploration(release.files[EXPLORATION_FILE])
        if not isinstance(policy, MlpPolicy) or not policy.ends_in_clip:
            raise EdgePulseError(f"nothing would limit the noise; end {POLICY_FILE} with a clip")
        if len(asked.std) != policy.action_size:
            raise EdgePulseError(
                f"{EXPLORATION_FILE} has {len(asked.std)} deviations for {policy.action_size} "
                "actions; give one for each"
            )
        require_segment_fits(asked.segment_steps, policy.observation_size, policy.action_size)
    except EdgePulseError as error:
        message = f"version {release.version} will run without noise: {error}"
        emit("not_exploring", message, logging.WARNING, version=release.version, reason=str(error))
        return None
    return Noise(asked, policy, np.array(asked.std, np.float32), asked.peak_log_prob)
