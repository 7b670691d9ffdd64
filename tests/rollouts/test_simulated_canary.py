"""A canary group of one simulator, whose episodes are unlike those of the other robots."""

import numpy as np
import pytest

from edge_pulse.catalogue.rollouts import Settings
from edge_pulse.rollouts import controls
from support.staged_fleet import StagedFleet

SIM = "robot-0"
HARDWARE = {
    "with returns of its own": lambda score, falls: [(score / 5, falls)],
    "without rewards": lambda score, falls: [(0.0, falls)],
    "without episodes": lambda score, falls: [],
}


def fleet_with(hardware, robots=6, **settings):
    fleet = StagedFleet(robots)
    fleet.channel.catalogue.join_group("sim", SIM)
    fleet.control(controls.enable, Settings(canary_group="sim", **settings))
    fleet.episodes_of = dict.fromkeys(fleet.names[1:], hardware)
    return fleet


@pytest.mark.parametrize(
    ("hardware", "settings"),
    [
        ("with returns of its own", {}),
        ("without rewards", {}),
        ("without episodes", {"later_shares": ()}),
        ("without episodes", {"soak_s": 600}),
    ],
)
def test_only_what_walks_in_the_simulator_reaches_the_hardware(hardware, settings):
    fleet = fleet_with(HARDWARE[hardware], **settings)
    fleet.tick(10)
    for score, falls in ((3, True), (40, False)):
        fleet.publish(score, falls)
        assert fleet.finish().state == "rolled_back" and fleet.ran[score] == {SIM}
    fleet.publish(101)
    assert fleet.finish().state == "promoted", fleet.rollout.reason
    assert fleet.running() == [101] * 6


def test_hardware_that_is_offline_is_not_waited_for():
    fleet = fleet_with(HARDWARE["without rewards"])
    fleet.tick(10)
    fleet.silent = set(fleet.names) - {SIM}
    fleet.tick(20)
    fleet.publish(40)
    assert fleet.finish().state == "rolled_back" and fleet.running() == [100] * 6
    fleet.publish(101)
    assert fleet.finish().state == "promoted", fleet.rollout.reason
    assert fleet.running() == [101] * 6


@pytest.mark.parametrize("soak_s", [None, 300])
@pytest.mark.parametrize("when", ["never started", "before", "during"])
def test_no_robot_stands_in_for_a_simulator_that_is_down(when, soak_s):
    fleet = fleet_with(HARDWARE["with returns of its own"], stage_timeout_s=900, soak_s=soak_s)
    fleet.tick(0 if when == "never started" else 10)
    fleet.publish(101)
    if when == "during":
        fleet.canaries()
    fleet.silent = {SIM}
    assert "timed out" in fleet.finish().reason and fleet.ran[101] <= {SIM}
    fleet.silent.clear()
    fleet.control(controls.retry)
    assert fleet.finish().state == "promoted"


def test_a_new_simulator_is_not_compared_with_the_hardwares_returns():
    fleet = fleet_with(HARDWARE["without rewards"])
    fleet.episodes_of[SIM] = HARDWARE["without episodes"]
    fleet.tick(20)
    fleet.publish(40)
    fleet.tick(3)
    assert not fleet.rollout.canaries
    del fleet.episodes_of[SIM]
    assert fleet.finish().state == "rolled_back" and fleet.ran[40] == {SIM}


def test_a_group_that_drives_only_for_a_candidate_gets_one_in_the_end():
    fleet = fleet_with(HARDWARE["without rewards"], stage_timeout_s=1200)
    fleet.episodes_of[SIM] = HARDWARE["without episodes"]
    fleet.tick(20)
    fleet.publish(101)
    assert fleet.canaries() == [SIM]


def test_the_simulators_returns_do_not_hide_a_drop_on_the_hardware():
    fleet = fleet_with(lambda score, falls: [(20 if score == 100 else 10, falls)])
    fleet.tick(30)
    fleet.publish(101)
    end = fleet.finish()
    assert (end.state, end.stage) == ("rolled_back", 2) and "10 against 20" in end.reason


@pytest.mark.parametrize(("mean", "state"), [(1, "rolled_back"), (2, "promoted")])
def test_the_simulator_does_not_pass_a_stage_for_noisy_hardware(mean, state):
    random = np.random.default_rng(4)
    fleet = fleet_with(lambda score, _: [(random.normal(2 if score == 100 else mean, 1.5), False)])
    fleet.tick(60)
    fleet.publish(101)
    assert fleet.finish().state == state
