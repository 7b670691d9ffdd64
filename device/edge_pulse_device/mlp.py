"""Runs a release's `policy.json` in NumPy, in float32."""

import numpy as np
from numpy.typing import ArrayLike

from edge_pulse import Release
from edge_pulse.bundle.operations import Cell, Operation, operations_of
from edge_pulse.bundle.policy import POLICY_FILE, Clip, parse_policy
from edge_pulse.errors import EdgePulseError
from edge_pulse_device.observations import observation_vector
from edge_pulse_device.robot import Vector
from edge_pulse_device.state import State, fitted


class MlpPolicy:
    """A chain of steps. Building it checks every step, so that calling it cannot fail."""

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
        self._cells = [each for each in self._operations if isinstance(each, Cell)]
        self.ends_in_clip = any(isinstance(step, Clip) for step in description.steps[-1:])
        self.clip: Operation = self._operations.pop() if self.ends_in_clip else lambda x: x

    def reset(self) -> None:
        """Set any recurrent state to zeros."""
        for cell in self._cells:
            cell.state = {name: np.zeros_like(vector) for name, vector in cell.state.items()}

    @property
    def state(self) -> State:
        """h0, c0, h1 and so on, counting the recurrent layers."""
        return {
            f"{name}{layer}": vector.copy()
            for layer, cell in enumerate(self._cells)
            for name, vector in cell.state.items()
        }

    @state.setter
    def state(self, state: State) -> None:
        state = fitted(state, self.state)
        for layer, cell in enumerate(self._cells):
            cell.state = {name: state[f"{name}{layer}"] for name in cell.state}

    def __call__(self, observation: ArrayLike) -> Vector:
        """The action for one observation, as a new array. An overflow makes it non-finite."""
        return self.clip(self.unclipped(observation))

    def unclipped(self, observation: ArrayLike) -> Vector:
        """The action before a last step that clips it."""
        x = observation_vector(observation, self.observation_size)
        with np.errstate(all="ignore"):
            for operation in self._operations:
                x = operation(x)
        return x
