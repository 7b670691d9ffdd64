"""A run of proximal policy optimisation (clipped objective), stepped one update at a time.

It neither publishes nor prints.
"""

import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor
from typing_extensions import Self

from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.learner.batch import Batch, Collector
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.networks import ActorCritic
from edge_pulse_cloud.learner.parallel import Ranks
from edge_pulse_cloud.learner.tasks import make_envs

_RECENT_EPISODES = 16

MAX_IMPORTANCE = 2.0
_MAX_LOG_RATIO = 20.0


class Learner:
    """PPO on `config.task`, from scratch or from the `state()` of an earlier run."""

    def __init__(
        self,
        config: PPOConfig,
        device: str = "auto",
        state: Mapping[str, Any] | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self.config = config
        self.device = _choose_device(device)
        self.step = 0
        self._ranks = ranks or Ranks()
        self._envs = make_envs(config.task, self._ranks.share_of_envs(config))
        observation_size = cast(Box, self._envs.single_observation_space).shape[0]
        actions = cast(Box, self._envs.single_action_space)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self._model = ActorCritic(observation_size, actions, config).to(self.device)
        self._optimizer = torch.optim.Adam(
            self._model.parameters(), config.learning_rate, eps=1e-5, fused=True
        )
        self._recent_returns: deque[float] = deque(maxlen=_RECENT_EPISODES)
        if state is not None:
            self._restore(state)
        # The step is part of the seed, so that a resumed run does not repeat its first episodes.
        self._rng = np.random.default_rng([config.seed, self.step, self._ranks.rank])
        self._collector = Collector(self._envs, config.gamma, self._rng)
        self.actor = self._model.actor
        # The raw observations that the last update learnt from, one per row.
        self.observations = torch.empty((0, observation_size), device=self.device)

    def update(self) -> None:
        """Collect one batch and learn from it."""
        self.learn(self.collect())

    def collect(self) -> Batch:
        steps_per_env = self.config.rollout_steps // self.config.envs
        try:
            return self._collector.collect(self._model, steps_per_env)
        except NotImplementedError as error:  # gymnasium.Env's own `step`
            raise EdgePulseError(
                f"{self.config.task} cannot be stepped here ({error!r}); to learn from robots add "
                "--from-fleet, also with --resume"
            ) from error

    def learn(self, rollout: Batch) -> None:
        batch = rollout  # the parameter's name is released
        improve(self._model, self._optimizer, batch, self.config, self._rng, self._ranks)
        self.observations = batch.observations.flatten(0, 1)
        self.step += len(self.observations) * self._ranks.count
        self._recent_returns.extend(self._ranks.interleave(batch.episode_returns))
        for name, tensor in self._model.state_dict().items():
            if not tensor.isfinite().all():
                raise EdgePulseError(
                    f"training diverged at step {self.step}: {name} is not finite; lower the "
                    "learning rate, or check the task's observations and rewards for NaN"
                )
        self._ranks.keep_identical(self._model)

    @property
    def recent_return(self) -> float | None:
        """The mean over the last few training episodes, which include exploration noise."""
        return statistics.fmean(self._recent_returns) if self._recent_returns else None

    @property
    def noise_std(self) -> list[float]:
        return self._model.log_std.detach().exp().tolist()

    @property
    def return_std(self) -> float:
        """The running deviation of the discounted return, by which rewards are divided."""
        return float(self._model.return_moments.var.sqrt())

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps. Its tensors are the live ones, not copies."""
        return {
            "step": self.step,
            "model": self._model.state_dict(),
            "adam": self._optimizer.state_dict()["state"],
            "recent_returns": list(self._recent_returns),
        }

    def close(self) -> None:
        self._envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _restore(self, state: Mapping[str, Any]) -> None:
        try:
            self._model.load_state_dict(state["model"])
            # Only Adam's moments come back: its settings follow the config, which may be new.
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["adam"]})
            self._recent_returns.extend(state["recent_returns"])
            self.step = int(state["step"])
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            self.close()
            raise EdgePulseError(
                f"the checkpoint does not fit {self.config.task} with hidden sizes "
                f"{list(self.config.hidden_sizes)}; start a new run instead: {error}"
            ) from error


def _choose_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usable = ["cpu", "cuda", *gpus] if torch.cuda.is_available() else ["cpu"]
    name = name.lower()
    if name == "auto":
        name = "cuda" if "cuda" in usable else "cpu"
    if name not in usable:
        raise EdgePulseError(f"torch has no device {name!r} here; choose auto, {', '.join(usable)}")
    return torch.device(name)


def estimate_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalised advantage estimates, for tensors whose first axis is time.

    A terminal state is worth nothing. A state cut off by a time limit keeps its value, since the
    robot could have gone on. In both cases nothing flows back from the next episode.
    """
    advantages = rewards + gamma * next_values * ~terminated - values
    carried = gamma * gae_lambda * ~(terminated | truncated)
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += carried[t] * advantages[t + 1]
    return advantages


def decouple(model: ActorCritic, batch: Batch) -> tuple[Tensor, Tensor]:
    """The actions' log-densities under the model as it is, and their importance weights.

    This is decoupled PPO: the update is clipped around the model, and the weights make up for
    the policy that really acted. They are truncated, so that no one step can dominate.
    """
    means = model.actor.layers(model.actor.normalize(batch.observations))
    proximal = model.log_probs(means, batch.actions)
    return proximal, torch.exp(proximal - batch.log_probs).clamp(max=MAX_IMPORTANCE)


def clipped_objective(
    log_ratios: Tensor, advantages: Tensor, clip_range: float, importance: Tensor | None = None
) -> Tensor:
    if importance is not None:
        # An action that the model would never take has no weight, and zero times infinity is NaN.
        log_ratios = log_ratios.clamp(max=_MAX_LOG_RATIO)
        advantages = importance * advantages
    ratios = torch.exp(log_ratios)
    clipped = ratios.clamp(1 - clip_range, 1 + clip_range)
    return torch.minimum(ratios * advantages, clipped * advantages).mean()


def improve(
    model: ActorCritic,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    config: PPOConfig,
    rng: np.random.Generator,
    ranks: Ranks,
) -> None:
    """Train `model` in place. `batch` is this rank's share of the experience."""
    with torch.no_grad():
        log_probs, *importance = (
            decouple(model, batch) if batch.is_off_policy else (batch.log_probs,)
        )
        # The normaliser moves first, so the published weights were trained with the published one.
        model.fit_scales(
            ranks.concatenate(batch.observations.flatten(0, 1)),
            ranks.concatenate(batch.discounted_returns.flatten()),
        )
        inputs = model.actor.normalize(batch.observations)
        values = model.critic(inputs).squeeze(-1)
        advantages = estimate_advantages(
            model.scale_rewards(batch.rewards),
            values,
            model.critic(model.actor.normalize(batch.next_observations)).squeeze(-1),
            batch.terminated,
            batch.truncated,
            config.gamma,
            config.gae_lambda,
        )
    columns = (inputs, batch.actions, log_probs, advantages, advantages + values, *importance)
    samples = [column.flatten(0, 1) for column in columns]
    count = advantages.numel()

    for _ in range(config.epochs):
        order = torch.from_numpy(rng.permutation(count)).to(inputs.device)
        # A remainder is spread over the minibatches: one of a single sample has no deviation.
        for chosen in order.tensor_split(count * ranks.count // config.minibatch_size):
            loss = _loss(model, config, *(column[chosen] for column in samples))
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            ranks.average_gradients(model.parameters())
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm, foreach=True)
            optimizer.step()


def _loss(
    model: ActorCritic,
    config: PPOConfig,
    inputs: Tensor,
    actions: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    value_targets: Tensor,
    importance: Tensor | None = None,
) -> Tensor:
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    log_ratios = model.log_probs(model.actor.layers(inputs), actions) - old_log_probs
    policy_loss = -clipped_objective(log_ratios, advantages, config.clip_range, importance)
    value_loss = torch.nn.functional.mse_loss(model.critic(inputs).squeeze(-1), value_targets)
    entropy = model.log_std.sum()  # Up to a constant.
    return policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
