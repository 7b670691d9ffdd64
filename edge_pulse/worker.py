"""The background thread of a Publisher or Subscriber."""

import logging
import threading
from collections.abc import Callable

from edge_pulse.errors import EdgePulseError
from edge_pulse.events import emit, logger

_RETRY_S = 2.0


class Worker:
    """Calls `turn` until stopped. A failed turn is reported, and never ends the updates."""

    def __init__(self, name: str, turn: Callable[[], None]) -> None:
        self._turn = turn
        self.stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, wake: Callable[[], None]) -> None:
        """`wake` must end whatever wait a turn is in."""
        self.stopping.set()
        wake()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        reported = ""
        while not self.stopping.is_set():
            try:
                self._turn()
            except Exception as error:
                if repr(error) != reported:
                    reported = repr(error)
                    if isinstance(error, EdgePulseError | OSError):
                        emit("store_error", str(error), logging.ERROR)
                    else:
                        logger.exception("unexpected error in %s", self._thread.name)
                self.stopping.wait(_RETRY_S)
