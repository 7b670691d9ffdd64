"""Our PPO and Stable-Baselines3's DDPG and SAC, each stepped one round at a time."""

import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from stable_baselines3 import DDPG, SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from torch import Tensor, nn

from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_sims.bench.folder import replacing
from edge_pulse_sims.bench.paper.plan import PPO, PaperPlan

_REPLAY_STEPS = 10_000  # More than a run collects.
_DDPG_NOISE = 0.1
_REPLAY_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


class Trainer(Protocol):
    @property
    def actor(self) -> nn.Module: ...

    def behaviour(self) -> Mapping[str, Tensor]:
        """The live tensors that `collect` acts with."""

    def collect(self) -> None: ...

    def learn(self, is_stale: bool = False) -> None: ...

    def state(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


def new_trainer(
    algorithm: str, width: int, rate: float, plan: PaperPlan, start: Path | None = None
) -> Trainer:
    state = torch.load(start, weights_only=True) if start else None
    if algorithm == PPO:
        return _Ours(width, rate, plan, state)
    return _OffPolicy(algorithm, width, rate, plan, state)


def save(trainer: Trainer, path: Path) -> None:
    content = io.BytesIO()
    torch.save(trainer.state(), content)
    with replacing(path) as file:
        file.write(content.getvalue())


def ppo_config(width: int, rate: float, plan: PaperPlan) -> PPOConfig:
    return PPOConfig(
        plan.task,
        seed=plan.seed,
        hidden_sizes=(width, width),
        rollout_steps=plan.rollout_steps,
        minibatch_size=plan.minibatch_size,
        epochs=plan.epochs,
        learning_rate=rate,
    )


class _Ours:
    def __init__(
        self, width: int, rate: float, plan: PaperPlan, state: dict[str, Any] | None
    ) -> None:
        self._learner = Learner(ppo_config(width, rate, plan), "cpu", state)
        self.actor: nn.Module = self._learner.actor

    def behaviour(self) -> Mapping[str, Tensor]:
        tensors: Mapping[str, Tensor] = self.state()["model"]
        return tensors

    def collect(self) -> None:
        self._batch = self._learner.collect()

    def learn(self, is_stale: bool = False) -> None:
        self._learner.learn(replace(self._batch, is_off_policy=is_stale))

    def state(self) -> dict[str, Any]:
        return self._learner.state()

    def close(self) -> None:
        self._learner.close()


class _OffPolicy:
    """It takes one step in the environment for each optimiser step, as it does by default."""

    def __init__(
        self, name: str, width: int, rate: float, plan: PaperPlan, state: dict[str, Any] | None
    ) -> None:
        self._plan = plan
        self._model: Any = {"DDPG": DDPG, "SAC": SAC}[name](
            "MlpPolicy",
            plan.task,
            learning_rate=rate,
            buffer_size=_REPLAY_STEPS,
            learning_starts=plan.rollout_steps,
            gradient_steps=0,  # So that its `learn` only collects.
            policy_kwargs={"net_arch": [width, width]},
            seed=plan.seed,
            device="cpu",
        )
        model = self._model
        model.set_logger(Logger(None, []))
        if name == "DDPG":
            zeros = np.zeros(model.action_space.shape)
            model.action_noise = NormalActionNoise(zeros, zeros + _DDPG_NOISE)
        self.actor: nn.Module = model.actor
        if state is None:
            model.learn(model.learning_starts)  # Random actions fill the replay buffer.
            return
        model.set_parameters(state["parameters"])
        if name == "SAC":
            model.log_ent_coef.data.copy_(state["log_ent_coef"])
        model.num_timesteps = model.replay_buffer.pos = state["steps"]
        for array in _REPLAY_ARRAYS:
            getattr(model.replay_buffer, array)[:] = state[array].numpy()

    def behaviour(self) -> Mapping[str, Tensor]:
        return self.actor.state_dict()

    def collect(self) -> None:
        self._model.learn(self._plan.steps_per_round, reset_num_timesteps=False)

    def learn(self, is_stale: bool = False) -> None:
        self._model.train(self._plan.steps_per_round, self._plan.minibatch_size)

    def state(self) -> dict[str, Any]:
        model = self._model
        return {
            "parameters": model.get_parameters(),
            "log_ent_coef": getattr(model, "log_ent_coef", None),
            "steps": model.num_timesteps,
            **{name: torch.tensor(getattr(model.replay_buffer, name)) for name in _REPLAY_ARRAYS},
        }

    def close(self) -> None:
        self._model.env.close()
