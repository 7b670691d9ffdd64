"""Uploads: the transfer of releases, turned round. The device offers, and the cloud fetches."""

from collections.abc import Callable
from functools import cached_property
from math import inf
from random import Random

from edge_pulse.protocol.actions import Action, Publish
from edge_pulse.protocol.messages import (
    HEAD_EVERY_S,
    NO_BASE,
    Package,
    Piece,
    Pull,
    RunPiece,
    Transfer,
)
from edge_pulse.protocol.pacing import Backoff, RateLimit
from edge_pulse.protocol.wire import Wire

# Small, since an uplink is slow and a Status or Report waits behind whatever is on it.
UPLOAD_CHUNK_BYTES = 8 * 1024
_SERVED_S = 10.0  # how long after a Pull the cloud is trusted to ask again by itself


class Uploader:
    """It sends one package at a time, until the cloud has it or declines it."""

    _KIND = Piece
    _MOST_SILENCE_S = 30.0

    def __init__(
        self,
        wire: Wire,
        topic: str,
        certificate: bytes,
        rng: Random,
        next_package: Callable[[], Package | None],
        on_done: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        self._wire, self._topic, self._certificate = wire, topic, certificate
        self._next_package, self._on_done = next_package, on_done
        self._package: Package | None = None
        self._offering = Backoff(rng, first_s=2.0, most_s=self._MOST_SILENCE_S)
        self._offer_at, self._is_online = -inf, False
        self._actions: list[Action] = []

    def connected(self, now: float) -> None:
        self._is_online, self._offer_at = True, now
        self._offering.reset()

    def disconnected(self) -> None:
        self._is_online, self._actions = False, []

    def publisher_appeared(self, now: float) -> None:
        self._offer_at = min(self._offer_at, now + _SERVED_S / 2)

    def pulled(self, now: float, pull: Pull) -> None:
        package = self._package
        if package is None or pull.id != package.id:
            return
        self._offering.reset()
        # Once all is sent, a lost confirmation would hold up every later package.
        is_all_sent = (len(package.data) - 1) // UPLOAD_CHUNK_BYTES in pull.indexes
        self._offer_at = now + (self._offering.next_delay_s() if is_all_sent else _SERVED_S)
        for index in pull.indexes:
            start = index * UPLOAD_CHUNK_BYTES
            if data := package.data[start : start + UPLOAD_CHUNK_BYTES]:
                self._send(package, index, data)
        if not pull.indexes:
            self._on_done(package.id)
            self._package, self._offer_at = None, now

    def poll(self, now: float) -> list[Action]:
        if self._is_online and now >= self._offer_at:
            self._package = self._package or self._next_package()
            if self._package:
                self._send(self._package, 0, b"")
                self._offer_at = now + self._offering.next_delay_s()
        actions, self._actions = self._actions, []
        return actions

    @property
    def deadline(self) -> float:
        return self._offer_at if self._is_online and self._package else inf

    def _send(self, package: Package, index: int, data: bytes) -> None:
        transfer = Transfer(package.id, b"", NO_BASE, len(package.data), UPLOAD_CHUNK_BYTES)
        piece = self._KIND(self._certificate, transfer, package.version, index, data)
        self._actions.append(Publish(self._topic, self._wire.seal(piece)))


class RunUploader(Uploader):
    """Its taker is the publisher, which shows itself by a head, and may stay for only a moment."""

    _KIND = RunPiece
    _MOST_SILENCE_S = 600.0

    @cached_property
    def _prompt_offers(self) -> RateLimit:
        """Limited, since an older publisher never answers."""
        return RateLimit(per_second=1 / HEAD_EVERY_S, burst=8)

    def publisher_appeared(self, now: float) -> None:
        if self._package and self._prompt_offers.take(now):
            self._offer_at = now
