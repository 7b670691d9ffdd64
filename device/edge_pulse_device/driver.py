"""Runs a Subscriber's releases on a robot in this process, and always leaves the robot safe."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from edge_pulse import Release, Subscriber
from edge_pulse.bundle.gates import Gates
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import emit
from edge_pulse_device.control_loop import MAX_HANGING, ControlLoop, LoopSettings
from edge_pulse_device.crash_trace import crashed_in_robot, tracing_crashes
from edge_pulse_device.exploring.explorer import Explorer, Shipper
from edge_pulse_device.kill_record import Kill
from edge_pulse_device.policies import ReadyPolicy, prepare_policy
from edge_pulse_device.probation import Fault, Probation, announce_fault
from edge_pulse_device.robot import CheckedRobot, Robot
from edge_pulse_device.scores import Score
from edge_pulse_device.state_transfer import StateTransfer
from edge_pulse_device.timed_calls import TimedCalls, still_hanging

# Loading a policy, and trying it, may take this long and a second more for each megabyte.
LOAD_TIMEOUT_S = 20.0


class Driver:
    """`own` gives the robot's identity and joints."""

    take_activates = True

    def __init__(
        self,
        robot: CheckedRobot,
        own: Gates,
        settings: LoopSettings,
        stopping: Callable[[], bool],
        crash_file: Path,
    ) -> None:
        self._robot, self._own = robot, own
        self._settings, self._stopping = settings, stopping
        self._crash_file, self.did_robot_crash = crash_file, crashed_in_robot(crash_file)
        self._transfer = StateTransfer() if settings.swap == "step" else None
        self._loop: ControlLoop | None = None

    @property
    def active_version(self) -> int | None:
        active = self._loop and self._loop.active
        return active.version if active else None

    def prepare(self, release: Release) -> ReadyPolicy:
        if still_hanging() >= MAX_HANGING:
            raise EdgePulseError(f"{MAX_HANGING} calls of policies still hang; restart the agent")
        size = sum(map(len, release.files.values()))
        size += sum(tensor.nbytes for tensor in release.weights.values())
        limit_s = max(LOAD_TIMEOUT_S + size / 1e6, self._settings.hang_timeout or 0)
        with closing(TimedCalls()) as loader:
            return loader.call(partial(self._load, release), limit_s)

    def _load(self, release: Release) -> ReadyPolicy:
        settings = self._robot.settings_for(release)
        allowed = self._settings.explore, self._settings.allow_torchscript
        ready = prepare_policy(release, settings or self._robot, self._own, *allowed)
        if self._transfer:  # last, since a warmed state must be recent
            self._transfer.rehearse(ready.policy)
        return replace(ready, settings=settings)

    def guard(self) -> AbstractContextManager[None]:
        return _left_safe(self._robot)

    def run(self, subscriber: Subscriber, probation: Probation, kill: Kill | None) -> None:
        with tracing_crashes(self._crash_file) as crash, ExitStack() as stack:
            if crash:
                announce_fault(crash.version, Fault("runtime", crash.reason))
                # It need not be the current one, and a rejection needs only its version and digest.
                culprit = Release(
                    version=crash.version, digest=crash.digest, weights={}, files={}, metadata={}
                )
                probation.crashed(culprit, crash.reason)
            elif kill:
                probation.killed(kill)
            supervisor, explorer = _Supervisor(subscriber, probation), None
            if self._settings.explore:
                shipper = stack.enter_context(closing(Shipper(subscriber.upload)))
                explorer = stack.enter_context(closing(Explorer(subscriber.name, shipper.ship)))
                stack.callback(_hold_quietly, self._robot)  # before the last segment is encoded
            share = subscriber.share_observation if self._settings.share_observations else None
            self._loop = ControlLoop(
                self._robot,
                supervisor,
                self._stopping,
                self._settings,
                explorer,
                self._transfer,
                share,
                subscriber.resting,
            )
            self._loop.run()


class _Supervisor:
    def __init__(self, subscriber: Subscriber, probation: Probation) -> None:
        self._subscriber, self._probation = subscriber, probation

    def newest(self) -> ReadyPolicy | None:
        release = self._probation.take() or self._probation.release
        return release.prepared if release else None

    def drove(self, duration_s: float) -> None:
        self._probation.drove(duration_s)

    def fell(self, is_exploring: bool) -> Fault | None:
        return self._probation.fell(is_exploring)

    def failed(self, fault: Fault) -> None:
        self._probation.failed(fault)

    def paused(self) -> None:
        self._probation.paused()

    def scored(self, score: Score) -> None:
        assert self._probation.release is not None
        self._subscriber.report_episode(
            self._probation.release,
            score.total_reward,
            fell=score.fell,
            missed_deadlines=score.missed_deadlines,
            swapped=score.is_mixed,
        )


@contextmanager
def _left_safe(robot: Robot) -> Iterator[None]:
    """Hold the robot on entry; hold and close it on exit, without hiding the first failure."""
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


def _hold_quietly(robot: Robot) -> None:
    with suppress(EdgePulseError):  # `_left_safe` tries again, and reports
        robot.hold()


def _attempt(call: Callable[[], None], failures: list[EdgePulseError]) -> None:
    try:
        call()
    except EdgePulseError as error:
        emit("robot_error", f"while stopping, {error}", logging.ERROR, reason=str(error))
        failures.append(error)
