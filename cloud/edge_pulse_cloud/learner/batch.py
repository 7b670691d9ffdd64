"""Collects experience. It needs only the actor and its noise: the critic belongs to the update."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from edge_pulse.bundle.experience import Segment
from edge_pulse_cloud.learner.networks import ActorCritic


@dataclass(frozen=True)
class Batch:
    """Consecutive transitions. Every tensor starts with the axes (time, environment)."""

    observations: Tensor  # Raw, as a robot sees them.
    actions: Tensor  # As sampled, before clipping, to match `log_probs`.
    log_probs: Tensor
    rewards: Tensor
    next_observations: Tensor  # At the end of an episode: its last state, not the next one's first.
    terminated: Tensor
    truncated: Tensor
    discounted_returns: Tensor  # From the episode's start to this step; they set the reward scale.
    episode_returns: tuple[float, ...]  # Of the episodes that ended in this batch.
    is_off_policy: bool = False  # `log_probs` are those of older or rounded weights.


class Collector:
    """Steps environments made by `make_envs`. Episodes carry on from one batch to the next."""

    def __init__(self, envs: VectorEnv, gamma: float, rng: np.random.Generator) -> None:
        self._envs = envs
        self._gamma = gamma
        self._rng = rng
        self._observations: np.ndarray = envs.reset(seed=int(rng.integers(2**32)))[0]
        self._returns = np.zeros(envs.num_envs)
        self._discounted_returns = np.zeros(envs.num_envs)

    @torch.no_grad()
    def collect(self, model: ActorCritic, steps_per_env: int) -> Batch:
        actor, device = model.actor, model.log_std.device
        low, high = actor.action_low.cpu().numpy(), actor.action_high.cpu().numpy()
        std = model.log_std.exp().cpu().numpy()

        shape = (steps_per_env, self._envs.num_envs)
        observations, next_observations = np.empty((2, *shape, len(actor.obs_mean)), np.float32)
        means, actions = np.empty((2, *shape, len(std)), np.float32)
        rewards, discounted_returns = np.empty((2, *shape), np.float32)
        terminated, truncated = np.empty((2, *shape), np.bool_)
        noise = std * self._rng.standard_normal(actions.shape, dtype=np.float32)
        episode_returns: list[float] = []

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        for t in range(steps_per_env):
            observations[t] = self._observations
            means[t] = actor.layers(actor.normalize(tensor(observations[t]))).cpu().numpy()
            actions[t] = means[t] + noise[t]
            self._observations, rewards[t], terminated[t], truncated[t], info = self._envs.step(
                actions[t].clip(low, high)
            )
            next_observations[t] = self._observations
            self._returns += rewards[t]
            self._discounted_returns = self._gamma * self._discounted_returns + rewards[t]
            discounted_returns[t] = self._discounted_returns
            for env in np.flatnonzero(terminated[t] | truncated[t]):
                next_observations[t, env] = info["final_obs"][env]
                episode_returns.append(float(self._returns[env]))
                self._returns[env] = self._discounted_returns[env] = 0.0

        return Batch(
            observations=tensor(observations),
            actions=tensor(actions),
            log_probs=model.log_probs(tensor(means), tensor(actions)),
            rewards=tensor(rewards),
            next_observations=tensor(next_observations),
            terminated=tensor(terminated),
            truncated=tensor(truncated),
            discounted_returns=tensor(discounted_returns),
            episode_returns=tuple(episode_returns),
        )


def join_segments(segments: Sequence[Segment], gamma: float, device: torch.device) -> Batch:
    """Lay robots' segments end to end, as one batch of one environment.

    Each ends in a mark, so no advantage flows from one into another.
    """

    def joined(name: str) -> np.ndarray:
        return np.concatenate([getattr(segment, name) for segment in segments])

    def tensor(array: np.ndarray) -> Tensor:
        # A copy, so that its alignment, which can change rounding, is torch's own.
        return torch.tensor(array, device=device).unsqueeze(1)

    observations, rewards = joined("observations"), joined("rewards")
    terminated, truncated = joined("terminated"), joined("truncated")
    ends = terminated | truncated
    next_observations = np.roll(observations, -1, axis=0)
    next_observations[ends] = joined("final_observations")
    discounted_returns, carried = np.empty_like(rewards), 0.0
    for t, (reward, is_end) in enumerate(zip(rewards.tolist(), ends.tolist(), strict=True)):
        discounted_returns[t] = carried = gamma * carried + reward
        if is_end:
            carried = 0.0
    return Batch(
        observations=tensor(observations),
        actions=tensor(joined("actions")),
        log_probs=tensor(joined("log_probs")),
        rewards=tensor(rewards),
        next_observations=tensor(next_observations),
        terminated=tensor(terminated),
        truncated=tensor(truncated),
        discounted_returns=tensor(discounted_returns),
        episode_returns=tuple(joined("episode_returns").tolist()),
        is_off_policy=True,
    )
