"""Keeps a one-shot publisher open for online devices, which fetch what a push cannot give them."""

import logging
import time
from contextlib import closing, suppress
from pathlib import Path

from edge_pulse.errors import MessageError
from edge_pulse.events import emit
from edge_pulse.keys.folders import load_publisher, path_of
from edge_pulse.mqtt.broker import Broker, endpoints_of
from edge_pulse.mqtt.connection import Connection
from edge_pulse.protocol.actions import Subscribe
from edge_pulse.protocol.messages import Fetch
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import kind_of

_FIRST_REQUEST_S = 3.0  # a head may be held for 2 s, and a device asks within 0.6 s of it
_NEXT_REQUEST_S = 5.0
_PREPARED_BYTES_PER_S = 20e6  # a transfer is read and hashed before it is offered
_POLL_S = 0.1


class _Listener:
    """Signatures go unchecked: a forged request can only use up the time allowed."""

    def __init__(self, connection: Connection, topic: str, first_request_s: float) -> None:
        self._connection, self._topic, self._first_request_s = connection, topic, first_request_s
        self.quiet_at_s = time.monotonic() + first_request_s
        self.has_heard = False

    def connected(self, now: float) -> None:
        self._connection.perform([Subscribe((self._topic,))])
        self.quiet_at_s = now + self._first_request_s

    def disconnected(self) -> None:
        pass

    def receive(self, now: float, topic: str, payload: bytes) -> None:
        with suppress(MessageError):
            if kind_of(payload) is Fetch:
                if not self.has_heard:
                    emit("fetching", "robots are fetching it; waiting for them")
                self.has_heard, self.quiet_at_s = True, now + _NEXT_REQUEST_S


def wait_while_devices_fetch(
    fleet: Path, broker: Broker, channel: str, patch_bytes: int, most_s: float
) -> None:
    """Return once no device asks for chunks. An open `Publisher` does the answering."""
    if not most_s:
        return
    fleet_id, give_up_at_s = load_publisher(path_of(fleet)).fleet.id, time.monotonic() + most_s
    with closing(Connection(endpoints_of(broker), f"ep-{fleet_id}-listener")) as connection:
        first_request_s = _FIRST_REQUEST_S + patch_bytes / _PREPARED_BYTES_PER_S
        listener = _Listener(connection, Topics(fleet_id, channel).from_any_device, first_request_s)
        while time.monotonic() < listener.quiet_at_s:
            if connection.problem and not listener.has_heard:
                return
            if time.monotonic() > give_up_at_s:
                if listener.has_heard:
                    message = (
                        f"robots may still be fetching after {most_s:g} s; they resume once "
                        "`edge-pulse serve` runs, or raise --wait"
                    )
                    emit("still_fetching", message, logging.WARNING)
                return
            connection.deliver(listener, _POLL_S)
