"""Receive releases on a device, and drive a robot with them.

The agent boots from its last good release, with or without a network, and holds the robot while it
has none. Without --robot it keeps the newest release as plain files in DEVICE_DIR/current/, for a
runtime of your own.
"""

import argparse
import gc
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edge_pulse import Subscriber
from edge_pulse.bundle.gates import Gates
from edge_pulse.cli.options import add_broker_arguments, broker_from, number, whole_number
from edge_pulse.cli.signals import stop_signals
from edge_pulse.codec import DEFAULT_MAX_BYTES
from edge_pulse.disk import FileLock
from edge_pulse.errors import EdgePulseError
from edge_pulse.keys.folders import load_device
from edge_pulse.names import checked_name, escaped
from edge_pulse.protocol.device.reporter import ReportTiming
from edge_pulse_device.agent import Runner, run_agent
from edge_pulse_device.control_loop import HANG_TIMEOUT_S, WINDOW_STEPS, LoopSettings
from edge_pulse_device.driver import Driver
from edge_pulse_device.event_log import event_log
from edge_pulse_device.external.current_folder import CurrentFolder
from edge_pulse_device.external.handover import HEALTH_EVERY_S, Handover, HealthWatch
from edge_pulse_device.external.update_command import UpdateCommand
from edge_pulse_device.guarded_robot import open_robot
from edge_pulse_device.probation import PROBATION_S
from edge_pulse_device.timed_calls import exiting_past_hangs

# How long another thread may keep the interpreter from the control loop. The loop can wait that
# long after every NumPy call that lets go of it, so Python's own 5 ms would add up to a tick.
SWITCH_INTERVAL_S = 0.0002

_LOOP_OPTIONS = (
    "episodes",
    "speed",
    "swap",
    "seed",
    "window",
    "explore",
    "share_observations",
    "hang_timeout",
    "allow_torchscript",
)
_HANDOVER_OPTIONS = (
    "on_update",
    "validate",
    "update_timeout",
    "current",
    "health_command",
    "health_every",
)
_UPDATE_TIMEOUT_S = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--identity",
        required=True,
        type=Path,
        metavar="DEVICE_DIR",
        help="the folder made by `edge-pulse enroll`; releases are stored in it",
    )
    add_broker_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON event a line")
    parser.add_argument(
        "--stats-every",
        type=number(0.05, 86_400),
        default=30.0,
        metavar="SECONDS",
        help="time between two stats events (default: 30)",
    )
    parser.add_argument(
        "--max-release-bytes",
        type=whole_number(1),
        default=DEFAULT_MAX_BYTES,
        metavar="N",
        help="reject larger releases (default: 4 GiB)",
    )
    parser.add_argument(
        "--max-bytes-per-second",
        type=whole_number(1),
        metavar="N",
        help="cap the average download rate (default: no cap)",
    )
    parser.add_argument(
        "--report-every",
        type=number(0.5, 86_400),
        default=ReportTiming.every_s,
        metavar="SECONDS",
        help=f"time between two reports to the cloud (default: {ReportTiming.every_s:g})",
    )
    parser.add_argument(
        "--stale-after",
        type=number(3, 31_536_000),
        default=ReportTiming.stale_after_s,
        metavar="SECONDS",
        help="say so after this long without proof of being up to date "
        f"(default: {ReportTiming.stale_after_s:g})",
    )
    parser.add_argument(
        "--probation",
        type=number(0, 31_536_000),
        metavar="SECONDS",
        help="a new release that fails before it has driven this long, in the robot's time, is "
        f"replaced by the last good one; 0 turns that off (default: {PROBATION_S:g})",
    )
    _add_gate_arguments(parser)
    _add_robot_arguments(parser)
    _add_handover_arguments(parser)


def _add_gate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("rejecting releases for other robots").add_argument
    add("--robot-id", metavar="NAME", help="this robot's kind (default: the robot's own identity)")
    add(
        "--joints",
        nargs="+",
        metavar="A,B,...",
        help="its joints, in the order of its actions (default: the robot's own joint_names)",
    )


def _add_robot_arguments(parser: argparse.ArgumentParser) -> None:
    robot = parser.add_argument_group("driving a robot")
    robot.add_argument(
        "--robot", metavar="SPEC", help="gym:ID, mujoco:SCENE.xml, or module:factory for your own"
    )
    robot.add_argument(
        "--swap",
        type=str.lower,
        choices=("step", "episode"),
        help="when a new policy takes over: at the next step (default) or the next episode",
    )
    robot.add_argument(
        "--episodes", type=whole_number(1), metavar="N", help="stop after N (default: never)"
    )
    robot.add_argument(
        "--speed",
        type=_speed,
        metavar="max|FACTOR",
        help="for simulators: a multiple of real time (default: 1)",
    )
    robot.add_argument("--seed", type=whole_number(0), metavar="N", help="seeds the first reset")
    robot.add_argument(
        "--explore",
        action="store_true",
        default=None,
        help="add random noise to the actions when a release asks for it, and upload the "
        "experience for `train --from-fleet`",
    )
    robot.add_argument(
        "--share-observations",
        action="store_true",
        default=None,
        help="upload a small sample of what the policy sees, for `--action-error` to go by",
    )
    robot.add_argument(
        "--allow-torchscript",
        action="store_true",
        default=None,
        help="run TorchScript releases, which are code, with the torch that is installed",
    )
    robot.add_argument(
        "--window",
        type=whole_number(1),
        metavar="STEPS",
        help=f"report a longer episode in parts of this length (default: {WINDOW_STEPS})",
    )
    robot.add_argument(
        "--hang-timeout",
        type=number(0.05, 86_400),
        metavar="SECONDS",
        help="hold the robot if a policy takes this long over one action "
        f"(default: {HANG_TIMEOUT_S:g}, or ten control periods if that is longer)",
    )


def _add_handover_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "feeding a runtime of your own, without --robot",
        "A command gets $EDGE_PULSE_RELEASE_FOLDER, _VERSION and _DIGEST, and rejects the release "
        "by failing.",
    ).add_argument
    add("--on-update", metavar="COMMAND", help="a shell command to run after current/ is switched")
    add("--validate", metavar="COMMAND", help="a shell command to run before it is switched")
    add("--health-command", metavar="COMMAND", help="a shell command to run during --probation")
    add(
        "--health-every",
        type=number(0.05, 86_400),
        metavar="SECONDS",
        help=f"time between two runs of it (default: {HEALTH_EVERY_S:g})",
    )
    add(
        "--update-timeout",
        type=number(0.1, 86_400),
        metavar="SECONDS",
        help=f"how long each command may take (default: {_UPDATE_TIMEOUT_S:g})",
    )
    add("--current", type=Path, metavar="PATH", help="use this in place of DEVICE_DIR/current")


def run(args: argparse.Namespace) -> int:
    if args.robot is None and (given := _given(args, _LOOP_OPTIONS)):
        option = next(iter(given)).replace("_", "-")
        raise EdgePulseError(f"--{option} needs a robot; add --robot, or leave it out")
    if args.robot is not None and (given := _given(args, _HANDOVER_OPTIONS)):
        option = next(iter(given)).replace("_", "-")
        raise EdgePulseError(f"--{option} is for an agent without --robot; leave one of them out")
    probation_s = _probation_s(args)
    identity = args.identity.expanduser()
    # Every mistake that can be found without the robot is found before it is touched.
    broker, channel = broker_from(args), checked_name("channel", args.channel)
    joints = [name for name in ",".join(args.joints or ()).split(",") if name.strip()]
    own = Gates(args.robot_id, joints)
    load_device(args.identity)
    with stop_signals() as stopping, event_log(json_lines=args.json), ExitStack() as stack:
        runner: Runner
        if args.robot is None:
            runner = _open_handover(args, own, stopping, stack)
        else:
            stack.enter_context(exiting_past_hangs())  # first, so the robot's exit handlers run
            stack.enter_context(closing(_claim_robot(identity, channel)))
            if args.allow_torchscript and find_spec("torch"):
                # This takes seconds and holds the interpreter, so do it before the robot moves.
                import_module("edge_pulse_device.torchscript_policy")
            robot = open_robot(args.robot)
            favour_control_loop()
            own = Gates(own.robot or robot.identity, own.joints or robot.joint_names)
            settings = LoopSettings(**_given(args, _LOOP_OPTIONS))
            crash_file = identity / f"crash-{escaped(channel)}.txt"
            runner = Driver(robot, own, settings, stopping, crash_file)
        subscribe = partial(
            Subscriber,
            args.identity,
            broker,
            channel,
            max_release_bytes=args.max_release_bytes,
            max_bytes_per_second=args.max_bytes_per_second,
            report_every_s=args.report_every,
            stale_after_s=args.stale_after,
        )
        record_path = identity / f"probation-{escaped(channel)}.json"
        run_agent(runner, subscribe, args.stats_every, probation_s, record_path)
    return 0


def favour_control_loop() -> None:
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    # A full collection holds the interpreter while it visits every object, most of them modules'.
    gc.freeze()


def _probation_s(args: argparse.Namespace) -> float:
    if args.health_every is not None and not args.health_command:
        raise EdgePulseError("--health-every needs --health-command; add it, or leave this out")
    if args.robot is not None or args.health_command:
        return PROBATION_S if args.probation is None else float(args.probation)
    if args.probation:
        raise EdgePulseError("--probation has nothing to judge by; add --robot or --health-command")
    return 0.0


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _open_handover(
    args: argparse.Namespace, own: Gates, stopping: Callable[[], bool], stack: ExitStack
) -> Handover:
    def command(option: str, text: str | None) -> UpdateCommand | None:
        if not text:
            return None
        checked = UpdateCommand(option, text, args.update_timeout or _UPDATE_TIMEOUT_S)
        checked.require_program()
        return checked

    commands = command("--validate", args.validate), command("--on-update", args.on_update)
    check, health = command("--health-command", args.health_command), None
    if check and _probation_s(args):
        health = HealthWatch(check, args.health_every or HEALTH_EVERY_S, stopping)
    folder = CurrentFolder(args.current or args.identity / "current")
    stack.callback(folder.close)
    return Handover(folder, own, *commands, health, stopping)


def _claim_robot(identity: Path, channel: str) -> FileLock:
    """The Subscriber's own lock comes too late to keep a second agent off a moving robot."""
    try:
        lock = FileLock(identity / f"robot-{escaped(channel)}.lock", may_be_read_only=True)
    except OSError as error:
        raise EdgePulseError(
            f"cannot use {identity} ({error.strerror}); it must be writable by this user"
        ) from error
    if not lock.acquire():
        lock.close()
        raise EdgePulseError(
            f"another agent is driving a robot from {identity}; stop it, or enroll a second device"
        )
    return lock


def _speed(text: str) -> float:
    return math.inf if text.lower() == "max" else number(0.001, 1_000_000)(text)
