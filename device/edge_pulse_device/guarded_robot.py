"""The boundary between the agent and a robot's own code."""

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real

import numpy as np

from edge_pulse.bundle.gates import Gates
from edge_pulse.errors import EdgePulseError
from edge_pulse_device.robot import Outcome, Robot, Vector

_SIZES = ("observation_size", "action_size")
_METHODS = ("reset", "observe", "step", "hold", "close")
_SEE_DOCS = "see the Robot interface in docs/guides/your-robot.md"


@contextmanager
def robot_code(what: str) -> Iterator[None]:
    """Turn a failure of the user's code into one line that says where it happened."""
    try:
        yield
    except EdgePulseError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        # The first two frames are this function and its caller.
        theirs = [frame for frame in frames[2:] if "importlib" not in frame.filename]
        place = f" (at {theirs[-1].filename}:{theirs[-1].lineno})" if theirs else ""
        raise EdgePulseError(f"{what} raised {type(error).__name__}: {error}{place}") from error


class GuardedRobot:
    """A `Robot` whose members and answers are checked, and which fails only by EdgePulseError."""

    def __init__(self, robot: Robot) -> None:
        with robot_code("reading the robot's sizes and period"):
            _require_robot(robot)
            self.observation_size = int(robot.observation_size)
            self.action_size = int(robot.action_size)
            self.control_period_s = float(robot.control_period_s)
        with robot_code("reading the robot's identity and joint_names"):
            own = Gates(getattr(robot, "identity", None), getattr(robot, "joint_names", None))
        self.identity, self.joint_names = own.robot, own.joints
        self._robot = robot
        with robot_code("reading the robot's health"):
            health = getattr(robot, "health", None)
        # A robot may have a reading of that name, such as its battery's.
        self._health = health if callable(health) else None

    def reset(self, seed: int | None) -> None:
        with robot_code("the robot's reset()"):
            self._robot.reset(seed)

    def observe(self) -> Vector:
        with robot_code("the robot's observe()"):
            observation = np.asarray(self._robot.observe(), dtype=np.float32)
        if observation.shape != (self.observation_size,):
            raise EdgePulseError(
                f"the robot's observe() returned shape {observation.shape}, and its "
                f"observation_size is {self.observation_size}; return one flat vector of that size"
            )
        return observation

    def step(self, action: Vector) -> Outcome:
        with robot_code("the robot's step()"):
            outcome = self._robot.step(action)
        try:
            reward, done = outcome
            return Outcome(float(reward), bool(done), bool(getattr(outcome, "fell", False)))
        except (TypeError, ValueError) as error:
            raise EdgePulseError(
                f"the robot's step() must return Outcome(reward, done): {error}; {_SEE_DOCS}"
            ) from error

    def health(self) -> str | None:
        if self._health is None:
            return None
        with robot_code("the robot's health()"):
            reason = self._health()
        if not isinstance(reason, str | None):
            raise EdgePulseError(
                f"the robot's health() returned {reason!r}; return None when all is well, and "
                "otherwise the reason as a string"
            )
        return reason or None

    def hold(self) -> None:
        with robot_code("the robot's hold()"):
            self._robot.hold()

    def close(self) -> None:
        with robot_code("the robot's close()"):
            self._robot.close()


def _require_robot(robot: Robot) -> None:
    missing = [name for name in (*_SIZES, "control_period_s") if not hasattr(robot, name)]
    missing += [f"{name}()" for name in _METHODS if not callable(getattr(robot, name, None))]
    if missing:
        raise EdgePulseError(
            f"this {type(robot).__name__} is not a Robot: it lacks {', '.join(missing)}; "
            + _SEE_DOCS
        )
    for name in _SIZES:
        size = getattr(robot, name)
        if not isinstance(size, Integral) or int(size) < 1:
            raise EdgePulseError(f"the robot's {name} is {size!r}; make it a positive integer")
    period: object = robot.control_period_s
    if not isinstance(period, Real) or not 0 < float(period) < math.inf:
        raise EdgePulseError(
            f"the robot's control_period_s is {period!r}; make it a positive number of seconds"
        )
