"""Reads Unitree's two kinds of YAML file as its own deployment code does."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
import yaml
from msgspec import Meta, Struct

from edge_pulse.errors import EdgePulseError
from edge_pulse.names import some_names
from edge_pulse_sims.legged.controller import (
    MAX_HISTORY,
    Actions,
    Controller,
    Floats,
    Indices,
    Readings,
    Term,
    gait_phase,
)

MAX_YAML_BYTES = 2**20
_GYM_GAIT_PERIOD_S = 0.8
_NO_CLIP = (-np.inf, np.inf)
_AXES = ("lin_vel_x", "lin_vel_y", "ang_vel_z")

_Number = Annotated[float, Meta(ge=-1e9, le=1e9)]  # which excludes NaN
_Numbers = list[_Number] | _Number  # one number stands for all
_Period = Annotated[float, Meta(ge=1e-3, le=1)]
_Range = tuple[float, float]
_Read = Callable[[Readings], Floats]
_T = TypeVar("_T")


class _GymFile(Struct):
    kps: list[_Number]
    kds: list[_Number]
    default_angles: list[_Number]
    ang_vel_scale: _Numbers
    dof_pos_scale: _Numbers
    dof_vel_scale: _Numbers
    action_scale: _Numbers
    cmd_scale: _Numbers
    num_actions: int
    num_obs: int
    lin_vel_scale: _Numbers = 2.0
    simulation_dt: Annotated[float, Meta(ge=1e-4, le=0.1)] | None = None
    control_decimation: Annotated[int, Meta(ge=1, le=1000)] | None = None
    control_dt: _Period | None = None  # in place of those two, in the file for the real robot


class _Params(Struct):
    period: Annotated[float, Meta(ge=1e-3, le=1e9)] | None = None
    command_name: str = "base_velocity"
    asset_cfg: dict[str, Any] = {}


class _LabTerm(Struct):
    params: _Params | None = None
    clip: _Range | None = None
    scale: _Numbers | None = None
    history_length: Annotated[int, Meta(ge=0, le=MAX_HISTORY)] | None = None


class _LabAction(Struct):
    scale: _Numbers | None = None
    offset: _Numbers | None = None
    clip: list[_Range] | None = None
    joint_ids: list[int] | None = None


class _LabCommand(Struct):
    ranges: dict[str, _Range | None] = {}


class _LabFile(Struct):
    joint_ids_map: Annotated[list[int], Meta(min_length=1)]
    step_dt: _Period
    stiffness: list[_Number]
    damping: list[_Number]
    default_joint_pos: list[_Number]
    actions: Annotated[dict[str, Any], Meta(min_length=1)]
    observations: dict[str, Any]
    commands: dict[str, _LabCommand] | None = None


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Ignores the Python tags that Isaac Lab writes, as Unitree's C++ does."""

    def untagged(self, _: str, node: yaml.Node) -> list[Any] | None:
        return self.construct_sequence(node) if isinstance(node, yaml.SequenceNode) else None


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _Loader.untagged)


def read_controller(files: Mapping[str, bytes], motors: Sequence[int]) -> Controller:
    """`motors` has the motor number of each of the scene's joints."""
    found, others = {}, []
    for name in sorted(files):
        if name.lower().endswith((".yaml", ".yml")):
            try:
                found[name] = _parse(files[name])
            except (yaml.YAMLError, ValueError, RecursionError) as error:
                others.append(f"{name}: {' '.join(str(error).split())}")
    if not found:
        raise EdgePulseError(
            "the release has no YAML file that says how to drive the robot"
            + (f" ({'; '.join(others[:3])})" if others else "")
            + "; publish the policy's folder with --files, with its deploy.yaml or a file like "
            "unitree_rl_gym's g1.yaml"
        )
    if len(found) > 1:
        raise EdgePulseError(
            f"several files say how to drive the robot ({some_names(found)}); publish only one"
        )
    ((name, document),) = found.items()
    try:
        if "joint_ids_map" in document:
            return _from_lab(_convert(document, _LabFile), motors)
        return _from_gym(_convert(document, _GymFile), len(motors))
    except ValueError as error:
        raise EdgePulseError(
            f"{name}: {error}; publish a file that fits the scene (see docs/guides/legged.md)"
        ) from error


@lru_cache(maxsize=8)  # the file seldom changes, and parsing competes with the control loop
def _parse(text: bytes) -> dict[str, Any]:
    if len(text) > MAX_YAML_BYTES:
        raise ValueError(f"it has over {MAX_YAML_BYTES} bytes")
    document = yaml.load(text, _Loader)
    if not (isinstance(document, dict) and document.keys() & {"joint_ids_map", "kps"}):
        raise ValueError("it has neither joint_ids_map nor kps")
    return {str(key): value for key, value in document.items()}


def _convert(value: object, kind: type[_T], where: str = "$") -> _T:
    try:
        return msgspec.convert(value, kind, strict=False)  # PyYAML reads 2e-3 as text
    except msgspec.ValidationError as error:
        raise ValueError(str(error) if where == "$" else f"{where}: {error}") from error


def _sized(name: str, values: _Numbers | None, size: int, default: float = 1.0) -> Floats:
    if not isinstance(values, list):
        return np.full(size, default if values is None else values)
    if len(values) != size:
        raise ValueError(f"{name} has {len(values)} values, and needs {size}")
    return np.array(values, float)


def _ordered(name: str, limits: _Range | None) -> _Range:
    if limits and not limits[0] <= limits[1]:
        raise ValueError(f"{name} is {list(limits)}, and needs the lower limit first")
    return limits or _NO_CLIP


def _from_gym(file: _GymFile, count: int) -> Controller:
    """The file lists no terms. They are those of deploy_mujoco.py, or of legged_gym's robots."""
    if file.num_actions != count:
        raise ValueError(f"num_actions is {file.num_actions}, and the scene has {count} joints")
    if file.simulation_dt and file.control_decimation:
        period_s = file.simulation_dt * file.control_decimation
    elif file.control_dt:
        period_s = file.control_dt
    else:
        raise ValueError("it needs simulation_dt and control_decimation, or control_dt")
    pose = _sized("default_angles", file.default_angles, count)

    def scaled(read: _Read, key: str, size: int) -> Term:
        return Term(read, _sized(key, getattr(file, key), size))

    common = (
        scaled(lambda past: past.angular_velocity, "ang_vel_scale", 3),
        Term(lambda past: past.gravity, np.ones(3)),
        scaled(lambda past: past.command, "cmd_scale", 3),
        scaled(lambda past: past.joint_positions - pose, "dof_pos_scale", count),
        scaled(lambda past: past.joint_velocities, "dof_vel_scale", count),
        Term(lambda past: past.last_action, np.ones(count)),
    )
    size = 9 + 3 * count
    layouts = {
        size: common,
        size + 2: (*common, Term(gait_phase(_GYM_GAIT_PERIOD_S), np.ones(2))),
        size + 3: (scaled(lambda past: past.linear_velocity, "lin_vel_scale", 3), *common),
    }
    if file.num_obs not in layouts:
        raise ValueError(
            f"num_obs is {file.num_obs}, and {count} joints give {size}, or {size + 2} with a "
            f"gait phase, or {size + 3} with the linear velocity"
        )
    scale = _sized("action_scale", file.action_scale, count)
    no_clip = np.tile(_NO_CLIP, (count, 1))
    return Controller(
        period_s,
        file.simulation_dt,
        _sized("kps", file.kps, count),
        _sized("kds", file.kds, count),
        pose,
        layouts[file.num_obs],
        Actions(np.arange(count), scale, pose, no_clip, np.zeros(count, bool)),
    )


def _from_lab(file: _LabFile, motors: Sequence[int]) -> Controller:
    """Gains are listed by motor, and all else in the policy's order."""
    count, mapped = len(motors), file.joint_ids_map
    if len(mapped) != count:
        raise ValueError(f"joint_ids_map has {len(mapped)} joints, and the scene has {count}")
    if missing := sorted(set(motors) - set(mapped)):
        raise ValueError(f"joint_ids_map lacks the scene's motor {missing[0]}")
    joints = np.array([motors.index(motor) for motor in mapped])
    pose = np.empty(count)
    pose[joints] = _sized("default_joint_pos", file.default_joint_pos, count)

    def gains(name: str, values: list[float]) -> Floats:
        if max(motors) < len(values) and max(motors) >= count:  # it lists absent motors too
            return np.array(values)[list(motors)]
        return _sized(name, values, count)[np.argsort(np.argsort(motors))]

    actions = _lab_actions(file, joints)
    terms, is_by_tick = _lab_terms(file, joints, pose, actions)
    stiffness, damping = gains("stiffness", file.stiffness), gains("damping", file.damping)
    return Controller(file.step_dt, None, stiffness, damping, pose, terms, actions, is_by_tick)


def _chosen(name: str, ids: Sequence[int] | None, joints: Indices) -> Indices:
    if ids and not 0 <= min(ids) <= max(ids) < len(joints):
        raise ValueError(f"the joint_ids of {name} must be from 0 to {len(joints) - 1}")
    return joints[list(ids)] if ids else joints


def _lab_actions(file: _LabFile, joints: Indices) -> Actions:
    parts = []
    for name, value in file.actions.items():
        if name not in ("JointPositionAction", "JointVelocityAction"):
            raise ValueError(
                f"the action term {name!r} is neither JointPositionAction nor JointVelocityAction"
            )
        action = _convert(value, _LabAction, name)
        driven = _chosen(name, action.joint_ids, joints)
        size = len(driven)
        clip = [_ordered(f"a clip of {name}", row) for row in action.clip or [_NO_CLIP] * size]
        if len(clip) != size:
            raise ValueError(f"the clip of {name} has {len(clip)} pairs, and needs {size}")
        scale = _sized(f"the scale of {name}", action.scale, size)
        offset = _sized(f"the offset of {name}", action.offset, size, default=0.0)
        is_velocity = np.full(size, name == "JointVelocityAction")
        parts.append((driven, scale, offset, np.array(clip), is_velocity))
    actions = Actions(*map(np.concatenate, zip(*parts, strict=True)))
    if len(set(actions.joints)) < len(actions.joints):
        raise ValueError("the joint_ids of its actions name a joint twice")
    return actions


def _lab_terms(
    file: _LabFile, joints: Indices, pose: Floats, actions: Actions
) -> tuple[tuple[Term, ...], bool]:
    group = file.observations
    if len(group) == 1 and isinstance(only := next(iter(group.values())), dict):
        # One named group, for a model with one input.
        group = only if any(isinstance(v, dict) and "params" in v for v in only.values()) else group
    terms, is_by_tick, is_scaled_first = [], False, False
    for name, value in group.items():
        if name == "use_gym_history":
            is_by_tick = _convert(value, bool, name)
        elif name == "scale_first":  # for the terms below it
            is_scaled_first = _convert(value, bool, name)
        else:
            term = _convert(value or {}, _LabTerm, name)
            read, size = _lab_reader(name, term.params or _Params(), file, joints, pose, actions)
            scale = _sized(f"the scale of {name}", term.scale, size)
            clip = _ordered(f"the clip of {name}", term.clip)
            terms.append(Term(read, scale, clip, term.history_length or 1, is_scaled_first))
    if not terms:
        raise ValueError("observations has no terms")
    if is_by_tick and len({term.history for term in terms}) > 1:
        raise ValueError("use_gym_history needs the same history_length in every term")
    return tuple(terms), is_by_tick


def _lab_reader(
    name: str, params: _Params, file: _LabFile, joints: Indices, pose: Floats, actions: Actions
) -> tuple[_Read, int]:
    ids = params.asset_cfg.get("joint_ids")
    is_list = isinstance(ids, list) and all(isinstance(number, int) for number in ids)
    seen = _chosen(name, ids if is_list else None, joints)  # all joints are written as a slice
    ranges = (file.commands or {}).get(params.command_name, _LabCommand()).ranges
    low, high = np.array([_ordered(axis, ranges.get(axis)) for axis in _AXES]).T
    command: tuple[_Read, int] = lambda past: np.clip(past.command, low, high), 3
    if name == "gait_phase" and params.period is None:
        raise ValueError("gait_phase needs a period in its params")
    readers: dict[str, tuple[_Read, int]] = {
        "base_ang_vel": (lambda past: past.angular_velocity, 3),
        "projected_gravity": (lambda past: past.gravity, 3),
        "velocity_commands": command,
        "keyboard_velocity_commands": command,
        "joint_pos": (lambda past: past.joint_positions[:, seen], len(seen)),
        "joint_pos_rel": (lambda past: past.joint_positions[:, seen] - pose[seen], len(seen)),
        "joint_vel_rel": (lambda past: past.joint_velocities[:, seen], len(seen)),
        "last_action": (lambda past: past.last_action[:, actions.joints], len(actions.joints)),
        "gait_phase": (gait_phase(params.period or 1.0), 2),
    }
    if name not in readers:
        raise ValueError(f"the observation term {name!r} is not one of {', '.join(readers)}")
    return readers[name]
