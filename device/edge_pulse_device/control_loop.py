"""Drives a robot with the newest policy. Nothing here decodes, builds, or waits for IO."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Protocol

import numpy as np

from edge_pulse.errors import EdgePulseError
from edge_pulse.events import emit
from edge_pulse_device.crash_trace import Act, named_after
from edge_pulse_device.event_log import counted
from edge_pulse_device.exploring.explorer import Explorer
from edge_pulse_device.pacer import Pacer
from edge_pulse_device.policies import ReadyPolicy
from edge_pulse_device.probation import Fault, announce_fault
from edge_pulse_device.robot import CheckedRobot, Outcome, Vector
from edge_pulse_device.scores import Score, Scorekeeper
from edge_pulse_device.state_transfer import StateTransfer
from edge_pulse_device.timed_calls import HangError, TimedCalls, still_hanging

WINDOW_STEPS = 1000

# Without a pause, a dead sensor would have the robot reset on every tick.
FAULT_HOLD_S = 1.0

HANG_TIMEOUT_S = 2.0
_HANG_PERIODS = 10  # for a robot so slow that this is longer
MAX_HANGING = 4  # each may keep a core busy, and its release in memory


@dataclass(frozen=True)
class LoopSettings:
    """How to drive. `on_tick` runs on the loop, with each tick's lateness in seconds."""

    swap: Literal["step", "episode"] = "step"
    speed: float = 1.0  # times real time; infinity does not sleep
    episodes: int | None = None
    seed: int | None = None
    window: int = WINDOW_STEPS
    explore: bool = False
    on_tick: Callable[[float], None] | None = None
    hang_timeout: float | None = None
    allow_torchscript: bool = False
    share_observations: bool = False


class Supervisor(Protocol):
    """Gives the loop its policy, and hears how the last one given did. No call may wait."""

    def newest(self) -> ReadyPolicy | None:
        """None at first, and possibly after `failed`."""

    def drove(self, duration_s: float) -> None: ...

    def fell(self, is_exploring: bool) -> Fault | None: ...

    def scored(self, score: Score) -> None: ...

    def failed(self, fault: Fault) -> None: ...

    def paused(self) -> None: ...


class ControlLoop:
    """`stopping` is called on every tick, and must return at once. So must the other two."""

    def __init__(
        self,
        robot: CheckedRobot,
        supervisor: Supervisor,
        stopping: Callable[[], bool],
        settings: LoopSettings,
        explorer: Explorer | None = None,
        transfer: StateTransfer | None = None,
        share: Callable[..., None] | None = None,
        resting: Callable[[float], None] = lambda _: None,
    ) -> None:
        self.active: ReadyPolicy | None = None
        self._act: Act
        self._robot = robot
        self._supervisor = supervisor
        self._stopping = stopping
        self._settings = settings
        self._explorer, self._transfer, self._share = explorer, transfer, share
        self._resting, self._runtime, self._is_down = resting, TimedCalls(), False

    @property
    def _hang_timeout_s(self) -> float:
        periods_s = _HANG_PERIODS * self._robot.control_period_s
        return self._settings.hang_timeout or max(HANG_TIMEOUT_S, periods_s)

    @property
    def _tick_s(self) -> float:
        return self._robot.control_period_s / self._settings.speed

    def run(self) -> None:
        """Drive until a stop or the last episode. The caller then holds and closes the robot."""
        with closing(self._runtime):
            self._run_episodes()

    def _run_episodes(self) -> None:
        episode = 0
        while episode != self._settings.episodes and self._wait_for_policy():
            if not self._start_episode(seed=None if episode else self._settings.seed):
                continue
            end = self._run_episode(episode + 1)
            episode += end != "stopped"
            if self._transfer:
                self._transfer.forget()
            if self._explorer:
                self._explorer.interrupted()
            if end == "fault":
                self._hold_for(FAULT_HOLD_S)
                if still_hanging() >= MAX_HANGING:
                    raise EdgePulseError(
                        f"{MAX_HANGING} calls of policies still hang; start the agent again to end "
                        "them, and publish a policy that returns"
                    )

    def _start_episode(self, seed: int | None) -> bool:
        """Its own function, so that an episode does not keep its first release in memory."""
        waiting = self._newest()
        if waiting.settings:  # they may say which pose to start in
            self._switch_to(waiting)
        self._robot.reset(self._explorer.reset_seed(waiting, seed) if self._explorer else seed)
        # Before any step, so that no policy is blamed for how the robot already was.
        if fault := self._health_fault():
            self._wait_for_health(waiting.version, fault)
            return False
        # A robot that was reset by one release's settings starts on that release.
        self._switch_to(waiting if waiting.settings else self._newest())
        return True

    def _wait_for_policy(self) -> bool:
        """False means a stop."""
        if self._stopping():
            return False
        if self._supervisor.newest() is None:
            emit("waiting", "no release to run; holding the robot")
        if self._next_to_drive() is None:
            self._supervisor.paused()
            self._hold_until(lambda: self._next_to_drive() is not None)
        return not self._stopping()

    def _next_to_drive(self) -> ReadyPolicy | None:
        newest = self._supervisor.newest()
        return None if newest and self._explorer and self._explorer.has_finished(newest) else newest

    def _wait_for_health(self, version: int, fault: Fault) -> None:
        self._robot.hold()
        announce_fault(version, fault)
        self._supervisor.paused()
        self._hold_for(FAULT_HOLD_S)
        self._hold_until(lambda: self._robot.health() is None)

    def _hold_for(self, duration_s: float) -> None:
        resume_s = time.monotonic() + duration_s
        self._hold_until(lambda: time.monotonic() >= resume_s)

    def _hold_until(self, condition: Callable[[], bool]) -> None:
        pacer = Pacer(self._robot.control_period_s, self._stopping)
        while not (condition() or self._stopping()):
            self._robot.hold()
            pacer.wait()

    def _newest(self) -> ReadyPolicy:
        newest = self._supervisor.newest()
        assert newest is not None, "only a fault takes a policy away, and it ends the episode"
        return newest

    def _switch_to(self, newest: ReadyPolicy) -> ReadyPolicy:
        fields = {}
        if self.active is None or newest.digest != self.active.digest:
            if newest.settings:
                self._robot.use_settings(newest.settings)
            newest.policy.reset()
            if self._transfer:
                start = self._transfer.start(newest.policy)
                fields = {"state": start} if newest.policy.state else {}
            self.active = newest
        elif newest.version != self.active.version:
            # The same content keeps its runtime, and so its recurrent state.
            self.active = replace(self.active, version=newest.version)
        else:
            return self.active
        noise = self.active.noise
        act = noise.policy.unclipped if noise else self.active.policy
        self._act = named_after(newest.version, newest.digest, act)
        announce_activation(newest.version, newest.digest, **fields)
        return self.active

    def _run_episode(self, number: int) -> Literal["done", "fault", "stopped"]:
        """Lockstep also stops an episode, when a turn ends or must begin."""
        running = self.active
        assert running is not None
        running.policy.reset()
        first_version, explored, self._is_down = running.version, False, False
        steps, total_reward, max_lateness_s = 0, 0.0, 0.0
        pacer = Pacer(self._tick_s, self._stopping)
        scores = Scorekeeper(self._settings.window, self._supervisor.scored)
        while True:
            if self._stopping() or (self._explorer and not self._explorer.may_drive(running)):
                return "stopped"
            if running.noise:
                explored = True
                scores.exploring()
            was_down = self._is_down
            outcome = self._tick(running, is_first=not steps)
            if isinstance(outcome, Fault):
                self._robot.hold()
                announce_fault(running.version, outcome)
                scores.cut_short(pacer.missed_deadlines, fell=outcome.cause != "observation")
                self._supervisor.failed(outcome)
                break
            steps += 1
            total_reward += outcome.reward
            if self._explorer:
                self._explorer.stepped(outcome, total_reward, self._observe)
            if was_down and self._is_down:  # or a policy could pass by lying on the floor
                self._supervisor.paused()
            else:
                self._supervisor.drove(self._robot.control_period_s)
            if self._transfer:
                self._transfer.resting(pacer.spare_s)
            self._resting(pacer.spare_s)
            lateness_s = pacer.wait()
            max_lateness_s = max(max_lateness_s, lateness_s)
            if self._settings.on_tick is not None:
                self._settings.on_tick(lateness_s)
            scores.add(outcome, pacer.missed_deadlines)
            if outcome.done:
                break
            if self._settings.swap == "step":
                before, running = running, self._switch_to(self._newest())
                if running.digest != before.digest:
                    scores.swapped()
                    pacer.change_period(self._tick_s)
        end: Literal["done", "fault"] = "fault" if isinstance(outcome, Fault) else "done"
        fields = {
            "number": number,
            "version": running.version,
            "first_version": first_version,
            "return": total_reward,
            "steps": steps,
            "missed_deadlines": pacer.missed_deadlines,
            "max_lateness_ms": round(max_lateness_s * 1000, 3),
            "end": end,
            "fell": outcome.cause != "observation" if isinstance(outcome, Fault) else outcome.fell,
            "explored": explored,
        }
        emit(
            "episode",
            f"episode {number}: return {total_reward:.1f} in {counted(steps, 'step')} on version "
            f"{running.version}, {counted(pacer.missed_deadlines, 'missed deadline')}",
            **self._robot.episode_fields() | fields,
        )
        if isinstance(outcome, Fault) and self._supervisor.newest() is None:
            self.active = None
        return end

    def _tick(self, running: ReadyPolicy, is_first: bool) -> Outcome | Fault:
        observation = self._observe()
        # Checked apart from the action, since a clip or a tanh would hide an infinite reading.
        if not np.isfinite(observation).all():
            return Fault("observation", "an observation is not finite")
        if self._share:
            self._share(observation, first=is_first)
        try:
            action = self._runtime.call(partial(self._act, observation), self._hang_timeout_s)
            if self._transfer:
                self._transfer.record(running.policy, observation, action)
        except HangError as error:
            return Fault("runtime", str(error))
        except Exception as error:
            if self._stopping():  # a second signal interrupts by raising
                raise
            return Fault("runtime", f"its runtime raised {type(error).__name__}: {error}")
        if not np.isfinite(action).all():
            return Fault("action", "an action is not finite")
        if self._explorer:
            action = self._explorer.act(running, observation, action)
        outcome = self._robot.step(action)
        fault = self._health_fault()
        if fault and self._explorer:
            self._explorer.harmed(outcome.reward)
        # A robot that stays down, in an episode that goes on, has fallen once.
        was_down, self._is_down = self._is_down, outcome.fell
        if outcome.fell and not (was_down or fault):
            fault = self._supervisor.fell(is_exploring=running.noise is not None)
        return fault or outcome

    def _observe(self) -> Vector:
        return np.asarray(self._robot.observe(), dtype=np.float32)

    def _health_fault(self) -> Fault | None:
        reason = self._robot.health()
        return Fault("health", f"the robot's health check failed: {reason}") if reason else None


def announce_activation(version: int, digest: str, **fields: str) -> None:
    message = f"activated version {version} ({digest[:12]})"
    emit("activated", message, version=version, digest=digest, **fields)
