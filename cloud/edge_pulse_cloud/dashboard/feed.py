"""Caches what viewers ask for, so that their number does not matter to the databases."""

import gzip
import logging
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import Generic, TypeVar

import msgspec

from edge_pulse.errors import EdgePulseError
from edge_pulse.events import Repeats, emit
from edge_pulse_cloud.dashboard.metrics import render_metrics
from edge_pulse_cloud.status.model import FORMAT, ChannelStatus
from edge_pulse_cloud.status.view import FleetView

LEAST_AGE_S = 0.4
_REST_FACTOR = 10  # a large fleet is read less often, so that each view takes a tenth of a core

_T = TypeVar("_T")


class Edition:
    """One status, and what has been made of it."""

    def __init__(self, status: ChannelStatus) -> None:
        self.status = status
        self.events: dict[str, bytes | None] = {device.name: None for device in status.devices}

    @cached_property
    def json(self) -> bytes:
        return msgspec.json.encode(self.status)

    @cached_property
    def gzipped_json(self) -> bytes:
        return gzip.compress(self.json, compresslevel=3)


class _Cached(Generic[_T]):
    def __init__(self, read: Callable[[], _T], failures: Repeats) -> None:
        self._read, self._failures = read, failures
        self._value: _T | None = None
        self._failure, self._expires_at, self._cost_s = "", 0.0, 0.0

    def get(self) -> _T:
        if time.monotonic() >= self._expires_at:
            started_s = time.thread_time()
            try:
                self._value = self._read()
            except (EdgePulseError, OSError) as error:
                problem = f"the dashboard has no data: {error}"
                if message := self._failures.wording(time.monotonic(), problem):
                    emit("dashboard_error", message, logging.WARNING)
                self._value, self._failure = None, str(error)
            # The cheaper of two, since a reading now and then also sums up the episodes.
            before_s, self._cost_s = self._cost_s, time.thread_time() - started_s
            rest_s = _REST_FACTOR * min(before_s, self._cost_s)
            self._expires_at = time.monotonic() + max(LEAST_AGE_S, rest_s)
        if self._value is None:
            raise EdgePulseError(self._failure)
        return self._value


class Feed:
    """Any thread may call it. It reads only when asked, and raises EdgePulseError if it cannot."""

    def __init__(self, view: FleetView) -> None:
        self._view, self._lock, self._failures = view, threading.RLock(), Repeats()
        self._editions = {"": self._cached(None)}
        self._metrics = _Cached(lambda: render_metrics(view.statuses()).encode(), self._failures)

    def edition(self, channel: str = "") -> Edition | None:
        """None unless the fleet has that channel."""
        with self._lock:
            if channel not in self._editions:
                known = self._editions[""].get().status.channels
                if all(each.channel != channel for each in known):
                    return None
                self._editions[channel] = self._cached(channel)
            return self._editions[channel].get()

    def metrics(self) -> bytes:
        with self._lock:
            return self._metrics.get()

    def events_json(self, device: str, channel: str = "") -> bytes | None:
        """None unless the device is enrolled."""
        with self._lock:
            if (edition := self.edition(channel)) is None:
                return None
            known = edition.events
            if device in known and known[device] is None:
                events = self._view.events_of(device, edition.status.channel)
                known[device] = msgspec.json.encode({"format": FORMAT, "events": events})
            return known.get(device)

    def _cached(self, channel: str | None) -> _Cached[Edition]:
        return _Cached(lambda: Edition(self._view.status(channel)), self._failures)
