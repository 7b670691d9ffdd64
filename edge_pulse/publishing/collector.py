"""Fetches the runs of observations that devices share, and stores them in the fleet folder."""

import logging
from collections import OrderedDict, defaultdict
from math import inf
from pathlib import Path
from random import Random

from edge_pulse.catalogue.observations import RunWriter
from edge_pulse.errors import MessageError, StoreError
from edge_pulse.events import Repeats
from edge_pulse.protocol.actions import Action, Notice, notice_of_drop
from edge_pulse.protocol.messages import Package, RunPiece
from edge_pulse.protocol.pacing import RateLimit
from edge_pulse.protocol.publisher.gatherer import Gatherer
from edge_pulse.protocol.runs import MAX_RUN_BYTES, decode_run
from edge_pulse.trust.credentials import Certificate, PublisherIdentity

_RUNS_PER_S = 20  # from all devices, so that storing them leaves time for the releases
_RUNS_AT_ONCE = 64
_DEVICE_RUNS_PER_S = 1  # so that a flood from one leaves that rate to the others
_DEVICE_RUNS_AT_ONCE = 32
_RETRY_STORE_S = 30.0
_QUIET_S = 1.0


class Collector:
    """For one trust epoch. Trouble with the store is told, and never raised."""

    def __init__(
        self, folder: Path, channel: str, identity: PublisherIdentity, rng: Random
    ) -> None:
        self._writer, self._rate = RunWriter(folder, channel), RateLimit(_RUNS_PER_S, _RUNS_AT_ONCE)
        self._rates = defaultdict[str, RateLimit](
            lambda: RateLimit(_DEVICE_RUNS_PER_S, _DEVICE_RUNS_AT_ONCE)
        )
        self._now = self._retry_at = self.busy_until = -inf
        self._errors, self._malformed = Repeats(), 0
        self._notices: list[Action] = []
        self._gatherer = Gatherer(
            identity,
            channel,
            rng,
            finished=OrderedDict(),
            is_wanted=lambda _: True,
            has_room=self._has_room,
            hand_over=self._store,
            kind=RunPiece,
            max_bytes=MAX_RUN_BYTES,
        )
        try:
            self._writer.forget(identity.fleet.revoked_device_keys)
        except StoreError as error:
            self._tell_of(error)

    def receive(self, now: float, topic: str, payload: bytes) -> None:
        self._now = now
        self._gatherer.receive(now, topic, payload)

    def poll(self, now: float, room: int) -> list[Action]:
        actions = self._gatherer.poll(now, room)
        if actions:
            self.busy_until = now + _QUIET_S  # a device that is answered may offer its next run
        notices, self._notices = self._notices, []
        return notices + actions

    @property
    def deadline(self) -> float:
        return self._gatherer.deadline

    def _has_room(self, device: str) -> bool:
        now = self._now
        return now >= self._retry_at and self._rates[device].take(now) and self._rate.take(now)

    def _store(self, device: Certificate, package: Package) -> None:
        try:
            decode_run(package.data)
            self._writer.add(device, package.id, package.data)
        except MessageError as error:
            self._malformed += 1
            reason = MessageError(f"{device.name} shared observations, but {error}")
            self._notices += notice_of_drop(self._malformed, reason)
        except StoreError as error:
            self._retry_at = self._now + _RETRY_STORE_S  # devices keep their other runs meanwhile
            self._tell_of(error)

    def _tell_of(self, error: StoreError) -> None:
        problem = f"cannot keep devices' observations: {error}. Releases are still served"
        if message := self._errors.wording(self._now, problem):
            self._notices.append(Notice("store_error", message, logging.ERROR))
