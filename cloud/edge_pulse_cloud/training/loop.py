"""Alternates between the learner's updates and their publication."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from edge_pulse import Publisher, Receipt
from edge_pulse.errors import StoreError
from edge_pulse.events import emit
from edge_pulse.policy import POLICY_FILE
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_cloud.training import checkpoints
from edge_pulse_cloud.training.progress import Report, Update


def publish_actor(publisher: Publisher, learner: Learner) -> Receipt:
    return publisher.publish(
        learner.actor.state_dict(),
        files={POLICY_FILE: learner.actor.describe().to_json()},
        metadata={"task": learner.config.task, "step": learner.step},
    )


def train(
    learner: Learner,
    publisher: Publisher,
    *,
    total_steps: int,
    checkpoint: Path,
    checkpoint_every_s: float,
    report: Report,
    stopping: Callable[[], bool],
) -> Update:
    """Publish the actor as it is and after each update. Returns the last release's figures."""
    first_step = learner.step
    started_s = saved_s = time.monotonic()

    def publish() -> Update:
        receipt = publish_actor(publisher, learner)
        rate = (learner.step - first_step) / (time.monotonic() - started_s)
        update = Update(receipt, learner.step, learner.recent_return, rate)
        report(update)
        return update

    # An unwritable checkpoint should show now, before any robot or any hour depends on the run.
    checkpoints.save(checkpoint, learner)
    last = publish()
    while learner.step < total_steps and not stopping():
        learner.update()
        try:
            last = publish()
            if time.monotonic() - saved_s >= checkpoint_every_s:
                checkpoints.save(checkpoint, learner)
                saved_s = time.monotonic()
        except StoreError as error:
            # A full disk may clear, and stopping now would lose what was learnt since the save.
            emit("store_error", f"training goes on, but: {error}", logging.ERROR, reason=str(error))
        except OSError:
            # The progress can no longer be written: a terminal hung up, or a pipe closed.
            checkpoints.save(checkpoint, learner)
            raise
    checkpoints.save(checkpoint, learner)
    return last if last.step == learner.step else publish()
