"""Screens segments, and holds them until they are learnt from. It has no clock or connection."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_pulse import Receipt, Upload
from edge_pulse.bundle.experience import Segment, decode_segment
from edge_pulse.bundle.exploration import Exploration
from edge_pulse.errors import MessageError
from edge_pulse.events import emit
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_cloud.training.fleet_settings import FleetSettings

_MOST_BATCHES = 4  # that wait, however stale they may become

MAX_MAGNITUDE = 1e9
_REWARD_LEEWAY = 10  # a rare bonus or penalty is often far larger than the usual reward
_MOST_NOISE_STDS = 10.0


class _Issued(NamedTuple):
    number: int  # counts this run's releases, whose versions may have gaps
    receipt: Receipt
    asked: Exploration


class Held(NamedTuple):
    device: str
    number: int
    segment: Segment


class Pool:
    """`dropped` counts segments by cause, and `malformed` by device."""

    def __init__(self, learner: Learner, settings: FleetSettings) -> None:
        self._learner, self._settings = learner, settings
        self._issued: deque[_Issued] = deque(maxlen=settings.max_staleness + 1)
        self._held: list[Held] = []
        self.answered: set[str] = set()  # in lockstep, for the newest release
        self.dropped = Counter({"stale": 0, "surplus": 0, "malformed": 0})
        self.malformed: Counter[str] = Counter()

    @property
    def oldest_version(self) -> int:
        """A reissue only ever raises a content's version."""
        return self._issued[0].receipt.version

    @property
    def steps(self) -> int:
        return sum(len(held.segment) for held in self._held)

    def staleness_of(self, held: Held) -> int:
        return self._issued[-1].number - held.number

    def issued(self, receipt: Receipt, asked: Exploration) -> None:
        self._issued.append(
            _Issued(self._issued[-1].number + 1 if self._issued else 0, receipt, asked)
        )
        self.answered = set()
        fresh = [held for held in self._held if held.number >= self._issued[0].number]
        self.dropped["stale"] += len(self._held) - len(fresh)
        self._held = fresh

    def add(self, upload: Upload) -> None:
        if upload.version < self.oldest_version:
            self.dropped["stale"] += 1
            return
        robots = self._settings.lockstep
        if robots and (upload.device in self.answered or len(self.answered) >= robots):
            self.dropped["surplus"] += 1
            return
        try:
            segment = decode_segment(upload.data)
            issued = self._source_of(upload.version, segment.digest)
            if issued is None:
                self.dropped["stale"] += 1
                return
            check_segment(segment, issued.asked, len(self._learner.actor.obs_mean))
        except MessageError as error:
            self._refuse(upload.device, error)
        else:
            self._held.append(Held(upload.device, issued.number, segment))
        if robots:
            self.answered.add(upload.device)  # a bad answer too, or it would be awaited for ever
        else:
            most_steps = _MOST_BATCHES * self._learner.config.rollout_steps
            self.dropped["surplus"] += len(self._split_off_beyond(most_steps))

    def take(self) -> list[Held] | None:
        """The next update's segments, or None until there are enough.

        In lockstep there may be none that are sound.
        """
        wanted_steps, robots = self._learner.config.rollout_steps, self._settings.lockstep
        if len(self.answered) < robots if robots else self.steps < wanted_steps:
            return None
        self._drop_outliers()
        if robots:
            taken, self._held = sorted(self._held, key=lambda held: held.device), []
            return taken
        if self.steps < wanted_steps:
            return None
        later = self._split_off_beyond(wanted_steps)
        taken, self._held = self._held, later
        return taken

    def _source_of(self, version: int, digest: str) -> _Issued | None:
        """A lower version with the same content is an earlier run's, which may have used it."""
        for issued in reversed(self._issued):
            if issued.receipt.digest == digest and issued.receipt.version <= version:
                return issued
        return None

    def _split_off_beyond(self, steps: int) -> list[Held]:
        """Keep the freshest that reach `steps`, from each robot in turn, and return the others."""
        if self.steps <= steps:
            return []
        turns: Counter[tuple[str, int]] = Counter()

        def place(held: Held) -> tuple[int, int]:
            turns[held.device, held.number] += 1
            return -held.number, turns[held.device, held.number]

        ordered, kept = sorted(self._held, key=place), 0
        while steps > 0:
            steps, kept = steps - len(ordered[kept].segment), kept + 1
        self._held = ordered[:kept]
        return ordered[kept:]

    def _drop_outliers(self) -> None:
        if not self._held:
            return
        usual = usual_scales(self._learner, [held.segment for held in self._held])
        suspects, self._held = self._held, []
        for held in suspects:
            try:
                check_outliers(held.segment, usual, self._settings.outlier_limit)
            except MessageError as error:
                self._refuse(held.device, error)
            else:
                self._held.append(held)

    def _refuse(self, device: str, error: MessageError) -> None:
        self.dropped["malformed"] += 1
        self.malformed[device] += 1
        count = self.malformed[device]
        if count.bit_count() == 1:
            message = f"dropped a segment from {device} ({count} so far): {error}"
            emit("malformed", message, logging.WARNING, device=device, count=count)


class Scales(NamedTuple):
    observation_mean: np.ndarray
    observation_std: np.ndarray
    reward_scale: float


def check_segment(segment: Segment, asked: Exploration, observation_size: int) -> None:
    """Raise MessageError unless a robot could have made it from the release that `asked`."""
    sizes = segment.observations.shape[1], segment.actions.shape[1]
    if sizes != (observation_size, len(asked.std)):
        raise MessageError(
            f"it has {sizes[0]} observations and {sizes[1]} actions a step, and the task has "
            f"{observation_size} and {len(asked.std)}"
        )
    if len(segment) > asked.segment_steps or (
        asked.lockstep and len(segment) < asked.segment_steps
    ):
        raise MessageError(f"it has {len(segment)} steps, and {asked.segment_steps} were asked for")
    for name in ("observations", "final_observations", "actions", "rewards", "episode_returns"):
        most = MAX_MAGNITUDE**2 if name == "episode_returns" else MAX_MAGNITUDE
        if not (np.abs(getattr(segment, name)) <= most).all():  # a NaN fails too
            raise MessageError(
                f"one of its {name.replace('_', ' ')} is not finite, or beyond {most:g}"
            )
    peak, spread = asked.peak_log_prob, len(asked.std) * _MOST_NOISE_STDS**2 / 2
    slack = 1e-3 * (1 + abs(peak))
    if not ((segment.log_probs <= peak + slack) & (segment.log_probs >= peak - spread)).all():
        raise MessageError("its log-probabilities cannot come from the noise that was asked for")


def usual_scales(learner: Learner, segments: Sequence[Segment]) -> Scales:
    """The normalisers' scales. Before they have any, the medians over `segments`."""
    if learner.step:
        mean, var = (t.cpu().numpy() for t in (learner.actor.obs_mean, learner.actor.obs_var))
        return Scales(mean, np.sqrt(var), learner.return_std)
    return Scales(
        np.median([segment.observations.mean(0) for segment in segments], axis=0),
        np.median([segment.observations.std(0) for segment in segments], axis=0),
        float(np.median([np.abs(segment.rewards).mean() for segment in segments])),
    )


def check_outliers(segment: Segment, usual: Scales, limit: float) -> None:
    """A scale counts as at least 1, since a sensor that has been constant may yet move."""
    remedy = "if that is real, raise --outlier-limit"
    for rows in (segment.observations, segment.final_observations):
        distances = np.abs(rows - usual.observation_mean) / np.maximum(usual.observation_std, 1)
        row, column = np.unravel_index(distances.argmax(), distances.shape)
        if distances[row, column] > limit:
            raise MessageError(
                f"observation {column} is {rows[row, column]:.3g}, where about "
                f"{usual.observation_mean[column]:.3g} is usual; {remedy}"
            )
    largest = np.abs(segment.rewards).max()
    if largest > _REWARD_LEEWAY * limit * max(usual.reward_scale, 1):
        raise MessageError(f"a reward has a size of {largest:.3g}, far beyond the usual; {remedy}")
