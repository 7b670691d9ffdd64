"""Which recurrent state a walking G1's next policy should start with.

    python -m benchmarks.swap_state POLICY SCENE [--moments 40] [--shove 0]

At each moment the simulation is copied, and every successor takes over in every way.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from benchmarks import g1, rig
from edge_pulse import Release
from edge_pulse_device.policies import Policy, load_policy
from edge_pulse_device.state_transfer import HISTORY_TICKS, StateTransfer
from edge_pulse_sims.legged.robot import LeggedRobot, make_robot

FOLLOWED_TICKS = 75
WAYS = ("zero", "carry", "warm", "agent")
LATE_TICKS = (1, 2, 5, 20)
CPU_S: dict[str, list[float]] = defaultdict(list)


class Kind(NamedTuple):
    noise: float
    is_permuted: bool = False
    has_other_layout: bool = False


KINDS = {
    "1% noise": Kind(0.01),
    "10% noise": Kind(0.1),
    "20% noise": Kind(0.2),
    "units permuted": Kind(0, True),
    "units permuted, 10% noise": Kind(0.1, True),
    "units and inputs permuted": Kind(0, True, True),
}


class Walk(NamedTuple):
    robot: LeggedRobot
    policy: Policy
    observations: list[Any]
    transfer: StateTransfer


def timed(method: Callable[..., Any], *arguments: object) -> Any:
    began_s = time.thread_time()
    result = method(*arguments)
    CPU_S[method.__name__].append(time.thread_time() - began_s)
    return result


def policy_of(files: g1.Files, robot: LeggedRobot) -> Policy:
    release = Release(1, "", {}, files, {})
    return load_policy(release, allow_torchscript=True, observation_size=robot.observation_size)


def walk_until_swap(robot: LeggedRobot, policy: Policy, rng: np.random.Generator) -> Walk:
    walk = Walk(robot, policy, [], StateTransfer())
    robot.reset(int(rng.integers(2**31)))
    policy.reset()
    for _ in range(rng.integers(125, 205)):  # two whole strides to choose from
        walk.observations.append(observation := np.float32(robot.observe()))
        timed(walk.transfer.record, policy, observation, action := policy(observation))
        rig.require(not robot.step(action).fell, "the original policy fell")
    return walk


def start(new: Policy, way: str, walk: Walk, late: int = 0) -> str:
    """Set its state, and return how."""
    new.reset()
    if way == "carry":
        new.state = walk.policy.state
    elif way == "warm":
        for observation in walk.observations[-HISTORY_TICKS - late : -late or None]:
            new(observation)
    elif way == "agent":
        transfer = deepcopy(walk.transfer)
        timed(transfer.rehearse, new)
        new.reset()
        return timed(transfer.start, new)
    return way


def follow(robot: LeggedRobot, new: Policy, inputs: Any, shove: Any) -> tuple[Any, bool]:
    """Its first action, and whether the robot fell."""
    robot, actions = deepcopy(robot), []
    robot._scene._data.qvel[:2] += shove
    for _ in range(FOLLOWED_TICKS):
        actions.append(new(robot.observe()[inputs]))
        if robot.step(actions[-1]).fell:
            return actions[0], True
    return actions[0], False


def main() -> None:
    parser = g1.parser_for(__doc__)
    parser.add_argument("--moments", type=int, default=40)
    parser.add_argument("--shove", type=float, default=0, help="m/s, at the swap, in any direction")
    args = parser.parse_args()
    files, rng = g1.read(args.policy), np.random.default_rng(args.seed)
    robot = make_robot(str(args.scene))
    robot.use_settings(settings := robot.settings_for(Release(1, "", {}, files, {})))
    old, same_order = policy_of(files, robot), np.arange(robot.observation_size)
    jumps: dict[tuple[str, str], list[float]] = defaultdict(list)
    falls: Counter[tuple[str, str]] = Counter()
    chosen: dict[str, Counter[str]] = defaultdict(Counter)
    for _ in range(args.moments):
        walk, angle = walk_until_swap(robot, old, rng), rng.uniform(0, 2 * np.pi)
        shove, state = args.shove * np.array([np.cos(angle), np.sin(angle)]), old.state
        unswapped, fell = follow(robot, old, same_order, shove)
        old.state = state
        falls["no swap", ""] += fell
        for name, kind in KINDS.items():
            inputs = rng.permutation(same_order) if kind.has_other_layout else same_order
            new = policy_of(g1.successor(files, rng, kind.noise, kind.is_permuted, inputs), robot)
            followed = {}  # the simulation repeats exactly from the same state
            for way, late in (*((way, 0) for way in WAYS), *(("warm", n) for n in LATE_TICKS)):
                how, key = start(new, way, walk, late), (name, f"{late} late" if late else way)
                if way == "agent":
                    chosen[name][how] += 1
                if late:
                    action = new(robot.observe()[inputs])
                else:
                    first = b"".join(array.tobytes() for array in new.state.values())
                    if first not in followed:
                        followed[first] = follow(robot, new, inputs, shove)
                    action, fell = followed[first]
                    falls[key] += fell
                jumps[key].append(np.abs((action - unswapped) * settings.actions.scale).max())
    print(f"{args.moments} moments; {falls['no swap', '']} falls with no swap")
    for (name, way), values in jumps.items():
        fell_text = f", {falls[name, way]} falls" if way in WAYS else ""
        choices = f" {dict(chosen[name])}" if way == "agent" else ""
        print(
            f"{name}, {way}: jump {np.median(values):.3f} rad, at most {max(values):.3f}"
            f"{fell_text}{choices}"
        )
    for name, values in CPU_S.items():
        print(f"{name}: {np.median(values) * 1e3:.3f} ms of CPU, at most {max(values) * 1e3:.3f}")


if __name__ == "__main__":
    rig.run(main)
