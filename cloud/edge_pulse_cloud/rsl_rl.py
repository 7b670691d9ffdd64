"""An rsl_rl callback that publishes the actor as it trains."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edge_pulse.codec import to_array
from edge_pulse.codec.dtypes import Array
from edge_pulse_cloud.checkpoints import Checkpoint
from edge_pulse_cloud.checkpoints.rsl_rl import live_actor
from edge_pulse_cloud.training.adapter import Adapter

__all__ = ["PublishCallback"]

_MOST_SAMPLES = 4096


class PublishCallback(Adapter):
    """Append it to the `iteration_callbacks` of a runner of rsl_rl 6.1 or later.

    It ships the deterministic actor with its normaliser and the environment's `clip_actions`.
    `action_error` is measured on the last rollout.
    """

    _sees_observations, _trainer = True, "rsl_rl"

    def __call__(self, runner: Any, iteration: int, *_: object) -> None:
        if not runner.gpu_global_rank:
            if folder := getattr(runner.logger, "log_dir", None):
                self._schedule.source["run"] = Path(folder).name
            self._schedule.offer(partial(self._make, runner, iteration), iteration)

    def _make(self, runner: Any, iteration: int) -> Checkpoint:
        model, limit = runner.alg.get_policy(), getattr(runner.env, "clip_actions", None)
        state = {name: to_array(name, tensor) for name, tensor in model.state_dict().items()}
        modules = {name: type(module).__name__ for name, module in model.named_modules()}
        modules["mlp.1"] = type(model.mlp[1]).__name__ if len(model.mlp) > 1 else "Identity"
        actor = live_actor(state, modules, limit)
        seen = _rollout(runner.alg.storage, model) if self._budget and actor.description else None
        return self._release(actor, partial(_act, model, limit), iteration, seen)


def _act(model: Any, limit: float | None, rows: Array) -> Tensor:
    """On a copy, which leaves the model's mode and memory alone."""
    copy = model.as_jit().cpu().eval()
    with torch.no_grad():
        actions = torch.cat([copy(row[None]) for row in torch.tensor(rows)])
    return actions.clamp(-limit, limit) if limit else actions


def _rollout(storage: Any, model: Any) -> Tensor:
    """The steps of each of the first environments, as one sequence."""
    count = max(_MOST_SAMPLES // storage.num_transitions_per_env, 1)
    groups = [storage.observations[group][:, :count] for group in model.obs_groups]
    return torch.cat(groups, dim=-1).transpose(0, 1)
