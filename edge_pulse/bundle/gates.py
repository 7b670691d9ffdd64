"""What a release must pass before it may drive a robot, shipped in it as `gates.json`."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from numbers import Real
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from edge_pulse.bundle.floats import has_nan
from edge_pulse.bundle.release import Release
from edge_pulse.bundle.versioned_json import parse_versioned
from edge_pulse.containers.split import tensors_in
from edge_pulse.errors import EdgePulseError

GATES_FILE = "gates.json"
GATES_FORMAT = 1
MAX_PROBES = 16
MAX_GATES_BYTES = 4 * 2**20

_REVISION = re.compile(r"(.+?)(-v\d+)?", re.DOTALL)

_Rows = NDArray[np.float32]


# An unknown field is refused, since it could be a gate.
class _GatesFile(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    format: int
    robot: str | None = None
    joints: list[str] | None = None
    tolerance: float = 1e-3
    observations: list[list[float]] | None = None
    actions: list[list[float]] | None = None


@dataclass(frozen=True, eq=False)
class Gates:
    """Which robot a policy is for, and probes: observations with the trainer's actions for them.

    The first 16 probes are kept. A device replays them in order from a reset policy, and each
    action must be within `tolerance * max(1, |action|)` of the trainer's.
    """

    robot: str | None = None
    joints: Sequence[str] | None = None
    observations: ArrayLike | None = field(default=None, repr=False)
    actions: ArrayLike | None = field(default=None, repr=False)
    tolerance: float = 1e-3

    def __post_init__(self) -> None:
        tolerance: object = self.tolerance
        if not isinstance(tolerance, Real) or not 1e-9 <= float(tolerance) <= 1e9:
            raise EdgePulseError(f"the tolerance is {tolerance!r}; use a number such as 1e-3")
        checked: dict[str, object] = {"tolerance": float(tolerance)}
        if self.robot is not None:
            checked["robot"] = _checked_name("robot", self.robot)
        if self.joints is not None:
            checked["joints"] = _checked_joints(self.joints)
        if self.observations is not None or self.actions is not None:
            checked |= _checked_probes(self.observations, self.actions)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def to_json(self) -> bytes:
        file = _GatesFile(GATES_FORMAT, self.robot, list(self.joints or ()) or None)
        if self.observations is not None:
            # Actions change with every patch, so they keep only the digits that the check needs.
            decimals = math.ceil(1 - math.log10(self.tolerance))
            file.actions = _shortest(np.round(np.asarray(self.actions, np.float64), decimals))
            file.observations = _shortest(self.observations)
            file.tolerance = self.tolerance
        text = msgspec.json.encode(file)
        if len(text) > MAX_GATES_BYTES:
            raise EdgePulseError(
                f"the gates take {len(text)} bytes and the limit is {MAX_GATES_BYTES}; "
                "give fewer probes"
            )
        return text


def parse_gates(text: bytes) -> Gates:
    if len(text) > MAX_GATES_BYTES:
        raise EdgePulseError(f"{GATES_FILE} is over {MAX_GATES_BYTES} bytes; give fewer probes")
    try:
        file = parse_versioned({GATES_FORMAT: _GatesFile}, text, "it")
        return Gates(file.robot, file.joints, file.observations, file.actions, file.tolerance)
    except EdgePulseError as error:
        raise EdgePulseError(f"cannot read {GATES_FILE}: {error}") from error


def check_release(
    release: Release,
    *,
    robot: str | None = None,
    joints: Sequence[str] | None = None,
    policy: Callable[[NDArray[np.float32]], Any] | None = None,
) -> None:
    """Raise EdgePulseError with the reason if `release` must not run on this robot.

    `robot` and `joints` are compared where the release states them too. `policy` takes one
    observation and is given the release's probes; its `reset()`, if any, runs before and after.
    """
    own = Gates(robot, joints)
    gates = parse_gates(release.files[GATES_FILE]) if GATES_FILE in release.files else Gates()
    if gates.robot and own.robot and not _is_same_robot(gates.robot, own.robot):
        raise EdgePulseError(
            f"the release is for the robot {gates.robot!r} and this one is {own.robot!r}; "
            "publish a policy trained for this robot"
        )
    if gates.joints and own.joints:
        _compare_joints(gates.joints, own.joints)
    require_no_nan(release.weights, release.files)
    if policy is not None and gates.observations is not None:
        reset = getattr(policy, "reset", lambda: None)
        reset()
        try:
            _replay(gates, policy)
        finally:
            reset()


def require_no_nan(weights: Mapping[str, NDArray[Any]], files: Mapping[str, bytes]) -> None:
    """An infinity passes: a Publisher ships one only on purpose, as an open limit or a mask."""
    for name, array in weights.items():
        if has_nan(array):
            raise EdgePulseError(f"tensor {name!r} holds a NaN; training has diverged")
    for file in files:
        for name, array in tensors_in(file, files):
            # A scalar NaN is a graph's constant, as in a Where.
            if array.ndim and has_nan(array):
                what = f"tensor {name!r:.200}" if name else "a tensor"
                raise EdgePulseError(
                    f"{what} of shape {array.shape} in {file} holds a NaN; training has diverged"
                )


def _is_same_robot(first: str, second: str) -> bool:
    """`Hopper` stands for every `Hopper-vN`, but two revisions of hardware stay apart."""
    a, b = (_REVISION.fullmatch(name.casefold()) for name in (first, second))
    return bool(a and b and a[1] == b[1] and (a[2] == b[2] or not (a[2] and b[2])))


def _compare_joints(wanted: Sequence[str], own: Sequence[str]) -> None:
    for number, pair in enumerate(zip_longest(wanted, own, fillvalue=""), start=1):
        if pair[0].casefold() != pair[1].casefold():
            theirs, ours = (repr(name) if name else "absent" for name in pair)
            raise EdgePulseError(
                f"joint {number} is {theirs} in the release and {ours} on this robot; publish a "
                f"policy with the robot's joint order (the release has {', '.join(wanted)}; "
                f"the robot has {', '.join(own)})"
            )


def _replay(gates: Gates, policy: Callable[[_Rows], Any]) -> None:
    observations, actions = np.asarray(gates.observations), np.asarray(gates.actions)
    size = getattr(policy, "observation_size", observations.shape[1])
    if size != observations.shape[1]:
        raise EdgePulseError(
            f"the probes have {observations.shape[1]} inputs and the policy wants {size}; "
            "take them from the policy that is published"
        )
    for number, (observation, expected) in enumerate(zip(observations, actions, strict=True), 1):
        action = _float32(policy(observation.copy())).reshape(-1)
        if action.size != expected.size:
            raise EdgePulseError(
                f"the probes have {expected.size} actions and the policy gives {action.size}; "
                "take them from the policy that is published"
            )
        errors = np.abs(action.astype(np.float64) - expected) / np.maximum(1, np.abs(expected))
        if not (errors <= gates.tolerance).all():
            worst = int(np.argmax(errors))
            order = "; it is recurrent, so probes must be an episode's first steps, in order"
            raise EdgePulseError(
                f"on probe {number}, action {worst + 1} is {action[worst]:.6g} here and "
                f"{expected[worst]:.6g} in the trainer, beyond the tolerance of "
                f"{gates.tolerance:g}; check the activation, normaliser and limits, and allow "
                "for any rounding of the published weights"
                + (order if _is_recurrent(policy) else "")
            )


def _is_recurrent(policy: object) -> bool:
    state = getattr(policy, "state", None)
    return isinstance(state, dict) and bool(state)


def _checked_name(kind: str, name: object) -> str:
    if not isinstance(name, str) or not name.strip() or not name.strip().isprintable():
        raise EdgePulseError(f"{name!r} cannot name a {kind}; use printable text")
    return unicodedata.normalize("NFC", name.strip())


def _checked_joints(joints: object) -> tuple[str, ...]:
    if isinstance(joints, str | bytes | set | frozenset) or not isinstance(joints, Iterable):
        raise EdgePulseError(f"the joints are {joints!r}; give a list of their names, in order")
    return tuple(_checked_name("joint", joint) for joint in joints)


def _checked_probes(observations: object, actions: object) -> dict[str, _Rows]:
    if observations is None or actions is None:
        raise EdgePulseError("probes need both observations and actions; give both or neither")
    inputs, outputs = _rows("observations", observations), _rows("actions", actions)
    if len(inputs) != len(outputs):
        raise EdgePulseError(
            f"the probes have {len(inputs)} observations and {len(outputs)} actions; "
            "give one row of each per probe"
        )
    return {"observations": inputs[:MAX_PROBES].copy(), "actions": outputs[:MAX_PROBES].copy()}


def _rows(kind: str, values: object) -> _Rows:
    try:
        rows = np.atleast_2d(_float32(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise EdgePulseError(f"the probes' {kind} must be rows of numbers: {error}") from error
    if rows.ndim != 2 or not rows.size:
        raise EdgePulseError(f"the probes' {kind} have shape {rows.shape}; give one row per probe")
    if not np.isfinite(rows[:MAX_PROBES]).all():
        raise EdgePulseError(f"the probes' {kind} are not all finite; has training diverged?")
    return rows


def _float32(values: Any) -> _Rows:
    if hasattr(values, "detach"):  # a torch tensor, on any device
        values = values.detach().float().cpu().numpy()
    with np.errstate(over="ignore"):
        return np.asarray(values, dtype=np.float32)


def _shortest(rows: ArrayLike) -> list[list[float]]:
    """The fewest digits that read back as the same float32."""
    return [[float(str(value)) for value in row] for row in _float32(rows)]
