"""Replays rounds of training over throttled links, and times how long the learner waits.

The broker, links, Publisher, Subscribers and uploads are real. Computation is replayed as sleep.
Payloads are random bytes of the recorded sizes, so the transport can shrink no format's.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, median

import msgspec
import numpy as np
import torch

from edge_pulse import EdgePulseError, Publisher, Subscriber, Uploads
from edge_pulse.budget import ActionBudget
from edge_pulse.bundle.experience import Segment, encode_segment
from edge_pulse.bundle.precision import Precision
from edge_pulse_cloud.estimate.baselines import Weights
from edge_pulse_cloud.learner.batch import Batch
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_sims.bench import folder, timing
from edge_pulse_sims.bench.paper.plan import FORMATS, ROBOT_RATE, PaperPlan
from edge_pulse_sims.bench.paper.trainers import ppo_config
from edge_pulse_sims.bench.plan import BUDGET_LABEL, MAX_ERROR
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.sites import new_site

_TIMEOUT_S = 120.0


class Script(msgspec.Struct, frozen=True):
    """What one round costs, apart from the network."""

    learn_s: float
    encode_s: float  # With the rounding of the published copy.
    apply_s: float
    down_bytes: int
    up_bytes: int  # From each robot.


class Round(msgspec.Struct, frozen=True):
    """Wall times, and the bytes that crossed one robot's link."""

    learning_s: float
    down_s: float  # Until every robot holds the release.
    up_s: float  # From then, until the learner has every robot's experience.
    link_bytes: float


class Replay(msgspec.Struct, frozen=True):
    mbit_per_s: float
    rounds: list[Round]
    load_average: float

    def percent(self, with_uplink: bool) -> float:
        wall_s = sum(r.learning_s + r.down_s + with_uplink * r.up_s for r in self.rounds)
        return 100 * sum(r.learning_s for r in self.rounds) / wall_s


# Both by published copy, then by format.
Scripts = dict[str, dict[str, Script]]
Replays = dict[str, dict[str, list[Replay]]]


def record(start: Path, plan: PaperPlan, path: Path) -> None:
    """Trains PPO for a few rounds, and records what one round costs in each format."""
    state, budget = torch.load(start, weights_only=True), ActionBudget(MAX_ERROR)
    releases: dict[str, list[Weights]] = {"exact": [], "bf16": [], BUDGET_LABEL: []}
    rounding_s: dict[str, list[float]] = {copy: [] for copy in releases}
    learn_s, up_bytes = [], []
    with Learner(ppo_config(plan.width, ROBOT_RATE, plan), "cpu", state) as learner:

        def published(copy: str) -> Weights:
            if copy == BUDGET_LABEL:
                return Precision("exact").prepare(budget(learner.actor, learner.observations))
            return Precision(copy).prepare(learner.actor.state_dict())

        for _ in range(plan.settling_rounds + plan.replayed_rounds):
            batch = learner.collect()
            up_bytes.append(fmean(map(len, _uploads(batch, plan.robots))))
            started_s = time.process_time()
            learner.learn(batch)
            learn_s.append(time.process_time() - started_s)
            for copy in releases:
                started_s = time.process_time()
                weights = published(copy)
                rounding_s[copy].append(time.process_time() - started_s)
                releases[copy].append({name: array.copy() for name, array in weights.items()})

    last = slice(-plan.replayed_rounds, None)
    scripts: Scripts = {}
    for copy, weights_by_round in releases.items():
        workload = timing.measure(plan.task, copy, weights_by_round[last.start - 1 :], FORMATS)
        scripts[copy] = {
            FORMATS[label]: Script(
                median(learn_s),
                fmean(rounding_s[copy][last]) + cost.encode.cpu_s,
                cost.apply.cpu_s,
                round(cost.patch_bytes),
                round(fmean(up_bytes[last])),
            )
            for label, cost in workload.costs.items()
        }
    folder.save(path, scripts)


def _uploads(batch: Batch, robots: int) -> list[bytes]:
    """The batch as that many robots would upload it, in equal shares."""
    cut_off = batch.truncated.clone()
    cut_off[-1] = True
    columns = (
        batch.observations,
        batch.actions,
        batch.log_probs,
        batch.rewards,
        batch.terminated,
        cut_off,
        batch.next_observations,
    )
    shares = (np.array_split(c.transpose(0, 1).flatten(0, 1).numpy(), robots) for c in columns)
    uploads = []
    for *steps, terminated, truncated, following in zip(*shares, strict=True):
        observations, actions, log_probs, rewards = steps
        truncated[-1] = True
        segment = Segment(
            bytes(32).hex(),
            observations,
            actions,
            log_probs,
            rewards,
            terminated,
            truncated,
            following[terminated | truncated],
            np.empty(0, np.float32),
        )
        uploads.append(encode_segment(segment))
    return uploads


def measure(script: Script, plan: PaperPlan) -> list[Replay]:
    def profile(mbit_per_s: float) -> LinkProfile:
        return LinkProfile("throttled", mbit_per_s * 1e6, mbit_per_s * 1e6, plan.link_delay_s)

    replays = []
    with ExitStack() as stack:
        fleet = _Fleet(stack, plan.robots, profile(max(plan.links_mbit_per_s)))
        fleet.play(script)  # Connecting and the first boot are not counted.
        time.sleep(plan.publisher_warm_up_s)
        for mbit_per_s in sorted(plan.links_mbit_per_s, reverse=True):
            for link in fleet.links:
                link.set_profile(profile(mbit_per_s))
            rounds = [fleet.play(script) for _ in range(plan.replayed_rounds)]
            replays.append(Replay(mbit_per_s, rounds, os.getloadavg()[0]))
    return replays[::-1]


class _Fleet:
    def __init__(self, stack: ExitStack, size: int, profile: LinkProfile) -> None:
        enter = stack.enter_context
        site, broker = enter(new_site(size, encrypt=True)), enter(LocalBroker("mosquitto"))
        self.links = [enter(FaultyLink("127.0.0.1", broker.port, profile)) for _ in range(size)]
        self._publisher = enter(Publisher(site.fleet, broker.url))
        self._uploads = enter(Uploads(site.fleet, broker.url))
        pairs = zip(site.devices, self.links, strict=True)
        self._robots = [enter(Subscriber(device, link.url)) for device, link in pairs]

    def play(self, script: Script) -> Round:
        payload, experience = os.urandom(script.down_bytes), os.urandom(script.up_bytes)
        # A new name each time, so that the codec does not even try a patch.
        name = os.urandom(4).hex()
        link_bytes, started_s = self._link_bytes(), time.monotonic()
        time.sleep(script.learn_s)
        learnt_s = time.monotonic()
        time.sleep(script.encode_s)
        version = self._publisher.publish({name: np.frombuffer(payload, np.uint8)}).version

        def act(robot: Subscriber) -> float:
            release = robot.wait(version - 1, _TIMEOUT_S)
            if release.weights[name].tobytes() != payload:
                raise EdgePulseError(f"release {version} arrived changed; this is a bug")
            time.sleep(script.apply_s)
            applied_s = time.monotonic()
            robot.upload(release, experience)
            return applied_s

        with ThreadPoolExecutor(len(self._robots)) as pool:
            applied_s = max(pool.map(act, self._robots))
        for _ in self._robots:
            upload = self._uploads.get(_TIMEOUT_S)
            if upload is None or (upload.version, upload.data) != (version, experience):
                raise EdgePulseError(f"an upload for release {version} is missing or changed")
        return Round(
            learnt_s - started_s,
            applied_s - learnt_s,
            time.monotonic() - applied_s,
            self._link_bytes() - link_bytes,
        )

    def _link_bytes(self) -> float:
        return fmean(link.bytes_down + link.bytes_up for link in self.links)
