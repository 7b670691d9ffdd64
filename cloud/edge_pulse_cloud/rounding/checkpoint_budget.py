"""Rounds one checkpoint after another under an action budget."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from edge_pulse.budget import ActionBudget
from edge_pulse.budget.costs import POOR_SAVING
from edge_pulse.bundle.precision import matches
from edge_pulse.bundle.release import ACTION_ERROR, recorded_error
from edge_pulse.errors import EdgePulseError
from edge_pulse.names import some_names
from edge_pulse_cloud.checkpoints import Checkpoint
from edge_pulse_cloud.rounding import probes
from edge_pulse_cloud.rounding.models import model_of, with_weights
from edge_pulse_cloud.rounding.observations import Sample
from edge_pulse_cloud.rounding.steps import StepsModel

_MOST_COSTS = 5
_MOST_NAMES = 40


class Progress(msgspec.Struct, frozen=True):
    """What a budget needs to go on from a release, and what that release was made for."""

    max_error: float
    shapes: dict[str, list[int]]
    budget: dict[str, Any]


@dataclass(frozen=True)
class Rounded:
    checkpoint: Checkpoint
    error: float
    progress: Progress
    costs: list[dict[str, Any]]  # of the costliest tensors: name, bytes and reason
    restart: str  # why the earlier progress was of no use, if so

    def advice(self, patch_bytes: int) -> list[str]:
        """Where the bytes went, if the saving is poor."""
        whole_bytes = sum(array.nbytes for array in self.checkpoint.weights.values())
        whole_bytes += sum(map(len, self.checkpoint.files.values()))
        if whole_bytes >= POOR_SAVING * patch_bytes or not self.costs:
            return []
        return [
            f"the whole release is only {whole_bytes / patch_bytes:.1f} times the patch; "
            "these tensors cost most:",
            *(f"  {c['name']}: about {c['bytes']:,} bytes, {c['reason']}" for c in self.costs),
        ]


@dataclass(frozen=True)
class CheckpointBudget:
    max_error: float
    keep_exact: Sequence[str] = ()

    def round(self, checkpoint: Checkpoint, sample: Sample, before: Progress | None) -> Rounded:
        """`before` is the last result's progress, with which this one is a small patch from it."""
        model = model_of(checkpoint)
        probes.require_passing(checkpoint, model)
        shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
        self._require_matches({*shapes, *checkpoint.weights})
        observations = sample.arranged(tuple(model.observation_shape), model.is_recurrent)
        exact = [*self.keep_exact, *(model.exact if isinstance(model, StepsModel) else ())]
        budget = ActionBudget(self.max_error, keep_exact=exact)
        restart = self._resume(budget, before, shapes) if before else ""
        weights = budget(model, observations, recurrent=model.is_recurrent)
        error = recorded_error(budget.error or 0.0)
        rounded = probes.with_own_probes(with_weights(checkpoint, model, weights))
        return Rounded(
            replace(rounded, metadata={**rounded.metadata, ACTION_ERROR: error}),
            error,
            Progress(self.max_error, shapes, budget.state_dict()),
            [
                {"name": cost.name, "bytes": round(cost.bytes), "reason": cost.reason}
                for cost in budget.costs[:_MOST_COSTS]
            ],
            restart,
        )

    def _require_matches(self, names: Collection[str]) -> None:
        """An ONNX file's own names may not be ours, and the tensor would be rounded unnoticed."""
        for pattern in self.keep_exact:
            if not any(matches(name, (pattern,)) for name in names):
                raise EdgePulseError(
                    f"--keep-exact {pattern!r} matches no tensor; choose among "
                    f"{some_names(names, _MOST_NAMES)}"
                )

    def _resume(self, budget: ActionBudget, before: Progress, shapes: dict[str, list[int]]) -> str:
        if before.max_error != self.max_error:
            return f"the action error was {before.max_error:g} before"
        if before.shapes != shapes:
            return "the network has changed"
        try:
            # A checkpoint may run for days, so it cannot borrow from earlier releases' margin.
            budget.load_state_dict(before.budget | {"credit": 0.0})
        except EdgePulseError:
            return "its saved state is damaged, or from a newer edge-pulse"
        return ""
