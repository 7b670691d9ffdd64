import logging
import math
import threading
from unittest.mock import Mock

import numpy as np
import pytest

from edge_pulse import EdgePulseError
from edge_pulse_device import Outcome, control_loop
from edge_pulse_device.control_loop import ControlLoop, LoopSettings
from edge_pulse_device.policies import ReadyPolicy
from edge_pulse_device.scores import Scorekeeper
from edge_pulse_device.timed_calls import still_hanging
from support.waiting import wait_until


class Counter:
    """A recurrent policy: its actions are 100 * version + the steps since its last reset."""

    def __init__(self, version):
        self.version, self.steps = version, 0

    def reset(self):
        self.steps = 0

    def __call__(self, observation):
        self.steps += 1
        return np.float32([100 * self.version + self.steps])


class ScriptedRobot:
    """Episodes of three steps. Records actions, and the names of other calls."""

    observation_size, action_size, control_period_s = 1, 1, 0.001

    def __init__(self, observations=()):
        self.calls = []
        self._observations = iter(observations)

    def reset(self, seed):
        self.calls.append(f"reset {seed}")
        self._steps = 0

    def observe(self):
        return [next(self._observations, 0.0)]

    def step(self, action):
        self.calls.append(action[0])
        self._steps += 1
        return Outcome(0.5, self._steps == 3)

    def hold(self):
        self.calls.append("hold")

    def health(self):
        return None

    def episode_fields(self):
        return {}


@pytest.fixture
def events(caplog, monkeypatch):
    monkeypatch.setattr(control_loop, "FAULT_HOLD_S", 0.0)
    caplog.set_level(logging.INFO, "edge_pulse")
    return lambda name: [record.fields for record in caplog.records if record.event == name]


def ready(version, policy=None):
    return ReadyPolicy(version, f"{version:x}", policy or Counter(version))


def drive(robot, newest, stopping=lambda: False, **settings):
    supervisor = Mock(newest=newest)
    ControlLoop(robot, supervisor, stopping, LoopSettings(**{"speed": math.inf} | settings)).run()
    return supervisor


def scores(supervisor):
    return [tuple(call.args[0]) for call in supervisor.scored.call_args_list]


@pytest.mark.parametrize(
    ("swap", "calls", "versions"),
    [
        ("step", ["reset 7", 101, 201, 202, "reset None", 201, 202, 203], [(1, 2), (2, 2)]),
        ("episode", ["reset 7", 101, 102, 103, "reset None", 201, 202, 203], [(1, 1), (2, 2)]),
    ],
)
def test_the_swap_comes_when_asked_and_resets_the_policy(events, swap, calls, versions):
    robot, old, new = ScriptedRobot(), ready(1), ready(2)
    drive(robot, lambda: new if len(robot.calls) > 1 else old, swap=swap, episodes=2, seed=7)
    assert robot.calls == calls
    assert [(e["first_version"], e["version"]) for e in events("episode")] == versions
    assert [(e["return"], e["steps"]) for e in events("episode")] == [(1.5, 3)] * 2
    assert [e["version"] for e in events("activated")] == [1, 2]


def test_a_new_version_of_the_same_content_keeps_its_state(events):
    robot, old = ScriptedRobot(), ready(1)
    reissued = ReadyPolicy(2, old.digest, Counter(1))
    drive(robot, lambda: reissued if len(robot.calls) > 1 else old, episodes=2)
    assert robot.calls == ["reset None", 101, 102, 103] * 2
    assert [e["version"] for e in events("activated")] == [1, 2]
    assert [e["version"] for e in events("episode")] == [2, 2]


def test_the_robot_is_held_on_every_tick_until_there_is_a_policy(events):
    robot, policy = ScriptedRobot(), ready(1)
    drive(robot, lambda: policy if len(robot.calls) >= 3 else None, episodes=1)
    assert robot.calls == ["hold", "hold", "hold", "reset None", 101, 102, 103]
    assert len(events("waiting")) == 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_action_never_reaches_the_robot(events, value):
    class Diverging(Counter):
        def __call__(self, observation):
            return np.float32([value]) if self.steps else super().__call__(observation)

    robot, policy = ScriptedRobot(), ready(1, Diverging(1))
    drive(robot, lambda: policy, episodes=1)
    assert robot.calls == ["reset None", 101, "hold"]
    assert [(e["version"], e["cause"]) for e in events("fault")] == [(1, "action")]


def test_a_broken_reading_ends_the_episode_and_the_next_one_runs(events):
    robot, policy = ScriptedRobot([0.0, np.inf]), ready(1)
    drive(robot, lambda: policy, episodes=2)
    assert robot.calls == ["reset None", 101, "hold", "reset None", 101, 102, 103]
    assert [(e["version"], e["cause"]) for e in events("fault")] == [(1, "observation")]
    assert [e["end"] for e in events("episode")] == ["fault", "done"]


def test_an_episode_that_is_cut_short_is_not_reported(events):
    robot, policy = ScriptedRobot(), ready(1)
    drive(robot, lambda: policy, stopping=lambda: len(robot.calls) == 3)
    assert robot.calls == ["reset None", 101, 102]
    assert events("episode") == []


def test_lateness_and_missed_deadlines_are_reported(events):
    policy, latenesses = ready(1), []
    # No machine meets a period of a picosecond.
    drive(ScriptedRobot(), lambda: policy, speed=1e9, episodes=1, on_tick=latenesses.append)
    (episode,) = events("episode")
    assert len(latenesses) == 3
    assert min(latenesses) > 0
    assert episode["max_lateness_ms"] == round(max(latenesses) * 1000, 3)
    assert episode["missed_deadlines"] >= 3


def test_a_runtime_that_raises_is_a_fault_and_a_fall(events):
    robot, policy = ScriptedRobot(), ready(1, Mock(side_effect=RuntimeError("bad gather")))
    supervisor = drive(robot, lambda: policy, episodes=1)
    assert robot.calls == ["reset None", "hold"]
    supervisor.failed.assert_called_once_with(
        ("runtime", "its runtime raised RuntimeError: bad gather")
    )
    assert scores(supervisor) == [(0, True, 0, False)]


def test_a_robot_that_stays_down_has_fallen_once(events):
    robot, policy, outcomes = ScriptedRobot(), ready(1), iter([0, 1, 1, 1, 0, 1])
    robot.step = lambda _: Outcome(fell=fell) if (fell := next(outcomes, 2)) < 2 else Outcome(0, 1)
    supervisor = Mock(newest=lambda: policy, fell=Mock(return_value=None))
    ControlLoop(robot, supervisor, lambda: False, LoopSettings(episodes=1)).run()
    assert supervisor.fell.call_count == 2


def test_lying_on_the_floor_is_not_driving(events):
    robot, policy = ScriptedRobot(), ready(1)
    outcomes = iter([Outcome(), *[Outcome(fell=True)] * 50, Outcome(done=True)])
    robot.step = lambda _: next(outcomes)
    supervisor = Mock(newest=lambda: policy, fell=Mock(return_value=None))
    ControlLoop(robot, supervisor, lambda: False, LoopSettings(episodes=1)).run()
    assert supervisor.drove.call_count == 3
    assert supervisor.paused.called  # or newer releases might wait for this one to pass


def test_calls_that_hang_do_not_pile_up(events):
    freed = threading.Event()
    robot, policy = ScriptedRobot(), ready(1, Mock(side_effect=lambda _: freed.wait(60)))
    with pytest.raises(EdgePulseError, match="4 calls of policies still hang"):
        drive(robot, lambda: policy, hang_timeout=0.05)
    freed.set()
    wait_until(lambda: not still_hanging())
    assert robot.calls == ["reset None", "hold"] * 4


def test_a_robot_that_is_already_unhealthy_is_held_and_blames_no_policy(events):
    robot, policy = ScriptedRobot(), ready(1)
    robot.health = lambda: "too hot" if len(robot.calls) < 4 else None
    supervisor = drive(robot, lambda: policy, episodes=1)
    assert robot.calls == ["reset None", "hold", "hold", "hold", "reset None", 101, 102, 103]
    assert [e["cause"] for e in events("fault")] == ["health"]
    supervisor.failed.assert_not_called()


def test_scores_say_when_a_swap_or_a_sensor_had_a_hand_in_them(events):
    robot, old, new = ScriptedRobot([0] * 7 + [np.nan]), ready(1), ready(2)
    supervisor = drive(robot, lambda: new if len(robot.calls) > 1 else old, episodes=3)
    expected = [(1.5, False, 0, True), (1.5, False, 0, False), (0.5, False, 0, True)]
    assert scores(supervisor) == expected


def test_an_endless_episode_is_scored_in_windows_that_restart_once_at_a_swap():
    reported = []
    keeper = Scorekeeper(3, reported.append)
    for missed, happening in enumerate("1112s3334s5s55n111f1"):
        if happening == "s":
            keeper.swapped()
        else:
            reward = {"n": math.nan, "f": 1}.get(happening) or int(happening)
            keeper.add(Outcome(reward, fell=happening == "f"), missed)
    assert [(s.total_reward, s.is_mixed, s.fell) for s in reported] == [
        (3, False, False),
        (9, False, False),
        (15, True, False),
        (2, True, False),
        (3, False, True),
    ]
    assert sum(score.missed_deadlines for score in reported) == missed
