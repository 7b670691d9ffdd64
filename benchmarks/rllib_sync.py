"""Times RLlib's weight sync with patches beside the stock one, and prints a table for the docs.

Two PPOs with one seed take turns to train, so both sync the same weights. Each has one EnvRunner
on a second Ray node, to which objects travel over TCP on loopback, or with --same-node through
shared memory. docs/results/rllib.md shows how to run it on a slow link.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

# Ray reads these when it is imported. The first keeps it on loopback, on any system.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# These imports would take seconds in every runner.
os.environ["RLLIB_TEST_NO_TF_IMPORT"] = os.environ["RLLIB_TEST_NO_JAX_IMPORT"] = "1"

import numpy as np
import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster
from ray.rllib.algorithms.ppo import PPOConfig

from edge_pulse_cloud.rllib import sync_with_patches

NETWORKS = [256, 256], [1024, 1024, 1024]
WARM_UP_SYNCS, SYNCS = 2, 7


@contextmanager
def loopback_ray(runners_apart: bool = False) -> Iterator[None]:
    """A cluster of our own. If `runners_apart`, whatever needs a CPU runs on a second node."""
    # Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which
    # asks the clouds' metadata addresses where it is running.
    with (
        mock.patch.object(Node, "start_api_server"),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, RAY_TMPDIR=folder, RAY_worker_niceness="0"),
        mock.patch("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", folder),
    ):
        cluster = Cluster()
        try:
            own_cpus = 0 if runners_apart else 2
            unused = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
            cluster.add_node(num_cpus=own_cpus, **unused)
            if runners_apart:
                cluster.add_node(num_cpus=2)
            ray.init(cluster.address, log_to_driver=False)
            yield
        finally:
            ray.shutdown()
            cluster.shutdown()


def build(hidden: list[int]) -> Any:
    return (
        PPOConfig()
        .environment("Pendulum-v1")
        .env_runners(num_env_runners=1, num_envs_per_env_runner=8)
        .rl_module(model_config={"fcnet_hiddens": hidden})
        .training(train_batch_size_per_learner=512, minibatch_size=128, num_epochs=4)
        .debugging(seed=0)
        .build_algo()
    )


def timed_syncs(algorithm: Any) -> list[float]:
    """Fills with the time from each sync's start until the runner has loaded the weights."""
    group, times_s = algorithm.env_runner_group, []
    sync = group.sync_weights

    def timed(**options: Any) -> None:
        started_s = time.perf_counter()
        sync(**options)
        group.foreach_env_runner("ping", local_env_runner=False)  # a runner answers in order
        times_s.append(time.perf_counter() - started_s)

    group.sync_weights = timed
    return times_s


def measure(hidden: list[int]) -> str:
    stock, patched = build(hidden), build(hidden)
    sync_with_patches(patched)
    times_s, counts = (timed_syncs(stock), timed_syncs(patched)), []
    for _ in range(WARM_UP_SYNCS + SYNCS + 1):  # a runner reports a sync an iteration later
        shuffling = np.random.get_state()  # which the two learners share
        stock.train()
        np.random.set_state(shuffling)
        counts.append(patched.train()["env_runners"].get("edge_pulse"))
    ours, theirs = (a.get_weights()["default_policy"] for a in (patched, stock))
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs), "training differed"
    stock.stop()
    patched.stop()

    counted = {key: counts[-1][key] - counts[WARM_UP_SYNCS][key] for key in counts[-1]}
    assert counted["patches"] == SYNCS, counted
    dense, patch = counted["dense_bytes"] / SYNCS, counted["received_bytes"] / SYNCS
    stock_s, patch_s = (statistics.median(each[WARM_UP_SYNCS:-1]) for each in times_s)
    if patch_s > stock_s:
        wins = f"below {8 * (dense - patch) / (patch_s - stock_s) / 1e6:,.0f} Mbit/s"
    else:
        wins = "on this link"
    cells = (
        f"{len(hidden)} × {hidden[0]}",  # noqa: RUF001
        *(f"{size / 1e3:,.0f} kB" for size in (dense, patch)),
        *(f"{1e3 * seconds:,.1f} ms" for seconds in (stock_s, patch_s)),
        wins,
    )
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--same-node", action="store_true", help="put the runners by the learner")
    with loopback_ray(runners_apart=not parser.parse_args().same_node):
        rows = [measure(hidden) for hidden in NETWORKS]
    print(
        "| hidden layers | stock: bytes | patch: bytes | stock: time | patch: time | patches win |"
    )
    print("| --- " * 6 + "|", *rows, sep="\n")
