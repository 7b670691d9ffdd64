"""The boundary between the agent and a robot's own code: loads it, and guards each call."""

import importlib
import math
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType

import numpy as np

from edge_pulse.bundle.gates import Gates
from edge_pulse.errors import EdgePulseError
from edge_pulse_device.robot import Outcome, Robot, Vector

_SIZES = ("observation_size", "action_size")
_METHODS = ("reset", "observe", "step", "hold", "close")
_SEE_DOCS = "see the Robot interface in docs/guides/your-robot.md"

_ENTRY_POINT_GROUP = "edge_pulse.robots"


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


def open_robot(spec: str) -> GuardedRobot:
    """Open `KIND:ARGUMENT`, where an installed package offers that kind, or `module:factory`."""
    prefix, _, rest = spec.partition(":")
    kinds = {point.name.lower(): point for point in entry_points(group=_ENTRY_POINT_GROUP)}
    if prefix.lower() in kinds and rest:
        with robot_code(f"opening {spec}"):
            return GuardedRobot(kinds[prefix.lower()].load()(rest))
    module_name = prefix.removesuffix(".py")
    if not all(part.isidentifier() for part in (*module_name.split("."), rest)):
        raise EdgePulseError(
            f"cannot read --robot {spec!r}; write gym:ID, as in gym:Hopper-v5, or module:factory, "
            "as in my_robot:make for make() in ./my_robot.py"
        )
    factory = getattr(_import(module_name), rest, None)
    if not callable(factory):
        raise EdgePulseError(
            f"the module {module_name} has no function or class {rest}; "
            "name one that takes no arguments and returns a Robot"
        )
    with robot_code(f"{module_name}.{rest}()"):
        return GuardedRobot(factory())


def _import(module_name: str) -> ModuleType:
    folder = str(Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    with robot_code(f"importing {module_name}"):
        try:
            return importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            # A module that the user's module imports may be the missing one.
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise EdgePulseError(
                f"there is no module {module_name} in {folder} or among the installed packages; "
                "start the agent in the folder that holds it, or install it"
            ) from error
