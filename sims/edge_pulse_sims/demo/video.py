"""Films a release's policy in MuJoCo, without a screen if need be."""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from edge_pulse import Release
from edge_pulse.errors import EdgePulseError
from edge_pulse.extras import require_extra
from edge_pulse_cloud.learner.mujoco_warnings import log_mujoco_warnings
from edge_pulse_device.mlp import MlpPolicy
from edge_pulse_sims.demo.plan import TASK
from edge_pulse_sims.demo.report import Clip
from edge_pulse_sims.processes import python_code

_CLIP_S = 5
_WIDTH, _HEIGHT = 480, 320
_PROBE_TIMEOUT_S = 60
_PROBE = f"""
import gymnasium, mujoco
mujoco.set_mju_user_warning(print)  # or it writes a file in the working folder
env = gymnasium.make({TASK!r}, render_mode="rgb_array", width=64, height=64)
env.reset()
assert env.render().any(), "the picture is black"
env.close()
"""


def prepare_filming() -> None:
    """Set MUJOCO_GL to a backend that renders here, or raise. Call before importing MuJoCo."""
    require_extra("sims", "imageio_ffmpeg")
    import imageio_ffmpeg

    try:
        imageio_ffmpeg.get_ffmpeg_exe()
    except RuntimeError as error:
        raise EdgePulseError("--video needs ffmpeg; install it, or leave out --video") from error
    chosen = os.environ.get("MUJOCO_GL")
    usual = ["egl", "osmesa", "glfw"] if sys.platform == "linux" else ["glfw"]
    failures = []
    for backend in [chosen] if chosen else usual:
        if (failure := _try_rendering(backend)) is None:
            os.environ["MUJOCO_GL"] = backend
            return
        failures.append(f"  MUJOCO_GL={backend}: {failure}\n")
    raise EdgePulseError(
        f"--video cannot render here:\n{''.join(failures)}"
        "Install OSMesa (on Debian or Ubuntu: apt install libosmesa6) and set MUJOCO_GL=osmesa, "
        "or leave out --video"
    )


def film(release: Release, title: str, seed: int) -> Clip:
    """The start of an episode, at real speed, from the same runtime that the agent uses."""
    import gymnasium
    import imageio_ffmpeg

    log_mujoco_warnings()
    policy = MlpPolicy(release)
    env = gymnasium.make(TASK, render_mode="rgb_array", width=_WIDTH, height=_HEIGHT)
    frames_per_s = env.metadata["render_fps"]
    with closing(env), tempfile.TemporaryDirectory(prefix="edge-pulse-video-") as scratch:
        path = Path(scratch, "clip.mp4")
        writer = imageio_ffmpeg.write_frames(path, (_WIDTH, _HEIGHT), fps=frames_per_s)
        try:
            writer.send(None)
            observation, _ = env.reset(seed=seed)
            for _ in range(_CLIP_S * frames_per_s):
                writer.send(np.asarray(env.render()).tobytes())
                observation, _, _, _, info = env.step(policy(observation))
        finally:
            writer.close()
        caption = (
            f"{title}: version {release.version} ends {abs(info['x_position']):.1f} m "
            f"from its start after {_CLIP_S} s."
        )
        return Clip(caption, path.read_bytes())


def _try_rendering(backend: str) -> str | None:
    """Why `backend` fails, or None. A process tries it, since a bad one can abort the caller."""
    try:
        probe = subprocess.run(
            python_code(_PROBE),
            env=os.environ | {"MUJOCO_GL": backend},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return f"no picture after {_PROBE_TIMEOUT_S} s"
    if probe.returncode == 0:
        return None
    return (probe.stderr.strip().splitlines() or [f"exit status {probe.returncode}"])[-1]
