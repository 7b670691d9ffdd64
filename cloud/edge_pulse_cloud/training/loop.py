"""Alternates between the learner's updates and their publication."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from edge_pulse import Publisher
from edge_pulse.budget import ActionBudget
from edge_pulse.errors import StoreError
from edge_pulse.events import emit
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_cloud.training import checkpoints
from edge_pulse_cloud.training.progress import Report, Update
from edge_pulse_cloud.training.releases import publish_actor


def train(
    learner: Learner,
    publisher: Publisher,
    *,
    budget: ActionBudget | None,
    total_steps: int,
    checkpoint: Path,
    checkpoint_every_s: float,
    report: Report,
    stopping: Callable[[], bool],
) -> Update:
    """Publish the actor as it is and after each update. Returns the last release's figures."""
    first_step = learner.step
    started_s = saved_s = time.monotonic()

    def publish(observations: Tensor) -> Update:
        receipt = publish_actor(publisher, learner, budget, observations)
        rate = (learner.step - first_step) / (time.monotonic() - started_s)
        update = Update(
            receipt, learner.step, learner.recent_return, rate, budget.error if budget else None
        )
        report(update)
        return update

    # An unwritable checkpoint should show now, before any robot or any hour depends on the run.
    checkpoints.save(checkpoint, learner, budget)
    # A budget needs observations even for the first release, so its rollout comes early.
    rollout = learner.collect() if budget else None
    last = publish(rollout.observations.flatten(0, 1) if rollout else learner.observations)
    while learner.step < total_steps and not stopping():
        learner.learn(rollout or learner.collect())
        rollout = None
        try:
            last = publish(learner.observations)
            if time.monotonic() - saved_s >= checkpoint_every_s:
                checkpoints.save(checkpoint, learner, budget)
                saved_s = time.monotonic()
        except StoreError as error:
            # A full disk may clear, and stopping now would lose what was learnt since the save.
            emit("store_error", f"training goes on, but: {error}", logging.ERROR, reason=str(error))
        except OSError:
            # The progress can no longer be written: a terminal hung up, or a pipe closed.
            checkpoints.save(checkpoint, learner, budget)
            raise
    checkpoints.save(checkpoint, learner, budget)
    return last if last.step == learner.step else publish(learner.observations)
