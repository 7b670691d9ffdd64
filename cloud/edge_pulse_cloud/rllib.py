"""For RLlib's new API stack: a callback that publishes to robots, and patches for EnvRunners."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from typing_extensions import Self

from edge_pulse.extras import require_extra

require_extra("rllib", "ray", "torch")

from ray.rllib.callbacks.callbacks import RLlibCallback  # noqa: E402

from edge_pulse import EdgePulseError  # noqa: E402
from edge_pulse.codec.dtypes import Array  # noqa: E402
from edge_pulse.events import emit  # noqa: E402
from edge_pulse_cloud.checkpoints import Checkpoint  # noqa: E402
from edge_pulse_cloud.training import rllib_observations  # noqa: E402
from edge_pulse_cloud.training.adapter import Adapter  # noqa: E402
from edge_pulse_cloud.training.rllib_actor import Policy, keep_updates_whole  # noqa: E402
from edge_pulse_cloud.training.rllib_sync import PatchSender  # noqa: E402

__all__ = ["PublishCallback", "sync_with_patches"]


def sync_with_patches(algorithm: Any, **_: object) -> None:
    """Send weights to remote EnvRunners as patches, which leaves training as it was.

    Pass it to `config.callbacks(on_algorithm_init=...)`, or call it on a built algorithm.
    """
    _require_new_stack(algorithm)
    if algorithm.config.use_env_runner_state_server:
        raise EdgePulseError(
            f"the EnvRunners of {type(algorithm).__name__} pull whole weights from a server, which "
            "patches cannot replace; set config.env_runners(use_env_runner_state_server=False)"
        )
    for group in algorithm.env_runner_group, algorithm.eval_env_runner_group:
        if group is not None:
            PatchSender.install(group)


class PublishCallback(Adapter, RLlibCallback):  # type: ignore[misc]
    """Pass it to `config.callbacks`. It publishes after an iteration, and at `algorithm.stop()`.

    Only this object publishes. What remote EnvRunners and checkpoints get in its place holds
    neither the fleet nor the broker. `action_error` is measured on the runners' last samples.
    """

    _sees_observations = True
    _seen: Array | None = None

    def __call__(self) -> Self:
        """RLlib takes it for a class."""
        return self

    def __deepcopy__(self, memo: object) -> Self:
        """RLlib copies its config, and `receipt` and `close` must stay with the user."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _StandIn, (self._needs_samples,)

    @property
    def _needs_samples(self) -> bool:
        return self._budget is not None and self._observations is None

    def on_algorithm_init(self, *, algorithm: Any, **_: object) -> None:
        _require_new_stack(algorithm)
        self._seen = None
        self._schedule.source["trainer"] = f"RLlib {type(algorithm).__name__}"
        self._schedule.source["run"] = Path(algorithm.logdir).name
        keep_updates_whole(algorithm)
        algorithm.cleanup = partial(self._close_after, algorithm.cleanup)

    def _close_after(self, cleanup: Callable[[], None]) -> None:
        """RLlib has no callback for `stop`, and under Tune nobody else could close this one."""
        try:
            cleanup()
        finally:
            self._schedule.close(ended_by=sys.exc_info()[0])

    def on_sample_end(self, *, env_runner: Any, samples: Any, **_: object) -> None:
        if self._needs_samples:
            rllib_observations.keep(env_runner, samples)

    def on_train_result(self, *, algorithm: Any, **_: object) -> None:
        self._schedule.open()
        step = algorithm.iteration
        # Taken now even if it is not due, since the last one is published after Ray has stopped.
        try:
            policy = Policy(algorithm)
            if not policy.is_trained:  # a robot is never sent the random first weights
                return
            if self._needs_samples and (self._seen is None or self._schedule.is_due):
                self._seen = rllib_observations.gather(algorithm.env_runner_group)
        except Exception as error:
            self._schedule.offer(partial(_raise, error), step)
        else:
            self._schedule.offer(partial(self._make, policy, step), step)

    def _make(self, policy: Policy, step: int) -> Checkpoint:
        actor = policy.actor()
        needs_samples = self._needs_samples and actor.description
        seen = policy.before_filter(self._seen) if needs_samples else None
        return self._release(actor, policy.act, step, seen)


class _StandIn(RLlibCallback):  # type: ignore[misc]
    """A pickled `PublishCallback`. Checkpoints name this class, so it must keep its name."""

    def __init__(self, needs_samples: bool) -> None:
        super().__init__()
        self._needs_samples, self._has_warned = needs_samples, False

    def __call__(self) -> Self:
        return self

    def on_sample_end(self, *, env_runner: Any, samples: Any, **_: object) -> None:
        if self._needs_samples:
            rllib_observations.keep(env_runner, samples)

    def on_train_result(self, **_: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = (
                "nothing is published, since this PublishCallback came from a checkpoint or "
                "through Tune; build from your config and call restore_from_path, or under Tune "
                "pass `lambda: PublishCallback(...)`"
            )
            emit("not_publishing", message, logging.WARNING)


def _require_new_stack(algorithm: Any) -> None:
    if not algorithm.config.enable_env_runner_and_connector_v2:
        raise EdgePulseError(
            "this algorithm is on RLlib's old API stack; remove the call of config.api_stack"
        )


def _raise(error: Exception) -> NoReturn:
    raise error
