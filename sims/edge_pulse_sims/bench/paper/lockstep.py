"""Runs one `train --from-fleet --lockstep` twice: with patches, and with full snapshots alone."""

import hashlib
import sys
from contextlib import ExitStack

import msgspec

from edge_pulse_cloud.training import checkpoints
from edge_pulse_sims.bench.paper.plan import PaperPlan
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import CLEAR
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.processes import EDGE_PULSE, Child, flags, start_command
from edge_pulse_sims.sites import Site, new_site

_PATCHES, _SNAPSHOTS = WAYS = ("patches, on links that are cut", "full snapshots, on clean links")
_CUT_EVERY_BYTES = (200_000, 600_000)
_MOST_S_PER_ROUND = 120
# The baseline is no feature of the product, so its learner is told that no device holds anything.
_SNAPSHOTS_ONLY = """
from edge_pulse.catalogue.releases import Releases
route = Releases.route
Releases.route = lambda releases, base, *rest: route(releases, b"", *rest)
import edge_pulse.__main__
"""


class Outcome(msgspec.Struct, frozen=True):
    """The counts are totals over the robots."""

    digest: str  # Of the learner's last actor, critic, noise and scales.
    patches: int
    snapshots: int
    reconnections: int


def measure(way: str, plan: PaperPlan) -> Outcome:
    with new_site(plan.robots, encrypt=True) as site:
        agents = _train(way, plan, site)
        events = [event for agent in agents for event in agent.events()]
        model = checkpoints.load(site.folder / "learner.pt").learner["model"]
    totals = [event for event in events if event["event"] == "stopped"]
    return Outcome(
        hashlib.sha256(b"".join(model[k].numpy().tobytes() for k in sorted(model))).hexdigest(),
        sum(total["patches"] for total in totals),
        sum(total["snapshots"] for total in totals),
        sum(event["event"] == "connected" for event in events) - plan.robots,
    )


def _train(way: str, plan: PaperPlan, site: Site) -> list[Child]:
    program = (sys.executable, "-c", _SNAPSHOTS_ONLY) if way == _SNAPSHOTS else EDGE_PULSE
    cuts = _CUT_EVERY_BYTES if way == _PATCHES else None
    with ExitStack() as stack:
        enter, agents = stack.enter_context, []
        broker = enter(LocalBroker("mosquitto"))
        for number, device in enumerate(site.devices):
            link = enter(FaultyLink("127.0.0.1", broker.port, CLEAR, number, cuts))
            options = flags(identity=device, broker=link.url, robot=f"gym:{plan.task}", speed="max")
            log = device.with_suffix(".log")
            agents.append(enter(start_command(log, "agent", *options, "--explore")))
        options = flags(
            fleet=site.fleet,
            broker=broker.url,
            lockstep=plan.robots,
            steps=plan.lockstep_rounds * plan.rollout_steps,
            seed=plan.seed,
            rollout_steps=plan.rollout_steps,
            minibatch_size=plan.minibatch_size,
            epochs=plan.epochs,
            device="cpu",
            checkpoint=site.folder / "learner.pt",
        )
        words = "train", plan.task, "--from-fleet", *options
        learner = enter(start_command(site.folder / "learner.log", *words, program=program))

        def has_finished() -> bool:
            for agent in agents:
                if agent.exit_code is not None and learner.exit_code != 0:
                    raise agent.failure()
            return learner.exit_code == 0

        learner.wait(has_finished, _MOST_S_PER_ROUND * plan.lockstep_rounds, "finish")
    return agents
