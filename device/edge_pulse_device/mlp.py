"""Runs a release's `policy.json` in NumPy, in float32."""

import numpy as np
from numpy.typing import ArrayLike

from edge_pulse import Release
from edge_pulse.bundle.operations import Operation, operations_of
from edge_pulse.bundle.policy import POLICY_FILE, Clip, parse_policy
from edge_pulse.errors import EdgePulseError
from edge_pulse_device.robot import Vector
from edge_pulse_device.state import State, fitted


class MlpPolicy:
    """A feed-forward policy. Building it checks every step, so that calling it cannot fail."""

    def __init__(self, release: Release) -> None:
        if POLICY_FILE not in release.files:
            raise EdgePulseError(
                f"the release has no {POLICY_FILE}, so nothing says how to run its tensors; "
                "publish one with it (see docs/reference/release-files.md)"
            )
        description = parse_policy(release.files[POLICY_FILE])
        self.observation_size = description.observation_size
        self.action_size = description.action_size
        self._operations = operations_of(description, release.weights)
        self.ends_in_clip = any(isinstance(step, Clip) for step in description.steps[-1:])
        self.clip: Operation = self._operations.pop() if self.ends_in_clip else lambda x: x

    def reset(self) -> None:
        """There is no state to forget."""

    @property
    def state(self) -> State:
        return {}

    @state.setter
    def state(self, state: State) -> None:
        fitted(state, {})

    def __call__(self, observation: ArrayLike) -> Vector:
        """The action for one observation, as a new array. An overflow makes it non-finite."""
        return self.clip(self.unclipped(observation))

    def unclipped(self, observation: ArrayLike) -> Vector:
        """The action before a last step that clips it."""
        with np.errstate(all="ignore"):
            x = np.array(observation, dtype=np.float32)
            if x.shape != (self.observation_size,):
                raise EdgePulseError(
                    f"the policy takes a vector of {self.observation_size} values, "
                    f"and this observation has shape {x.shape}"
                )
            for operation in self._operations:
                x = operation(x)
        return x
