"""One Ray cluster for all. Each remote runner takes seconds to import RLlib, so use few."""

import numpy as np
import pytest

from benchmarks.rllib_sync import loopback_ray  # before any test, since it sets up Ray's import


@pytest.fixture(scope="session", autouse=True)
def cluster():
    with loopback_ray():
        yield


@pytest.fixture
def build():
    built = []

    def build(config):
        built.append(config.build_algo())
        if built[-1].local_replay_buffer is not None:  # which RLlib leaves unseeded
            built[-1].local_replay_buffer.rng = np.random.default_rng(0)
        return built[-1]

    yield build
    for algorithm in built:
        algorithm.stop()
