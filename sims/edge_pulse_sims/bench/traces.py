"""Records a training run, and gives its releases at each precision or budget."""

import re
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edge_pulse.budget import ActionBudget
from edge_pulse.bundle.precision import Precision
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.estimate.baselines import Weights
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_sims.bench.folder import replacing
from edge_pulse_sims.bench.plan import Plan

_ACTIVATIONS = {"Tanh": torch.tanh, "ReLU": torch.relu, "ELU": nn.functional.elu}
_PREFIX = "w/"
_LAYER = re.compile(r"layers\.(\d+)\.weight")
_EPSILON = 1e-8
_NORMALIZED_LIMIT = 10.0


class _Actor(nn.Module):
    """The learner's actor, sized and named after a trace, which another learner may have made."""

    obs_mean: Tensor
    obs_var: Tensor

    def __init__(self, weights: Weights, activation: str) -> None:
        super().__init__()
        for name in ("obs_mean", "obs_var", "action_low", "action_high"):
            if name in weights:
                self.register_buffer(name, torch.tensor(weights[name]))
        shapes = {int(m[1]): weights[m[0]].shape for m in map(_LAYER.fullmatch, weights) if m}
        self.layers = nn.ModuleDict({str(n): nn.Linear(*shapes[n][::-1]) for n in sorted(shapes)})
        self._activation = _ACTIVATIONS[activation]

    def forward(self, observations: Tensor) -> Tensor:
        x = (observations - self.obs_mean) / torch.sqrt(self.obs_var + _EPSILON)
        x = x.clamp(-_NORMALIZED_LIMIT, _NORMALIZED_LIMIT)
        *hidden, last = self.layers.values()
        for layer in hidden:
            x = self._activation(layer(x))
        limits: list[Any] = [getattr(self, "action_low", -1), getattr(self, "action_high", 1)]
        return torch.clamp(last(x), *limits)

    def load(self, weights: Weights) -> None:
        self.load_state_dict({k: torch.tensor(v.astype(np.float32)) for k, v in weights.items()})


@dataclass(frozen=True)
class Budgeted:
    releases: list[Weights]
    cpu_s: list[float]


class Trace:
    """Release `i` is made from `policies[i]` and the batch before it, and judged on the next."""

    def __init__(self, path: Path) -> None:
        try:
            with np.load(path) as file:
                stacks = {
                    key.removeprefix(_PREFIX): file[key] for key in file if key.startswith(_PREFIX)
                }
                self._observations = torch.tensor(file["observations"]).float()
                activation = str(file["activation"])
            updates = zip(self._observations, *stacks.values(), strict=True)
            first, *policies = [dict(zip(stacks, parts, strict=True)) for _, *parts in updates]
            self._actor = _Actor(first, activation)
            self._actions(first, self._observations[0])
        except (
            AttributeError,
            EOFError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
            zipfile.BadZipFile,
        ) as error:
            raise EdgePulseError(
                f"{path} is not a trace ({error!r}); docs/results/performance.md gives the layout. "
                "If `edge-pulse bench` wrote it, delete it to record it again"
            ) from error
        self.policies: list[Weights] = list(policies)
        self._budgeted: dict[float, Budgeted] = {}  # Three stages need the same one.

    def at_precision(self, precision: str) -> list[Weights]:
        return [Precision(precision).prepare(policy) for policy in self.policies]

    def under_budget(self, max_error: float) -> Budgeted:
        if max_error in self._budgeted:
            return self._budgeted[max_error]
        budget, result = ActionBudget(max_error), Budgeted([], [])
        for policy, observations in zip(self.policies, self._observations, strict=False):
            self._actor.load(policy)
            started_s = time.process_time()
            state = budget(self._actor, observations)
            result.cpu_s.append(time.process_time() - started_s)
            result.releases.append({name: tensor.numpy() for name, tensor in state.items()})
        self._budgeted[max_error] = result
        return result

    def action_error(self, index: int, held: Weights) -> float:
        """The RMS difference from `policies[index]`, on the batch that this policy made."""
        observations = self._observations[index + 1]
        wanted = self._actions(self.policies[index], observations)
        return float((self._actions(held, observations) - wanted).square().mean().sqrt())

    @torch.no_grad()
    def _actions(self, weights: Weights, observations: Tensor) -> Tensor:
        self._actor.load(weights)
        actions: Tensor = self._actor(observations)
        return actions


def new_learner(task: str, plan: Plan) -> Learner:
    return Learner(PPOConfig(task, seed=plan.seed, rollout_steps=plan.rollout_steps), device="cpu")


def record_robot(task: str, plan: Plan, path: Path) -> None:
    """Trains PPO and records consecutive actors, with the observations that each one met."""
    actors, observations = [], []
    with new_learner(task, plan) as learner:
        for _ in range(plan.skipped_updates):
            learner.update()
        # The first actor is not published: it only supplies the first release's observations.
        for _ in range(1 + plan.settling_updates + plan.updates):
            actors.append({k: v.numpy().copy() for k, v in learner.actor.state_dict().items()})
            learner.update()
            observations.append(learner.observations.numpy().copy())
    arrays: dict[str, Any] = {f"w/{k}": np.stack([a[k] for a in actors]) for k in actors[0]}
    with replacing(path) as file:
        np.savez(file, observations=observations, activation="Tanh", **arrays)
