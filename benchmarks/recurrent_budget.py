"""The return of a recurrent policy under the action budget. Fails if the copy keeps under 98%.

An LSTM that sees no velocities imitates a PPO teacher that does, by DAgger. Once it can run, it is
published after each round. The last release, rebuilt from its patches, then runs from the same
seeds as the policy.
"""

import argparse
import copy
import sys
from pathlib import Path
from statistics import fmean

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from edge_pulse import apply_patch, encode_patch
from edge_pulse.budget import ActionBudget
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.mujoco_warnings import log_mujoco_warnings
from edge_pulse_cloud.learner.networks import Actor
from edge_pulse_sims.bench.plan import Plan
from edge_pulse_sims.bench.traces import Trace, record_robot

TASK, POSITIONS, JOINTS, EPISODE_STEPS = "HalfCheetah-v5", 8, 6, 1000
MAX_ERROR, LEAST_SHARE = 0.01, 0.98
WIDTH, ENVS, WINDOW, BATCH = 128, 16, 50, 16
WINDOWS_PER_ROUND, KEPT_ROUNDS = 2, 30
GUIDED_ROUNDS = 5  # in which the teacher drives
LESSON_STEPS = 200  # in an episode of training, so that the student often practises the start
STEPS_PER_ROUND, FIRST_ROUNDS, FIRST_RATE, RATE = 30, 50, 1e-3, 3e-4
FIRST_TEST_SEED = 10_000

State = tuple[Tensor, Tensor] | None


class Student(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory = nn.LSTM(POSITIONS, WIDTH, batch_first=True)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ELU(), nn.Linear(WIDTH, JOINTS))

    def over(self, sequences: Tensor, state: State = None) -> tuple[Tensor, State]:
        features, state = self.memory(3 * sequences, state)  # to about unit variance
        return self.head(features), state

    def forward(self, positions: Tensor, state: State) -> tuple[Tensor, State]:
        actions, state = self.over(positions[:, None], state)
        return actions[:, 0], state


def teacher_in(trace: Path) -> nn.Module:
    """The last policy of the trace that `edge-pulse bench` records, which is made if need be."""
    if not trace.exists():
        trace.parent.mkdir(parents=True, exist_ok=True)
        record_robot(TASK, Plan(), trace)
    with gymnasium.make(TASK) as env:
        teacher = Actor(env.observation_space.shape[0], env.action_space, PPOConfig.hidden_sizes)
    teacher.load_state_dict({k: torch.tensor(x) for k, x in Trace(trace).policies[-1].items()})
    return teacher


def make_envs(count: int, steps: int = EPISODE_STEPS) -> gymnasium.vector.VectorEnv:
    return gymnasium.make_vec(TASK, count, vectorization_mode="sync", max_episode_steps=steps)


class Dagger:
    def __init__(self, teacher: nn.Module, seed: int) -> None:
        self.student, self._teacher = Student(), teacher
        self._optimiser = torch.optim.Adam(self.student.parameters())
        self._envs = make_envs(ENVS, LESSON_STEPS)
        self._observations, _ = self._envs.reset(seed=seed)
        self._state: State = None
        self._rounds: list[Tensor] = []

    def round(self, rate: float) -> Tensor:
        """Drive, then learn from recent rounds. Return the new sequences of positions."""
        self._rounds.append(torch.cat([self._window() for _ in range(WINDOWS_PER_ROUND)]))
        self._optimiser.param_groups[0]["lr"] = rate
        kept = torch.cat(self._rounds[-KEPT_ROUNDS:])
        for _ in range(STEPS_PER_ROUND):
            batch = kept[torch.randint(len(kept), (BATCH,))]
            with torch.no_grad():
                wanted = self._teacher(batch.flatten(0, 1)).clamp(-1, 1)
            actions = self.student.over(batch[..., :POSITIONS])[0].flatten(0, 1)
            self._optimiser.zero_grad()
            nn.functional.smooth_l1_loss(actions, wanted, beta=0.2).backward()
            nn.utils.clip_grad_norm_(self.student.parameters(), 1.0)
            self._optimiser.step()
        return self._rounds[-1][..., :POSITIONS]

    @torch.no_grad()
    def _window(self) -> Tensor:
        seen = []
        for _ in range(WINDOW):
            seen.append(torch.tensor(self._observations, dtype=torch.float32))
            actions, self._state = self.student(seen[-1][:, :POSITIONS], self._state)
            if len(self._rounds) < GUIDED_ROUNDS:
                actions = self._teacher(seen[-1])
            self._observations, _, _, is_over, _ = self._envs.step(actions.clamp(-1, 1).numpy())
            if is_over.any():  # all end together, after a whole number of windows
                self._observations, self._state = self._envs.reset()[0], None
        return torch.stack(seen, dim=1)


@torch.no_grad()
def run(policy, episodes: int, inputs: int = POSITIONS) -> tuple[np.ndarray, Tensor]:
    """Return each episode's return, and what the policy saw in it."""
    envs = make_envs(episodes)
    observations, _ = envs.reset(seed=FIRST_TEST_SEED)
    returns, seen, state = np.zeros(episodes), [], None
    for _ in range(EPISODE_STEPS):
        seen.append(torch.tensor(observations[:, :inputs], dtype=torch.float32))
        actions, state = policy(seen[-1], state)
        observations, rewards, *_ = envs.step(actions.clamp(-1, 1).numpy())
        returns += rewards
    envs.close()
    return returns, torch.stack(seen, dim=1)


def compare(name: str, policy, own: Student, own_returns: np.ndarray) -> float:
    """Print the share of the return that `policy` keeps, and return its 95% interval's low end."""
    returns, seen = run(policy, len(own_returns))
    draws = np.random.default_rng(0).integers(len(returns), size=(10_000, len(returns)))
    low, high = np.percentile(returns[draws].sum(1) / own_returns[draws].sum(1), [2.5, 97.5])
    line = (
        f"{name}: {returns.mean():,.0f} over {len(returns)} episodes, "
        f"{returns.sum() / own_returns.sum():.2%} ({low:.2%} to {high:.2%})"
    )
    if isinstance(policy, Student):
        with torch.no_grad():
            misses = torch.cat([policy.over(x)[0] - own.over(x)[0] for x in seen.split(16)])
        line += f", action error {misses.square().mean().sqrt():.4f}"
    print(line, flush=True)
    return float(low)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, default=Path(f"runs/bench/traces/{TASK}.npz"))
    parser.add_argument("--releases", type=int, default=30)
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    log_mujoco_warnings()

    teacher = teacher_in(args.trace)
    taught = run(lambda seen, _: (teacher(seen), None), 20, inputs=None)[0]
    print(f"teacher: {taught.mean():,.0f} over {len(taught)} episodes", flush=True)

    torch.manual_seed(args.seed)
    dagger = Dagger(teacher, args.seed)
    student, budget = dagger.student, ActionBudget(MAX_ERROR)
    for _ in range(FIRST_ROUNDS):
        dagger.round(FIRST_RATE)
    first, held, cast, sizes, cast_sizes, errors = copy.deepcopy(student), {}, {}, [], [], []
    for release in range(args.releases):
        sequences = dagger.round(RATE)
        patch = encode_patch(held, budget(student, sequences, recurrent=True))
        held = apply_patch(held, patch)
        before, cast = cast, {name: x.bfloat16() for name, x in student.state_dict().items()}
        sizes.append(len(patch))
        cast_sizes.append(len(encode_patch(before, cast)))
        errors.append(budget.error)
        print(f"release {release}: {len(patch):,} bytes, error {budget.error:.4f}", flush=True)
    dense = sum(array.nbytes for array in held.values())
    print(
        f"{dense:,} bytes of float32; patches are {dense / fmean(sizes[1:]):.0f}x smaller, "
        f"and those of the BF16 cast {dense / fmean(cast_sizes[1:]):.1f}x; "
        f"error mean {fmean(errors):.4f}, most {max(errors):.4f}"
    )

    own_returns = run(student, args.episodes)[0]
    print(f"policy: {own_returns.mean():,.0f}, standard deviation {own_returns.std():,.0f}")
    on_robot, magnified = Student(), Student()
    on_robot.load_state_dict({name: torch.tensor(array) for name, array in held.items()})
    low = compare("published copy", on_robot, student, own_returns)

    # Controls, which show that errors can hurt this policy, and that it needs its memory.
    own, few = student.state_dict(), own_returns[: max(args.episodes // 10, 1)]
    magnified.load_state_dict({k: own[k].lerp(x, 10) for k, x in on_robot.state_dict().items()})
    compare("ten times the copy's weight error", magnified, student, few)
    compare("before the first release", first, student, few)
    compare("no memory", lambda seen, _: student(seen, None), student, few)
    print("PASS" if low >= LEAST_SHARE else "FAIL")
    return 0 if low >= LEAST_SHARE else 1


if __name__ == "__main__":
    sys.exit(main())
