"""Turns a Stable-Baselines3 model into a release while it trains, and leaves no trace in it."""

import copy
import logging
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from edge_pulse import EdgePulseError, Gates
from edge_pulse.budget import ActionBudget, running
from edge_pulse.budget.samples import LEAST_OBSERVATIONS, LEAST_SEQUENCES, mapped
from edge_pulse.bundle.policy import POLICY_FILE
from edge_pulse.bundle.precision import Precision
from edge_pulse.bundle.release import ACTION_ERROR, recorded_error
from edge_pulse.codec import to_array
from edge_pulse.codec.dtypes import Array
from edge_pulse.events import emit
from edge_pulse_cloud.checkpoints import Checkpoint
from edge_pulse_cloud.checkpoints.contents import Actor
from edge_pulse_cloud.checkpoints.sb3_policy import Normaliser, Sb3Policy, actor_of

PROBES = 4
MOST_SAMPLES = 4096
MOST_SAMPLE_BYTES = 64 * 2**20
SEQUENCE_STEPS = 64  # at most, over which a recurrent policy is measured

Observations = Array | dict[str, Array]


class _Acting(nn.Module):
    """The deterministic action that `predict` gives, with the gradients that a budget needs."""

    def __init__(self, policy: BasePolicy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observations: Any) -> Tensor:
        return self._limited(self.policy._predict(observations, deterministic=True))

    def step(self, observations: Any, starts: Tensor, state: Any) -> tuple[Tensor, Any]:
        """`forward` for RecurrentPPO, which forgets where an episode `starts`."""
        policy: Any = self.policy
        like = next(policy.lstm_actor.parameters())
        if state is None:
            layers, _, width = policy.lstm_hidden_state_shape
            state = (like.new_zeros(layers, len(starts), width),) * 2
        actions, state = policy._predict(observations, state, starts.to(like), deterministic=True)
        return self._limited(actions), state

    def _limited(self, actions: Tensor) -> Tensor:
        space = self.policy.action_space
        assert isinstance(space, Box)
        low, high = (torch.tensor(limit.ravel()).to(actions) for limit in (space.low, space.high))
        if self.policy.squash_output:
            return low + 0.5 * (actions + 1) * (high - low)
        return actions.clamp(low, high)


class _Predicting(_Acting):
    """SB3's own `predict`, so that probes do not share a mistake with the conversion."""

    def forward(self, observations: Any) -> Tensor:
        actions, state = [], None
        for row in observations.numpy():  # as one episode, which is how a robot replays them
            action, state = self.policy.predict(row, state, deterministic=True)
            actions.append(action)
        return torch.as_tensor(np.array(actions))


class ReleaseMaker:
    def __init__(
        self, precision: str, keep_exact: Iterable[str], action_error: float | None
    ) -> None:
        self._precision = Precision(precision, keep_exact, allow_infinite="*")
        if action_error is not None and precision.lower() != "exact":
            raise EdgePulseError("action_error and precision both round the weights; pass only one")
        self._budget = None if action_error is None else ActionBudget(action_error)
        self._model: BaseAlgorithm | None = None

    def start(self, model: BaseAlgorithm, identity: Gates) -> None:
        space = model.action_space
        if self._budget and not isinstance(space, Box):
            raise EdgePulseError(
                f"action_error needs continuous actions, and these are {space}; use precision"
            )
        if identity.joints and isinstance(space, Box) and len(identity.joints) != space.low.size:
            raise EdgePulseError(
                f"there are {len(identity.joints)} joints and {space.low.size} actions; "
                "name one joint for each action"
            )
        if model is not self._model:
            self._samples: deque[Any] = deque()  # raw, one batch for each step
            self._starts: deque[Array] = deque()  # which of those rows begin an episode
            self._probes: Array | None = None
        self._model, self._policy, self._identity = model, model.policy, identity
        self._is_recurrent = hasattr(model.policy, "lstm_actor")
        self._normalizing = model.get_vec_normalize_env()
        actor = self._actor_of(self._policy.state_dict(), self._frozen_normalizing())
        if actor.description is None:
            message = f"publishing plain tensors, which `agent --robot` cannot run: {actor.reason}"
            emit("plain_tensors", message, logging.WARNING)
        self._wants_probes = actor.description is not None

    def observe(self, observations: Any, starts: Array) -> None:
        """Keep a step's observations, as a robot's sensors would give them."""
        if self._budget is None and (self._probes is not None or not self._wants_probes):
            return
        if self._normalizing and self._normalizing.norm_obs:
            observations = self._normalizing.get_original_obs()
        # A sample of very many environments would hold too few steps of each.
        kept = slice(MOST_SAMPLES // SEQUENCE_STEPS if self._is_recurrent else None)
        batch = (
            {key: part[kept].copy() for key, part in observations.items()}
            if isinstance(observations, dict)
            else observations[kept].copy()
        )
        parts = list(batch.values()) if isinstance(batch, dict) else [batch]
        rows, size = len(parts[0]), sum(part.nbytes for part in parts)
        if not self._samples:
            steps = min(MOST_SAMPLES // rows, MOST_SAMPLE_BYTES // size)
            self._rows_per_step = rows
            self._samples = deque(maxlen=max(steps, LEAST_OBSERVATIONS // rows + 1))
            self._starts = deque(maxlen=self._samples.maxlen)
        self._samples.append(batch)
        self._starts.append(np.array(starts[kept], bool))

    @property
    def is_ready(self) -> bool:
        """Whether a budget, if there is one, has enough to measure on."""
        if self._budget is None:
            return True
        rows = len(self._samples) * self._rows_per_step if self._samples else 0
        return rows >= LEAST_OBSERVATIONS

    def make(self) -> Checkpoint:
        assert self._model is not None
        normalizing, state = self._frozen_normalizing(), self._policy.state_dict()
        metadata: dict[str, Any] = {"step": self._model.num_timesteps}
        if self._budget and self.is_ready:
            samples = _normalised(normalizing, _joined(self._samples))
            module, inputs = _Acting(self._policy), self._policy.obs_to_tensor(samples)[0]
            if self._is_recurrent:
                sequences = _sequences(inputs, np.array(self._starts))
                rounded = self._budget(module, sequences, act=module.step, recurrent=True)
            else:
                rounded = self._budget(module, inputs)
            state = {name: rounded[f"policy.{name}"] for name in state}
            # The Publisher gets the actor's arrays, which no longer carry their error.
            metadata[ACTION_ERROR] = recorded_error(getattr(rounded, ACTION_ERROR))
        actor = self._actor_of(state, normalizing)
        weights = self._precision.prepare(actor.weights)
        if actor.description is None:
            return Checkpoint(weights, {}, metadata, self._identity, [])
        files = {POLICY_FILE: actor.description.to_json()}
        return Checkpoint(weights, files, metadata, self._gates(weights, normalizing), [])

    def _frozen_normalizing(self) -> VecNormalize | None:
        """A copy with float32 statistics, which is how a robot computes, at half the bytes."""
        if self._normalizing is None or not self._normalizing.norm_obs:
            return None
        frozen = copy.copy(self._normalizing)  # which leaves the environments out
        frozen.obs_rms = statistics = copy.deepcopy(frozen.obs_rms)
        for each in statistics.values() if isinstance(statistics, dict) else [statistics]:
            each.mean, each.var = each.mean.astype(np.float32), each.var.astype(np.float32)
        return frozen

    def _actor_of(self, state: Mapping[str, Tensor], normalizing: VecNormalize | None) -> Actor:
        arrays = {name: to_array(name, tensor) for name, tensor in state.items()}
        normaliser = _normaliser_of(normalizing) if normalizing else None
        return actor_of(arrays, _settings_of(self._policy), normaliser)

    def _gates(self, shipped: Mapping[str, Array], normalizing: VecNormalize | None) -> Gates:
        """The probes' observations never change, so a patch carries only their new actions."""
        if self._probes is None:
            if not self._samples:
                return self._identity
            samples = np.concatenate(self._samples).astype(np.float32)
            samples = samples[np.isfinite(samples).reshape(len(samples), -1).all(axis=1)]
            if not len(samples):
                return self._identity
            self._probes = samples[np.linspace(0, len(samples) - 1, PROBES).astype(int)]
        parameters = {
            f"policy.{name}": torch.tensor(shipped[name].astype(np.float32)).to(parameter)
            for name, parameter in self._policy.named_parameters()
            if name in shipped
        }
        module, inputs = _Predicting(self._policy), _normalised(normalizing, self._probes)
        with running.deployed(module):
            actions = running.Runner(module).act((torch.tensor(inputs),), parameters)
        observations, actions = self._probes.reshape(PROBES, -1), actions.reshape(PROBES, -1)
        return replace(self._identity, observations=observations, actions=actions)


def _joined(batches: deque[Any]) -> Observations:
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def _sequences(observations: Any, starts: Array) -> Any:
    """Lay the environments' runs end to end, and cut them and their `starts` into sequences.

    `starts` is [steps, environments], and `observations` has the same rows, flattened.
    """
    starts[0] = True  # so that no memory passes from one environment to the next
    steps = min(SEQUENCE_STEPS, starts.size // LEAST_SEQUENCES)
    order = torch.arange(starts.size).view(starts.shape).T.flatten()
    rows = order[starts.size % steps :].view(-1, steps)
    return mapped(lambda part: part[rows], (observations, torch.tensor(starts.ravel())))


def _normalised(normalizing: VecNormalize | None, observations: Any) -> Any:
    return normalizing.normalize_obs(observations) if normalizing else observations


def _normaliser_of(normalizing: VecNormalize) -> Normaliser:
    statistics = normalizing.obs_rms
    mean, var = (
        {key: getattr(each, name) for key, each in statistics.items()}
        if isinstance(statistics, dict)
        else getattr(statistics, name)
        for name in ("mean", "var")
    )
    return Normaliser(mean, var, normalizing.epsilon, normalizing.clip_obs)


def _settings_of(policy: BasePolicy) -> Sb3Policy:
    observations, actions = policy.observation_space, policy.action_space
    activation = getattr(policy, "activation_fn", None)
    return Sb3Policy(
        policy_class=_name_of(type(policy)),
        observation_shape=observations.shape if isinstance(observations, Box) else None,
        action_limits=(actions.low, actions.high) if isinstance(actions, Box) else None,
        activation=_name_of(activation) if activation else None,
        extractor=_name_of(policy.features_extractor_class),
        squash_output=policy.squash_output,
        clip_mean=getattr(getattr(policy, "actor", None), "clip_mean", Sb3Policy.clip_mean),
    )


def _name_of(made_by: object) -> str:
    if isinstance(made_by, type):
        return f"{made_by.__module__}.{made_by.__qualname__}"
    return "one defined by the training script"
