"""Serves every channel of a fleet: those with releases, and those on which someone asks."""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf
from pathlib import Path
from random import SystemRandom
from urllib.parse import unquote

from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.errors import EdgePulseError, MessageError
from edge_pulse.events import REPEAT_EVERY_S, Repeats, emit
from edge_pulse.keys.folders import load_publisher, trust_stamp
from edge_pulse.keys.trainers import denial_of
from edge_pulse.mqtt.broker import Brokers, endpoints_of
from edge_pulse.mqtt.connection import Connection
from edge_pulse.names import checked_name, some_names
from edge_pulse.protocol.actions import Subscribe
from edge_pulse.protocol.pacing import RateLimit
from edge_pulse.protocol.submissions import Submission
from edge_pulse.protocol.topics import from_any_channel, topic_level
from edge_pulse.protocol.wire import Wire, claims_to_be
from edge_pulse.publishing.lease import is_served
from edge_pulse.publishing.publisher import Publisher
from edge_pulse.trust.credentials import TrainerCertificate, open_statement

MAX_CHANNELS = 64
MAX_EMPTY_CHANNELS = 16  # so that one device cannot take all the places
_LOOK_S = 0.5
_RETRY_S = 30.0


class AllChannels:
    """One thread calls `turn` again and again. Each channel has a Publisher of its own."""

    def __init__(
        self,
        folder: Path,
        broker: Brokers,
        served: Mapping[str, Publisher],
        open_channel: Callable[[str], Publisher],
    ) -> None:
        """It closes those that are `served` already too."""
        self._folder, self._open_channel = folder, open_channel
        self._stamp, self._identity = trust_stamp(folder), load_publisher(folder)
        self._publishers = dict(served)
        self._levels = set(map(topic_level, served))  # of all known channels, served or not
        self._asked_on: set[str] = set()
        self._retry_at: dict[str, float] = {}
        self._look_at = self._tell_refusal_at = -inf
        self._errors, self._left_out = Repeats(), Repeats()
        self._checks = RateLimit(per_second=100, burst=100)
        self._fleet_id = self._identity.fleet.id
        self._connection = Connection(endpoints_of(broker), f"ep-{self._fleet_id}-channels")

    def turn(self, timeout_s: float) -> None:
        self._connection.deliver(self, timeout_s)
        if (now := time.monotonic()) >= self._look_at:
            self._look_at = now + _LOOK_S
            try:
                self._look(now)
            except EdgePulseError as error:
                self._tell(now, f"cannot look for new channels: {error}")

    def close(self) -> None:
        self._connection.close()
        # Together, since each may wait ten seconds for a broker that hangs.
        with ThreadPoolExecutor(MAX_CHANNELS) as pool:
            list(pool.map(lambda each: each.close(timeout=0), self._publishers.values()))

    def connected(self, now: float) -> None:
        self._connection.perform([Subscribe((from_any_channel(self._fleet_id),))])

    def disconnected(self) -> None:
        pass

    def receive(self, now: float, topic: str, payload: bytes) -> None:
        """A signature covers its channel, so only a member of the fleet can name a new one."""
        level = [*topic.split("/"), "", ""][2]
        if level not in self._levels and self._checks.take(now):
            with suppress(EdgePulseError):
                channel = checked_name("channel", unquote(level))
                if topic_level(channel) == level:  # a long name's level does not spell it out
                    self._verify(channel, payload)
                    self._admit(now, channel)

    def _admit(self, now: float, channel: str) -> None:
        if len(self._asked_on) < MAX_EMPTY_CHANNELS:
            self._asked_on.add(channel)
            self._levels.add(topic_level(channel))
            self._look_at = -inf
        elif now >= self._tell_refusal_at:
            self._tell_refusal_at = now + REPEAT_EVERY_S
            message = (
                f"someone asks on channel {channel!r}, but {MAX_EMPTY_CHANNELS} channels without a "
                "release are served already; publish to it here, or serve it with --channel"
            )
            emit("channel_left_out", message, logging.ERROR, channel=channel)

    def _verify(self, channel: str, payload: bytes) -> None:
        fleet = self._identity.fleet
        wire = Wire(fleet, channel, self._identity.signing_key, SystemRandom())
        if not claims_to_be(Submission, payload):
            wire.open_from_device(payload, self._identity.certified)
            return
        trainer, _ = wire.open_from_trainer(
            payload, lambda own: open_statement(TrainerCertificate, own, fleet.id, fleet.root_keys)
        )
        if denial := denial_of(self._folder, fleet, trainer, channel):
            raise MessageError(denial)

    def _look(self, now: float) -> None:
        if (stamp := trust_stamp(self._folder)) != self._stamp:
            self._identity, self._stamp = load_publisher(self._folder), stamp
        with Catalogue.read_only(self._folder) as catalogue:
            published = catalogue.channels()
        self._asked_on.difference_update(published)
        wanted = [*published, *sorted(self._asked_on)]
        new = [channel for channel in wanted if channel not in self._publishers]
        self._levels.update(map(topic_level, new))
        room = MAX_CHANNELS - len(self._publishers)
        for channel in new[:room]:
            if now >= self._retry_at.get(channel, -inf):
                self._serve(now, channel)
        if left_out := [channel for channel in new[room:] if not is_served(self._folder, channel)]:
            problem = (
                f"one process serves at most {MAX_CHANNELS} channels; run edge-pulse serve with "
                f"--channel for each of {some_names(left_out)}"
            )
            if message := self._left_out.wording(now, problem):
                emit("channel_left_out", message, logging.ERROR, channel=left_out[0])

    def _serve(self, now: float, channel: str) -> None:
        try:
            self._publishers[channel] = self._open_channel(channel)
        except (EdgePulseError, OSError) as error:
            self._retry_at[channel] = now + _RETRY_S
            self._tell(now, f"cannot serve channel {channel!r}: {error}")
            return
        emit("channel_added", f"serving channel {channel!r} too", channel=channel)

    def _tell(self, now: float, problem: str) -> None:
        if message := self._errors.wording(now, problem):
            emit("store_error", message, logging.ERROR)
