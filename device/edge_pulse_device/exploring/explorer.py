"""Adds a release's noise to its actions, and cuts what follows into segments.

The control thread only keeps the steps, and never waits. Another encodes and uploads them.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edge_pulse import Release
from edge_pulse.bundle.experience import Segment, encode_segment
from edge_pulse.bundle.exploration import Lockstep
from edge_pulse.events import emit
from edge_pulse.worker import Worker
from edge_pulse_device.policies import ReadyPolicy
from edge_pulse_device.robot import Outcome, Vector

MAX_UNENCODED = 16


class Step(NamedTuple):
    observation: Vector
    action: Vector
    log_prob: float
    reward: float


@dataclass
class Recording:
    """A segment in the making. `ends` maps a step's index to what followed, and if it was final."""

    version: int
    digest: str
    steps: list[Step] = field(default_factory=list)
    ends: dict[int, tuple[Vector, bool]] = field(default_factory=dict)
    episode_returns: list[float] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        """Whether the last step still lacks the observation that followed it."""
        return bool(self.steps) and len(self.steps) - 1 not in self.ends

    def end(self, observation: Vector, terminated: bool = False) -> None:
        if self.is_open:
            self.ends[len(self.steps) - 1] = observation.copy(), terminated

    def break_off(self) -> None:
        """Give up the last step, if nobody saw where it led."""
        if self.is_open:
            self.end(self.steps.pop().observation)

    def to_segment(self) -> Segment:
        terminated, truncated = np.zeros((2, len(self.steps)), np.bool_)
        for index, (_, is_final) in self.ends.items():
            terminated[index], truncated[index] = is_final, not is_final
        finals = [observation for observation, _ in self.ends.values()]
        with np.errstate(over="ignore"):  # the learner reports a reward that is out of range
            observations, actions, log_probs, rewards, final_observations, returns = (
                np.array(column, np.float32)
                for column in (*zip(*self.steps, strict=True), finals, self.episode_returns)
            )
        return Segment(
            self.digest,
            observations,
            actions,
            log_probs,
            rewards,
            terminated,
            truncated,
            final_observations,
            returns,
        )


class Shipper:
    """`ship` never waits. If encoding falls behind, the oldest recordings are lost."""

    def __init__(self, upload: Callable[[Release, bytes], None]) -> None:
        self._upload = upload
        self._waiting: deque[Recording] = deque(maxlen=MAX_UNENCODED)
        self._has_work = threading.Event()
        self._worker = Worker("edge-pulse experience", self._turn)
        self._worker.start()

    def ship(self, recording: Recording) -> None:
        self._waiting.append(recording)
        self._has_work.set()

    def close(self) -> None:
        self._worker.stop(self._has_work.set)
        self._upload_waiting()

    def _turn(self) -> None:
        self._has_work.wait()
        self._has_work.clear()
        self._upload_waiting()

    def _upload_waiting(self) -> None:
        while self._waiting:
            recording = self._waiting.popleft()
            # An upload needs only the version, and the weights may long have been replaced.
            release = Release(recording.version, recording.digest, {}, {}, {})
            self._upload(release, encode_segment(recording.to_segment()))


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
