"""Keeps a release's probes true of its rounded weights, since a robot replays them on those."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from edge_pulse.bundle.gates import GATES_FILE, Gates, check_release, parse_gates
from edge_pulse.bundle.release import Release
from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints import Checkpoint
from edge_pulse_cloud.rounding.models import Model, model_of


class _Player:
    """Takes one observation at a time, as a robot's runtime does."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._state: Any = None
        self.observation_size = int(np.prod(model.observation_shape))

    def __call__(self, observation: Array) -> Array:
        batch = torch.tensor(observation).reshape(1, *self._model.observation_shape)
        with torch.no_grad():
            if self._model.is_recurrent:
                actions, self._state = self._model(batch, self._state)
            else:
                actions = self._model(batch)
        return np.asarray(actions.float().reshape(-1))


def require_passing(checkpoint: Checkpoint, model: Model) -> None:
    """The exact policy must give the trainer's actions, or new probes would hide a wrong one."""
    if gates := _with_probes(checkpoint):
        release = Release(0, "", {}, {GATES_FILE: gates.to_json()}, {})
        try:
            check_release(release, policy=_Player(model))
        except EdgePulseError as error:
            raise EdgePulseError(f"the policy fails its probes before rounding: {error}") from error


def with_own_probes(rounded: Checkpoint) -> Checkpoint:
    if (gates := _with_probes(rounded)) is None:
        return rounded
    actions = list(map(_Player(model_of(rounded)), np.asarray(gates.observations)))
    gates = replace(gates, actions=actions)
    if rounded.gates:
        return replace(rounded, gates=gates)
    return replace(rounded, files={**rounded.files, GATES_FILE: gates.to_json()})


def _with_probes(checkpoint: Checkpoint) -> Gates | None:
    files = checkpoint.files
    gates = parse_gates(files[GATES_FILE]) if GATES_FILE in files else checkpoint.gates
    return gates if gates and gates.observations is not None else None
