"""Turns SIGTERM, SIGINT and SIGHUP into a request to stop at the next safe point."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edge_pulse.errors import EdgePulseError

# A terminal and a parent process often both pass on one Ctrl-C, which must not force the stop.
FORCE_AFTER_S = 2.0


@contextmanager
def stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether to stop. A later signal interrupts a call that hangs."""
    requested_s: float | None = None

    # No lock may be taken here: the interrupted code could be holding it.
    def on_signal(*_: object) -> None:
        nonlocal requested_s
        now_s = time.monotonic()
        if requested_s is None:
            requested_s = now_s
        elif now_s - requested_s >= FORCE_AFTER_S:
            requested_s = now_s
            raise EdgePulseError("a second signal interrupted a call that had not returned")

    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield lambda: requested_s is not None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
