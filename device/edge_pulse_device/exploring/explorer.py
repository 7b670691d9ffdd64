"""Adds a release's noise to its actions, and cuts what follows into segments. It never waits."""

from collections.abc import Callable

import numpy as np

from edge_pulse.bundle.exploration import Lockstep
from edge_pulse.events import emit
from edge_pulse_device.exploring.recording import Recording, Step
from edge_pulse_device.policies import ReadyPolicy
from edge_pulse_device.robot import Outcome, Vector


class Explorer:
    """In lockstep, the robot has one turn for each version, which lasts for one segment."""

    def __init__(self, name: str, ship: Callable[[Recording], None]) -> None:
        self._name, self._ship = name, ship
        self._rng = np.random.default_rng()
        self._recording: Recording | None = None
        self._segment_steps, self._must_be_whole = 0, False
        self._sampled: tuple[Vector, Vector, float] | None = None
        self._turn_version = self._finished_version = 0
        self._is_exploring = False

    def has_finished(self, ready: ReadyPolicy) -> bool:
        """Whether the robot is to be held until another release."""
        return _lockstep_of(ready) is not None and ready.version <= self._finished_version

    def may_drive(self, ready: ReadyPolicy) -> bool:
        """A turn must start from its own reset."""
        is_its_turn = ready.version == self._turn_version and not self.has_finished(ready)
        return is_its_turn or _lockstep_of(ready) is None

    def reset_seed(self, ready: ReadyPolicy, otherwise: int | None) -> int | None:
        lockstep = _lockstep_of(ready)
        if lockstep is None:
            return otherwise
        if ready.version != self._turn_version:
            self._turn_version = ready.version
            self._rng = np.random.default_rng(
                [lockstep.seed, lockstep.update, *self._name.encode()]
            )
        return int(self._rng.integers(2**31))

    def act(self, ready: ReadyPolicy, observation: Vector, output: Vector) -> Vector:
        """The robot's action. `output` is the unclipped one if `ready` has noise."""
        noise, recording = ready.noise, self._recording
        if recording and (recording.version != ready.version or self._is_full):
            recording.end(observation)
            self._finish()
        if self._is_exploring != (noise is not None):
            self._is_exploring = noise is not None
            message = (
                f"{'exploring' if noise else 'no longer exploring'} on version {ready.version}"
            )
            emit("exploring", message, version=ready.version, active=self._is_exploring)
        if noise is None:
            return output
        if self._recording is None:
            self._recording = Recording(ready.version, ready.digest)
            self._segment_steps = noise.asked.segment_steps
            self._must_be_whole = noise.asked.lockstep is not None
        action, log_prob = noise.sample(output, self._rng)
        self._sampled = observation.copy(), action, log_prob  # a robot may reuse its buffer
        return noise.policy.clip(action)

    def stepped(self, outcome: Outcome, total: float, observe: Callable[[], Vector]) -> None:
        """`total` is the episode's return so far."""
        recording, done = self._record(outcome.reward), outcome.done
        if recording is None or not (done or (self._must_be_whole and self._is_full)):
            return
        observation, terminated = observe(), done and outcome.fell
        if np.isfinite(observation).all():
            recording.end(observation, terminated)
        elif terminated:  # nothing is bootstrapped from it
            recording.end(recording.steps[-1].observation, terminated)
        else:
            recording.break_off()
        if done and len(recording.episode_returns) < len(recording.ends):
            recording.episode_returns.append(total)
        if self._is_full:
            self._finish()

    def harmed(self, reward: float) -> None:
        """The step failed the health check, which the learner should see as a fall."""
        if recording := self._record(reward):
            recording.end(recording.steps[-1].observation, terminated=True)
            if self._is_full:
                self._finish()

    def interrupted(self) -> None:
        """The next observation will not follow from the last step."""
        if self._recording:
            self._recording.break_off()

    def close(self) -> None:
        self.interrupted()
        self._finish()

    @property
    def _is_full(self) -> bool:
        return self._recording is not None and len(self._recording.steps) >= self._segment_steps

    def _record(self, reward: float) -> Recording | None:
        sampled, self._sampled = self._sampled, None
        if sampled is None or self._recording is None:
            return None
        self._recording.steps.append(Step(*sampled, reward))
        return self._recording

    def _finish(self) -> None:
        recording = self._recording
        if recording and recording.steps and (self._is_full or not self._must_be_whole):
            self._ship(recording)
            if self._must_be_whole:
                self._finished_version = recording.version
        self._recording = None


def _lockstep_of(ready: ReadyPolicy) -> Lockstep | None:
    return ready.noise.asked.lockstep if ready.noise else None
