import json
import math
from itertools import groupby
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from edge_pulse import EdgePulseError
from edge_pulse.bundle.policy import Linear, PolicyDescription
from edge_pulse_device import Outcome, control_loop
from edge_pulse_device.control_loop import ControlLoop, LoopSettings
from edge_pulse_device.crash_trace import crashed_in_robot
from edge_pulse_device.guarded_robot import GuardedRobot
from edge_pulse_device.pacer import Pacer
from edge_pulse_device.policies import ReadyPolicy


def publish(publisher, gain, inputs, **tuning):
    """A policy whose actions equal the gain that it ships with."""
    tensors = {"w": np.zeros((6, inputs), np.float32), "b": np.full(6, gain, np.float32)}
    files = {
        "policy.json": PolicyDescription(inputs, 6, (Linear("w", "b"),)).to_json(),
        "tuning.json": json.dumps({"gain": gain, "observation_size": inputs} | tuning).encode(),
    }
    publisher.publish(tensors, files=files)


def test_settings_switch_with_the_weights_and_fall_back_with_them(
    publisher, start_agent, publish_constant
):
    publish(publisher, 1, inputs=3)
    agent = start_agent("--robot", "tuned:Tuned", "--probation", "0.2")
    agent.wait(lambda: agent.events("confirmed"))
    publish(publisher, 2, inputs=9, control_period_s=0.02)
    agent.wait(lambda: len(agent.events("confirmed")) == 2)
    publish_constant(publisher, 3)
    agent.wait(lambda: agent.events("rejected"))
    publish(publisher, 4, inputs=9, observation_size=8)
    agent.wait(lambda: len(agent.events("rejected")) == 2)
    publish(publisher, 500, inputs=5)
    agent.wait(lambda: len(agent.events("activated")) == 4)
    agent.next_steps(2)
    calls = agent.calls()
    assert all(call["action"] == call["gain"] for call in calls if call["call"] == "step")
    assert [key for key, _ in groupby(f"{call['call']} {call['gain']}" for call in calls)] == [
        *("use_settings 1", "reset 1", "step 1", "use_settings 2", "step 2"),
        *("use_settings 500", "step 500", "use_settings 2", "reset 2", "step 2"),
    ]
    missing, misfit, _ = (event["reason"] for event in agent.events("rejected"))
    assert "settings_for() raised KeyError: 'tuning.json'" in missing
    assert "wants 9 inputs and the robot has 8" in misfit
    (episode,) = agent.events("episode")
    assert episode["gain"] == 500
    assert episode["steps"] > 0


def test_a_crash_in_settings_for_is_not_blamed_on_the_robot(publisher, start_agent, device):
    agent = start_agent("--robot", "tuned:Tuned")
    agent.wait_for("waiting")
    publisher.publish({}, files={"crash": b"1"})
    agent.wait(lambda: agent.exit_code)
    (trace,) = device.glob("crash-*.txt")
    assert "guarded_robot.py" in trace.read_text()
    assert not crashed_in_robot(trace)


def guarded(**members):
    methods = {name: Mock() for name in ("reset", "hold", "close")}
    methods |= {"observe": lambda: [0], "step": lambda _: Outcome()}
    sizes = {"observation_size": 1, "action_size": 1, "control_period_s": 0.5}
    return GuardedRobot(SimpleNamespace(**sizes | methods | members))


def tuned(**members):
    """Its releases are their own settings."""
    return guarded(**{"settings_for": lambda release: release, "use_settings": Mock()} | members)


def ready(robot, version, **settings):
    policy = Mock(return_value=np.zeros(1), state={})
    settings = robot.settings_for(SimpleNamespace(version=version, **settings))
    return ReadyPolicy(version, str(version), policy, settings=settings)


def test_the_period_follows_the_release_and_returns_to_the_robots_own(monkeypatch):
    times = [0.0]

    def sleep(duration_s):
        times[0] += duration_s

    monkeypatch.setattr(control_loop, "Pacer", lambda *a: Pacer(*a, lambda: times[0], sleep))
    steps, robot = [], tuned(step=lambda _: steps.append(times[0]) or Outcome(0, len(steps) == 6))
    releases = [ready(robot, 1), ready(robot, 2, control_period_s=2), ready(robot, 3)]
    supervisor = Mock(newest=lambda: releases[len(steps) // 2])
    ControlLoop(robot, supervisor, lambda: False, LoopSettings(episodes=1)).run()
    assert steps == pytest.approx([0, 0.5, 1, 3, 5, 5.5])
    assert [call.args[0] for call in supervisor.drove.call_args_list] == [0.5, 0.5, 2, 2, 0.5, 0.5]


def test_an_episode_starts_on_the_release_that_it_was_reset_for():
    calls = []
    robot = tuned(
        use_settings=lambda settings: calls.append(settings.version),
        reset=lambda _: calls.append("reset"),
        step=lambda _: calls.append("step") or Outcome(done=True),
    )
    old, new = ready(robot, 1), ready(robot, 2)
    supervisor = Mock(newest=lambda: new if "reset" in calls else old)
    ControlLoop(robot, supervisor, lambda: False, LoopSettings(speed=math.inf, episodes=2)).run()
    assert calls == [1, "reset", "step", 2, "reset", "step"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: guarded(settings_for=Mock()), r"lacks use_settings\(\)"),
        (lambda: ready(tuned(observation_size=None), 1), "observation_size from .* is None"),
        (lambda: ready(tuned(), 1, action_size=1.5), "action_size from .* is 1.5"),
        (lambda: ready(tuned(), 1, control_period_s=0), "control_period_s from .* is 0"),
        (
            lambda: (robot := tuned(use_settings=int)).use_settings(ready(robot, 1).settings),
            r"use_settings\(\) raised TypeError",
        ),
        (lambda: guarded(episode_fields=lambda: 1 / 0).episode_fields(), "raised ZeroDivision"),
        (lambda: guarded(episode_fields=lambda: {"a": "b"}).episode_fields(), "numbers by name"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(EdgePulseError, match=message):
        call()


def test_other_members_of_those_names_are_left_alone():
    robot = guarded(use_settings=Mock(side_effect=AssertionError), episode_fields=["speed"])
    assert robot.settings_for(None) is None
    assert robot.episode_fields() == {}
