import pytest

from edge_pulse_sims.simulator.world import World


@pytest.fixture
def world():
    with World(seed=0, encrypt=True) as made:
        yield made
