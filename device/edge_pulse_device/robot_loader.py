"""Turns the text of `--robot` into a robot."""

import importlib
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from edge_pulse.errors import EdgePulseError
from edge_pulse_device.guarded_robot import GuardedRobot, robot_code

_ENTRY_POINT_GROUP = "edge_pulse.robots"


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
