"""Records the releases that the load benchmark replays, so that training does not share its cores.

They are those of `edge-pulse train HalfCheetah-v5 --action-error 0.01`.
"""

import argparse
from pathlib import Path

import numpy as np

from edge_pulse_sims.bench.folder import save_releases

_SETTLING_UPDATES = 10  # the budget's first patches are larger while it finds its price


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
    save_releases(args.path, _record(args.count))
