"""A Publisher's core for a trainer's folder: it stores each release there, and submits it."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from pathlib import Path
from random import Random

from blake3 import blake3

from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.provenance import Provenance
from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.keys.trainers import load_trainer, save_trust
from edge_pulse.protocol.actions import Action, Notice
from edge_pulse.protocol.publisher.plan import Entry
from edge_pulse.protocol.publisher.roll_call import Delivery
from edge_pulse.protocol.reports import tag_of
from edge_pulse.protocol.submissions import Until
from edge_pulse.protocol.submitter import NO_ANSWER, Encoding, Question, Stored, Submitter
from edge_pulse.publishing.base_core import POLL_S, BaseCore

_WORRY_S = 15.0  # without a word from the fleet
_WARN_EVERY_S = 60.0


class TrainerCore(BaseCore):
    """Of the processes that share the folder, the lease's holder sends, and the others only ask."""

    needs_broker = True
    deliveries_at_close: tuple[Delivery, ...] = ()

    def __init__(
        self,
        now: float,
        folder: Path,
        channel: str,
        rng: Random,
        wall_clock: Callable[[], float],
        *,
        holder: str,
        chunk_bytes: int,
        history: int | None = None,
        history_bytes: int | None = None,
    ) -> None:
        identity = load_trainer(folder, channel)
        retention = history, history_bytes
        super().__init__(now, folder, channel, wall_clock, holder, retention, Database.open)
        self.fleet_id, self._saved_trust = identity.fleet.id, identity.fleet
        self._submitter = Submitter(identity, channel, rng, chunk_bytes, self._newest)
        self._added = 0  # the last release of this process
        self._now, self._idle_at, self._warned = now, now, (-inf, "")
        self._link_problem: str | None = None
        self._is_patient = False
        self.connected, self.disconnected = self._submitter.connected, self._submitter.disconnected
        self.receive = self._submitter.receive

    def add(self, packed: Mapping[str, Array], source: Provenance | None = None) -> Entry:
        self._retain(self._own)  # or the old bounds would prune what the new ones keep
        entry = self.releases.add(
            partial(self._content_of, packed), self._who, then=self._noting(source)
        )
        self._added = entry.version
        return entry

    @property
    def job(self) -> Encoding | None:
        job = self._submitter.job
        return job if job and not job.is_done else None

    @property
    def is_patient(self) -> bool:
        """Whether `leave` waits, even for a broker that is out of reach."""
        return self._is_patient

    def begin_wait(self, now: float, version: int, digest: bytes, until: Until) -> Question:
        if (release := _stored(self._own, version, digest)) is None:
            raise EdgePulseError(f"this folder has no submission {version}; pass its own Receipt")
        return self._submitter.follow(release, until)

    def end_wait(self, question: Question) -> Delivery:
        """Its version is the fleet's, or 0 if the fleet has not released it."""
        self._submitter.questions.remove(question)
        outcome, problem = question.outcome, question.problem
        if not (outcome and outcome.version):
            refusal = outcome.problem if outcome and outcome.is_over else ""
            return Delivery(0, {}, {}, problem or refusal or self._why_unsent())
        states = {name: state for state, _, names in outcome.devices for name in names}
        reasons = {name: why for _, why, names in outcome.devices for name in names if why}
        if not (problem or outcome.is_over) and self._is_silent:  # so the states are stale
            problem = self._link_problem or NO_ANSWER
        return Delivery(outcome.version, states, reasons, problem or outcome.problem or None)

    def abandon_waits(self, problem: str) -> None:
        for question in list(self._submitter.questions):
            question.problem = problem

    def serve(self, now: float) -> None:
        self._try_to_retain(now)
        if not self._submitter.may_offer:
            self._submitter.may_offer = self.lease.acquire(self._holder)

    def poll(self, now: float, room: int, is_flushed: bool, problem: str | None) -> list[Action]:
        self._now, self._link_problem = now, problem
        return [*self._save_trust(), *self._submitter.poll(now, room), *self._warn(now)]

    def deadline(self, now: float, room: int) -> float:
        return now if room and self._submitter.has_more else now + POLL_S

    def begin_leaving(self, now: float, timeout_s: float) -> None:
        super().begin_leaving(now, timeout_s)
        self._is_patient = timeout_s > 0

    def leave(self, now: float, is_flushed: bool) -> bool:
        """Nobody else may ever send what this machine has, so it stays until the fleet has it."""
        self.serve(now)
        self._is_patient = self._is_sure and now < self._patience_until
        is_futile = bool(self._submitter.denial) or (self._is_silent and not self._is_patient)
        return self._submitter.settled >= self._due or is_futile

    def give_up(self) -> list[Notice]:
        if self._submitter.settled >= (due := self._due) or not self._is_sure:
            return []
        message = f"submission {due} has not reached the fleet: {self._why_unsent()}"
        if not self._submitter.denial:
            message += f". It is kept in {self._folder}, and the next Publisher there sends it"
        return [Notice("unsent", message, logging.ERROR, {"version": due})]

    @property
    def _due(self) -> int:
        """The last release of this process, or else one that an earlier process may have left."""
        found = self._submitter.found if self._submitter.may_offer else None
        return self._added or (found.number if found else 0)

    @property
    def _is_sure(self) -> bool:
        """Only the fleet can tell whether it has an earlier process's release."""
        submitter = self._submitter
        return self._added > 0 or (submitter.heard_at > -inf and not submitter.denial)

    @property
    def _is_silent(self) -> bool:
        return self._now > max(self._submitter.heard_at, self._idle_at) + _WORRY_S

    def _newest(self) -> Stored | None:
        newest = self._served.plan().channel
        return _stored(self._served, newest.version, newest.digest) if newest else None

    def _why_unsent(self) -> str:
        submitter = self._submitter
        is_silent = self._is_silent or submitter.heard_at == -inf
        late = NO_ANSWER if is_silent else submitter.trouble or "it is still on its way"
        return submitter.denial or self._link_problem or late

    def _warn(self, now: float) -> list[Notice]:
        submitter = self._submitter
        if not (owed := submitter.owed):
            if all(question.is_over for question in list(submitter.questions)):
                self._idle_at = now
            return []
        if not (self._is_silent or submitter.denial or submitter.trouble):
            return []
        if (why := self._why_unsent()) == self._warned[1] and now < self._warned[0] + _WARN_EVERY_S:
            return []
        self._warned = now, why
        verb = "may be" if owed == submitter.found else "is"
        message = f"submission {owed.number} {verb} waiting: {why}"
        return [Notice("submission_waiting", message, fields={"submission": owed.number})]

    def _save_trust(self) -> list[Notice]:
        if (fleet := self._submitter.wire.fleet) is not self._saved_trust:
            self._saved_trust = fleet
            try:
                save_trust(self._folder, fleet)
            except StoreError as error:
                return [Notice("store_error", f"the fleet's new keys are not saved: {error}")]
        return []


def _stored(channel: Channel, version: int, digest: bytes) -> Stored | None:
    for publication in channel.versions.publications([version]):
        if publication.tag == tag_of(digest):
            named = f"{version} {publication.at!r} ".encode() + publication.tag
            source = channel.provenances.of([version]).get(version)
            return Stored(version, blake3(named).digest(12), source.to_json() if source else b"")
    return None
