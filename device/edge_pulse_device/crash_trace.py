"""Tells the next start which release's runtime killed the process.

On a fatal signal, `faulthandler` writes the stack of the thread that caused it. Each policy is
called through a function named after its release, so that stack names the culprit. Nothing is
written until then, and a power cut, a kill, or a crash in the robot's own code blames no release.
"""

import faulthandler
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FunctionType
from typing import NamedTuple

from edge_pulse.events import emit
from edge_pulse_device.robot import Vector

Act = Callable[[Vector], Vector]

_MAX_TRACE_BYTES = 2**16
_FRAME = re.compile(r" in release_v1_(\d{1,19})_([0-9a-f]{64})$", re.MULTILINE)
_ROBOT_FRAME = b'/edge_pulse_device/guarded_robot.py", line '
_SIGNAL = re.compile(r"Fatal Python error: (.*)")


class Crash(NamedTuple):
    version: int
    digest: str
    reason: str


def named_after(version: int, digest: str, act: Act) -> Act:
    def call(observation: Vector) -> Vector:
        return act(observation)

    code = call.__code__.replace(co_name=f"release_v1_{version}_{digest}")
    return FunctionType(code, call.__globals__, closure=call.__closure__)


def crash_in(trace: str) -> Crash | None:
    frame, signal = _FRAME.search(trace), _SIGNAL.search(trace)
    if not (frame and signal):
        return None
    return Crash(int(frame[1]), frame[2], f"its runtime killed the agent ({signal[1]})")


def crashed_in_robot(path: Path) -> bool:
    """Whether the run before died in a call of the robot. Ask before `tracing_crashes`."""
    with suppress(OSError), path.open("rb") as file:
        trace = file.read(_MAX_TRACE_BYTES)
        # That call is part of loading a release, which would otherwise crash every start.
        return _ROBOT_FRAME in trace and b" in settings_for\n" not in trace
    return False


@contextmanager
def tracing_crashes(path: Path) -> Iterator[Crash | None]:
    """Yield the crash that ended the run before, if a policy caused it, and watch for the next."""
    trace = ""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("a+b", buffering=0))
            file.seek(0)
            trace = file.read(_MAX_TRACE_BYTES).decode(errors="replace")
            file.truncate(0)
        except OSError as error:
            message = f"cannot use {path} ({error.strerror}), so a crash will reject no release"
            emit("store_error", message, logging.ERROR)
        else:
            faulthandler.enable(file, all_threads=False)
            stack.callback(faulthandler.disable)
        if trace:
            emit("crashed", f"the last run crashed: {trace.strip()}", logging.ERROR, trace=trace)
        yield crash_in(trace)
