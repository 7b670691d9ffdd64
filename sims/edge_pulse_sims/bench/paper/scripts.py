"""Trains PPO for a few rounds, and records what one round costs in each format."""

import time
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch

from edge_pulse.budget import ActionBudget
from edge_pulse.bundle.experience import Segment, encode_segment
from edge_pulse.bundle.precision import Precision
from edge_pulse_cloud.estimate.baselines import Weights
from edge_pulse_cloud.learner.batch import Batch
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_sims.bench import results, timing
from edge_pulse_sims.bench.paper.plan import FORMATS, ROBOT_RATE, PaperPlan
from edge_pulse_sims.bench.paper.trainers import ppo_config
from edge_pulse_sims.bench.paper.utilisation import Script
from edge_pulse_sims.bench.plan import BUDGET_LABEL, MAX_ERROR

Scripts = dict[str, dict[str, Script]]  # By published copy, then by format.


def record(start: Path, plan: PaperPlan, path: Path) -> None:
    state, budget = torch.load(start, weights_only=True), ActionBudget(MAX_ERROR)
    releases: dict[str, list[Weights]] = {"exact": [], "bf16": [], BUDGET_LABEL: []}
    rounding_s: dict[str, list[float]] = {copy: [] for copy in releases}
    learn_s, up_bytes = [], []
    with Learner(ppo_config(plan.width, ROBOT_RATE, plan), "cpu", state) as learner:

        def published(copy: str) -> Weights:
            if copy == BUDGET_LABEL:
                return Precision("exact").prepare(budget(learner.actor, learner.observations))
            return Precision(copy).prepare(learner.actor.state_dict())

        for _ in range(plan.settling_rounds + plan.replayed_rounds):
            batch = learner.collect()
            up_bytes.append(fmean(map(len, _uploads(batch, plan.robots))))
            started_s = time.process_time()
            learner.learn(batch)
            learn_s.append(time.process_time() - started_s)
            for copy in releases:
                started_s = time.process_time()
                weights = published(copy)
                rounding_s[copy].append(time.process_time() - started_s)
                releases[copy].append({name: array.copy() for name, array in weights.items()})

    last = slice(-plan.replayed_rounds, None)
    scripts: Scripts = {}
    for copy, weights_by_round in releases.items():
        workload = timing.measure(plan.task, copy, weights_by_round[last.start - 1 :], FORMATS)
        scripts[copy] = {
            FORMATS[label]: Script(
                median(learn_s),
                fmean(rounding_s[copy][last]) + cost.encode.cpu_s,
                cost.apply.cpu_s,
                round(cost.patch_bytes),
                round(fmean(up_bytes[last])),
            )
            for label, cost in workload.costs.items()
        }
    results.save(path, scripts)


def _uploads(batch: Batch, robots: int) -> list[bytes]:
    """The batch as that many robots would upload it, in equal shares."""
    cut_off = batch.truncated.clone()
    cut_off[-1] = True
    columns = (
        batch.observations,
        batch.actions,
        batch.log_probs,
        batch.rewards,
        batch.terminated,
        cut_off,
        batch.next_observations,
    )
    shares = (np.array_split(c.transpose(0, 1).flatten(0, 1).numpy(), robots) for c in columns)
    uploads = []
    for *steps, terminated, truncated, following in zip(*shares, strict=True):
        observations, actions, log_probs, rewards = steps
        truncated[-1] = True
        segment = Segment(
            bytes(32).hex(),
            observations,
            actions,
            log_probs,
            rewards,
            terminated,
            truncated,
            following[terminated | truncated],
            np.empty(0, np.float32),
        )
        uploads.append(encode_segment(segment))
    return uploads
