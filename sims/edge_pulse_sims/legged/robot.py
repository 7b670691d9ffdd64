"""An MJCF robot that is told to walk: `--robot mujoco:SCENE.xml[,vx=0.5][,vy=0][,yaw=0]`."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edge_pulse import Release
from edge_pulse.errors import EdgePulseError
from edge_pulse.extras import require_extra
from edge_pulse_cloud.learner.mujoco_warnings import log_mujoco_warnings
from edge_pulse_device import Outcome
from edge_pulse_device.robot import Vector
from edge_pulse_sims.legged.controller import MAX_HISTORY, Controller, Floats, Readings
from edge_pulse_sims.legged.dialects import read_controller

if TYPE_CHECKING:
    from edge_pulse_sims.legged.scene import Scene

EPISODE_S = 20.0
_DEFAULT_COMMAND = {"vx": 0.5, "vy": 0.0, "yaw": 0.0}
_FASTEST = 100.0
_TRACKING_SIGMA = 0.25  # as in legged_gym's rewards
_START_NOISE_RAD = 0.02  # or a canary's episodes would all be the same one


class LeggedRobot:
    """Call `use_settings` before anything else, since the release says what it observes."""

    def __init__(self, scene: "Scene", command: Floats) -> None:
        self.observation_size = self.action_size = len(scene.motors)
        self.control_period_s = 0.02
        self._scene, self._command = scene, command
        self._random = np.random.default_rng()
        self._controller: Controller
        self._past: Readings
        self._time_s = 0.0
        self._start = self._place = scene.place

    def settings_for(self, release: Release) -> Controller:
        return read_controller(release.files, self._scene.motors)

    def use_settings(self, settings: Controller) -> None:
        self._controller = settings
        self.observation_size, self.action_size = settings.observation_size, settings.action_size
        self.control_period_s = settings.control_period_s

    def reset(self, seed: int | None) -> None:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        pose = self._controller.default_pose
        self._scene.reset(pose + _START_NOISE_RAD * self._random.uniform(-1, 1, len(pose)))
        self._time_s = 0.0
        self._start = self._place = self._scene.place
        first = self._read(np.zeros(len(pose)))
        self._past = Readings(*(np.tile(values, (MAX_HISTORY, 1)) for values in first))

    def observe(self) -> Floats:
        return self._controller.observation(self._past)

    def step(self, action: Vector) -> Outcome:
        scene, controller = self._scene, self._controller
        scene.drive(controller, *controller.targets(np.asarray(action, float)))
        if scene.has_blown_up():
            return Outcome(0.0, done=True, fell=True)
        self._time_s += controller.control_period_s
        self._place = scene.place
        by_joint = np.zeros(len(scene.motors))
        by_joint[controller.actions.joints] = action
        now = self._read(by_joint)
        for rows, values in zip(self._past, now, strict=True):
            rows[:-1], rows[-1] = rows[1:], values
        error = np.append(now.linear_velocity[:2], now.angular_velocity[2]) - self._command
        reward = controller.control_period_s * math.exp(-(error @ error) / _TRACKING_SIGMA)
        fell = scene.is_down()
        return Outcome(reward, fell or self._time_s > EPISODE_S - 1e-6, fell)

    def episode_fields(self) -> dict[str, float]:
        return {"distance_m": round(math.dist(self._start, self._place), 3)}

    def hold(self) -> None:
        """Simulated time stands still."""

    def close(self) -> None:
        """There is nothing to release."""

    def _read(self, last_action: Floats) -> Readings:
        scene = self._scene
        return Readings(
            np.array([self._time_s]),
            self._command,
            *scene.velocity(),
            scene.gravity,
            scene.joint_positions,
            scene.joint_velocities,
            last_action,
        )


def make_robot(spec: str) -> LeggedRobot:
    require_extra("sims", "mujoco")
    from edge_pulse_sims.legged.scene import Scene

    path, command = spec, dict(_DEFAULT_COMMAND)
    while option := re.fullmatch(r"(.*),\s*(\w+)=([^,/]*)", path):
        path, name, text = option.groups()
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if name.lower() not in command or not abs(value) <= _FASTEST:
            raise EdgePulseError(
                f"cannot read {name}={text} in --robot; give vx or vy in m/s, or yaw in rad/s, of "
                f"at most {_FASTEST:g}, as in mujoco:scene.xml,vx=0.8,yaw=0.2"
            )
        command[name.lower()] = value
    log_mujoco_warnings()
    return LeggedRobot(Scene(Path(path).expanduser()), np.array(list(command.values())))
