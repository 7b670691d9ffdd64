"""Sends a device's reports, and tells from their answers whether it is up to date.

A retained head proves nothing about the present, since a broker can repeat it for ever. An answer
names a report that this run sent at a known time of its own clock, so it does.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from random import Random

from msgspec.structs import asdict, replace

from edge_pulse.codec.formats import NEWEST_FORMAT
from edge_pulse.protocol.actions import Action, Notice, Publish
from edge_pulse.protocol.pacing import Backoff
from edge_pulse.protocol.reports import (
    MAX_EPISODE_TOTALS,
    Answer,
    CalledBody,
    EpisodeTotals,
    Farewell,
    Rejection,
    Report,
    ReportBody,
)
from edge_pulse.protocol.wire import Wire
from edge_pulse.version import VERSION

LEAST_SPACING_S = 0.5
_IDLE_S = 60.0
_MAX_UNANSWERED = 16
_CALL_LASTS_S = 30.0
_MISSED_CALL_S = 3.0  # until a publisher that waits calls again
_SETTLE_S = 0.3  # a release is most often taken within this, and one report then tells all


@dataclass(frozen=True)
class ReportTiming:
    every_s: float = 10.0  # while there is news
    stale_after_s: float = 300.0


DEFAULT_TIMING = ReportTiming()


class Reporter:
    def __init__(
        self,
        wire: Wire,
        topic: str,
        certificate: bytes,
        instance: bytes,
        rng: Random,
        timing: ReportTiming,
        body: Callable[[], ReportBody],
        download: Callable[[], tuple[int, int]],
        is_offered: Callable[[], bool],
    ) -> None:
        self._wire, self._topic, self._certificate = wire, topic, certificate
        self._instance, self._rng, self._timing, self._body = instance, rng, timing, body
        self._download, self._is_offered = download, is_offered
        self._called_for, self._called_until, self._look_at = 0, -inf, inf
        self.owes_answer = False  # a report that must not wait for a slow `prepare`
        self._known_until = -inf  # for so long, publishers know that this device is online
        self._run = self._sequence = self._connection = 0
        self._sent = self._confirmed = ReportBody()
        self._unanswered: OrderedDict[int, tuple[float, ReportBody]] = OrderedDict()
        self._proof: tuple[float, int] | None = None  # when it was asked, and the version to hold
        self._fresh_at: float | None = None
        self._sent_at = self._asked_at = -inf
        self._due_at = inf
        self._idle_s = min(_IDLE_S, timing.stale_after_s / 3)
        self._retry = Backoff(rng, first_s=min(6.0, self._idle_s), most_s=self._idle_s)
        self._is_online = self._is_heard = self.is_stale = False

    @property
    def heard_rejection(self) -> Rejection | None:
        return self._confirmed.rejection

    def will(self) -> Publish:
        """Call it before each attempt to connect."""
        self._connection += 1
        farewell = Farewell(self._certificate, self._instance, self._connection)
        return Publish(self._topic, self._wire.seal(farewell))

    def connected(self, now: float) -> None:
        self._is_online, self._is_heard = True, False
        self._retry.reset()
        self._hurry(now + self._rng.uniform(0.3, 1.0))

    def disconnected(self) -> None:
        self._is_online = self.owes_answer = False

    def publisher_appeared(self, now: float) -> None:
        if not self._is_heard:
            self._hurry(max(now, self._sent_at + 5.0) + self._rng.uniform(0.3, 1.0))

    def keys_changed(self, now: float) -> None:
        """Reports under the old keys went unread, and versions may have started over."""
        self._is_heard, self._proof = False, None
        self._hurry(now + self._rng.uniform(1.0, 2.0))

    def about_to_install(self, now: float) -> None:
        """A push can overtake its call, so a device that no publisher knows of speaks first."""
        if self._is_online and now >= max(self._known_until, self._called_until):
            self._known_until, self._due_at, self.owes_answer = now + _CALL_LASTS_S, now, True
            self._called_until = now + _MISSED_CALL_S

    def answered(self, now: float, answer: Answer) -> None:
        if answer.sequence == 0:
            if now >= self._called_until or answer.version != self._called_for:
                self.owes_answer = self._is_online and self._body().held_version < answer.version
            self._called_until = now + _CALL_LASTS_S
            self._called_for = answer.version
            self._hurry(now + _SETTLE_S)
        if answer.instance != self._instance or answer.sequence not in self._unanswered:
            return
        while (oldest := self._unanswered.popitem(last=False))[0] != answer.sequence:
            pass
        asked_at, body = oldest[1]
        # A device that is always a little behind must still reach the version of some answer.
        if self._proof is None or answer.version <= max(body.held_version, self._proof[1]):
            self._proof = asked_at, answer.version
        if answer.run != self._run:
            self._run, self._is_heard = answer.run, False
            self._unanswered.clear()
            self._hurry(now)
        else:
            self._confirmed, self._is_heard = body, True
            self._known_until = now + 2 * _IDLE_S
            self._retry.reset()
            self._due_at = now + self._idle_s * self._rng.uniform(0.75, 1.0)

    def poll(self, now: float) -> list[Action]:
        body = self._body()
        actions = self._judge_freshness(now, body.held_version)
        body = replace(body, is_stale=self.is_stale)
        if _state(body) != _state(self._sent):
            self._hurry(self._sent_at + self._timing.every_s)
        if (body.rejection, body.is_stale) != (self._sent.rejection, self._sent.is_stale):
            self._hurry(now)
        self._heed_call(now, body)
        if self._is_online and now >= self._due_at:
            actions.append(self._report(now, body, is_last=False))
        return actions

    def last_report(self, now: float) -> Publish:
        return self._report(now, replace(self._body(), is_stale=self.is_stale), is_last=True)

    @property
    def deadline(self) -> float:
        fresh_at = inf if self.is_stale or self._fresh_at is None else self._fresh_at
        due_at = min(self._due_at, self._look_at) if self._is_online else inf
        return min(due_at, fresh_at + self._timing.stale_after_s)

    def _heed_call(self, now: float, body: ReportBody) -> None:
        """Only a waiting publisher hears of a release at once, as a report costs about a patch."""
        sent, self._look_at = self._sent, inf
        if self.owes_answer:
            self._hurry(now)
        if now < self._called_until and body.held_version >= self._called_for:
            is_taken = body.active_version == body.held_version
            if (body.held_version, body.active_version) != (sent.held_version, sent.active_version):
                self._hurry(now if is_taken else now + _SETTLE_S)
            if not is_taken:
                self._look_at = now + _SETTLE_S / 3  # taking a release wakes nobody

    def _hurry(self, at: float) -> None:
        self._due_at = min(self._due_at, max(at, self._sent_at + LEAST_SPACING_S))

    def _judge_freshness(self, now: float, held_version: int) -> list[Action]:
        if self._fresh_at is None:
            self._fresh_at = now
        if self._proof and held_version >= self._proof[1]:
            self._fresh_at, self._proof = max(self._fresh_at, self._proof[0]), None
        was_stale, self.is_stale = self.is_stale, now >= self._fresh_at + self._timing.stale_after_s
        if self.is_stale == was_stale:
            return []
        if was_stale:
            return [Notice("fresh", "up to date again", logging.INFO)]
        message = (
            f"no proof of being up to date for {self._timing.stale_after_s:g} s: the link is down "
            "or too slow, no publisher runs, or the broker withholds updates; keeping the release"
        )
        return [Notice("stale", message)]

    def _report(self, now: float, body: ReportBody, is_last: bool) -> Publish:
        is_unheard = not self._is_heard or body.rejection != self._confirmed.rejection
        wants_answer = is_unheard or now >= self._asked_at + self._idle_s / 2
        news = replace(
            body,
            rejection=body.rejection if is_unheard else None,
            episode_totals=self._unconfirmed(body.episode_totals),
        )
        if now < self._called_until:
            news = CalledBody(
                **asdict(news), download=self._download(), is_offered=self._is_offered()
            )
        self._sequence += 1
        self._sent, self._sent_at, self.owes_answer = body, now, False
        self._due_at = now + self._idle_s * self._rng.uniform(0.75, 1.0)
        if wants_answer:
            self._asked_at, self._due_at = now, now + self._retry.next_delay_s()
            self._unanswered[self._sequence] = now, body
            if len(self._unanswered) > _MAX_UNANSWERED:
                self._unanswered.popitem(last=False)
        report = Report(
            self._certificate,
            self._instance,
            self._run,
            self._sequence,
            self._connection,
            self._wire.epoch,
            wants_answer and not is_last,
            is_last,
            self._wire.seal_report_body(news),
            NEWEST_FORMAT,
            VERSION,
        )
        return Publish(self._topic, self._wire.seal(report))

    def _unconfirmed(self, episode_totals: tuple[EpisodeTotals, ...]) -> tuple[EpisodeTotals, ...]:
        return tuple(t for t in episode_totals if t not in self._confirmed.episode_totals)[
            -MAX_EPISODE_TOTALS:
        ]


def _state(body: ReportBody) -> ReportBody:
    """Without the byte counts, which every report would change."""
    return replace(body, bytes_received=0, bytes_sent=0)
