"""When a trainer's callback publishes, and that a failure never stops training."""

import atexit
import logging
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from edge_pulse import EdgePulseError, Publisher, Receipt
from edge_pulse.events import emit
from edge_pulse.keys.folders import Folder
from edge_pulse.mqtt.broker import Brokers
from edge_pulse_cloud.checkpoints import Checkpoint

Make = Callable[[], Checkpoint]


class Schedule:
    """Publishes at most once in `every_s` seconds, and the last offer at `close`."""

    def __init__(
        self, fleet: Folder, broker: Brokers, channel: str, every_s: float, options: dict[str, Any]
    ) -> None:
        interval: object = every_s
        if not isinstance(interval, Real) or not float(interval) >= 0:
            raise EdgePulseError(f"every_s is {every_s!r}; it must be a number of 0 or more")
        self.receipt: Receipt | None = None  # of the last release
        self._new_publisher = partial(Publisher, fleet, broker, channel, **options)
        self._every_s, self._due_s = every_s, -math.inf
        self._publisher: Publisher | None = None
        self._skipped: tuple[Make, int] | None = None
        self._is_failing = False
        self.source: dict[str, object] = {}  # what is known of the trainer and its run

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_s

    def open(self) -> None:
        """Wrong settings raise here, before training has cost anything."""
        if self._publisher is None:
            self._publisher, self._due_s = self._new_publisher(), -math.inf
            atexit.register(self._close_at_exit)  # after the Publisher's own, so it runs first

    def offer(self, make: Make, step: int) -> None:
        self.open()
        self._skipped = make, step
        if self.is_due:
            self.publish(make, step)

    def publish(self, make: Make, step: int, is_final: bool = False) -> Checkpoint | None:
        """Return the release, or log why there is none."""
        assert self._publisher is not None
        self._skipped = None
        try:
            release = make()
            self.receipt = release.with_source(**self.source).publish_to(self._publisher)
        except Exception as error:
            if is_final or not self._is_failing:  # or a full disk would flood the log
                self._is_failing = True
                cause = str(error) if isinstance(error, EdgePulseError) else repr(error)
                message = f"the policy of step {step} was not published: {cause}"
                emit("publish_failed", message, logging.ERROR, step=step)
            self._skipped = None if is_final else (make, step)
            return None
        finally:
            # From now, so that training gets its time however long a release takes.
            self._due_s = time.monotonic() + self._every_s
        self._is_failing = False
        return release

    def close(self, publish_last: bool = True, ended_by: type[BaseException] | None = None) -> None:
        """After an exception nothing more is published, since an update may be half done."""
        if (publisher := self._publisher) is None:
            return
        atexit.unregister(self._close_at_exit)
        try:
            if self._skipped and publish_last and not ended_by:
                self.publish(*self._skipped, is_final=True)
        finally:
            self._publisher = self._skipped = None
            publisher.__exit__(ended_by)  # which does not wait for devices after Ctrl-C

    def _close_at_exit(self) -> None:
        is_interactive = hasattr(sys, "ps1")  # where the last exception ended nothing
        self.close(ended_by=None if is_interactive else getattr(sys, "last_type", None))
