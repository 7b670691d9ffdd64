"""Runs a channel's rollouts, in the process that holds its lease."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from math import inf
from sqlite3 import Connection
from typing import NamedTuple

from msgspec.structs import replace

from edge_pulse.catalogue.channel import Change, Rule, Steering, group_members
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.rollouts import RolloutProgress, recent_rollouts, save_rollout
from edge_pulse.catalogue.versions import Content
from edge_pulse.events import emit
from edge_pulse.rollouts.eligibility import Mark, bar, enact, is_due, make_stable, mark_of, set_mark
from edge_pulse.rollouts.evidence import SILENT_AFTER_S, read_evidence
from edge_pulse.rollouts.settings import Settings, settings_of
from edge_pulse.rollouts.stages import Step, ended

_WHO = "rollout"
_SAVE_FIGURES_EVERY_S = 5.0
_MAX_NAMES_LOGGED = 10


class _Situation(NamedTuple):
    revision: int
    settings: Settings
    stable: Rule | None
    mark: Mark | None
    last: RolloutProgress | None
    due: Content | None
    is_pinned: bool
    has_canaries: bool
    is_candidate_kept: bool


class _Overtaken(Exception):
    """An operator changed something between the look and the decision."""


class Engine:
    """Call `turn` about once a second. It writes only when there is news."""

    def __init__(
        self,
        steering: Steering,
        reports: Database,
        enrolled: Callable[[], Collection[str]],
    ) -> None:
        self._steering, self._reports, self._enrolled = steering, reports, enrolled
        self._catalogue, self._channel = steering.catalogue, steering.catalogue.channel
        self._listening_since: float | None = None
        self._saved_at = self._turned_at = -inf
        self._rules: tuple[int | None, list[Rule]] = None, []

    def turn(self, now: float, is_connected: bool = True) -> None:
        """`now` is the wall clock that stamps the reports."""
        if not is_connected:
            self._listening_since = None
        elif self._listening_since is None or not 0 <= now - self._turned_at < SILENT_AFTER_S:
            self._listening_since = now  # also after the machine slept, or its clock was set
        self._turned_at = now
        with self._catalogue.database.reading() as sql:
            seen = self._look(sql)
        if seen is None:
            return
        try:
            self._decide(seen, now)
        except _Overtaken:
            return  # the next turn looks again

    def _look(self, sql: Connection) -> _Situation | None:
        channel, settings = self._channel, settings_of(sql, self._channel)
        newest = self._catalogue.newest_in(sql) if settings else None
        if settings is None or newest is None:
            return None
        revision = _revision(sql)
        if revision != self._rules[0]:
            self._rules = revision, self._steering.rules(sql)
        by_kind = {rule.kind: rule for rule in self._rules[1]}
        mark, last = mark_of(sql, channel), next(iter(recent_rollouts(sql, channel, 1)), None)
        is_news = mark is not None and is_due(sql, channel, newest, mark)
        return _Situation(
            revision,
            settings,
            by_kind.get("stable"),
            mark,
            last,
            due=Content(newest.version, newest.digest) if is_news else None,
            is_pinned="channel" in by_kind,
            has_canaries="canary" in by_kind,
            is_candidate_kept=bool(
                last and self._catalogue.shelf.content_with(sql, last.candidate_digest)
            ),
        )

    def _decide(self, seen: _Situation, now: float) -> None:
        rollout = seen.last if seen.last and seen.last.is_open else None
        if seen.stable is None or seen.mark is None:
            self._adopt_first_release(seen)
        elif seen.stable.digest != seen.mark.digest or (
            rollout and rollout.canaries and not seen.has_canaries
        ):
            self._follow_operator(seen, seen.stable, seen.mark, now)
        elif rollout is None:
            if seen.due and not seen.is_pinned:
                self._start(seen, seen.due, seen.mark, now)
        elif not seen.is_candidate_kept:
            reason = "it left the history before any canary had it"
            self._record(seen, ended(rollout, "aborted", reason, now), "aborted")
        elif seen.is_pinned:
            if rollout.state != "paused":
                paused = replace(rollout, state="paused", reason="the channel is pinned")
                self._record(seen, paused, "paused")
        elif rollout.state == "paused":
            reason = "the channel is no longer pinned"
            resumed = replace(rollout, state="running", reason=reason, stage_started_at=now)
            self._record(seen, resumed, "resumed")
        else:
            self._advance(seen, rollout, now)

    def _adopt_first_release(self, seen: _Situation) -> None:
        with self._changing(seen) as change:
            if running := change.channel_content():
                make_stable(change, self._channel, running, running.origin)

    def _follow_operator(self, seen: _Situation, stable: Rule, mark: Mark, now: float) -> None:
        """After a rollback by hand, only what is published later is tried."""
        rollout = None
        with self._changing(seen) as change:
            if stable.origin < mark.origin:
                bar(change.sql, self._channel, mark.digest)
            settled = max(mark.settled_version, stable.newest_version)
            set_mark(change.sql, self._channel, Mark(stable.origin, stable.digest, settled))
            if seen.last and seen.last.is_open:
                reason = f"an operator put the channel on version {stable.origin}"
                rollout = ended(seen.last, "aborted", reason, now)
                self._enact(change, rollout, "aborted", reason)
        if rollout:
            self._emit(rollout, "aborted", rollout.reason)

    def _start(self, seen: _Situation, candidate: Content, mark: Mark, now: float) -> None:
        rollout = RolloutProgress(
            number=seen.last.number + 1 if seen.last else 1,
            candidate=candidate.origin,
            candidate_digest=candidate.digest,
            baseline=mark.origin,
            baseline_digest=mark.digest,
            stages=len(seen.settings.shares),
            reason=f"it is to be compared with version {mark.origin}",
            started_at=now,
            stage_started_at=now,
        )
        with self._changing(seen) as change:
            self._catalogue.keep(change.sql, candidate)
            set_mark(change.sql, self._channel, mark._replace(settled_version=candidate.origin))
            self._enact(change, rollout, "started", rollout.reason)
        self._emit(rollout, "started", rollout.reason)

    def _advance(self, seen: _Situation, before: RolloutProgress, now: float) -> None:
        exceptions, enrolled = self._steering.plan().exceptions, set(self._enrolled())
        pinned = {name for name, assignment in exceptions.items() if assignment.is_pinned}
        with self._reports.reading() as sql:
            evidence = read_evidence(sql, self._channel, before, enrolled, pinned, now)
        if seen.settings.canary_group:
            with self._catalogue.database.reading() as sql:
                evidence.group = group_members(sql).get(seen.settings.canary_group, [])
        listening_s = 0.0 if self._listening_since is None else now - self._listening_since
        after = Step(before, seen.settings, evidence, now, listening_s).take()
        after = replace(after, stages=max(len(seen.settings.shares), after.stage))
        if not after.is_open:
            self._record(seen, after, after.state)
        elif after.members != before.members:
            is_wider = after.stage > before.stage or not before.members
            detail = _change_of_canaries(before, after)
            self._record(seen, after, "widened" if is_wider else "canaries_changed", detail)
        elif after != before and abs(now - self._saved_at) >= _SAVE_FIGURES_EVERY_S:
            with self._catalogue.database.writing() as sql:
                _require_unchanged(sql, seen)
                save_rollout(sql, self._channel, after)
            self._saved_at = now

    def _record(
        self, seen: _Situation, rollout: RolloutProgress, decision: str, detail: str = ""
    ) -> None:
        with self._changing(seen) as change:
            self._enact(change, rollout, decision, detail or rollout.reason)
        self._emit(rollout, decision, detail or rollout.reason)

    def _enact(self, change: Change, rollout: RolloutProgress, decision: str, detail: str) -> None:
        enact(change, self._channel, rollout)
        change.audit(_WHO, f"rollout_{decision}", version=rollout.candidate, detail=detail)

    def _emit(self, rollout: RolloutProgress, decision: str, detail: str) -> None:
        emit(
            f"rollout_{decision}",
            f"rollout of version {rollout.candidate}: {decision.replace('_', ' ')}; {detail}",
            logging.WARNING if decision == "rolled_back" else logging.INFO,
            channel=self._channel,
            version=rollout.candidate,
            baseline=rollout.baseline,
            stage=rollout.stage,
            reason=detail,
        )

    @contextmanager
    def _changing(self, seen: _Situation) -> Iterator[Change]:
        with self._steering.changing() as change:
            _require_unchanged(change.sql, seen)
            yield change


def _revision(sql: Connection) -> int:
    return int(sql.execute("SELECT max(number) FROM revision").fetchone()[0])


def _require_unchanged(sql: Connection, seen: _Situation) -> None:
    if _revision(sql) != seen.revision:
        raise _Overtaken


def _change_of_canaries(before: RolloutProgress, after: RolloutProgress) -> str:
    old, new = set(before.canaries), set(after.canaries)
    parts = [f"stage {after.stage} of {after.stages}"]
    if new - old:
        parts.append(f"given to {some_names(new - old)}")
    if old - new:
        parts.append(f"taken from {some_names(old - new)} (silent, idle, pinned or revoked)")
    if after.stage > before.stage:
        parts.append(f"since {after.reason}")
    return ", ".join(parts)


def some_names(names: Collection[str]) -> str:
    more = len(names) - _MAX_NAMES_LOGGED
    return ", ".join(sorted(names)[:_MAX_NAMES_LOGGED]) + (f" and {more} more" if more > 0 else "")
