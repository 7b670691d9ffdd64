"""Counts the actor's weights that keep their bits at a learning rate, and what PPO learns at it.

One run serves every precision and gap.
"""

from collections import deque
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from edge_pulse_cloud.learner.tasks import make_envs
from edge_pulse_sims.bench.paper import trainers
from edge_pulse_sims.bench.paper.plan import GAPS, PPO, PRECISIONS, ROBOT_RATE, PaperPlan

_TYPES = ((torch.float32, torch.int32), (torch.bfloat16, torch.int16), (torch.float16, torch.int16))
_Bits = dict[str, NDArray[Any]]


class Run(NamedTuple):
    algorithm: str
    width: int
    rate: float
    delay_rounds: int = 0
    lead_rounds: int = 0  # Not counted. They give a delay its old policies.

    @property
    def name(self) -> str:
        return "-".join(map(str, self))


class Counts(msgspec.Struct):
    compared: int = 0
    unchanged: dict[str, int] = msgspec.field(default_factory=lambda: dict.fromkeys(PRECISIONS, 0))

    def add(self, old: _Bits, new: _Bits) -> None:
        self.compared += new[PRECISIONS[0]].size
        for precision, bits in new.items():
            self.unchanged[precision] += int(np.count_nonzero(bits == old[precision]))

    def percent(self, precision: str) -> float:
        return 100 * self.unchanged[precision] / self.compared


class Sparsity(msgspec.Struct):
    weights: int
    by_gap: dict[int, Counts]  # Over every window of that many optimiser steps.
    per_round: Counts


class Counter:
    """Watches `actor`, from the weights that it has now."""

    def __init__(self, actor: nn.Module) -> None:
        self._parameters = list(actor.parameters())
        self._round_start = self._bits()
        self._history = deque([self._round_start], maxlen=max(GAPS))
        self.result = Sparsity(sum(p.numel() for p in self._parameters), {}, Counts())

    def after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        # Stable-Baselines3's critics have optimisers of their own, whose steps do not count.
        if not any(p is self._parameters[0] for g in optimizer.param_groups for p in g["params"]):
            return
        bits = self._bits()
        for gap in GAPS:
            if gap <= len(self._history):
                self.result.by_gap.setdefault(gap, Counts()).add(self._history[-gap], bits)
        self._history.append(bits)

    def after_round(self) -> None:
        self.result.per_round.add(self._round_start, self._history[-1])
        self._round_start = self._history[-1]

    def _bits(self) -> _Bits:
        flat = torch.cat([parameter.detach().flatten() for parameter in self._parameters])
        return {
            precision: flat.to(floats).view(integers).numpy()
            for precision, (floats, integers) in zip(PRECISIONS, _TYPES, strict=True)
        }


def warm_up(algorithm: str, width: int, plan: PaperPlan, path: Path) -> None:
    """Adam's first steps are unlike the rest, so every run starts from one state past them."""
    with closing(trainers.new_trainer(algorithm, width, ROBOT_RATE, plan)) as trainer:
        for _ in range(plan.warm_up_rounds):
            trainer.collect()
            trainer.learn()
        trainers.save(trainer, path)


def measure(run: Run, start: Path, plan: PaperPlan) -> Sparsity:
    with closing(trainers.new_trainer(run.algorithm, run.width, run.rate, plan, start)) as trainer:
        policies: deque[dict[str, Tensor]] = deque(maxlen=run.delay_rounds + 1)

        def one_round() -> None:
            policies.append({name: t.clone() for name, t in trainer.behaviour().items()})
            _overwrite(trainer.behaviour(), policies[0])
            trainer.collect()
            _overwrite(trainer.behaviour(), policies[-1])
            trainer.learn(is_stale=len(policies) > 1)

        for _ in range(run.lead_rounds):
            one_round()
        counter = Counter(trainer.actor)
        with register_optimizer_step_post_hook(counter.after_step):
            for _ in range(plan.measured_rounds):
                one_round()
                counter.after_round()
    return counter.result


def _overwrite(live: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, tensor in live.items():
        tensor.copy_(values[name])


def returns_at(rate: float, start: Path, plan: PaperPlan) -> list[float]:
    """Whether PPO still learns at a rate: the returns after a fixed number of updates at it."""
    with closing(trainers.new_trainer(PPO, plan.width, rate, plan, start)) as trainer:
        for _ in range(plan.learning_rounds):
            trainer.collect()
            trainer.learn()
        return _returns(trainer.actor, plan)


@torch.no_grad()
def _returns(actor: nn.Module, plan: PaperPlan) -> list[float]:
    """Of deterministic episodes, which have the same seeds at every rate."""
    returns, is_running = np.zeros(plan.episodes), np.ones(plan.episodes, np.bool_)
    with closing(make_envs(plan.task, plan.episodes)) as envs:
        observations: np.ndarray = envs.reset(seed=plan.seed)[0]
        while is_running.any():
            actions = actor(torch.tensor(observations, dtype=torch.float32)).numpy()
            observations, rewards, terminated, truncated, _ = envs.step(actions)
            returns += rewards * is_running
            is_running &= ~(terminated | truncated)
    return [float(value) for value in returns]
