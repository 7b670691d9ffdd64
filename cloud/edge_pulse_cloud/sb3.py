"""A Stable-Baselines3 callback that publishes the policy as it trains."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from edge_pulse import Gates, Receipt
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
from edge_pulse_cloud.training.schedule import Schedule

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
        self._schedule = Schedule(fleet, broker, channel, every_s, publisher_options)
        self._identity = Gates(robot, joints)
        self._maker = ReleaseMaker(precision, publisher_options.get("keep_exact", ()), action_error)

    @property
    def receipt(self) -> Receipt | None:
        """Of the last release."""
        return self._schedule.receipt

    @receipt.setter
    def receipt(self, receipt: Receipt | None) -> None:
        self._schedule.receipt = receipt

    def _on_training_start(self) -> None:
        self._schedule.close(publish_last=False)  # an exception ends learn() without a word
        robot, env_text = self._identity.robot, _text_of(self.training_env)
        if robot == _FROM_ENV:
            robot = task[1] if (task := _TASK.search(env_text)) else None
        if wrappers := ", ".join(_RESHAPING.findall(env_text)):
            message = f"releases do not include {wrappers}, so the robot must do the same itself"
            emit("wrappers_not_shipped", message, logging.WARNING)
        self._maker.start(self.model, Gates(robot, self._identity.joints))
        run = Path(self.logger.dir).name if self.model.tensorboard_log and self.logger.dir else None
        self._schedule.source = {
            "trainer": f"Stable-Baselines3 {type(self.model).__name__}",
            "run": run,
        }
        self._schedule.open()
        self._published_updates = self.model._n_updates

    def _on_step(self) -> bool:
        self._maker.observe(self.locals["new_obs"], self.locals["dones"])
        is_updated = self.model._n_updates != self._published_updates
        if is_updated and self._maker.is_ready and self._schedule.is_due:
            self._publish()
        return True

    def _on_training_end(self) -> None:
        try:
            if self.model._n_updates:  # a robot is never sent the random first weights
                self._publish(is_final=True)
        finally:
            self._schedule.close(publish_last=False)

    def _publish(self, is_final: bool = False) -> None:
        release = self._schedule.publish(self._maker.make, self.model.num_timesteps, is_final)
        self._published_updates = self.model._n_updates
        if release and self.receipt:
            self.logger.record("edge_pulse/version", self.receipt.version)
            self.logger.record("edge_pulse/patch_bytes", self.receipt.patch_bytes)
            if "action_error" in release.metadata:
                self.logger.record("edge_pulse/action_error", release.metadata["action_error"])


def _text_of(env: VecEnv) -> str:
    """It names the wrappers and the spec's id. An unpicklable spec itself would kill a worker."""
    with suppress(AttributeError, LookupError, NotImplementedError, TypeError):
        return str(env.env_method("__str__", indices=0)[0])
    return ""
