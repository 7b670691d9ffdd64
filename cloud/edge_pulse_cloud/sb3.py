"""A Stable-Baselines3 callback that publishes the policy as it trains."""

import logging
import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

from edge_pulse import EdgePulseError, Gates, Publisher, Receipt
from edge_pulse.events import emit
from edge_pulse.keys.folders import Folder
from edge_pulse.mqtt.broker import Brokers
from edge_pulse.names import DEFAULT_CHANNEL

try:
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import VecEnv
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"edge_pulse_cloud.sb3 needs {error.name}; run: pip install stable-baselines3",
        name=error.name,
    ) from error

from edge_pulse_cloud.training.sb3_releases import ReleaseMaker

__all__ = ["PublishCallback"]

_FROM_ENV = "auto"
_TASK = re.compile(r"<\w+<([^<>\s]+)>+$")  # as in <TimeLimit<HopperEnv<Hopper-v5>>>
_RESHAPING = re.compile(r"<(?!ClipAction<)(\w*(?:Observation|Action|ObsWrapper)\w*)(?=<)")


class PublishCallback(BaseCallback):
    """Publishes after updates, at most once in `every_s` seconds, and when training ends.

    `action_error` (RMS, in the units of the action space) or `precision` rounds the published copy.
    `robot` is the identity that devices check: "auto" is the environment's id, and None is no
    check. Other options go to the `Publisher`. Wrong settings raise when training starts. After
    that a failure is logged, and training goes on.
    """

    def __init__(
        self,
        fleet: Folder,
        broker: Brokers,
        channel: str = DEFAULT_CHANNEL,
        *,
        every_s: float = 2.0,
        action_error: float | None = None,
        precision: str = "exact",
        robot: str | None = _FROM_ENV,
        joints: Sequence[str] | None = None,
        **publisher_options: Any,
    ) -> None:
        super().__init__()
        interval: object = every_s
        if not isinstance(interval, Real) or not float(interval) >= 0:
            raise EdgePulseError(f"every_s is {every_s!r}; it must be a number of 0 or more")
        self.receipt: Receipt | None = None  # of the last release
        self._open = partial(Publisher, fleet, broker, channel, **publisher_options)
        self._every_s, self._identity = every_s, Gates(robot, joints)
        self._maker = ReleaseMaker(precision, publisher_options.get("keep_exact", ()), action_error)
        self._publisher: Publisher | None = None
        self._is_failing = False

    def _on_training_start(self) -> None:
        self._close()  # an exception ends learn() without telling its callbacks
        robot, env_text = self._identity.robot, _text_of(self.training_env)
        if robot == _FROM_ENV:
            robot = task[1] if (task := _TASK.search(env_text)) else None
        if wrappers := ", ".join(_RESHAPING.findall(env_text)):
            message = f"releases do not include {wrappers}, so the robot must do the same itself"
            emit("wrappers_not_shipped", message, logging.WARNING)
        self._maker.start(self.model, Gates(robot, self._identity.joints))
        self._publisher = self._open()
        self._published_updates, self._due_s = self.model._n_updates, -math.inf

    def _on_step(self) -> bool:
        self._maker.observe(self.locals["new_obs"], self.locals["dones"])
        is_updated = self.model._n_updates != self._published_updates
        if is_updated and self._maker.is_ready and time.monotonic() >= self._due_s:
            self._publish()
        return True

    def _on_training_end(self) -> None:
        try:
            if self.model._n_updates:  # a robot is never sent the random first weights
                self._publish(is_final=True)
        finally:
            self._close()

    def _publish(self, is_final: bool = False) -> None:
        assert self._publisher is not None
        step = self.model.num_timesteps
        try:
            release = self._maker.make()
            self.receipt = self._publisher.publish(
                release.weights, files=release.files, metadata=release.metadata, gates=release.gates
            )
        except EdgePulseError as error:
            if is_final or not self._is_failing:  # or a full disk would flood the log
                self._is_failing = True
                message = f"the policy of step {step} was not published: {error}"
                emit("publish_failed", message, logging.ERROR, step=step)
        else:
            self._is_failing = False
            self.logger.record("edge_pulse/version", self.receipt.version)
            self.logger.record("edge_pulse/patch_bytes", self.receipt.patch_bytes)
            if "action_error" in release.metadata:
                self.logger.record("edge_pulse/action_error", release.metadata["action_error"])
        # From now, so that training gets its time however long a release takes.
        self._published_updates = self.model._n_updates
        self._due_s = time.monotonic() + self._every_s

    def _close(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher:
            publisher.close()


def _text_of(env: VecEnv) -> str:
    """It names the wrappers and the spec's id. An unpicklable spec itself would kill a worker."""
    with suppress(AttributeError, LookupError, NotImplementedError, TypeError):
        return str(env.env_method("__str__", indices=0)[0])
    return ""
