"""Our PPO beside Stable-Baselines3's, with the same settings and thread count.

    python -m benchmarks.learner returns   # median return over three seeds; fails under 2,500
    python -m benchmarks.learner speed     # alternating short runs; fails if ours is slower

Runs go one at a time, on the CPU, and publish nothing. Start-up and evaluation are not timed.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.learner import Learner

TASK = "HalfCheetah-v5"
REQUIRED_RETURN = 2500
EVALUATION_SEEDS = range(1000, 1010)


@dataclass(frozen=True)
class Trainer:
    train: Callable[[int], object]
    act: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Result:
    steps_per_wall_s: float
    steps_per_cpu_s: float
    mean_return: float


def ours(config: PPOConfig) -> Trainer:
    learner = Learner(config, device="cpu")

    def train(steps: int) -> None:
        while learner.step < steps:
            learner.update()

    @torch.no_grad()
    def act(observation: np.ndarray) -> np.ndarray:
        return learner.actor(torch.tensor(observation, dtype=torch.float32)).numpy()

    return Trainer(train, act)


def sb3(config: PPOConfig) -> Trainer:
    envs = VecNormalize(make_vec_env(config.task, config.envs, config.seed), gamma=config.gamma)
    model = PPO(
        "MlpPolicy",
        envs,
        learning_rate=config.learning_rate,
        n_steps=config.rollout_steps // config.envs,
        batch_size=config.minibatch_size,
        n_epochs=config.epochs,
        gamma=config.gamma,
        gae_lambda=config.gae_lambda,
        clip_range=config.clip_range,
        ent_coef=config.entropy_weight,
        vf_coef=config.value_weight,
        max_grad_norm=config.max_grad_norm,
        policy_kwargs={
            "net_arch": list(config.hidden_sizes),
            "log_std_init": config.initial_log_std,
        },
        seed=config.seed,
        device="cpu",
    )

    def act(observation: np.ndarray) -> np.ndarray:
        return model.predict(envs.normalize_obs(observation), deterministic=True)[0]

    return Trainer(model.learn, act)


TRAINERS = {"ours": ours, "sb3": sb3}


def evaluate(trainer: Trainer) -> float:
    """The mean return of deterministic episodes, as a robot would run them."""
    total = 0.0
    with gymnasium.make(TASK) as env:
        for seed in EVALUATION_SEEDS:
            observation, _ = env.reset(seed=seed)
            terminated = truncated = False
            while not (terminated or truncated):
                observation, reward, terminated, truncated, _ = env.step(trainer.act(observation))
                total += float(reward)
    return total / len(EVALUATION_SEEDS)


def measure(name: str, seed: int, step_limit: int) -> Result:
    config = PPOConfig(TASK, seed=seed)
    steps = max(1, step_limit // config.rollout_steps) * config.rollout_steps
    trainer = TRAINERS[name](config)
    wall_start_s, cpu_start_s = time.perf_counter(), time.process_time()
    trainer.train(steps)
    wall_s, cpu_s = time.perf_counter() - wall_start_s, time.process_time() - cpu_start_s
    result = Result(steps / wall_s, steps / cpu_s, evaluate(trainer))
    print(
        f"{name:4} seed {seed}: {steps:,} steps, return {result.mean_return:,.0f}, "
        f"{wall_s:.1f} s wall, {cpu_s:.1f} s CPU",
        flush=True,
    )
    return result


def compare(names: list[str], seeds: list[int], steps: int) -> dict[str, Result]:
    """Each trainer's medians. They take turns, so that a change of load reaches both."""
    runs = [{name: measure(name, seed, steps) for name in names} for seed in seeds]
    medians = {}
    for name in names:
        medians[name] = median = Result(
            statistics.median(run[name].steps_per_wall_s for run in runs),
            statistics.median(run[name].steps_per_cpu_s for run in runs),
            statistics.median(run[name].mean_return for run in runs),
        )
        print(
            f"{name:4} median: return {median.mean_return:,.0f}, {median.steps_per_wall_s:,.0f} "
            f"steps per wall second, {median.steps_per_cpu_s:,.0f} per CPU second"
        )
    return medians


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("goal", choices=["returns", "speed"])
    parser.add_argument("--steps", type=int, help="default: 500,000 for returns, 20,480 for speed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--with-sb3", action="store_true", help="measure SB3's returns too")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    if args.goal == "returns":
        names = ["ours", "sb3"] if args.with_sb3 else ["ours"]
        medians = compare(names, args.seeds, args.steps or 500_000)
        passed = medians["ours"].mean_return >= REQUIRED_RETURN
    else:
        medians = compare(["ours", "sb3"], args.seeds, args.steps or 20_480)
        passed = medians["ours"].steps_per_cpu_s >= medians["sb3"].steps_per_cpu_s
    print("PASS" if passed else "FAIL")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
