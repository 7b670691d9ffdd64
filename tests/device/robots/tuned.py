"""A robot that takes its layout and a gain from each release, and logs its calls."""

import json
import os
import resource
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from edge_pulse_device import Outcome

FOLDER = Path(os.environ["TRACE_FOLDER"])


class Tuned:
    action_size, control_period_s = 6, 0.01

    @property
    def observation_size(self):
        return self._settings.observation_size

    def settings_for(self, release):
        if "crash" in release.files:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        return SimpleNamespace(**json.loads(release.files["tuning.json"]))

    def use_settings(self, settings):
        self._settings = settings
        self._log("use_settings")

    def reset(self, seed):
        self._log("reset")

    def observe(self):
        return np.zeros(self.observation_size)

    def step(self, action):
        self._log("step", action=float(action[0]))
        return Outcome()

    def health(self):
        return "too stiff" if self._settings.gain > 100 else None

    def episode_fields(self):
        return {"gain": np.float32(self._settings.gain), "steps": -1}

    def hold(self):
        pass

    close = hold

    def _log(self, call, **fields):
        with (FOLDER / "calls.jsonl").open("a") as file:
            print(json.dumps({"call": call, "gain": self._settings.gain, **fields}), file=file)
