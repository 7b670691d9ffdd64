import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from edge_pulse.errors import EdgePulseError
from edge_pulse_device import Outcome
from edge_pulse_device.guarded_robot import GuardedRobot, open_robot


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    folder = tmp_path / "café robots"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder / "my_robot.py"
    sys.modules.pop("my_robot", None)


def robot_with(**members):
    methods = dict.fromkeys(("reset", "observe", "step", "hold", "close"), lambda *_: None)
    sizes = {"observation_size": 2, "action_size": 1, "control_period_s": 0.02}
    return GuardedRobot(SimpleNamespace(**sizes | methods | members))


def test_a_gym_robot_is_the_task_itself_with_saturating_actuators():
    robot, env = open_robot("Gym:hopper-V5"), gymnasium.make("Hopper-v5")
    assert (robot.observation_size, robot.action_size, robot.control_period_s) == (11, 3, 0.008)
    robot.reset(3)
    observation, _ = env.reset(seed=3)
    terminated = False
    while not terminated:
        np.testing.assert_array_equal(robot.observe(), observation.astype(np.float32))
        robot.hold()
        observation, reward, terminated, _, _ = env.step(np.float32([1, -1, 0.5]))
        assert robot.step(np.float32([9, -9, 0.5])) == Outcome(reward, terminated)
    robot.close()


def test_a_task_without_a_version_is_the_newest_as_in_training():
    robot = open_robot("gym:ant")
    assert robot.observation_size == gymnasium.make("Ant-v5").observation_space.shape[0]
    robot.close()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("gym:Hoper-v5", "unknown task 'Hoper-v5'; did you mean Hopper-v5"),
        ("gym:Hopper-v99", "did you mean Hopper-v5"),
        ("gym:CartPole-v1", "flat Box spaces.*Discrete"),
        ("gym:", "write gym:ID"),
        ("Hopper-v5", "write gym:ID"),
        ("../robot.py:make", "module:factory"),
        ("nowhere.robot:make", "no module nowhere.robot in"),
    ],
)
@pytest.mark.usefixtures("user_module")
def test_a_bad_spec_is_explained(spec, message):
    with pytest.raises(EdgePulseError, match=message):
        open_robot(spec)


def test_a_missing_simulator_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(EdgePulseError, match=r'needs mujoco.*pip install ".\[sims\]"'):
        open_robot("gym:Hopper-v5")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "my_robot has no function or class make"),
        ("def make(:", "importing my_robot raised SyntaxError"),
        ("import vendor_sdk", r"No module named 'vendor_sdk' \(at .*my_robot.py:1\)"),
        ("def make():\n    open('/dev/no-such-bus')", r"make\(\) raised File.*my_robot.py:2"),
        ("def make():\n    raise SystemExit('no power')", "no power"),
        ("def make(port): ...", "missing 1 required positional argument"),
        ("def make(): ...", "NoneType is not a Robot"),
        ("class make:\n    action_size = 1", r"lacks observation_size, control_period_s, reset\("),
    ],
)
def test_a_bad_module_is_explained(user_module, source, message):
    user_module.write_text(source)
    with pytest.raises(EdgePulseError, match=message):
        open_robot("my_robot:make")


@pytest.mark.parametrize(
    "members",
    [
        {"observation_size": (17,)},
        {"action_size": 0},
        {"control_period_s": 0},
        {"control_period_s": np.nan},
        {"control_period_s": "20ms"},
    ],
)
def test_sizes_and_period_must_be_positive_numbers(members):
    with pytest.raises(EdgePulseError, match=f"{next(iter(members))} is .*positive"):
        robot_with(**members)


def test_numpy_scalars_are_numbers():
    robot = robot_with(action_size=np.int64(4), control_period_s=np.float32(0.5))
    assert (robot.action_size, robot.control_period_s) == (4, 0.5)


def test_wrong_answers_are_explained():
    with pytest.raises(EdgePulseError, match=r"shape \(3,\).*observation_size is 2"):
        robot_with(observe=lambda: [1, 2, 3]).observe()
    with pytest.raises(EdgePulseError, match="must return Outcome"):
        robot_with().step(np.zeros(1))
