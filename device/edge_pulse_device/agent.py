"""Joins a Subscriber to a control loop, and leaves the robot safe however the run ends."""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from edge_pulse import Release, Subscriber
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import emit
from edge_pulse_device.control_loop import ControlLoop, LoopSettings, announce_activation
from edge_pulse_device.pacer import STOP_POLL_S
from edge_pulse_device.policies import ReadyPolicy, prepare_policy
from edge_pulse_device.robot import Robot


class Agent:
    """One run of a device. With no `robot` it only receives and stores releases."""

    def __init__(
        self, robot: Robot | None, settings: LoopSettings, stopping: Callable[[], bool]
    ) -> None:
        self._robot = robot
        self._stopping = stopping
        self._newest: ReadyPolicy | None = None
        self._loop: ControlLoop | None = None
        if robot is not None:
            self._loop = ControlLoop(robot, lambda: self._newest, stopping, settings)

    def check(self, release: Release) -> None:
        """The Subscriber's check, which sees a release only once it is stored."""
        if self._robot is not None:
            self._newest = prepare_policy(release, self._robot)

    def run(self, subscribe: Callable[[], Subscriber], stats_every_s: float) -> None:
        """Run until a stop or the last episode. The robot is always held and closed."""
        subscriber, failure = None, None
        try:
            # The robot is left first, since closing the connection can take seconds.
            with ExitStack() as after_robot, _left_safe(self._robot):
                subscriber = after_robot.enter_context(subscribe())
                emit("started", f"started as {subscriber.name}", device=subscriber.name)
                report_stats = partial(self._report, "stats", subscriber)
                after_robot.enter_context(_every(stats_every_s, report_stats))
                if self._loop is None:
                    self._follow(subscriber)
                else:
                    self._loop.run()
        except Exception as error:
            failure = str(error)
            raise
        finally:
            if subscriber is not None:
                self._report("stopped", subscriber, error=failure)

    def _follow(self, subscriber: Subscriber) -> None:
        announced = None
        if subscriber.current is None:
            emit("waiting", "no release yet")
        while not self._stopping():
            release = subscriber.current
            if release is not None and (release.version, release.digest) != announced:
                announced = release.version, release.digest
                announce_activation(*announced)
            time.sleep(STOP_POLL_S)

    def _report(self, event: str, subscriber: Subscriber, **more: object) -> None:
        release, stats = subscriber.current, subscriber.stats
        active = None if self._loop is None else self._loop.active
        emit(
            event,
            f"{event}: {'no release' if release is None else f'version {release.version}'}, "
            f"{'connected' if stats.connected else 'offline'}, "
            f"{stats.bytes_received:,} bytes received, {stats.patches} patches, "
            f"{stats.snapshots} snapshots, {stats.dropped} dropped, {stats.rejected} rejected",
            version=None if release is None else release.version,
            digest=None if release is None else release.digest,
            active_version=None if active is None else active.version,
            **dataclasses.asdict(stats),
            **more,
        )


@contextmanager
def _left_safe(robot: Robot | None) -> Iterator[None]:
    """Hold the robot on entry; hold and close it on exit, without hiding the first failure."""
    if robot is None:
        yield
        return
    failures: list[EdgePulseError] = []
    try:
        robot.hold()
        yield
    finally:
        try:
            _attempt(robot.hold, failures)
        finally:
            _attempt(robot.close, failures)
    if failures:
        raise failures[0]


def _attempt(call: Callable[[], None], failures: list[EdgePulseError]) -> None:
    try:
        call()
    except EdgePulseError as error:
        emit("robot_error", f"while stopping, {error}", logging.ERROR, reason=str(error))
        failures.append(error)


@contextmanager
def _every(period_s: float, call: Callable[[], None]) -> Iterator[None]:
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(period_s):
            call()

    thread = threading.Thread(target=repeat, name="edge-pulse-stats", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
