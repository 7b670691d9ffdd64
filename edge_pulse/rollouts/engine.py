"""Runs a channel's rollouts, in the process that holds its lease."""

import logging
from collections.abc import Callable, Collection
from functools import partial
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from edge_pulse.catalogue.channel import Channel, Rule
from edge_pulse.catalogue.report_writer import ReportWriter
from edge_pulse.catalogue.rollouts import Eligibility, RolloutProgress, Settings
from edge_pulse.catalogue.versions import Content
from edge_pulse.names import some_names
from edge_pulse.protocol.actions import Notice
from edge_pulse.rollouts.eligibility import adopt_first_release, due_for_rollout, enact
from edge_pulse.rollouts.evidence import SILENT_AFTER_S, read_evidence
from edge_pulse.rollouts.stages import Step, ended

_WHO = "rollout"
_SAVE_FIGURES_EVERY_S = 5.0


class _Overtaken(Exception):
    """Undoes a change, which would otherwise overtake other channels' engines in turn."""


class _Situation(NamedTuple):
    revision: int
    settings: Settings
    stable: Rule | None
    eligibility: Eligibility | None
    last: RolloutProgress | None
    due: Content | None
    is_pinned: bool
    has_canaries: bool
    is_candidate_kept: bool


class _Decision(NamedTuple):
    name: str
    rollout: RolloutProgress
    detail: str = ""  # in place of the rollout's reason
    before: Callable[[], None] = lambda: None  # is stored along with it


class Engine:
    """Call `turn` about once a second. It writes only when there is news."""

    def __init__(
        self, channel: Channel, reports: ReportWriter, enrolled: Callable[[], Collection[str]]
    ) -> None:
        self._channel, self._reports, self._enrolled = channel, reports, enrolled
        self._listening_since: float | None = None
        self._saved_at = self._turned_at = -inf
        self._rules: tuple[int | None, list[Rule]] = None, []

    def turn(self, now: float, is_connected: bool = True) -> list[Notice]:
        """`now` is the wall clock that stamps the reports."""
        if not is_connected:
            self._listening_since = None
        elif self._listening_since is None or not 0 <= now - self._turned_at < SILENT_AFTER_S:
            self._listening_since = now  # also after the machine slept, or its clock was set
        self._turned_at = now
        with self._channel.catalogue.reading():
            seen = self._look()
        decision = self._decide(seen, now) if seen else None
        return self._carry_out(seen, decision) if seen and decision else []

    def _look(self) -> _Situation | None:
        channel, settings = self._channel, self._channel.rollouts.settings()
        if settings is None or channel.newest() is None:
            return None
        revision = channel.catalogue.revision()
        if revision != self._rules[0]:
            self._rules = revision, channel.rules()
        by_kind = {rule.kind: rule for rule in self._rules[1]}
        eligibility = channel.rollouts.eligibility()
        last = next(iter(channel.rollouts.recent(1)), None)
        return _Situation(
            revision,
            settings,
            by_kind.get("stable"),
            eligibility,
            last,
            due=due_for_rollout(channel, eligibility) if eligibility else None,
            is_pinned="channel" in by_kind,
            has_canaries="canary" in by_kind,
            is_candidate_kept=bool(last and channel.versions.content_with(last.candidate_digest)),
        )

    def _decide(self, seen: _Situation, now: float) -> _Decision | None:
        rollout = seen.last if seen.last and seen.last.is_open else None
        stable, eligibility = seen.stable, seen.eligibility
        if stable is None or eligibility is None:
            self._change(seen, partial(adopt_first_release, self._channel))
        elif stable.digest != eligibility.digest or (
            rollout and rollout.canaries and not seen.has_canaries
        ):
            follow = partial(self._follow_operator, stable, eligibility)
            if rollout:
                reason = f"an operator put the channel on version {stable.origin}"
                return _Decision("aborted", ended(rollout, "aborted", reason, now), before=follow)
            self._change(seen, follow)
        elif rollout is None:
            if seen.due and not seen.is_pinned:
                return self._start(seen, seen.due, eligibility, now)
        elif not seen.is_candidate_kept:
            reason = "it left the history before any canary had it"
            return _Decision("aborted", ended(rollout, "aborted", reason, now))
        elif seen.is_pinned:
            if rollout.state != "paused":
                reason = "the channel is pinned"
                return _Decision("paused", replace(rollout, state="paused", reason=reason))
        elif rollout.state == "paused":
            reason = "the channel is no longer pinned"
            resumed = replace(rollout, state="running", reason=reason, stage_started_at=now)
            return _Decision("resumed", resumed)
        else:
            return self._advance(seen, rollout, now)
        return None

    def _follow_operator(self, stable: Rule, eligibility: Eligibility) -> None:
        """After a rollback by hand, only what is published later is tried."""
        if stable.origin < eligibility.origin:
            self._channel.rollouts.withdraw(eligibility.digest)
        settled = max(eligibility.settled_version, stable.newest_version)
        self._channel.rollouts.set_eligibility(Eligibility(*stable.content, settled))

    def _start(
        self, seen: _Situation, candidate: Content, eligibility: Eligibility, now: float
    ) -> _Decision:
        # Apart from the decision, so that a change on another channel cannot waste the encoding.
        self._channel.catalogue.database.write(partial(self._channel.releases.keep, candidate))

        def take_candidate() -> None:
            self._channel.releases.keep(candidate)
            settled = eligibility._replace(settled_version=candidate.origin)
            self._channel.rollouts.set_eligibility(settled)

        rollout = RolloutProgress(
            number=seen.last.number + 1 if seen.last else 1,
            candidate=candidate.origin,
            candidate_digest=candidate.digest,
            baseline=eligibility.origin,
            baseline_digest=eligibility.digest,
            stages=len(seen.settings.shares),
            reason=f"it is to be compared with version {eligibility.origin}",
            started_at=now,
            stage_started_at=now,
        )
        return _Decision("started", rollout, before=take_candidate)

    def _advance(self, seen: _Situation, before: RolloutProgress, now: float) -> _Decision | None:
        catalogue, exceptions = self._channel.catalogue, self._channel.plan().exceptions
        pinned = {name for name, assignment in exceptions.items() if assignment.is_pinned}
        least_format = self._channel.least_format(before.candidate_digest)
        with self._reports.reading() as reports:
            enrolled = set(self._enrolled())
            evidence = read_evidence(reports, before, enrolled, pinned, now, least_format)
        if seen.settings.canary_group:
            evidence.group = catalogue.groups().get(seen.settings.canary_group, [])
        listening_s = 0.0 if self._listening_since is None else now - self._listening_since
        after = Step(before, seen.settings, evidence, now, listening_s).take()
        after = replace(after, stages=max(len(seen.settings.shares), after.stage))
        lost_at = self._reports.lost_at
        is_blind = min(listening_s, now - lost_at) < SILENT_AFTER_S
        if (
            is_blind
            and lost_at > before.started_at - SILENT_AFTER_S
            and after.state != "rolled_back"
        ):
            return None  # the few that have reported again would pass for the whole fleet
        if not after.is_open:
            return _Decision(after.state, after)
        if after.members != before.members:
            is_wider = after.stage > before.stage or not before.members
            name = "widened" if is_wider else "canaries_changed"
            return _Decision(name, after, _change_of_canaries(before, after))
        if after != before and abs(now - self._saved_at) >= _SAVE_FIGURES_EVERY_S:
            with catalogue.writing():
                if catalogue.revision() == seen.revision:
                    self._channel.rollouts.save(after)
                    self._saved_at = now
        return None

    def _carry_out(self, seen: _Situation, decision: _Decision) -> list[Notice]:
        rollout, event = decision.rollout, f"rollout_{decision.name}"
        detail = decision.detail or rollout.reason

        def store() -> None:
            decision.before()
            enact(self._channel, rollout)
            self._channel.audit(_WHO, event, version=rollout.candidate, detail=detail)

        if not self._change(seen, store):
            return []
        name = decision.name.replace("_", " ")
        level = logging.WARNING if decision.name == "rolled_back" else logging.INFO
        fields: dict[str, object] = {
            "channel": self._channel.name,
            "version": rollout.candidate,
            "baseline": rollout.baseline,
            "stage": rollout.stage,
            "reason": detail,
        }
        message = f"rollout of version {rollout.candidate}: {name}; {detail}"
        return [Notice(event, message, level, fields)]

    def _change(self, seen: _Situation, work: Callable[[], None]) -> bool:
        """Return False if an operator changed something since the look. The next turn sees that."""

        def unless_overtaken() -> None:
            if self._channel.catalogue.revision() != seen.revision:
                raise _Overtaken
            work()

        try:
            self._channel.change(unless_overtaken)
        except _Overtaken:
            return False
        return True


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
