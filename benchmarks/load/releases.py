"""Records the releases that the load benchmark replays, so that training does not share its cores.

They are those of `edge-pulse train HalfCheetah-v5 --action-error 0.01`.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

_SETTLING_UPDATES = 10  # the budget's first patches are larger while it finds its price


def save(path: Path, releases: Sequence[Mapping[str, np.ndarray]]) -> None:
    unfinished = path.with_name(f"{path.name}.unfinished")
    path.parent.mkdir(parents=True, exist_ok=True)
    with unfinished.open("wb") as file:
        np.savez(file, **{name: np.stack([r[name] for r in releases]) for name in releases[0]})
    unfinished.replace(path)


def load(path: Path) -> list[dict[str, np.ndarray]]:
    with np.load(path) as file:
        stacks = dict(file)
    return [dict(zip(stacks, parts, strict=True)) for parts in zip(*stacks.values(), strict=True)]


def _record(count: int) -> list[dict[str, np.ndarray]]:
    import torch

    from edge_pulse.budget import ActionBudget
    from edge_pulse_cloud.learner.config import PPOConfig
    from edge_pulse_cloud.learner.learner import Learner
    from edge_pulse_cloud.learner.mujoco_warnings import log_mujoco_warnings

    log_mujoco_warnings()
    torch.set_num_threads(1)
    budget, releases = ActionBudget(max_error=0.01), []
    with Learner(PPOConfig("HalfCheetah-v5"), device="cpu") as learner:
        for _ in range(_SETTLING_UPDATES + count):
            learner.update()
            state = budget(learner.actor, learner.observations)
            releases.append({name: tensor.numpy().copy() for name, tensor in state.items()})
    return releases[_SETTLING_UPDATES:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("count", type=int)
    args = parser.parse_args()
    save(args.path, _record(args.count))
