"""Plays whole rollouts through the real decisions, with episodes drawn from measured ones."""

import json
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import fmean

from edge_pulse.catalogue.rollouts import RolloutProgress, Settings
from edge_pulse.rollouts.comparison import Sample
from edge_pulse.rollouts.evidence import Evidence
from edge_pulse.rollouts.stages import Step

EPISODES_FILE = Path(__file__).parents[1] / "tests" / "rollouts" / "episodes.json"
_STEP_S, _RESET_S = 0.02, 5.0
_SPREAD_OF_ROBOTS = 0.2

Measured = Sequence[tuple[float, bool, int]]  # return, whether it fell, steps


def measured_episodes() -> dict[str, Measured]:
    return json.loads(EPISODES_FILE.read_text())


def play(
    episodes: Measured, drop: float, seed: int, robots: int = 10, report_every_s: float = 10.0
) -> RolloutProgress:
    """The fleet starts without a baseline. With an odd seed, its robots' returns differ.

    The candidate's returns are lower by `drop` of their mean. Its falls are the same, so they give
    nothing away.
    """
    rng, settings = Random(seed), Settings()
    loss = drop * abs(fmean(episode[0] for episode in episodes))
    names = [f"robot-{number}" for number in range(robots)]
    gains = {name: rng.lognormvariate(0, _SPREAD_OF_ROBOTS * (seed % 2)) for name in names}
    evidence = Evidence(quiet_s=dict.fromkeys(names, 0.0), live=set(names))
    rollout = RolloutProgress(
        number=1,
        candidate=2,
        candidate_digest=rng.randbytes(32),
        baseline=1,
        baseline_digest=b"",
        stages=len(settings.shares),
        started_at=0.0,
        stage_started_at=0.0,
    )
    running = {name: (-rng.uniform(0, 20), False, rng.choice(episodes)) for name in names}
    now = 0.0
    while rollout.is_open:
        now += report_every_s
        evidence.served_s = dict.fromkeys(rollout.canaries, 0.0)
        for name in names:
            began_at, was_canary, (total, fell, steps) = running[name]
            is_canary = name in evidence.served_s
            while (ends_at := began_at + _RESET_S + steps * _STEP_S) <= now:
                if was_canary == is_canary:  # else it is a mixed episode
                    episodes_seen = evidence.candidate if is_canary else evidence.baseline
                    episodes_seen.add(
                        name, Sample(1, gains[name] * (total - loss * is_canary)), fell
                    )
                running[name] = ends_at, is_canary, rng.choice(episodes)
                began_at, was_canary, (total, fell, steps) = running[name]
        rollout = Step(rollout, settings, evidence, now, listening_s=now).take()
    return rollout
