"""The boundary between the agent and a robot's own code: loads it, and guards each call."""

import importlib
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from importlib.metadata import entry_points
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from edge_pulse import Release
from edge_pulse.bundle.gates import Gates
from edge_pulse.errors import EdgePulseError
from edge_pulse_device.robot import Outcome, Robot, Settings, Vector

MAX_EPISODE_FIELDS = 64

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
        self._settings_for = _optional(robot, "settings_for")
        with robot_code("reading the robot's sizes and period"):
            _require_robot(robot, takes_settings=self._settings_for is not None)
            self.observation_size = self._own_size(robot, "observation_size")
            self.action_size = self._own_size(robot, "action_size")
            self.control_period_s = _period("the robot's control_period_s", robot.control_period_s)
        # As they were at first, so that one release's settings never show through another's.
        self._defaults = (
            self.observation_size or None,
            self.action_size or None,
            self.control_period_s,
        )
        with robot_code("reading the robot's identity and joint_names"):
            own = Gates(getattr(robot, "identity", None), getattr(robot, "joint_names", None))
        self.identity, self.joint_names = own.robot, own.joints
        self._robot = robot
        self._health = _optional(robot, "health")
        self._episode_fields = _optional(robot, "episode_fields")

    def _own_size(self, robot: Robot, name: str) -> int:
        """0 if the robot leaves it to each release."""
        with suppress(Exception) if self._settings_for else nullcontext():
            return _size(f"the robot's {name}", getattr(robot, name))
        return 0

    def settings_for(self, release: Release) -> Settings | None:
        if self._settings_for is None:
            return None
        inputs, outputs, period_s = self._defaults
        with robot_code("the robot's settings_for()"):
            own = self._settings_for(release)
            inputs = getattr(own, "observation_size", inputs)
            outputs = getattr(own, "action_size", outputs)
            period_s = getattr(own, "control_period_s", period_s)
        source = "from the robot's settings_for()"
        return Settings(
            own,
            _size(f"the observation_size {source}", inputs),
            _size(f"the action_size {source}", outputs),
            _period(f"the control_period_s {source}", period_s),
        )

    def use_settings(self, settings: Settings) -> None:
        with robot_code("the robot's use_settings()"):
            self._robot.use_settings(settings.own)  # type: ignore[attr-defined]
        self.observation_size, self.action_size = settings.observation_size, settings.action_size
        self.control_period_s = settings.control_period_s

    def episode_fields(self) -> dict[str, float]:
        if self._episode_fields is None:
            return {}
        with robot_code("the robot's episode_fields()"):
            fields = self._episode_fields()
        if not (
            isinstance(fields, Mapping)
            and len(fields) <= MAX_EPISODE_FIELDS
            and all(isinstance(k, str) and isinstance(v, Real) for k, v in fields.items())
        ):
            raise EdgePulseError(
                f"the robot's episode_fields() returned {fields!r:.200}; return a dict of up to "
                f'{MAX_EPISODE_FIELDS} numbers by name, such as {{"distance_m": 9.2}}'
            )
        return {k: int(v) if isinstance(v, Integral) else float(v) for k, v in fields.items()}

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


def _optional(robot: Robot, name: str) -> Callable[..., Any] | None:
    with robot_code(f"reading the robot's {name}"):
        member = getattr(robot, name, None)
    # A robot may have a reading of that name, such as its battery's health.
    return member if callable(member) else None


def _require_robot(robot: Robot, takes_settings: bool) -> None:
    values = ("control_period_s",) if takes_settings else (*_SIZES, "control_period_s")
    methods = (*_METHODS, "use_settings") if takes_settings else _METHODS
    missing = [name for name in values if not hasattr(robot, name)]
    missing += [f"{name}()" for name in methods if not callable(getattr(robot, name, None))]
    if missing:
        raise EdgePulseError(
            f"this {type(robot).__name__} is not a Robot: it lacks {', '.join(missing)}; "
            + _SEE_DOCS
        )


def _size(what: str, size: object) -> int:
    if not isinstance(size, Integral) or int(size) < 1:
        raise EdgePulseError(f"{what} is {size!r}; make it a positive integer")
    return int(size)


def _period(what: str, period: object) -> float:
    if not isinstance(period, Real) or not 0 < float(period) < math.inf:
        raise EdgePulseError(f"{what} is {period!r}; make it a positive number of seconds")
    return float(period)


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
            f"cannot read --robot {spec!r}; write gym:ID, as in gym:Hopper-v5, mujoco:SCENE.xml, "
            "or module:factory, as in my_robot:make for make() in ./my_robot.py"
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
