"""Starts the learner, the links and the robots, and follows them to the end."""

import logging
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from edge_pulse import EdgePulseError, Publisher, Release, Subscriber, encode_patch
from edge_pulse.events import emit
from edge_pulse.keys.enrolment import enroll_device
from edge_pulse_cloud.estimate.baselines import dense_bytes, dense_float32_bytes, pulse_patch
from edge_pulse_sims.demo.plan import OUTAGE_ROBOT, ROBOT_LINKS, TASK, Plan
from edge_pulse_sims.demo.record import Cost, RobotRecord, RunRecord
from edge_pulse_sims.demo.upstream import Upstream
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.processes import Child, flags, start_command

_POLL_S = 0.05
# The longest wait for one thing: an update from the learner, or an episode from every robot.
_PATIENCE_S = 120.0
_EPISODE_S = 50.0


class _Robot(NamedTuple):
    record: RobotRecord
    link: FaultyLink
    agent: Child


class _CostMeter:
    """Measures releases in other formats as they appear, and keeps the first and the last.

    An update counts only if both its ends were seen.
    """

    def __init__(self, record: RunRecord) -> None:
        self.first: Release | None = None
        self.last: Release | None = None
        self._record = record
        self._unreported: list[tuple[Release, Release]] = []

    def observe(self, release: Release | None) -> None:
        if release is not None:
            if self.last is not None and release.version == self.last.version + 1:
                self._unreported.append((self.last, release))
            self.first = self.first or release
            self.last = release
        # A release can be in the fleet's folder before the learner has printed its patch's size.
        patch_bytes = {update.version: update.patch_bytes for update in self._record.updates}
        while self._unreported and self._unreported[0][1].version in patch_bytes:
            old, new = self._unreported.pop(0)
            self._record.costs.append(
                Cost(
                    patch=patch_bytes[new.version],
                    pulse=len(pulse_patch(old.weights, new.weights)),
                    compressed_snapshot=len(encode_patch({}, new.weights)),
                    dense=dense_bytes(new.weights),
                    dense_float32=dense_float32_bytes(new.weights),
                )
            )


class DemoRun:
    """One run in `folder`. `show` is called with the record many times a second."""

    def __init__(
        self,
        plan: Plan,
        upstream: Upstream,
        folder: Path,
        fleet: Path,
        show: Callable[[RunRecord], None],
    ) -> None:
        robots = [RobotRecord(name, profile) for name, profile in ROBOT_LINKS.items()]
        self.record = RunRecord(plan, upstream.description, robots)
        self.meter = _CostMeter(self.record)
        self._plan = plan
        self._upstream = upstream
        self._folder = folder
        self._fleet = fleet
        self._show = show
        self._started_s = time.monotonic()
        self._has_trained = False

    def run(self) -> None:
        """Returns, or raises, only when every process that it started has ended."""
        with ExitStack() as stack:
            # Opened before the learner's, this one sends, and still answers when the learner ends.
            self._publisher = stack.enter_context(
                Publisher(self._fleet, broker=self._upstream.broker, history=self._plan.history)
            )
            self._learner = stack.enter_context(self._start_learner())
            self._robots = [
                self._start_robot(stack, robot, seed=self._plan.seed + number)
                for number, robot in enumerate(self.record.robots, start=1)
            ]
            self._run_untrained_policy()
            self._train_through_an_outage()
            self._enter("catching up")
            # A robot that does not make it in time is named by the comparison of digests.
            self._wait_for_episodes()
            self._enter("finished")
        for robot in self.record.robots:
            robot.stored_digest = stored_digest(self._folder / robot.name)

    def _start_learner(self) -> Child:
        error = self._plan.action_error
        options = flags(
            fleet=self._fleet,
            broker=self._upstream.broker.url,
            steps=self._plan.steps,
            seed=self._plan.seed,
            history=self._plan.history,
            checkpoint=self._folder / "checkpoint.pt",
        )
        options += flags(action_error=error) if error else flags(precision=self._plan.precision)
        return self._start("learner", "train", TASK, *options)

    def _start_robot(self, stack: ExitStack, robot: RobotRecord, seed: int) -> _Robot:
        enroll_device(self._fleet, robot.name, self._folder / robot.name)
        link = stack.enter_context(FaultyLink(*self._upstream.address, robot.profile, seed=seed))
        options = flags(
            identity=self._folder / robot.name,
            broker=self._upstream.url_through(link.port),
            robot=f"gym:{TASK}",
            speed=self._plan.speed,
            swap="episode",  # So that each return belongs to one version.
            seed=seed,
        )
        return _Robot(robot, link, stack.enter_context(self._start(robot.name, "agent", *options)))

    def _start(self, name: str, *words: str) -> Child:
        log = self._folder / "logs" / f"{name}.log"
        return start_command(log, *words, *self._upstream.login_flags)

    def _run_untrained_policy(self) -> None:
        self._wait_for_learner(lambda: self.record.version > 0)
        # Otherwise a robot on a slow link would join after the first updates, with no "before".
        self._learner.send_signal(signal.SIGSTOP)
        self._enter("running the untrained policy")
        if not self._wait_for_episodes():
            late = next(robot for robot in self._robots if not robot.record.episodes)
            raise late.agent.failure("did not get to run the first release")
        self._learner.send_signal(signal.SIGCONT)

    def _train_through_an_outage(self) -> None:
        self._enter("training")
        link = next(robot.link for robot in self._robots if robot.record.name == OUTAGE_ROBOT)
        self._wait_for_learner(lambda: self.record.step >= self._plan.outage_starts_at_step)
        link.set_down(True)
        back_at_version = self.record.version + self._plan.outage_releases
        self._wait_for_learner(lambda: self.record.version >= back_at_version)
        link.set_down(False)
        self._wait_for_learner(lambda: False)

    def _wait_for_learner(self, condition: Callable[[], bool]) -> None:
        """Wait until `condition` holds or the learner has finished."""
        while not condition() and not self._has_trained:
            if not self._wait_for_update(self.record.version):
                raise self._learner.failure(f"published nothing for {_PATIENCE_S:.0f} s")

    def _wait_for_update(self, after: int) -> bool:
        return self._wait(lambda: self.record.version > after or self._has_trained, _PATIENCE_S)

    def _wait_for_episodes(self) -> bool:
        """Wait until every robot has run the newest release for a whole episode."""
        return self._wait(
            lambda: all(robot.has_run(self.record.version) for robot in self.record.robots),
            _PATIENCE_S + 2 * _EPISODE_S / self._plan.speed,
        )

    def _wait(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        # Counted in polls, so that time spent suspended is not held against the processes.
        for _ in range(round(timeout_s / _POLL_S)):
            self._poll()
            if condition():
                return True
            time.sleep(_POLL_S)
        return False

    def _enter(self, phase: str) -> None:
        self.record.phase = phase
        self._show(self.record)

    def _poll(self) -> None:
        now_s = self.record.elapsed_s = time.monotonic() - self._started_s
        exit_code = self._learner.exit_code  # Read first, so that no event comes after it.
        events = self._learner.take_events()
        for event in events:
            self.record.note_learner_event(event, now_s)
        if events:
            self.meter.observe(self._publisher.latest)
        for robot, link, agent in self._robots:
            for event in agent.take_events():
                robot.note_event(event, now_s)
            robot.note_link(link.up, now_s)
            robot.bytes_down, robot.bytes_up = link.bytes_down, link.bytes_up
            if agent.exit_code is not None:
                raise agent.failure()
        self._has_trained = exit_code == 0
        if exit_code or (self._has_trained and self.record.step < self._plan.steps):
            raise self._learner.failure()
        self._upstream.check_running()
        self._show(self.record)


def stored_digest(device_folder: Path) -> str | None:
    """The digest of the release that a device would boot from, if it has one."""
    # A port that is held but not listening: the device must not catch up while it is examined.
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        emit("examining", f"opening {device_folder} with no broker, to read its digest")
        url = f"mqtt://127.0.0.1:{nobody.getsockname()[1]}"
        try:
            with Subscriber(device_folder, broker=url) as subscriber:
                return subscriber.current.digest if subscriber.current else None
        except EdgePulseError as error:
            emit("store_error", str(error), logging.ERROR)
            return None
