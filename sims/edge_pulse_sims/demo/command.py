"""Train a policy while three simulated robots follow it over faulty links.

Starts a broker, a learner and three agents, and shows them live. At the end it compares every
robot's stored release with the learner's, and writes an HTML report. It needs no network.
"""

import argparse
import math
from pathlib import Path

from edge_pulse import Broker, EdgePulseError
from edge_pulse.cli.options import add_rounding_arguments, broker_from, whole_number
from edge_pulse.extras import require_extra
from edge_pulse_sims.demo.plan import MIN_STEPS, STEPS_PER_UPDATE, Plan

# Trained much longer, the cheetah runs so fast that it flips over in some episodes.
_DEFAULT_STEPS = 60 * STEPS_PER_UPDATE
_ACTION_ERROR = 0.01
_MAX_STEPS = 10_000_000
_MAX_SEED = 2**31 - 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--steps",
        type=whole_number(MIN_STEPS, _MAX_STEPS),
        default=_DEFAULT_STEPS,
        metavar="N",
        help=f"training steps; every {STEPS_PER_UPDATE} make a release (default: %(default)s)",
    )
    add(
        "--out",
        type=Path,
        default=Path("demo-output"),
        metavar="DIR",
        help="each run makes a new folder DIR/run-N (default: %(default)s)",
    )
    add("--video", action="store_true", help="put clips of before and after in the report")
    add(
        "--seed",
        type=whole_number(0, _MAX_SEED),
        default=0,
        metavar="N",
        help="seeds the learner, the robots and the links (default: %(default)s)",
    )
    add_rounding_arguments(parser, default=f"--action-error {_ACTION_ERROR}")
    add(
        "--speed",
        type=whole_number(1, 1000),
        default=15,
        metavar="FACTOR",
        help="the robots' multiple of real time (default: %(default)s)",
    )
    add = parser.add_argument_group("your own broker").add_argument
    add(
        "--broker",
        metavar="URL",
        help="mqtt:// or ws://; TLS cannot pass the links, as its host name would not match "
        "(default: start Mosquitto if it is on PATH, else amqtt, on loopback)",
    )
    add("--username", help="used by the learner and every robot")
    add("--password-file", type=Path, metavar="PATH", help="a file that holds the password")
    parser.set_defaults(ca_file=None, cert_file=None, key_file=None, mqtt_version="auto")


def run(args: argparse.Namespace) -> int:
    require_extra("cloud,sims", "torch", "gymnasium", "mujoco", "rich")
    from edge_pulse_sims.demo.session import run_demo

    steps = math.ceil(args.steps / STEPS_PER_UPDATE) * STEPS_PER_UPDATE
    action_error = None if args.precision else args.action_error or _ACTION_ERROR
    plan = Plan(steps, args.seed, args.precision or "exact", args.speed, action_error)
    return run_demo(plan, _broker(args), args.password_file, args.out.expanduser(), args.video)


def _broker(args: argparse.Namespace) -> Broker | None:
    if args.broker is not None:
        return broker_from(args)
    if args.username or args.password_file:
        raise EdgePulseError("a login is for your own broker; add --broker, or leave it out")
    return None
