"""Feeds the learner from robots: asks them to explore, and waits for what they upload."""

import math
import time
from collections.abc import Callable

from edge_pulse import Receipt, Uploads
from edge_pulse.bundle.experience import require_segment_fits
from edge_pulse.bundle.exploration import LEAST_STD, MOST_STD, Exploration, Lockstep
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import emit
from edge_pulse.publishing.uploads import MAX_WAITING
from edge_pulse_cloud.learner.batch import join_segments
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_cloud.training.fleet_settings import FleetSettings
from edge_pulse_cloud.training.pool import Held, Pool
from edge_pulse_cloud.training.progress import FleetFigures

_POLL_S = 0.1
_REPUBLISH_S = 1.0
_FIRST_NOTICE_S, _NOTICE_EVERY_S = 5.0, 30.0
_MOST_NAMES = 20


def _segment_steps_for(learner: Learner, settings: FleetSettings) -> int:
    """The length to ask for, or why robots could not give it."""
    steps, total = settings.segment_steps, learner.config.rollout_steps
    if robots := settings.lockstep:
        if total % robots:
            unit = math.lcm(robots, learner.config.envs)
            raise EdgePulseError(
                f"--rollout-steps ({total}) must be a multiple of --lockstep ({robots}), such as "
                f"{math.ceil(total / unit) * unit}"
            )
        steps = total // robots
    require_segment_fits(steps, len(learner.actor.obs_mean), len(learner.actor.action_low))
    return steps


class FleetFeed:
    """Call `exploration` for each release, `published` once it is out, and then `update`."""

    def __init__(self, learner: Learner, uploads: Uploads, settings: FleetSettings) -> None:
        self._learner, self._uploads, self._settings = learner, uploads, settings
        self._segment_steps = _segment_steps_for(learner, settings)
        self._pool = Pool(learner, settings)
        self._update = learner.step // learner.config.rollout_steps
        self._is_answered = False  # so in lockstep, nothing comes until another release
        self._waiting_s = self._learning_s = 0.0
        self._uploaded_bytes = 0
        self._last: list[tuple[Held, int]] = []  # with their staleness

    def exploration(self) -> Exploration:
        # Three digits, since every changed byte travels with the patch.
        std = (float(f"{min(max(s, LEAST_STD), MOST_STD):.3g}") for s in self._learner.noise_std)
        seeds = Lockstep(self._learner.config.seed, self._update)
        return Exploration(
            tuple(std), self._segment_steps, seeds if self._settings.lockstep else None
        )

    def published(self, receipt: Receipt, asked: Exploration) -> None:
        self._pool.issued(receipt, asked)
        self._uploads.oldest_version = self._pool.oldest_version
        self._update, self._is_answered = self._update + 1, False

    def update(self, stopping: Callable[[], bool]) -> None:
        """Learn from the next segments, unless a stop comes first or too few of them are sound."""
        started_s = time.monotonic()
        taken = self._wait(stopping)
        gathered_s = time.monotonic()
        self._waiting_s += gathered_s - started_s
        learner, segments = self._learner, [held.segment for held in taken]
        if sum(map(len, segments)) >= learner.config.minibatch_size:
            self._last = [(held, self._pool.staleness_of(held)) for held in taken]
            learner.learn(join_segments(segments, learner.config.gamma, learner.device))
            self._learning_s += time.monotonic() - gathered_s

    @property
    def figures(self) -> FleetFigures:
        steps = sum(len(held.segment) for held, _ in self._last)
        staleness = sum(len(held.segment) * behind for held, behind in self._last)
        reward = sum(float(held.segment.rewards.sum()) for held, _ in self._last)
        dropped = self._pool.dropped
        return FleetFigures(
            waiting_seconds=round(self._waiting_s, 3),
            learning_seconds=round(self._learning_s, 3),
            uploaded_bytes=self._uploaded_bytes,
            robots=len({held.device for held, _ in self._last}),
            staleness=round(staleness / steps, 3) if steps else None,
            reward_per_step=reward / steps if steps else None,
            dropped={**dropped, "stale": dropped["stale"] + self._uploads.declined},
            malformed=dict(self._pool.malformed.most_common(_MOST_NAMES)),
        )

    def _wait(self, stopping: Callable[[], bool]) -> list[Held]:
        if self._is_answered:  # the release could not be stored
            time.sleep(_REPUBLISH_S)
            return []
        notice_s = time.monotonic() + (_FIRST_NOTICE_S if self._uploaded_bytes else 0)
        timeout_s = 0.0
        while not stopping():
            self._receive(timeout_s)
            if (taken := self._pool.take()) is not None:
                self._is_answered = self._settings.lockstep is not None
                return taken
            timeout_s = _POLL_S
            if time.monotonic() >= notice_s:
                notice_s = time.monotonic() + _NOTICE_EVERY_S
                emit("waiting", f"waiting for robots: {self._what_is_missing()}")
        return []

    def _receive(self, timeout_s: float) -> None:
        """Take all that has come, so that the freshest can be chosen."""
        for count in range(MAX_WAITING):
            upload = self._uploads.get(0 if count else timeout_s)
            if upload is None:
                return
            self._uploaded_bytes += len(upload.data)
            self._pool.add(upload)

    def _what_is_missing(self) -> str:
        pool, robots = self._pool, self._settings.lockstep
        if robots:
            text = f"{len(pool.answered)} of {robots} have given their segment"
            if absent := sorted({held.device for held, _ in self._last} - pool.answered):
                text += f", and not {', '.join(absent[:_MOST_NAMES])}"
        else:
            text = f"{pool.steps:,} of {self._learner.config.rollout_steps:,} steps have come"
        hint = "; start them with `edge-pulse agent --robot SPEC --explore`"
        return text if self._uploaded_bytes else text + hint
