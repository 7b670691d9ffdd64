"""Alternates between the learner's updates and their publication."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from edge_pulse import Publisher, Receipt
from edge_pulse.budget import ActionBudget
from edge_pulse.budget.samples import LEAST_OBSERVATIONS
from edge_pulse.bundle.exploration import EXPLORATION_FILE, Exploration
from edge_pulse.bundle.gates import GATES_FILE, Gates
from edge_pulse.bundle.policy import POLICY_FILE
from edge_pulse.errors import StoreError
from edge_pulse.events import emit
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_cloud.training import checkpoints
from edge_pulse_cloud.training.fleet import FleetFeed
from edge_pulse_cloud.training.progress import Report, Update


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
    fleet: FleetFeed | None = None,
) -> Update:
    """Publish the actor as it is and after each update. Returns the last release's figures."""
    first_step = learner.step
    started_s = saved_s = time.monotonic()
    robots_explore = False

    def publish(observations: Tensor, is_last: bool = False) -> Update:
        nonlocal robots_explore
        # Robots stop exploring with the last release, since nobody would learn from them.
        goes_on = fleet and not is_last and learner.step < total_steps and not stopping()
        asked = fleet.exploration() if fleet and goes_on else None
        # Until robots have sent observations, there are none to fit a budget on.
        rounding = budget if len(observations) >= LEAST_OBSERVATIONS else None
        receipt = _publish_actor(publisher, learner, rounding, observations, asked)
        robots_explore = asked is not None
        if fleet and asked:
            fleet.published(receipt, asked)
        rate = (learner.step - first_step) / (time.monotonic() - started_s)
        update = Update(
            receipt,
            learner.step,
            learner.recent_return,
            rate,
            rounding.error if rounding else None,
            fleet.figures if fleet else None,
        )
        report(update)
        return update

    # An unwritable checkpoint should show now, before any robot or any hour depends on the run.
    checkpoints.save(checkpoint, learner, budget)
    # A budget needs observations even for the first release, so its batch comes early.
    batch = learner.collect() if budget and not fleet else None
    last = publish(batch.observations.flatten(0, 1) if batch else learner.observations)
    while learner.step < total_steps and not stopping():
        if fleet:
            fleet.update(stopping)
        else:
            learner.learn(batch or learner.collect())
        batch = None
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
            if robots_explore:
                with suppress(OSError):
                    publish(learner.observations, is_last=True)
            raise
    checkpoints.save(checkpoint, learner, budget)
    is_out = last.step == learner.step and not robots_explore
    return last if is_out else publish(learner.observations, is_last=True)


def _publish_actor(
    publisher: Publisher,
    learner: Learner,
    budget: ActionBudget | None,
    observations: Tensor,
    exploration: Exploration | None = None,
) -> Receipt:
    """`observations` are those on which a budget is fitted and measured."""
    metadata: dict[str, object] = {"task": learner.config.task, "step": learner.step}
    weights = budget(learner.actor, observations) if budget else learner.actor.state_dict()
    # No probes, whose actions would change with every patch. A task may be `module:Task-v0`.
    gates = Gates(robot=learner.config.task.rpartition(":")[2])
    files = {POLICY_FILE: learner.actor.describe().to_json(), GATES_FILE: gates.to_json()}
    if exploration:
        files[EXPLORATION_FILE] = exploration.to_json()
    return publisher.publish(weights, files=files, metadata=metadata)
