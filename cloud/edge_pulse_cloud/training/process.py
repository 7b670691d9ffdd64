"""Settings that belong to the whole process, and so to the command and not the learner."""

import functools
import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edge_pulse.events import emit

# A terminal and a parent process often both pass on one Ctrl-C.
_FORCE_AFTER_S = 2.0


@contextmanager
def stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether a stop was asked for. A later signal stops at once."""
    requested_s: float | None = None

    def on_signal(*_: object) -> None:
        nonlocal requested_s
        if requested_s is None:
            requested_s = time.monotonic()
        elif time.monotonic() - requested_s >= _FORCE_AFTER_S:
            raise KeyboardInterrupt

    previous = {n: signal.signal(n, on_signal) for n in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield lambda: requested_s is not None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def log_mujoco_warnings() -> None:
    """Otherwise MuJoCo prints each one per environment, and writes a file in the working folder."""
    import mujoco

    @functools.lru_cache(maxsize=256)
    def warn_once(message: str) -> None:
        # Deprecations concern Gymnasium's model files, which the user cannot change.
        level = logging.DEBUG if "deprecated" in message else logging.WARNING
        emit("simulator_warning", f"MuJoCo: {message}", level)

    mujoco.set_mju_user_warning(warn_once)
