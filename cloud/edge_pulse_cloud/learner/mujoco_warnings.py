"""Sends MuJoCo's warnings to the log. The setting holds for the whole process."""

import functools
import logging

from edge_pulse.events import emit


def log_mujoco_warnings() -> None:
    """Otherwise MuJoCo prints each one per environment, and writes a file in the working folder."""
    import mujoco

    @functools.lru_cache(maxsize=256)
    def warn_once(message: str) -> None:
        # Deprecations concern Gymnasium's model files, which the user cannot change.
        level = logging.DEBUG if "deprecated" in message else logging.WARNING
        emit("simulator_warning", f"MuJoCo: {message}", level)

    mujoco.set_mju_user_warning(warn_once)
