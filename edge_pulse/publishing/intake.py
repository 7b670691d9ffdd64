"""Takes in what trainers on other machines submit: checks who asks, fetches it, and releases it.

All that it keeps of a trainer may be lost. What was released is in the catalogue.
"""

import logging
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from random import Random
from typing import Protocol

import msgspec
from msgspec.structs import replace

from edge_pulse.catalogue.channel import Channel
from edge_pulse.codec import NEWEST_FORMAT
from edge_pulse.errors import MessageError, OtherKeysError, StoreError
from edge_pulse.events import Repeats
from edge_pulse.keys.trainers import denial_of
from edge_pulse.protocol.actions import Action, Notice, Publish, notice_of_drop
from edge_pulse.protocol.download import FetchWindow
from edge_pulse.protocol.messages import NO_BASE, Pull
from edge_pulse.protocol.pacing import RateLimit
from edge_pulse.protocol.publisher.roll_call import Delivery
from edge_pulse.protocol.submissions import (
    MAX_OUTCOME_BYTES,
    MAX_SUBMISSION_CHUNKS,
    Outcome,
    Proposal,
    Ruling,
    State,
    Submission,
    TrainerPiece,
    Until,
)
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Message, Wire, key_messages
from edge_pulse.publishing.admission import Add, Admission, SpooledChunks
from edge_pulse.publishing.delivery import DeliveryWait
from edge_pulse.trust import cipher
from edge_pulse.trust.credentials import PublisherIdentity, TrainerCertificate, open_statement

MAX_TRAINERS = 64  # of one channel; the one that has been silent longest makes way
MAX_WAITS = 4  # of one trainer
_MAX_REPLIES = 1024
_TICKET_S = 60.0  # from its last use
_KEEP_CHUNKS_S = 3600.0
_TURN_S = 10.0  # of silence, before another copy of a trainer's folder gets its turn
_WAIT_S = 30.0  # since the trainer last asked
_CROWDED_WAIT_S = 5.0  # the same, if another wait needs its place
_RETRY_S = 30.0
_MOST_PROBLEM_CHARS = 1000
_NO_PLACE = f"the fleet follows at most {MAX_WAITS} waits of a trainer at once; wait again later"


class Core(Protocol):
    @property
    def release(self) -> Add: ...

    def begin_wait(self, now: float, version: int, digest: bytes, until: Until) -> DeliveryWait: ...

    def end_wait(self, wait: DeliveryWait) -> Delivery: ...


@dataclass
class _Fetching:
    submission: Submission
    proposal: Proposal
    window: FetchWindow
    moved_at: float


@dataclass
class _Wait:
    """A roll call that a trainer has asked for."""

    submission: Submission
    wait: DeliveryWait
    asked_at: float
    result: Delivery | None = None


@dataclass
class _Trainer:
    certificate: TrainerCertificate
    wire: Wire
    asks: RateLimit = field(default_factory=lambda: RateLimit(per_second=16, burst=32))
    ticket: bytes = b""
    ticket_until: float = -inf
    chunks: SpooledChunks | None = None  # they outlast the ticket, so that a transfer resumes
    fetching: _Fetching | None = None
    admission: Admission | None = None
    needs_snapshot: bool = False
    refused: tuple[bytes, str] = (b"", "")  # a submission, and why
    trouble: tuple[float, str] = (-inf, "")  # until when nothing is fetched, and why
    waits: dict[bytes, _Wait] = field(default_factory=dict)
    told: Repeats = field(default_factory=Repeats)


class Intake:
    def __init__(
        self, folder: Path, channel: Channel, core: Core, rng: Random, max_bytes: int
    ) -> None:
        """Call `use_keys` next. `max_bytes` bounds a release, and its transfer."""
        self._folder, self._channel, self._core = folder, channel, core
        self._rng, self._max_bytes = rng, max_bytes
        self._trainers: OrderedDict[bytes, _Trainer] = OrderedDict()
        self._replies: deque[Publish] = deque(maxlen=_MAX_REPLIES)
        self._notices: list[Action] = []
        self._dropped = 0
        self._denied_asks, self._denied_told = RateLimit(per_second=4, burst=16), Repeats()

    def use_keys(self, identity: PublisherIdentity) -> None:
        self._identity, self._topics = identity, Topics(identity.fleet.id, self._channel.name)
        self._wire = Wire(identity.fleet, self._channel.name, identity.signing_key, self._rng)
        for trainer in self._trainers.values():
            trainer.wire = self._wire_for(trainer.certificate)
        self.disconnected()

    def disconnected(self) -> None:
        """Each trainer offers again."""
        self._replies.clear()
        for trainer in self._trainers.values():
            trainer.fetching = None

    def close(self) -> None:
        while self._trainers:
            self._forget(self._trainers.popitem()[1])

    @property
    def job(self) -> Admission | None:
        admissions = (trainer.admission for trainer in list(self._trainers.values()))
        return next((each for each in admissions if each and not each.is_done), None)

    @property
    def deadline(self) -> float:
        fetches = (trainer.fetching for trainer in self._trainers.values())
        windows = (fetching.window.deadline for fetching in fetches if fetching)
        return -inf if self._replies else min(windows, default=inf)

    def receive(self, now: float, topic: str, payload: bytes) -> None:
        try:
            certificate, message = self._wire.open_from_trainer(payload, self._certified)
            trainer = self._heard_from(certificate)
            try:
                if isinstance(message, TrainerPiece):
                    self._on_piece(now, trainer, message)
                elif trainer.asks.take(now):
                    self._on_submission(now, trainer, message)
            except StoreError as error:
                self._on_trouble(now, trainer, str(error))
        except OtherKeysError:
            pass  # it gets the new key when it next asks
        except MessageError as error:
            self._dropped += 1
            self._notices += notice_of_drop(self._dropped, error)

    def poll(self, now: float, room: int) -> list[Action]:
        """Return what to do, with at most `room` messages to publish."""
        for trainer in self._trainers.values():
            try:
                self._attend(now, trainer, may_send=len(self._replies) < room)
            except StoreError as error:
                self._on_trouble(now, trainer, str(error))
        actions, self._notices = self._notices, []
        return actions + [self._replies.popleft() for _ in range(min(room, len(self._replies)))]

    def _certified(self, certificate: bytes) -> TrainerCertificate:
        """By any root key, since the fleet folder's record must vouch for it too."""
        fleet = self._identity.fleet
        return open_statement(TrainerCertificate, certificate, fleet.id, fleet.root_keys)

    def _wire_for(self, trainer: TrainerCertificate) -> Wire:
        fleet = cipher.as_trainer_sees(self._identity.fleet, trainer.signing_key)
        return Wire(fleet, self._channel.name, self._identity.signing_key, self._rng)

    def _heard_from(self, certificate: TrainerCertificate) -> _Trainer:
        key = certificate.signing_key
        trainer = self._trainers.get(key)
        if trainer is None or trainer.certificate != certificate:
            trainer = _Trainer(certificate, self._wire_for(certificate))
            if self._denial(trainer):
                # Those who are denied share one allowance, and push out nobody's transfer.
                trainer.asks, trainer.told = self._denied_asks, self._denied_told
                return trainer
            self._trainers[key] = trainer
        self._trainers.move_to_end(key)
        if len(self._trainers) > MAX_TRAINERS:
            self._forget(self._trainers.popitem(last=False)[1])
        return trainer

    def _denial(self, trainer: _Trainer) -> str:
        try:
            fleet, channel = self._identity.fleet, self._channel.name
            return denial_of(self._folder, fleet, trainer.certificate, channel)
        except (StoreError, OSError):
            return "serve cannot read its record; run edge-pulse doctor where the fleet folder is"

    def _on_submission(self, now: float, trainer: _Trainer, submission: Submission) -> None:
        wire, denial = trainer.wire, self._denial(trainer)
        if (submission.epoch, submission.content_key_id) != (wire.epoch, wire.fleet.content_key_id):
            # One that is denied gets only the lists, with which it can verify the denial.
            holder = None if denial else trainer.certificate
            for message in key_messages(wire, holder, submission.epoch).values():
                self._send(trainer, message)
            submission = replace(submission, proposal=None)
        if denial:
            trainer.fetching = trainer.chunks = None
            self._tell(now, trainer, "trainer_denied", f"was denied: {denial}")
            self._send(trainer, Ruling(submission.asker, submission.id, denial, b""))
            return
        released = self._channel.versions.submitted(trainer.certificate.name, submission.id)
        if released and submission.until != "released":
            if submission.asker not in trainer.waits and self._makes_place(now, trainer):
                wait = self._core.begin_wait(now, *released, submission.until)
                trainer.waits[submission.asker] = _Wait(submission, wait, now)
            if asked := trainer.waits.get(submission.asker):
                asked.asked_at = now
        proposal = submission.proposal
        is_open = proposal and not released and submission.id != trainer.refused[0]
        if proposal and is_open and proposal.ticket == self._ticket(now, trainer):
            self._on_proposal(now, trainer, submission, proposal)
        self._rule(now, trainer, submission)

    def _makes_place(self, now: float, trainer: _Trainer) -> bool:
        """A wait that is over is kept only in case its ruling was lost."""
        for asker, asked in list(trainer.waits.items()):
            is_spare = asked.result is not None or now > asked.asked_at + _CROWDED_WAIT_S
            if is_spare and len(trainer.waits) >= MAX_WAITS:
                self._end(trainer.waits.pop(asker))
        return len(trainer.waits) < MAX_WAITS

    def _on_proposal(
        self, now: float, trainer: _Trainer, submission: Submission, proposal: Proposal
    ) -> None:
        transfer, fetching = proposal.transfer, trainer.fetching
        if trainer.admission or now < trainer.trouble[0]:
            return
        if fetching and (fetching.submission, fetching.proposal) == (submission, proposal):
            fetching.window.publisher_is_alive()
            return
        is_anothers = fetching and fetching.submission.asker != submission.asker
        if fetching and is_anothers and now < fetching.moved_at + _TURN_S:
            return
        if transfer.size > self._max_bytes or transfer.chunk_count > MAX_SUBMISSION_CHUNKS:
            problem = (
                f"it takes {transfer.size:,} bytes in {transfer.chunk_count:,} chunks, and the "
                f"fleet takes at most {self._max_bytes:,} in {MAX_SUBMISSION_CHUNKS:,}; publish it "
                "at a lower precision, or with a larger chunk_bytes"
            )
            self._refuse(now, trainer, submission.id, problem)
        elif transfer.base in (NO_BASE, self._base_for(trainer)):
            if not (trainer.chunks and trainer.chunks.transfer == transfer):
                trainer.chunks = trainer.fetching = None  # first, to free their room
                trainer.chunks = SpooledChunks(self._folder, transfer)
            trainer.fetching = _Fetching(submission, proposal, FetchWindow(self._rng, None), now)
            trainer.fetching.window.start(trainer.chunks)

    def _on_piece(self, now: float, trainer: _Trainer, piece: TrainerPiece) -> None:
        """On a slow link it may outlast the ticket. It is kept, but only a new one releases it."""
        chunks, fetching = trainer.chunks, trainer.fetching
        if not chunks or piece.transfer != chunks.transfer or piece.index in chunks.chunks:
            return
        chunks.add(piece.index, trainer.wire.readable(piece).data)
        if fetching:
            fetching.window.arrived(now, piece.index)
            fetching.moved_at, trainer.ticket_until = now, now + _TICKET_S

    def _attend(self, now: float, trainer: _Trainer, may_send: bool) -> None:
        name, chunks, fetching = trainer.certificate.name, trainer.chunks, trainer.fetching
        if (admission := trainer.admission) and admission.is_done:
            trainer.admission, trainer.ticket_until = None, -inf
            self._on_admission(now, trainer, admission)
            self._rule(now, trainer, admission.submission)
        elif now > trainer.ticket_until:
            trainer.fetching = None
            if now > trainer.ticket_until + _KEEP_CHUNKS_S:
                trainer.chunks = None
        elif chunks and fetching and not chunks.missing_bytes:
            what = trainer.certificate, fetching.submission, chunks, self._max_bytes
            trainer.admission = Admission(self._core.release, *what, trainer.wire.decrypted)
            trainer.fetching = None
        elif chunks and fetching and may_send and (indexes := fetching.window.due(now)):
            self._send(trainer, Pull(name, chunks.transfer.id, tuple(indexes)))
        for asker, asked in list(trainer.waits.items()):
            is_abandoned = now > asked.asked_at + _WAIT_S
            if is_abandoned:
                del trainer.waits[asker]
            if asked.result is None and (is_abandoned or asked.wait.is_over):
                self._end(asked)
                if not is_abandoned:
                    self._rule(now, trainer, asked.submission)

    def _on_admission(self, now: float, trainer: _Trainer, admission: Admission) -> None:
        error, name = admission.error, trainer.certificate.name
        if error and admission.may_pass:
            self._on_trouble(now, trainer, str(error))
            return
        trainer.chunks, trainer.needs_snapshot = None, admission.needs_snapshot
        if entry := admission.entry:
            message = f"released version {entry.version} from trainer {name}"
            fields = {"trainer": name, "version": entry.version, "channel": self._channel.name}
            self._notices.append(Notice("submission_released", message, logging.INFO, fields))
        elif not admission.needs_snapshot:
            self._refuse(now, trainer, admission.submission.id, str(error))

    def _refuse(self, now: float, trainer: _Trainer, id: bytes, problem: str) -> None:
        trainer.refused = id, problem[:_MOST_PROBLEM_CHARS]
        self._tell(now, trainer, "submission_refused", f"sent what cannot be released: {problem}")

    def _on_trouble(self, now: float, trainer: _Trainer, problem: str) -> None:
        trainer.trouble, trainer.fetching = (now + _RETRY_S, problem[:_MOST_PROBLEM_CHARS]), None
        self._tell(now, trainer, "store_error", f"must wait: {problem}")

    def _tell(self, now: float, trainer: _Trainer, event: str, what: str) -> None:
        name = trainer.certificate.name
        if message := trainer.told.wording(now, f"trainer {name} {what}"):
            self._notices.append(Notice(event, message, fields={"trainer": name}))

    def _ticket(self, now: float, trainer: _Trainer) -> bytes:
        if now > trainer.ticket_until and not trainer.admission:
            trainer.ticket, trainer.ticket_until = self._rng.randbytes(12), now + _TICKET_S
            trainer.fetching = None
        return trainer.ticket

    def _base_for(self, trainer: _Trainer) -> bytes:
        versions = self._channel.versions
        last = None if trainer.needs_snapshot else versions.submitted(trainer.certificate.name)
        return last.digest if last and versions.content_with(last.digest) else NO_BASE

    def _rule(self, now: float, trainer: _Trainer, submission: Submission) -> None:
        released = self._channel.versions.submitted(trainer.certificate.name, submission.id)
        chunks, asked = trainer.chunks, trainer.waits.get(submission.asker)
        is_troubled = now < trainer.trouble[0]  # then the trainer had better skip to its newest
        outcome = Outcome(
            self._ticket(now, trainer),
            self._base_for(trainer),
            chunks.transfer.id if chunks and chunks.chunks and not is_troubled else b"",
            NEWEST_FORMAT,
            released.origin if released else 0,
        )
        if asked:
            delivery = asked.result or asked.wait.call.delivery
            outcome = _with_delivery(outcome, delivery, is_over=asked.result is not None)
        elif released and submission.until != "released":
            outcome = replace(outcome, problem=_NO_PLACE)
        elif released:
            outcome = replace(outcome, is_over=True)
        elif submission.id == trainer.refused[0]:
            outcome = replace(outcome, problem=trainer.refused[1], is_over=True)
        elif is_troubled:
            outcome = replace(outcome, problem=trainer.trouble[1])
        sealed = trainer.wire.encrypted(msgspec.msgpack.encode(outcome))
        self._send(trainer, Ruling(submission.asker, submission.id, "", sealed))

    def _send(self, trainer: _Trainer, message: Message | bytes) -> None:
        payload = message if isinstance(message, bytes) else trainer.wire.seal(message)
        self._replies.append(Publish(self._topics.to_device(trainer.certificate.name), payload))

    def _forget(self, trainer: _Trainer) -> None:
        for asked in trainer.waits.values():
            self._end(asked)

    def _end(self, asked: _Wait) -> None:
        if asked.result is None:
            asked.result = self._core.end_wait(asked.wait)


def _with_delivery(outcome: Outcome, delivery: Delivery, is_over: bool) -> Outcome:
    """If the names do not fit one message, every state keeps some of its devices."""
    groups: dict[tuple[State, str], list[str]] = {}
    for name, state in delivery.states.items():
        groups.setdefault((state, delivery.reasons.get(name, "")), []).append(name)
    outcome = replace(outcome, problem=delivery.problem or "", is_over=is_over)
    most = len(delivery.states)
    while True:
        left, devices = dict.fromkeys(delivery.states.values(), most), []
        for (state, reason), names in groups.items():
            if listed := tuple(names[: left[state]]):
                left[state] -= len(listed)
                devices.append((state, reason, listed))
        outcome = replace(outcome, devices=tuple(devices))
        if len(msgspec.msgpack.encode(outcome)) <= MAX_OUTCOME_BYTES or most <= 1:
            return outcome
        most = most * 3 // 4
