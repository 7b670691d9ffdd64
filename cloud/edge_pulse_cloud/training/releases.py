"""Turns the learner's actor into a release."""

from torch import Tensor

from edge_pulse import Publisher, Receipt
from edge_pulse.budget import ActionBudget
from edge_pulse.bundle.exploration import EXPLORATION_FILE, Exploration
from edge_pulse.bundle.gates import GATES_FILE, Gates
from edge_pulse.bundle.policy import POLICY_FILE
from edge_pulse_cloud.learner.learner import Learner


def publish_actor(
    publisher: Publisher,
    learner: Learner,
    budget: ActionBudget | None,
    observations: Tensor,
    exploration: Exploration | None = None,
) -> Receipt:
    """`observations` are those on which a budget is fitted and measured."""
    metadata: dict[str, object] = {"task": learner.config.task, "step": learner.step}
    weights = budget(learner.actor, observations) if budget else learner.actor.state_dict()
    if budget:
        # Three digits, since every changed byte travels with the patch.
        metadata["action_error"] = float(f"{budget.error:.3g}")
    # No probes, whose actions would change with every patch. A task may be `module:Task-v0`.
    gates = Gates(robot=learner.config.task.rpartition(":")[2])
    files = {POLICY_FILE: learner.actor.describe().to_json(), GATES_FILE: gates.to_json()}
    if exploration:
        files[EXPLORATION_FILE] = exploration.to_json()
    return publisher.publish(weights, files=files, metadata=metadata)
