"""Runs one `train --from-fleet --lockstep` twice: with patches, and with full snapshots alone."""

import hashlib
import math
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import msgspec

from edge_pulse.errors import EdgePulseError
from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse_cloud.training import checkpoints
from edge_pulse_sims.bench.paper.plan import PaperPlan
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.processes import Child

_PATCHES, _SNAPSHOTS = WAYS = ("patches, on links that are cut", "full snapshots, on clean links")
_CLEAR_LINK = LinkProfile("clear", math.inf, math.inf)
_CUT_EVERY_BYTES = (200_000, 600_000)
_MOST_S_PER_ROUND = 120
# The baseline is no feature of the product, so its learner is told that no device holds anything.
_SNAPSHOTS_ONLY = """
from edge_pulse.catalogue.releases import Releases
route = Releases.route
Releases.route = lambda releases, base, version: route(releases, b"", version)
"""
_COMMAND = "import edge_pulse.__main__"


class Outcome(msgspec.Struct, frozen=True):
    """The counts are totals over the robots."""

    digest: str  # Of the learner's last actor, critic, noise and scales.
    patches: int
    snapshots: int
    reconnections: int


def measure(way: str, plan: PaperPlan) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="edge-pulse-bench-") as scratch:
        folder = Path(scratch)
        robots = [f"robot-{number}" for number in range(plan.robots)]
        agents = _train(way, plan, folder, robots)
        events = [event for agent in agents for event in agent.events()]
        model = checkpoints.load(folder / "learner.pt").learner["model"]
    totals = [event for event in events if event["event"] == "stopped"]
    return Outcome(
        hashlib.sha256(b"".join(model[k].numpy().tobytes() for k in sorted(model))).hexdigest(),
        sum(total["patches"] for total in totals),
        sum(total["snapshots"] for total in totals),
        sum(event["event"] == "connected" for event in events) - len(robots),
    )


def _train(way: str, plan: PaperPlan, folder: Path, robots: list[str]) -> list[Child]:
    with ExitStack() as stack:

        def start(name: str, *arguments: object) -> Child:
            code = _SNAPSHOTS_ONLY * (way == _SNAPSHOTS) + _COMMAND
            command = [sys.executable, "-c", code, *map(str, arguments), "--json"]
            env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            return stack.enter_context(Child(command, folder / f"{name}.log", env=env))

        fleet, agents = folder / "fleet", []
        init_fleet(fleet, encrypt=True)
        broker = stack.enter_context(LocalBroker("mosquitto"))
        for number, robot in enumerate(robots):
            enroll_device(fleet, robot, folder / robot)
            cuts = _CUT_EVERY_BYTES if way == _PATCHES else None
            link = FaultyLink("127.0.0.1", broker.port, _CLEAR_LINK, number, cuts)
            options = ["--identity", folder / robot, "--broker", stack.enter_context(link).url]
            options += ["--robot", f"gym:{plan.task}", "--speed", "max", "--explore"]
            agents.append(start(robot, "agent", *options))
        settings = {
            "fleet": fleet,
            "broker": broker.url,
            "lockstep": len(robots),
            "steps": plan.lockstep_rounds * plan.rollout_steps,
            "seed": plan.seed,
            "rollout-steps": plan.rollout_steps,
            "minibatch-size": plan.minibatch_size,
            "epochs": plan.epochs,
            "device": "cpu",
            "checkpoint": folder / "learner.pt",
        }
        flags = (f"--{name}={value}" for name, value in settings.items())
        learner = start("learner", "train", plan.task, "--from-fleet", *flags)
        _wait(learner, agents, _MOST_S_PER_ROUND * plan.lockstep_rounds)
    return agents


def _wait(learner: Child, agents: list[Child], timeout_s: float) -> None:
    ends_s = time.monotonic() + timeout_s
    while learner.exit_code != 0:
        for child in (learner, *agents):
            if child.exit_code is not None and learner.exit_code != 0:
                raise EdgePulseError(f"a process of the lockstep run failed:\n{child.log_tail()}")
        if time.monotonic() > ends_s:
            raise EdgePulseError(f"the lockstep run did not finish:\n{learner.log_tail()}")
        time.sleep(0.1)
