"""The actor after each update of a PPO run, as `edge-pulse train` would publish them."""

import pickle
from pathlib import Path

from benchmarks.rollout_policies import Actor
from edge_pulse.bundle.policy import POLICY_FILE


def training_run(task: str, seed: int, updates: int, cache: Path) -> list[Actor]:
    """The untrained actor comes first. A run is kept in `cache`, and trained only once."""
    path = cache / f"{task}-{seed}-{updates}.pickle"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(_train(task, seed, updates)))
    return pickle.loads(path.read_bytes())


def _train(task: str, seed: int, updates: int) -> list[Actor]:
    import torch

    from edge_pulse_cloud.learner.config import PPOConfig
    from edge_pulse_cloud.learner.learner import Learner

    torch.set_num_threads(1)
    with Learner(PPOConfig(task, seed, hidden_sizes=(64, 64)), device="cpu") as learner:
        files, actors = {POLICY_FILE: learner.actor.describe().to_json()}, []
        for update in range(updates + 1):
            if update:
                learner.update()
            tensors = learner.actor.state_dict().items()
            actors.append(Actor({name: tensor.numpy().copy() for name, tensor in tensors}, files))
    return actors
