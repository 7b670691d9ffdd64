"""Real policies for the rollout benchmark: loading or finding them, and measuring their episodes.

Run as a program, it writes the episodes that the simulated releases are drawn from.
"""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import gymnasium
import numpy as np

from edge_pulse import Publisher, Release
from edge_pulse.bundle.policy import POLICY_FILE, Linear, PolicyDescription, parse_policy
from edge_pulse_device.policies import load_policy
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.processes import EDGE_PULSE, flags
from edge_pulse_sims.sites import new_site

PENDULUM = "InvertedPendulum-v5"
_PENDULUM_GAINS = [0.3, 5.0, 0.5, 0.8]


class Episode(NamedTuple):
    total_reward: float
    fell: bool
    steps: int


class Actor(NamedTuple):
    weights: dict[str, np.ndarray]
    files: dict[str, bytes]

    def biased(self, offset: float) -> "Actor":
        """A copy whose last layer's outputs are all shifted."""
        steps = parse_policy(self.files[POLICY_FILE]).steps
        name = [step.bias for step in steps if isinstance(step, Linear)][-1]
        assert name is not None
        return Actor({**self.weights, name: self.weights[name] + np.float32(offset)}, self.files)


def linear_actor(gains: np.ndarray) -> Actor:
    actions, observations = gains.shape
    description = PolicyDescription(observations, actions, (Linear("gains", "bias"),))
    weights = {"gains": gains.astype(np.float32), "bias": np.zeros(actions, np.float32)}
    return Actor(weights, {POLICY_FILE: description.to_json()})


def pendulum_actor() -> Actor:
    return linear_actor(np.array([_PENDULUM_GAINS]))


def checkpoint_actor(path: Path) -> Actor:
    """What `edge-pulse publish` makes of a checkpoint."""
    with new_site(devices=0) as site, LocalBroker() as broker:
        options = flags(fleet=site.fleet, broker=broker.url)
        subprocess.run([*EDGE_PULSE, "publish", path, *options], check=True)
        with Publisher(site.fleet, broker.url) as publisher:
            release = publisher.latest
    assert release is not None
    return Actor(dict(release.weights), dict(release.files))


def run_episode(env: gymnasium.Env, release: Release, seed: int, noise: float = 0.0) -> Episode:
    """`noise` is the standard deviation of what is added to each action."""
    policy, total, steps, rng = load_policy(release), 0.0, 0, np.random.default_rng([seed, 1])
    observation, _ = env.reset(seed=seed)
    low, high = env.action_space.low, env.action_space.high
    while True:
        action = np.clip(policy(observation) + rng.normal(0, noise, low.shape), low, high)
        observation, reward, fell, is_over, _ = env.step(action)
        total, steps = total + float(reward), steps + 1
        if fell or is_over:
            return Episode(total, bool(fell), steps)


def measure(task: str, actor: Actor, seeds: range, noise: float = 0.0) -> list[Episode]:
    release = Release(version=1, digest="", weights=actor.weights, files=actor.files, metadata={})
    with gymnasium.make(task) as env:
        return [run_episode(env, release, seed, noise) for seed in seeds]


def mean_return(task: str, actor: Actor, seeds: range) -> float:
    return fmean(episode.total_reward for episode in measure(task, actor, seeds))


def offset_for_return(task: str, actor: Actor, wanted: float, seeds: range) -> float:
    """Find, by doubling and then bisection, the bias that lowers the return to `wanted`."""
    low, high = 0.0, 0.02
    while high < 100 and mean_return(task, actor.biased(high), seeds[:3]) > wanted:
        low, high = high, 2 * high
    tried = []
    for _ in range(16):  # a return can fall off a cliff
        middle = (low + high) / 2
        excess = mean_return(task, actor.biased(middle), seeds) - wanted
        tried.append((abs(excess), middle))
        if abs(excess) < 0.03 * abs(wanted):
            break
        low, high = (middle, high) if excess > 0 else (low, middle)
    return min(tried)[1]


def searched_actor(task: str, rounds: int) -> Actor:
    """A linear policy, trained by random search."""
    rng = np.random.default_rng(0)
    with gymnasium.make(task) as env:
        gains = np.zeros((env.action_space.shape[0], env.observation_space.shape[0]))
    for seed in range(rounds):
        directions, seeds = rng.standard_normal((4, *gains.shape)), range(seed, seed + 1)
        returns = np.array(
            [
                [mean_return(task, linear_actor(gains + s * d), seeds) for s in (0.03, -0.03)]
                for d in directions
            ]
        )
        step = np.tensordot(returns[:, 0] - returns[:, 1], directions, 1)
        gains += 0.005 * step / (returns.std() + 1e-9)
    return linear_actor(gains)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--episodes", type=int, default=150)
    parser.add_argument(
        "--checkpoint",
        nargs=4,
        action="append",
        default=[],
        metavar=("NAME", "TASK", "PATH", "NOISE"),
    )
    args = parser.parse_args()
    actors = {
        name: (task, checkpoint_actor(Path(path)), float(noise))
        for name, task, path, noise in args.checkpoint
    }
    actors["HalfCheetah, linear"] = "HalfCheetah-v5", searched_actor("HalfCheetah-v5", 12), 0.0
    actors["Reacher, linear"] = "Reacher-v5", searched_actor("Reacher-v5", 20), 0.0
    lines = []
    for name, (task, actor, noise) in actors.items():
        episodes = measure(task, actor, range(1000, 1000 + args.episodes), noise)
        rows = [(round(total, 2), int(fell), steps) for total, fell, steps in episodes]
        lines.append(f"{json.dumps(name)}: {json.dumps(rows, separators=(',', ':'))}")
    args.out.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
