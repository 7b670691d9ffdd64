"""Keeps a robot's steps on the control thread, and encodes and uploads them on another."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edge_pulse import Release
from edge_pulse.bundle.experience import Segment, encode_segment
from edge_pulse.worker import Worker
from edge_pulse_device.robot import Vector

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
