"""How often probation rejects policies that fall at once, and how often healthy ones.

    python -m benchmarks.probation [--seed 200] [--probation 30]

It trains PPO on four MuJoCo robots. Each trial is a new device, on which the agent's own loop runs
at full speed and gets its releases over a broker. The robot publishes the next one after a set
amount of driving, so trials repeat exactly. It fails if under 95% of the falling policies are
rejected, or over 1% of the healthy ones.
"""

import argparse
import logging
import math
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks import rig
from benchmarks.rollout_policies import Actor, measure
from benchmarks.training_runs import training_run
from edge_pulse import Publisher, Subscriber
from edge_pulse.bundle.gates import Gates
from edge_pulse_device import Outcome, control_loop
from edge_pulse_device.agent import run_agent
from edge_pulse_device.control_loop import LoopSettings
from edge_pulse_device.driver import Driver
from edge_pulse_device.guarded_robot import GuardedRobot
from edge_pulse_device.probation import PROBATION_S
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.gym_robot import make_robot
from edge_pulse_sims.sites import new_site

TASKS = "Hopper-v5", "Walker2d-v5", "InvertedPendulum-v5", "InvertedDoublePendulum-v5"
UPDATES = 60
AT_ONCE_STEPS = 20
STREAM_S = 1.5  # of driving between a learner's releases
FALLING, AFTER_STREAM = "falls at once", "falls at once, after a stream"


class Turn(NamedTuple):
    actor: Actor
    drive_s: float
    kind: str | None  # None is not counted


class Verdict(NamedTuple):
    kind: str
    is_rejected: bool
    falls: int


class Stage:
    """A robot that publishes each turn's release when the last is rejected or has had its time."""

    def __init__(self, task: str, turns: Sequence[Turn], publisher: Publisher) -> None:
        self._robot, self._turns, self._publisher = make_robot(task), iter(turns), publisher
        self.verdicts: list[Verdict] = []
        self.is_over = False
        self._turn: Turn | None = None

    def __getattr__(self, name: str) -> object:
        return getattr(self._robot, name)

    def subscribe(self, *arguments: object, **options: object) -> Subscriber:
        self._subscriber = Subscriber(*arguments, **options)
        self._next_turn()
        return self._subscriber

    def step(self, action: np.ndarray) -> Outcome:
        outcome = self._robot.step(action)
        self._driven_s += self._robot.control_period_s
        self._falls += outcome.fell
        return outcome

    def reset(self, seed: int | None) -> None:
        self._robot.reset(seed)
        if self._is_rejected:
            self._next_turn()

    def on_tick(self, _: float) -> None:
        if self._driven_s > self._turn.drive_s + self._robot.control_period_s:
            self._next_turn()

    @property
    def _is_rejected(self) -> bool:
        return self._subscriber.stats.rejected > self._rejected_before

    def _next_turn(self) -> None:
        if self._turn and self._turn.kind:
            self.verdicts.append(Verdict(self._turn.kind, self._is_rejected, self._falls))
        self._rejected_before, self._driven_s, self._falls = self._subscriber.stats.rejected, 0, 0
        self._turn = next(self._turns, None)
        self.is_over = self._turn is None
        if self._turn:
            actor, turn = self._turn.actor, len(self.verdicts)
            receipt = self._publisher.publish(
                actor.weights, files=actor.files, metadata={"turn": turn}
            )
            self._subscriber.wait(receipt.version - 1, timeout=120)


def play(
    task: str, turns: Sequence[Turn], url: str, probation_s: float, seed: int
) -> list[Verdict]:
    with (
        new_site() as site,
        Publisher(site.fleet, url) as publisher,
        patch.object(control_loop, "FAULT_HOLD_S", 0.0),  # a simulator stands still in it
    ):
        stage = Stage(task, turns, publisher)
        settings = LoopSettings(speed=math.inf, seed=seed, on_tick=stage.on_tick, hang_timeout=60)
        crash_file, record = site.device / "crash", site.device / "probation"
        driver = Driver(GuardedRobot(stage), Gates(), settings, lambda: stage.is_over, crash_file)
        run_agent(driver, partial(stage.subscribe, site.device, url), 3600, probation_s, record)
        return stage.verdicts


def disturbed(actor: Actor, scale: float, rng: np.random.Generator) -> Actor:
    """A copy with noise in its layers, `scale` times as large as each one's own values."""
    weights = dict(actor.weights)
    for name, array in actor.weights.items():
        if name.startswith("layers."):
            noise = rng.standard_normal(array.shape, np.float32)
            weights[name] = array + np.float32(scale * np.sqrt(np.mean(array**2))) * noise
    return Actor(weights, actor.files)


def falling_actors(task: str, actor: Actor, rng: np.random.Generator) -> Iterator[Actor]:
    """Damaged copies that fall within AT_ONCE_STEPS in each of three episodes."""
    while True:
        damaged = disturbed(actor, rng.uniform(1, 5), rng)
        episodes = (measure(task, damaged, range(seed, seed + 1))[0] for seed in range(3))
        if all(episode.fell and episode.steps <= AT_ONCE_STEPS for episode in episodes):
            yield damaged


def trials(
    task: str, run: Sequence[Actor], probation_s: float, rng: np.random.Generator
) -> Iterator[list[Turn]]:
    late = run[-20:]
    for good in late[::4]:
        falling = falling_actors(task, good, rng)
        bad = [Turn(next(falling), probation_s, FALLING) for _ in range(5)]
        rounded = Turn(disturbed(good, 0.002, rng), probation_s, "a trained one, barely changed")
        yield [Turn(good, probation_s, None), *bad, rounded]
    young = [Turn(actor, probation_s, "in training, a probation each") for actor in run[1:31]]
    yield [Turn(run[0], probation_s, None), *young]
    stream = [Turn(actor, STREAM_S, "in training, as a stream") for actor in run[1:]]
    falling = falling_actors(task, run[-1], rng)
    bad = [Turn(next(falling), probation_s, AFTER_STREAM) for _ in range(5)]
    yield [Turn(run[0], STREAM_S, None), *stream, *bad]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--seed", type=int, default=200, help="0 and 100 were used to choose the rule"
    )
    parser.add_argument("--probation", type=float, default=PROBATION_S, metavar="SECONDS")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--cache", type=Path, help="a folder in which to keep the trained policies")
    args = parser.parse_args()
    logging.getLogger("edge_pulse").setLevel(logging.CRITICAL)
    rng, seeds = np.random.default_rng(args.seed), count(args.seed)
    tried, rejected = Counter(), Counter()
    with tempfile.TemporaryDirectory() as scratch, LocalBroker("mosquitto") as broker:
        for task in args.tasks:
            run = training_run(task, args.seed, UPDATES, args.cache or Path(scratch))
            steps = statistics.fmean(episode.steps for episode in measure(task, run[-1], range(5)))
            print(f"{task}: the last policy's episodes last {steps:.0f} steps", flush=True)
            by_kind = defaultdict(list)
            for turns in trials(task, run, args.probation, rng):
                for verdict in play(task, turns, broker.url, args.probation, next(seeds)):
                    by_kind[verdict.kind].append(verdict)
                    group = "falling" if verdict.kind in (FALLING, AFTER_STREAM) else "healthy"
                    tried[group] += 1
                    rejected[group] += verdict.is_rejected
            for kind, verdicts in by_kind.items():
                falls = [verdict.falls for verdict in verdicts]
                print(
                    f"  {kind}: {sum(v.is_rejected for v in verdicts)} of {len(falls)} rejected; "
                    f"falls: median {statistics.median(falls):g}, most {max(falls)}",
                    flush=True,
                )
    for group in tried:
        print(f"{group}: {rejected[group]} of {tried[group]} rejected")
    rig.require(rejected["falling"] >= 0.95 * tried["falling"], "too many falling ones passed")
    rig.require(rejected["healthy"] <= 0.01 * tried["healthy"], "too many healthy ones failed")


if __name__ == "__main__":
    rig.run(main)
