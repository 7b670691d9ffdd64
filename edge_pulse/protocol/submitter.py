"""A trainer's side of submitting: it offers its newest release, and follows what becomes of it.

It finishes a transfer that the publisher has begun, and then skips to the newest release. So a
release gets through even if training is faster than the link.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from random import Random
from typing import NamedTuple

from blake3 import blake3

from edge_pulse.errors import EdgePulseError, MessageError, OtherKeysError, out_of_memory
from edge_pulse.protocol.actions import Action, Notice, Publish, Subscribe, notice_of_drop
from edge_pulse.protocol.device.keyring import Keyring
from edge_pulse.protocol.messages import NO_BASE, Grant, Pull, Transfer
from edge_pulse.protocol.pacing import Backoff
from edge_pulse.protocol.publisher.plan import Releases, Route, parts_of
from edge_pulse.protocol.submissions import (
    Outcome,
    Proposal,
    Ruling,
    Submission,
    TrainerPiece,
    Until,
)
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire, kind_of
from edge_pulse.trust.credentials import DeviceIdentity, TrustList, unpack

NO_ANSWER = (
    "the fleet does not answer; run edge-pulse serve (0.2 or later) for this channel where the "
    "fleet folder is, and check that the broker's ACL has this trainer"
)
_TOO_OLD = "the fleet cannot read it; upgrade edge-pulse there"
_ASK_S = 2.0
_MOST_SILENCE_S = 8.0
_HASHED_BYTES = 2**20


class Stored(NamedTuple):
    """A release in the trainer's own folder."""

    number: int
    id: bytes
    provenance: bytes = b""


class Encoding:
    """A job that makes the transfer of one release."""

    def __init__(self, release: Stored, terms: Outcome, chunk_bytes: int) -> None:
        self.release, self.terms, self._chunk_bytes = release, terms, chunk_bytes
        self.result: tuple[Transfer, Route] | None = None
        self.error = ""
        self.is_done = False

    def run(self, releases: Releases) -> None:
        try:
            base, number = self.terms.base, self.release.number
            if route := releases.route(base, number, self.terms.newest_format):
                hasher = blake3(self.release.id + self._chunk_bytes.to_bytes(4, "big"))
                for part in parts_of(route.data, _HASHED_BYTES):
                    hasher.update(part)
                size = len(route.data)
                transfer = Transfer(hasher.digest(12), b"", route.base, size, self._chunk_bytes)
                self.result = transfer, route
        except MemoryError:
            self.error = str(out_of_memory(f"encode submission {self.release.number}"))
        except EdgePulseError as error:
            self.error = str(error)
        finally:
            self.is_done = True


@dataclass(eq=False)
class Question:
    """Follows one release. Any thread may read it."""

    release: Stored
    until: Until
    asker: bytes
    outcome: Outcome | None = None
    problem: str = ""  # why it will get no further
    ask_at: float = -inf

    @property
    def is_over(self) -> bool:
        return bool(self.problem or (self.outcome and self.outcome.is_over))


@dataclass
class _Offer:
    release: Stored
    transfer: Transfer
    route: Route
    is_sent: bool = False
    sealed: tuple[bytes, bytes] | None = None  # a key's id, and the provenance under that key
    pulled: OrderedDict[int, None] = field(default_factory=OrderedDict)


class Submitter:
    """It changes `wire.fleet`, which the caller stores."""

    def __init__(
        self,
        identity: DeviceIdentity,
        channel: str,
        rng: Random,
        chunk_bytes: int,
        newest: Callable[[], Stored | None],
    ) -> None:
        self._identity, self._rng, self._chunk_bytes = identity, rng, chunk_bytes
        self.wire = Wire(identity.fleet, channel, identity.signing_key, rng)
        self._topics, self._newest = Topics(identity.fleet.id, channel), newest
        self._topic = self._topics.from_device(identity.name)
        self._keyring = Keyring(identity, self.wire, self._topic)
        self._asker, self._backoff = rng.randbytes(12), Backoff(rng, _ASK_S, _MOST_SILENCE_S)
        self.may_offer = False  # or else another process of this folder does, and this one asks
        self.questions: list[Question] = []
        self.job: Encoding | None = None
        self.settled = 0  # the highest of the trainer's releases that was released, or refused
        self.denial = self._fleet_trouble = self._own_trouble = ""
        self.heard_at = -inf
        self.found = newest()  # an earlier process has most likely sent it
        self._terms: Outcome | None = None
        self._offer: _Offer | None = None
        self._asked: OrderedDict[bytes, Stored] = OrderedDict()
        self._ask_at = self._encode_at = -inf
        self._connection = self._dropped = 0
        self._is_online = False
        self._actions: list[Action] = []

    def follow(self, release: Stored, until: Until) -> Question:
        """Any thread may call this, and remove the result from `questions` later."""
        self.questions.append(question := Question(release, until, self._rng.randbytes(12)))
        return question

    def connected(self, now: float) -> None:
        self._is_online, self._connection = True, self._connection + 1
        self._actions.append(Subscribe((self._topics.to_device(self._identity.name),)))
        self._ask_again()

    def disconnected(self) -> None:
        self._is_online = False
        self._actions = [action for action in self._actions if isinstance(action, Notice)]
        if self._offer:
            self._offer.pulled.clear()

    def receive(self, now: float, topic: str, payload: bytes) -> None:
        if not payload:
            return  # someone cleared a retained message
        try:
            kind, keys = kind_of(payload), self.wire.fleet
            if kind is TrustList:
                self._actions += self._keyring.take_list(now, payload)
            elif kind is Grant:
                self._keyring.take_grant(payload)
            elif kind is Pull:
                self._on_pull(now, self.wire.open_signed(Pull, payload))
            elif kind is Ruling:
                self._on_ruling(now, self.wire.open_signed(Ruling, payload))
            if self.wire.fleet != keys:
                self._ask_again()
        except OtherKeysError:
            pass  # asking brings the keys
        except MessageError as error:
            self._dropped += 1
            self._actions += notice_of_drop(self._dropped, error)

    def poll(self, now: float, room: int) -> list[Action]:
        """Return what to do, with at most `room` messages to publish."""
        self._prepare(now)
        sent: list[bytes] = []
        for question in list(self.questions):
            question.problem = question.problem or self.denial
            is_due = now >= question.ask_at and not question.is_over
            if is_due and self._is_online and len(sent) < room:
                question.ask_at = now + _ASK_S
                sent.append(self._ask(question.asker, question.release, question.until))
        if self._is_online and len(sent) < room and now >= self._ask_at and (owed := self.owed):
            self._ask_at = now + (_MOST_SILENCE_S if self.denial else self._backoff.next_delay_s())
            sent.append(self._ask_about(owed))
        while (offer := self._offer) and offer.pulled and len(sent) < room:
            index = offer.pulled.popitem(last=False)[0]
            span = offer.transfer.span(index)
            data = bytes(offer.route.data[span.start : span.stop])
            piece = TrainerPiece(self._identity.certificate, offer.transfer, 1, index, data)
            sent.append(self.wire.seal(piece))
        actions, self._actions = self._actions, []
        return actions + [Publish(self._topic, payload) for payload in sent]

    @property
    def has_more(self) -> bool:
        """Whether `poll` would send more, given room."""
        return bool(self._offer and self._offer.pulled)

    @property
    def trouble(self) -> str:
        """What holds a release up for now, here or at the fleet."""
        return self._own_trouble or self._fleet_trouble

    @property
    def owed(self) -> Stored | None:
        """The newest release, unless it is settled."""
        newest = self._newest()
        return newest if newest and newest.number > self.settled else None

    def _prepare(self, now: float) -> None:
        if (job := self.job) and job.is_done:
            self.job, self._own_trouble = None, ""
            if job.result and job.release.number > self.settled:
                self._offer, self._ask_at = _Offer(job.release, *job.result), -inf
            elif not job.result and job.release == self.owed:
                self._encode_at = now + _MOST_SILENCE_S
                self._own_trouble = job.error or _TOO_OLD
        is_free = self.may_offer and not (self._offer or self.job) and now >= self._encode_at
        if is_free and self._terms and self._is_online and (owed := self.owed):
            self.job = Encoding(owed, self._terms, self._chunk_bytes)

    def _ask_about(self, owed: Stored) -> bytes:
        if not (self._offer and self._terms):
            return self._ask(self._asker, owed, "released")
        offer, self._offer.is_sent = self._offer, True
        key_id = self.wire.fleet.content_key_id
        if offer.sealed is None or offer.sealed[0] != key_id:  # once, so that repeats are equal
            offer.sealed = key_id, self.wire.encrypted(offer.release.provenance)
        what = offer.transfer, offer.route.digest
        proposal = Proposal(self._terms.ticket, *what, self._connection, offer.sealed[1])
        return self._ask(self._asker, offer.release, "released", proposal)

    def _ask(
        self, asker: bytes, release: Stored, until: Until, proposal: Proposal | None = None
    ) -> bytes:
        self._asked[release.id] = release
        self._asked.move_to_end(release.id)
        if len(self._asked) > 64:
            self._asked.popitem(last=False)
        keys = self.wire.epoch, self.wire.fleet.content_key_id
        message = Submission(self._identity.certificate, asker, *keys, release.id, until, proposal)
        return self.wire.seal(message)

    def _ask_again(self) -> None:
        self._ask_at = -inf
        self._backoff.reset()
        for question in list(self.questions):
            question.ask_at = -inf

    def _on_pull(self, now: float, pull: Pull) -> None:
        if (offer := self._offer) and pull.id == offer.transfer.id:
            self.heard_at, self._ask_at = now, now + _MOST_SILENCE_S / 2
            offer.pulled |= dict.fromkeys(i for i in pull.indexes if i < offer.transfer.chunk_count)

    def _on_ruling(self, now: float, ruling: Ruling) -> None:
        question = next((q for q in list(self.questions) if q.asker == ruling.asker), None)
        release = self._asked.get(ruling.id)
        if release is None or not (question or ruling.asker == self._asker):
            return  # for another process, or a replay
        self.heard_at, self.denial = now, ruling.denial
        if ruling.denial:
            return
        outcome = unpack(Outcome, self.wire.decrypted(ruling.outcome))
        if question and not question.is_over:
            question.outcome = outcome
            if not outcome.version and not outcome.is_over and self.settled > release.number:
                question.problem = f"it was skipped, for submission {self.settled}"
        if (outcome.version or outcome.is_over) and release.number > self.settled:
            self._settle(release, outcome)
        self._fleet_trouble = "" if outcome.version or outcome.is_over else outcome.problem
        self._take_terms(outcome)

    def _settle(self, release: Stored, outcome: Outcome) -> None:
        is_news = self._offer is not None or release != self.found
        self.settled, self._own_trouble = release.number, ""
        if self._offer and self._offer.release.number <= release.number:
            self._offer = None
        self._ask_again()
        fields: dict[str, object] = {"submission": release.number, "version": outcome.version}
        if outcome.version and is_news:
            message = f"the fleet released submission {release.number} as version {outcome.version}"
            self._actions.append(Notice("released", message, logging.INFO, fields))
        elif not outcome.version:
            message = f"the fleet refused submission {release.number}: {outcome.problem}"
            self._actions.append(Notice("submission_refused", message, logging.ERROR, fields))

    def _take_terms(self, outcome: Outcome) -> None:
        before, offer, self._terms = self._terms, self._offer, outcome
        if offer and before and before.ticket != outcome.ticket:
            is_stale = outcome.begun != offer.transfer.id and offer.release != self.owed
            if is_stale and offer.is_sent:
                self._offer = None
            self._ask_again()
        if offer and offer.transfer.base not in (NO_BASE, outcome.base):
            self._offer = None
