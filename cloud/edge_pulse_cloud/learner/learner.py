"""A training run that its caller steps one update at a time. It neither publishes nor prints."""

import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any, Self, cast

import numpy as np
import torch
from gymnasium.spaces import Box

from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.learner.batch import Batch, Collector
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.networks import ActorCritic
from edge_pulse_cloud.learner.parallel import Ranks
from edge_pulse_cloud.learner.ppo import improve
from edge_pulse_cloud.learner.tasks import make_envs

_RECENT_EPISODES = 16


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
