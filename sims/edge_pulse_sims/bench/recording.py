"""Trains PPO and records consecutive actors, with the observations that each one met."""

from pathlib import Path
from typing import Any

import numpy as np

from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_sims.bench.files import replacing
from edge_pulse_sims.bench.plan import Plan


def new_learner(task: str, plan: Plan) -> Learner:
    return Learner(PPOConfig(task, seed=plan.seed, rollout_steps=plan.rollout_steps), device="cpu")


def record(task: str, plan: Plan, path: Path) -> None:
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
