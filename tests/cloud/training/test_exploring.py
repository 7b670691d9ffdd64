import logging
import math
from unittest.mock import Mock

import numpy as np
import pytest

from edge_pulse import Gates, Release
from edge_pulse.bundle.exploration import Exploration, Lockstep
from edge_pulse.bundle.policy import Clip, Linear, PolicyDescription
from edge_pulse_device import Outcome, control_loop
from edge_pulse_device.control_loop import ControlLoop, LoopSettings
from edge_pulse_device.exploring.explorer import Explorer
from edge_pulse_device.policies import prepare_policy

MEAN, STD = 1.2, 0.5  # the policy clips at 1


class Walker:
    """Observes 100 * episode + step, in a buffer that it reuses. Even episodes end in a fall."""

    observation_size, action_size, control_period_s = 1, 1, 0.001

    def __init__(self, length=3, blind_at=None, ill_at=None):
        self.length, self.blind_at, self.ill_at = length, blind_at, ill_at
        self.actions, self.seeds, self.holds = [], [], 0
        self._reading = np.zeros(1, np.float32)

    def reset(self, seed):
        self.seeds.append(seed)
        self.place = 100 * len(self.seeds)

    def observe(self):
        self._reading[0] = math.nan if self.place == self.blind_at else self.place
        return self._reading

    def step(self, action):
        self.actions.append(float(action[0]))
        self.place += 1
        done = self.place % 100 == self.length
        return Outcome(0.5, done, fell=done and len(self.seeds) % 2 == 0)

    def hold(self):
        self.holds += 1

    def health(self):
        return "too hot" if self.place == self.ill_at else None

    def episode_fields(self):
        return {}


def ready(version, asked, may_explore=True, clips=True):
    steps = (Linear("w", "b"), Clip(-1, 1))[: 1 + clips]
    files = {"policy.json": PolicyDescription(1, 1, steps).to_json()}
    if asked:
        files["exploration.json"] = asked.to_json()
    weights = {"w": np.zeros((1, 1), np.float32), "b": np.float32([MEAN])}
    release = Release(version, f"{version:064x}", weights, files, {})
    return prepare_policy(release, Walker(), Gates(), may_explore)


def explore(robot, newest, name="a", stopping=lambda: False, **settings):
    recordings, supervisor = [], Mock(newest=newest, fell=Mock(return_value=None))
    explorer = Explorer(name, recordings.append)
    ControlLoop(
        robot, supervisor, stopping, LoopSettings(speed=math.inf, **settings), explorer
    ).run()
    explorer.close()
    scores = [call.args[0] for call in supervisor.scored.call_args_list]
    return [(r.version, r.to_segment()) for r in recordings], scores


def story(segment):
    """Each observation, followed at an end by its kind and the final observation."""
    finals, told = iter(segment.final_observations[:, 0]), []
    for t, observation in enumerate(segment.observations[:, 0]):
        told.append(int(observation))
        if segment.terminated[t] or segment.truncated[t]:
            told.append(f"{'fell' if segment.terminated[t] else 'cut'} {next(finals):.0f}")
    return told


@pytest.fixture(autouse=True)
def no_pause_after_a_fault(monkeypatch):
    monkeypatch.setattr(control_loop, "FAULT_HOLD_S", 0.0)


def test_noise_needs_both_the_operator_and_the_release():
    for policy in (ready(1, Exploration((STD,), 4), may_explore=False), ready(1, None)):
        robot = Walker()
        segments, scores = explore(robot, lambda policy=policy: policy, episodes=1)
        assert (robot.actions, segments, scores[0].is_mixed) == ([1.0] * 3, [], False)


def test_a_release_that_cannot_be_explored_drives_without_noise(caplog):
    assert ready(1, Exploration((STD,), 4), clips=False).noise is None
    assert ready(2, Exploration((STD, STD), 4)).noise is None
    warnings = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert "with a clip" in warnings[0]
    assert "2 deviations for 1 actions" in warnings[1]


def test_it_samples_around_the_unclipped_mean_and_clips_for_the_robot():
    robot, policy = Walker(length=50), ready(1, Exploration((STD,), 2000))
    [(_, segment)], scores = explore(robot, lambda: policy, episodes=40)
    actions = segment.actions[:, 0]
    assert (actions.mean(), actions.std()) == pytest.approx((MEAN, STD), abs=0.07)
    assert robot.actions == actions.clip(-1, 1).tolist()
    density = np.exp(-(((actions - MEAN) / STD) ** 2) / 2) / (STD * math.sqrt(2 * math.pi))
    np.testing.assert_allclose(segment.log_probs, np.log(density), atol=1e-4)
    assert [score.is_mixed for score in scores] == [True] * 40  # so no batch counts them


def test_segments_are_cut_when_full_and_at_a_swap():
    robot, asked = Walker(), Exploration((STD,), 4)
    policies = [ready(1, asked), ready(2, asked), ready(3, None)]
    segments, _ = explore(
        robot, lambda: policies[(len(robot.actions) >= 7) + (len(robot.actions) >= 8)], episodes=4
    )
    assert [(version, story(segment)) for version, segment in segments] == [
        (1, [100, 101, 102, "cut 103", 200, "cut 201"]),
        (1, [201, 202, "fell 203", 300, "cut 301"]),
        (2, [301, "cut 302"]),
    ]
    assert [segment.episode_returns.tolist() for _, segment in segments] == [[1.5], [1.5], []]
    assert robot.actions[8:] == [1.0] * 4


def test_a_sensor_fault_loses_one_step_and_a_health_fault_is_a_fall():
    policy = ready(1, Exploration((STD,), 100))
    [(_, segment)], _ = explore(Walker(blind_at=102, ill_at=202), lambda: policy, episodes=2)
    assert story(segment) == [100, "cut 101", 200, 201, "fell 201"]


def lockstep_turn(name="a", seed=0, update=5, earlier_steps=0):
    robot = Walker()
    before = ready(1, Exploration((STD,), 50, Lockstep(9, 9)))
    policy = ready(2, Exploration((STD,), 5, Lockstep(seed, update)))
    [(_, segment)], _ = explore(
        robot,
        lambda: before if len(robot.actions) < earlier_steps else policy,
        name,
        stopping=lambda: robot.holds >= 10,
    )
    assert len(robot.actions) == earlier_steps + 5
    return segment.actions.tolist(), robot.seeds[-2:]


def test_in_lockstep_a_robot_gives_one_seeded_segment_and_is_then_held():
    turn = lockstep_turn()
    assert lockstep_turn(earlier_steps=2) == turn
    for other in (lockstep_turn(name="b"), lockstep_turn(seed=1), lockstep_turn(update=6)):
        assert other[0] != turn[0]
        assert other[1] != turn[1]
