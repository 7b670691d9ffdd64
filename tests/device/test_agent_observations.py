"""A real agent shares what HalfCheetah shows its policy."""

import numpy as np

from edge_pulse.catalogue.observations import fleet_observations
from support.waiting import wait_until

CHEETAH = ("--robot", "traced:cheetah", "--speed", "5")


def test_the_fleet_folder_gets_the_very_steps_that_the_policy_saw(
    start_agent, publisher, publish_constant, fleet
):
    publish_constant(publisher, 0.3)
    agent = start_agent(*CHEETAH, "--share-observations")
    runs = wait_until(lambda: (found := fleet_observations(fleet, "default"))[1:] and found, 120)
    agent.next_steps(1)
    seen = np.array([step["observation"] for step in agent.calls("step")], np.float32)
    for run in runs:
        assert run.shape == (32, 17)
        starts = np.flatnonzero((seen == run[0]).all(axis=1))
        assert any(np.array_equal(seen[start : start + 32], run) for start in starts)
    assert not np.array_equal(*runs[:2])
