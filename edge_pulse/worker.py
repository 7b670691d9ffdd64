"""The background thread of a Publisher or Subscriber."""

import logging
import threading
import time
from collections.abc import Callable

from edge_pulse.errors import EdgePulseError, out_of_memory
from edge_pulse.events import Repeats, emit, logger

_RETRY_S = 2.0


def start_thread(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError as error:
        raise EdgePulseError(
            f"cannot run {thread.name} ({error}); free some memory, or raise this process's "
            "limits on memory and threads"
        ) from None


class Worker:
    """Calls `turn` until stopped. A failed turn is reported, and never ends the updates."""

    def __init__(self, name: str, turn: Callable[[], None]) -> None:
        self._turn = turn
        self.stopping = threading.Event()
        self.failures = 0
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        start_thread(self._thread)

    def stop(self, wake: Callable[[], None]) -> None:
        """`wake` must end whatever wait a turn is in."""
        self.stopping.set()
        wake()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        repeats = Repeats()
        while not self.stopping.is_set():
            try:
                self._turn()
                continue
            except (EdgePulseError, OSError) as error:
                if message := repeats.wording(time.monotonic(), str(error)):
                    emit("store_error", message, logging.ERROR)
            except MemoryError:
                problem = str(out_of_memory(f"go on in {self._thread.name}"))
                if message := repeats.wording(time.monotonic(), problem):
                    emit("store_error", message, logging.ERROR)
            except Exception as error:
                problem = f"unexpected error in {self._thread.name}: {error!r}"
                if message := repeats.wording(time.monotonic(), problem):
                    logger.exception("%s", message)
            self.failures += 1
            self.stopping.wait(_RETRY_S)
