"""Caches what viewers ask for, so that their number does not matter to the databases."""

import gzip
import logging
import threading
import time
from functools import cached_property

import msgspec

from edge_pulse.errors import EdgePulseError
from edge_pulse.events import Repeats, emit
from edge_pulse_cloud.dashboard.metrics import render_metrics
from edge_pulse_cloud.status.model import FORMAT, ChannelStatus
from edge_pulse_cloud.status.view import FleetView

LEAST_AGE_S = 1.0
_REST_FACTOR = 10  # a large fleet is read less often, so that reading takes a tenth of a core


class Edition:
    """One status, and what has been made of it."""

    def __init__(self, status: ChannelStatus) -> None:
        self._status = status
        self.events: dict[str, bytes | None] = {device.name: None for device in status.devices}

    @cached_property
    def json(self) -> bytes:
        return msgspec.json.encode(self._status)

    @cached_property
    def gzipped_json(self) -> bytes:
        return gzip.compress(self.json, compresslevel=3)

    @cached_property
    def metrics(self) -> bytes:
        return render_metrics(self._status).encode()


class Feed:
    """Any thread may call it. It reads only when asked, and raises EdgePulseError if it cannot."""

    def __init__(self, view: FleetView) -> None:
        self._view, self._lock = view, threading.RLock()
        self._edition: Edition | None = None
        self._failure, self._failures, self._expires_at = "", Repeats(), 0.0

    def edition(self) -> Edition:
        with self._lock:
            if time.monotonic() >= self._expires_at:
                self._read()
            if self._edition is None:
                raise EdgePulseError(self._failure)
            return self._edition

    def events_json(self, device: str) -> bytes | None:
        """None unless the device is enrolled."""
        with self._lock:
            known = self.edition().events
            if device in known and known[device] is None:
                events = self._view.events_of(device)
                known[device] = msgspec.json.encode({"format": FORMAT, "events": events})
            return known.get(device)

    def _read(self) -> None:
        started_s = time.thread_time()
        try:
            self._edition, self._failure = Edition(self._view.status()), ""
        except (EdgePulseError, OSError) as error:
            problem = f"the dashboard has no data: {error}"
            if message := self._failures.wording(time.monotonic(), problem):
                emit("dashboard_error", message, logging.WARNING)
            self._edition, self._failure = None, str(error)
        rest_s = _REST_FACTOR * (time.thread_time() - started_s)
        self._expires_at = time.monotonic() + max(LEAST_AGE_S, rest_s)
