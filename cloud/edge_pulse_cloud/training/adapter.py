"""The base of the trainers' callbacks: from an actor and its own actions to a checked release."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import Self

from edge_pulse import EdgePulseError, Gates, Receipt
from edge_pulse.bundle.operations import operations_of
from edge_pulse.bundle.policy import POLICY_FILE, Normalize, PolicyDescription, Standardize
from edge_pulse.bundle.precision import Precision
from edge_pulse.codec import to_array
from edge_pulse.codec.dtypes import Array
from edge_pulse.events import emit
from edge_pulse.extras import require_extra
from edge_pulse.keys.folders import Folder
from edge_pulse.mqtt.broker import Brokers
from edge_pulse.names import DEFAULT_CHANNEL
from edge_pulse_cloud.checkpoints import Checkpoint
from edge_pulse_cloud.checkpoints.contents import Actor
from edge_pulse_cloud.rounding.observations import Sample
from edge_pulse_cloud.training.schedule import Schedule

if TYPE_CHECKING:
    from edge_pulse_cloud.rounding.checkpoint_budget import Progress

PROBES = 4
_CHECKED_ROWS = 16
_TOLERANCE = 1e-3  # as for probes

Act = Callable[[Array], Any]  # the trainer's actions for rows, which are one episode's steps


class Adapter:
    """Publishes at most once in `every_s` seconds, and the last policy when it is closed.

    `action_error` (RMS, in the units of the actions) or `precision` rounds the published copy.
    `observations` are what the error is measured on: an array, or a function that returns one.
    `robot` and `joints` are the identity that devices check. Other options go to the `Publisher`.
    Wrong settings raise when training starts. After that a failure is logged, and training goes on.
    """

    _sees_observations = False
    _trainer: str | None = None

    def __init__(
        self,
        fleet: Folder,
        broker: Brokers,
        channel: str = DEFAULT_CHANNEL,
        *,
        every_s: float = 2.0,
        action_error: float | None = None,
        precision: str = "exact",
        robot: str | None = None,
        joints: Sequence[str] | None = None,
        observations: Any = None,
        **publisher_options: Any,
    ) -> None:
        super().__init__()
        self._schedule = Schedule(fleet, broker, channel, every_s, publisher_options)
        self._schedule.source["trainer"] = self._trainer
        self._identity, self._observations = Gates(robot, joints), observations
        keep_exact = publisher_options.get("keep_exact", ())
        self._precision = Precision(precision, keep_exact, allow_infinite="*")
        self._progress: Progress | None = None
        self._probes: dict[int, Array] = {}
        self._budget, self._reason = None, ""
        if action_error is None:
            return
        if precision.lower() != "exact":
            raise EdgePulseError("action_error and precision both round the weights; pass only one")
        if observations is None and not self._sees_observations:
            raise EdgePulseError(
                "action_error is measured on observations, which this trainer does not show; "
                "pass observations=, as an array of at least 64 rows or a function that returns one"
            )
        require_extra("cloud", "torch")
        from edge_pulse.budget import ActionBudget
        from edge_pulse_cloud.rounding.checkpoint_budget import CheckpointBudget

        ActionBudget(action_error, keep_exact=keep_exact)  # raises if either is wrong
        patterns = [keep_exact] if isinstance(keep_exact, str) else list(keep_exact)
        self._budget = CheckpointBudget(action_error, patterns)

    @property
    def receipt(self) -> Receipt | None:
        """Of the last release."""
        return self._schedule.receipt

    def close(self) -> None:
        """Publish the last policy if it was skipped, and disconnect. Exiting does this too."""
        self._schedule.close()

    def __enter__(self) -> Self:
        self._schedule.open()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._schedule.close(ended_by=error_type)

    def _release(self, actor: Actor, act: Act | None, step: int, seen: Any = None) -> Checkpoint:
        """`seen` are the trainer's own observations: rows, or sequences of rows."""
        if actor.description and act and not acts_alike(actor, act):
            actor = Actor(actor.weights, None, "it does more than its layers show")
        weights, metadata = self._precision.prepare(actor.weights), {"step": step}
        if (description := actor.description) is None:
            return self._plain(Checkpoint(weights, {}, metadata, self._identity, []), actor.reason)
        self._reason = ""
        if (joints := self._identity.joints) and len(joints) != description.action_size:
            raise EdgePulseError(
                f"there are {len(joints)} joints and {description.action_size} actions; "
                "name one joint for each action"
            )
        # The probes never change, so a patch carries only their new actions.
        probes = self._probes.setdefault(description.observation_size, _rows(actor)[:PROBES])
        actions = _replayed(description, weights, probes)
        gates = replace(self._identity, observations=probes, actions=actions)
        release = Checkpoint(weights, {POLICY_FILE: description.to_json()}, metadata, gates, [])
        if self._budget is None:
            return release
        given = seen if self._observations is None else self._observations
        given = to_array("observations", given() if callable(given) else given).astype(np.float32)
        sample = Sample(lambda _: [given], "the callback's observations")
        rounded = self._budget.round(release, sample, self._progress)
        self._progress = rounded.progress
        return rounded.checkpoint

    def _plain(self, release: Checkpoint, reason: str) -> Checkpoint:
        if reason != self._reason:
            self._reason, ignored = reason, "; action_error does not apply" * bool(self._budget)
            message = f"publishing plain tensors, which `agent --robot` cannot run: {reason}"
            emit("plain_tensors", message + ignored, logging.WARNING)
        return release


def acts_alike(actor: Actor, act: Act, spread: float = 1.0) -> bool:
    """Whether a robot would act as the trainer does, so that no wrong conversion is ever sent."""
    assert actor.description is not None
    rows = _rows(actor, spread)
    ours = _replayed(actor.description, actor.weights, rows)
    theirs = to_array("actions", act(rows)).astype(np.float32)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, _TOLERANCE, _TOLERANCE)


def _rows(actor: Actor, spread: float = 1.0) -> Array:
    """Like those that the normaliser has seen, since others might saturate every action."""
    assert actor.description is not None
    shape = _CHECKED_ROWS, actor.description.observation_size
    rows, weights = spread * np.random.default_rng(0).standard_normal(shape), actor.weights
    match actor.description.steps[0]:
        case Standardize(mean, std):
            rows = weights[mean] + rows * weights[std]
        case Normalize(mean, var):
            rows = weights[mean] + rows * np.sqrt(weights[var])
    return rows.astype(np.float32)


def _replayed(description: PolicyDescription, weights: dict[str, Array], rows: Array) -> Array:
    operations, actions = operations_of(description, weights), []
    with np.errstate(all="ignore"):
        for x in rows:
            for operation in operations:
                x = operation(x)
            actions.append(x)
    return np.array(actions)
