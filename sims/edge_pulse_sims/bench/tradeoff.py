"""Trades bytes for action error and return, by a budget or by publishing less often."""

from statistics import fmean
from typing import cast

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from edge_pulse import Release, encode_patch
from edge_pulse.bundle.policy import POLICY_FILE
from edge_pulse_cloud.estimate.baselines import Weights
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.networks import Actor
from edge_pulse_device.mlp import MlpPolicy
from edge_pulse_sims.bench.plan import BUDGETS, Plan
from edge_pulse_sims.bench.results import Point
from edge_pulse_sims.bench.traces import Trace

_INTERVALS = (1, 4, 10, 40)


def measure(task: str, trace: Trace, plan: Plan) -> list[Point]:
    """The first point is the training policy: exact, at every update."""
    measured = range(plan.settling_updates, len(trace.policies))

    def point(
        releases: list[Weights], precision: str, every: int = 1, max_error: float | None = None
    ) -> Point:
        # The last settling update is always published, so the window holds whole intervals.
        sent = range(measured.start - 1, measured.stop, every)
        held = [releases[i - (i - sent.start) % every] for i in measured]
        sizes = [len(encode_patch(releases[i - every], releases[i])) for i in sent[1:]]
        errors = list(map(trace.action_error, measured, held))
        returns = _returns(task, held, plan)
        return Point(
            precision, every, max_error, fmean(sizes) / every, fmean(errors), max(errors), returns
        )

    points = []
    for precision in ("exact", "bf16"):
        releases = trace.at_precision(precision)
        points += [point(releases, precision, k) for k in _INTERVALS if k <= len(measured)]
    return points + [point(trace.under_budget(e).releases, "exact", max_error=e) for e in BUDGETS]


def _returns(task: str, held: list[Weights], plan: Plan) -> list[float]:
    """Spreads the episodes evenly over the updates, and runs them as the agent would."""
    returns = []
    with gymnasium.make(task) as env:
        observation_size = cast(Box, env.observation_space).shape[0]
        actor = Actor(observation_size, cast(Box, env.action_space), PPOConfig.hidden_sizes)
        files = {POLICY_FILE: actor.describe().to_json()}
        for episode in range(plan.episodes):
            weights = held[episode * len(held) // plan.episodes]
            policy = MlpPolicy(Release(0, "", weights, files, {}))
            seed = int(np.random.default_rng([plan.seed, episode]).integers(2**32))
            observation, _ = env.reset(seed=seed)
            total, is_over = 0.0, False
            while not is_over:
                observation, reward, terminated, truncated, _ = env.step(policy(observation))
                total += float(reward)
                is_over = terminated or truncated
            returns.append(total)
    return returns
