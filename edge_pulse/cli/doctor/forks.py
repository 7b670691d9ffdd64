"""Checks that devices hold the fleet folder's own trust list, and not one of a lost history."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from random import SystemRandom

from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.cli.doctor.keys import failure_of
from edge_pulse.cli.doctor.probe import Listener
from edge_pulse.errors import MessageError, OtherKeysError, StoreError
from edge_pulse.keys.folders import enrolled_names
from edge_pulse.keys.forks import describe_fork, recorded_forks
from edge_pulse.mqtt.broker import Endpoint
from edge_pulse.protocol.messages import Head
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire, kind_of, signed_list_in, trust_message
from edge_pulse.trust.credentials import PublisherIdentity, TrustList
from edge_pulse.trust.forks import Fork, fork_of

_MOST_ASKED = 32
_ANSWER_S = 2.5  # a device answers once in 2 s, so one that a publisher has just asked is silent
_ROUNDS = 2


class ForkCheck:
    """Gathers lists from the folder's record, a device's folder and the devices that are online."""

    def __init__(self, folder: Path, publisher: PublisherIdentity) -> None:
        self._folder, self._publisher, self._fleet = folder, publisher, publisher.fleet
        self._forks: set[Fork] = set()
        self._has_foreign_head = self._is_behind = False
        self._answered: set[str] = set()

    def take(self, lists: Iterable[bytes]) -> None:
        for signed in lists:
            if fork := fork_of(self._fleet, signed):
                self._forks.add(fork)
            with suppress(MessageError):
                self._is_behind |= self._fleet.advanced_by(signed) is not self._fleet

    def ask_devices(self, endpoint: Endpoint, channel: str) -> None:
        """A device answers an old list with its newest, and changes nothing."""
        if self._fleet.trust.epoch == 1 or self._answered:
            return
        topics, names = Topics(self._fleet.id, channel), enrolled_names(self._folder)
        asked = SystemRandom().sample(names, min(len(names), _MOST_ASKED))
        wire = Wire(self._fleet, channel, self._publisher.signing_key, SystemRandom())
        with closing(Listener(endpoint, partial(self._hear, wire, topics))) as probe:
            if probe.log_in().status == "failure":
                return
            probe.subscribe(topics.head)
            probe.subscribe(topics.from_any_device)
            for _ in range(_ROUNDS if len(self._fleet.chain) > 1 else 0):
                for name in asked:
                    probe.publish(
                        topics.to_device(name), trust_message(self._fleet.chain[0].signed)
                    )
                probe.listen_until(lambda: len(self._answered) >= len(asked), _ANSWER_S)
                if self._answered:
                    break

    def findings(self) -> Iterator[Finding]:
        try:
            recorded = set(recorded_forks(self._folder, self._fleet).values())
        except StoreError as error:
            recorded = set()
            yield failure_of("trust", error)
        forks, epoch = recorded | self._forks, self._fleet.trust.epoch
        if self._has_foreign_head and not forks:
            forks = {Fork(epoch)}
        for fork in sorted(forks, key=lambda fork: fork.epoch):
            words = describe_fork(self._folder, self._fleet, fork, fork in recorded)
            yield Finding("trust", "failure", *words)
        if self._is_behind and not forks:
            message = "a device has a later trust list than this fleet folder, as after a restore"
            remedy = "run edge-pulse serve until it logs foreign_trust, and change no keys before"
            yield Finding("trust", "failure", message, remedy)
        elif self._answered and not forks:
            message = f"no other trust list for epoch {epoch} among the devices that answered"
            yield Finding("trust", "ok", f"{message} ({len(self._answered)})")
        elif epoch > 1 and not forks:
            yield Finding("trust", "unknown", "no device answered with its trust list")

    def _hear(self, wire: Wire, topics: Topics, topic: str, payload: bytes) -> None:
        with suppress(MessageError):
            if (kind := kind_of(payload)) is TrustList:
                self._answered.add(topic)
                self.take([signed_list_in(payload)])
            elif kind is Head and topic == topics.head:  # a device may write anything on its own
                try:
                    wire.open_from_publisher(payload)
                except MessageError as error:  # at our epoch, unless the keys are said to differ
                    self._has_foreign_head |= not isinstance(error, OtherKeysError)
