"""Carries the parameters of LeRobot's HIL-SERL learner to its actors.

LeRobot has no callbacks, so inside a `with` block some of its functions are replaced.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any
from unittest.mock import patch

from typing_extensions import Self

from edge_pulse import EdgePulseError, Gates, Subscriber, check_release, load_into
from edge_pulse.codec import to_array
from edge_pulse.extras import require_extra
from edge_pulse.keys.folders import Folder
from edge_pulse.mqtt.broker import Brokers
from edge_pulse.names import DEFAULT_CHANNEL
from edge_pulse_cloud.checkpoints import Checkpoint
from edge_pulse_cloud.checkpoints.contents import Actor
from edge_pulse_cloud.training.adapter import Adapter

# The functions differ between versions, and on an older Python the extra installs nothing.
if not any(found.version.startswith("0.6.") for found in distributions(name="lerobot")):
    raise EdgePulseError(
        "this needs LeRobot 0.6; in a clone of edge-pulse, on Python 3.12 or later, "
        'run: pip install ".[lerobot]"'
    )
require_extra("lerobot", "datasets", "grpc")

from lerobot.rl import actor, learner  # noqa: E402
from torch import nn  # noqa: E402

__all__ = ["ActorSubscriber", "PublishCallback"]

MAX_ACTORS = 32
_STREAMS_PER_ACTOR = 2  # transitions and episode statistics
_LAST_POLICY = "checkpoints/last/pretrained_model"
_start_learner = learner.start_learner


class PublishCallback(Adapter):
    """Run `lerobot.rl.learner` inside its `with` block, or call it with the algorithm yourself.

    It publishes where the learner would push to its one actor, and when training stops.
    """

    _sees_observations = True  # it needs none, since `action_error` never applies
    _trainer = "LeRobot"
    _algorithm: Any = None
    _offered_step: int | None = None

    def __call__(self, algorithm: Any) -> None:
        self._algorithm, self._offered_step = algorithm, (step := algorithm.optimization_step)
        self._schedule.offer(partial(self._make, algorithm, _acting_part(algorithm.policy)), step)

    def __enter__(self) -> Self:
        super().__enter__()
        self._replaced = _replace(
            learner,
            push_actor_policy_to_queue=lambda parameters_queue, algorithm: self(algorithm),
            add_actor_information_and_train=partial(
                self._train, learner.add_actor_information_and_train
            ),
            start_learner=_serve_many_actors,
        )
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._replaced.close()
        super().__exit__(error_type)

    def _train(self, train: Any, cfg: Any, **options: Any) -> None:
        self._schedule.source["run"] = Path(cfg.output_dir).name
        if cfg.resume:  # LeRobot restores all but the policy, and robots would get an untrained one
            cfg.policy.pretrained_path = Path(cfg.output_dir, _LAST_POLICY)
        try:
            train(cfg=cfg, **options)
        except BaseException as error:  # LeRobot swallows it, so `__exit__` would see none
            self._schedule.close(ended_by=type(error))
            raise
        if self._algorithm and self._algorithm.optimization_step != self._offered_step:
            self(self._algorithm)
        self.close()  # now, since LeRobot may wait for its server until it is interrupted

    def _make(self, algorithm: Any, part: nn.Module) -> Checkpoint:
        weights = {name: to_array(name, tensor) for name, tensor in part.state_dict().items()}
        reason = "they are for LeRobot's actors"
        return self._release(Actor(weights, None, reason), None, algorithm.optimization_step)


class ActorSubscriber(Subscriber):
    """Run `lerobot.rl.actor` inside its `with` block, or call `update` between your own episodes.

    `robot` and `joints` are compared with the learner's. Other options go to the `Subscriber`.
    """

    def __init__(
        self,
        identity: Folder,
        broker: Brokers,
        channel: str = DEFAULT_CHANNEL,
        *,
        robot: str | None = None,
        joints: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        own = Gates(robot, joints)  # raises if either is wrong
        check = partial(check_release, robot=own.robot, joints=own.joints)
        super().__init__(identity, broker, channel, prepare=check, take_activates=False, **options)

    def update(self, policy: nn.Module) -> int | None:
        """Load the newest release, if there is a new one, and return its version. It never waits.

        A release that does not fit is rejected, and leaves every tensor as it was.
        """
        part = _acting_part(policy)
        if (release := self.take()) is None:
            return None
        try:
            load_into(part, release)
        except EdgePulseError as error:
            problem = str(error).partition("; ")[0]  # its advice is for callers of load_into
            reason = f"give this actor the learner's channel and policy configuration: {problem}"
            self.reject(release, reason, for_good=False)  # since a restart may mend that
            return None
        self.report_active(release)
        return release.version

    def __enter__(self) -> Self:
        self._replaced = _replace(
            actor,
            update_policy_parameters=lambda algorithm, **_: self.update(algorithm.policy),
            make_algorithm=partial(self._make_algorithm, actor.make_algorithm),
            receive_policy=_receive_nothing,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._replaced.close()
        self.close()

    def _make_algorithm(self, make: Any, cfg: Any, policy: nn.Module) -> Any:
        """LeRobot would run a restarted actor's first episode on untrained weights."""
        self.update(policy)
        return make(cfg=cfg, policy=policy)


def _acting_part(policy: Any) -> nn.Module:
    """What LeRobot sends, under the policy's own names, with a shared encoder only once."""
    if not (hasattr(policy, "actor") and hasattr(policy, "discrete_critic")):
        raise EdgePulseError(
            f"expected LeRobot's gaussian_actor policy, not {type(policy).__name__}; "
            "ship others with `edge-pulse watch --files`"
        )
    part = nn.ModuleDict({"actor": policy.actor})
    if policy.discrete_critic is not None:
        layers = policy.discrete_critic.named_children()
        own = {name: layer for name, layer in layers if layer is not policy.actor.encoder}
        part["discrete_critic"] = nn.ModuleDict(own)
    return part


def _replace(module: Any, **functions: Any) -> ExitStack:
    """Closing the result puts the originals back."""
    undo = ExitStack()
    undo.enter_context(patch.multiple(module, **functions))
    return undo


# LeRobot may run these two in a new process, which finds them by name.


def _serve_many_actors(*arguments: Any) -> None:
    """Each stream holds one of the server's threads, and LeRobot has only those of one actor."""
    with patch.object(learner, "MAX_WORKERS", MAX_ACTORS * _STREAMS_PER_ACTOR):
        _start_learner(*arguments)


def _receive_nothing(*_: object) -> None:
    """An idle stream of parameters would hold one of those threads even after its actor left."""
