"""Takes a rollout one step on, given the evidence and the time. It reads and writes nothing."""

from collections.abc import Collection
from functools import cached_property
from hashlib import blake2b
from math import ceil

from msgspec.structs import replace

from edge_pulse.catalogue.rollouts import Canary, Figures, RolloutProgress, Settings, State
from edge_pulse.rollouts.comparison import Baseline, log_odds_needed
from edge_pulse.rollouts.evidence import SILENT_AFTER_S, Evidence

_EPISODES_PER_WITNESS = 5
_PATIENCE = 0.25  # of the timeout: for a sharper baseline, or for a canary to show anything
_SUSPICION = 0.1  # of the odds needed: against a candidate, enough to keep a stage open
_BASELINE_HEADROOM = 3  # times the odds needed, since a canary's own baseline stops growing


def ended(rollout: RolloutProgress, state: State, reason: str, now: float) -> RolloutProgress:
    return replace(rollout, state=state, reason=reason, ended_at=now)


class Step:
    def __init__(
        self,
        rollout: RolloutProgress,
        settings: Settings,
        evidence: Evidence,
        now: float,
        listening_s: float,
    ) -> None:
        """`listening_s` is how long reports have been heard. Silence before that is nobody's."""
        self._rollout, self._settings, self._evidence = rollout, settings, evidence
        self._now, self._listening_s = now, listening_s
        self._patience_s = _PATIENCE * settings.stage_timeout_s
        self._witness_episodes = min(_EPISODES_PER_WITNESS, settings.min_episodes)
        self._is_too_close = False  # to call, though the canaries have done their part
        self._odds_needed = log_odds_needed(settings.confidence)
        # A fleet of two keeps one device on the baseline.
        self._least_devices = min(settings.min_devices, max(len(evidence.quiet_s) - 1, 1))
        if settings.canary_group and rollout.stage == 1:
            in_group = sum(name in evidence.quiet_s for name in evidence.group)
            self._least_devices = min(self._least_devices, max(in_group, 1))

    def take(self) -> RolloutProgress:
        rollout, now = self._rollout, self._now
        if harm := self._harm():
            return ended(self._rollout, "rolled_back", harm, now)
        lack = self._lack() if rollout.members else self._lack_before_start()
        if lack is None and rollout.members:
            return self._widened()
        timeout_s = self._settings.stage_timeout_s
        has_listened = self._listening_s >= min(timeout_s, SILENT_AFTER_S)
        if lack and has_listened and now - rollout.stage_started_at >= timeout_s:
            reason = f"timed out after {timeout_s:g} s in stage {rollout.stage}, waiting for {lack}"
            return ended(self._rollout, "rolled_back", reason, now)
        if lack is None:
            return self._staffed(replace(rollout, stage_started_at=now, reason="it has just begun"))
        waiting = replace(self._rollout, reason=f"waiting for {lack}")
        return self._staffed(self._without_lost(waiting)) if rollout.members else waiting

    @cached_property
    def _baselines(self) -> tuple[Baseline, Baseline] | None:
        episodes = self._evidence.baseline
        if episodes.total < self._settings.min_episodes:
            return None
        return Baseline(episodes.returns), Baseline(episodes.falls, scale=1.0)

    def _compare(self, devices: Collection[str]) -> tuple[float, float, Figures] | None:
        """The log odds that returns, and that falls, are no worse on these devices."""
        settings, episodes = self._settings, self._evidence.candidate
        names = [name for name in devices if episodes.count(name)]
        if not names or self._baselines is None:
            return None
        returns = self._baselines[0].compare({name: episodes.returns[name] for name in names})
        falls = self._baselines[1].compare({name: episodes.falls[name] for name in names})
        figures = Figures(
            sum(map(episodes.count, names)),
            self._evidence.baseline.total,
            returns.candidate,
            returns.expected,
            falls.candidate,
            falls.expected,
        )
        return (
            returns.log_odds(settings.tolerated_drop, is_higher_better=True),
            falls.log_odds(settings.tolerated_fall_rise, is_higher_better=False),
            figures,
        )

    def _harm(self) -> str | None:
        """What a canary reported against the candidate counts even after it has fallen silent."""
        evidence, members = self._evidence, [member.name for member in self._rollout.members]
        for name in members:
            if name in evidence.rejections:
                return f"{name} rejected it: {evidence.rejections[name]}"
        compared = self._compare(members)
        counts = Figures(sum(map(evidence.candidate.count, members)), evidence.baseline.total)
        figures = compared[2] if compared else counts
        self._rollout = replace(self._rollout, figures=figures)
        if compared is None:
            return None
        # Falls end episodes early, so the first few canaries to report are the unluckiest.
        first = [m.name for m in self._rollout.members if m.stage == 1 and not m.is_replaced]
        if 2 * sum(map(self._has_episodes, members)) < len(first):
            return None
        harm = self._shown_by(*compared)
        if harm is None and (apart := self._compare_outside_group(members)):
            return self._shown_by(*apart)
        return harm

    def _compare_outside_group(self, devices: list[str]) -> tuple[float, float, Figures] | None:
        """A group may be unlike the fleet, as a simulator is, and must not outweigh the others."""
        others = [name for name in devices if name not in self._evidence.group]
        return self._compare(others) if len(others) < len(devices) else None

    def _shown_by(self, return_odds: float, fall_odds: float, figures: Figures) -> str | None:
        if figures.candidate_episodes < self._settings.min_episodes:
            return None
        over = f"over {figures.candidate_episodes} episodes"
        if return_odds <= -self._odds_needed:
            return f"its {_returns(figures)}, {over}"
        if fall_odds <= -self._odds_needed:
            rates = f"{figures.candidate_fall_rate:.0%} against {figures.baseline_fall_rate:.0%}"
            return f"its rate of falls is {rates}, {over}"
        return None

    def _has_episodes(self, name: str) -> bool:
        return self._evidence.candidate.count(name) >= self._witness_episodes

    def _is_serving(self, name: str) -> bool:
        return name in self._evidence.live and name in self._evidence.served_s

    def _lack(self) -> str | None:
        """What the stage still needs. Its own newcomers must bear witness, too."""
        rollout, settings, evidence = self._rollout, self._settings, self._evidence
        present = [member for member in rollout.members if not member.is_replaced]
        serving = [member.name for member in present if self._is_serving(member.name)]
        newcomers = {member.name for member in present if member.stage == rollout.stage}
        if settings.soak_s:
            proof = f"run it for {settings.soak_s:g} s"
            witnesses = {name for name in serving if evidence.served_s[name] >= settings.soak_s}
        else:
            proof = f"each reach episode {self._witness_episodes} on it"
            witnesses = set(filter(self._has_episodes, serving))
        have, need = max(
            (len(witnesses & newcomers), max(ceil(len(newcomers) / 2), 1)),
            (len(witnesses), self._least_devices),
            key=lambda counts: counts[1] - counts[0],
        )
        if have < need:
            return f"live canaries to {proof} ({have} of the {need} needed)"
        if settings.soak_s:
            return None
        count = sum(evidence.candidate.count(name) for name in serving if name in newcomers)
        if count < settings.min_episodes:
            return f"episodes of the candidate ({count} of {settings.min_episodes})"
        compared = self._compare(serving)
        if compared is None:
            return self._lack_of_baseline
        # They need not pass by themselves, which robots without rewards never could.
        apart = self._compare_outside_group(serving)
        if apart and min(apart[:2]) < -_SUSPICION * self._odds_needed:
            compared = apart
        self._is_too_close = min(compared[:2]) < self._odds_needed
        if compared[0] < self._odds_needed:
            return f"enough episodes to be sure of the return: so far its {_returns(compared[2])}"
        return (
            "enough episodes to be sure of the falls" if compared[1] < self._odds_needed else None
        )

    @property
    def _lack_of_baseline(self) -> str:
        have, need = self._evidence.baseline.total, self._settings.min_episodes
        advice = "" if have else "; if devices report no returns, use rollout enable --soak"
        return f"episodes of version {self._rollout.baseline} ({have} of {need}){advice}"

    def _lack_before_start(self) -> str | None:
        settings, recruits = self._settings, self._recruits(self._rollout)
        if len(recruits) < self._least_devices:
            where = f" in group {settings.canary_group!r}" if settings.canary_group else ""
            return f"live, unpinned devices{where} ({len(recruits)} of {self._least_devices})"
        if settings.soak_s:
            return None
        if self._baselines is None:
            return self._lack_of_baseline
        is_early = self._now - self._rollout.stage_started_at < self._patience_s
        # Or a simulator would be compared with the hardware, whose returns may all be 0. A test
        # bench, though, may drive only once it has a candidate.
        own, need = sum(map(self._evidence.baseline.count, recruits)), self._witness_episodes
        if is_early and settings.canary_group and own < need:
            where = f"in group {settings.canary_group!r}"
            lack = f"episodes of version {self._rollout.baseline} {where} ({own} of {need})"
            return f"{lack}; let the group run that version"
        best_odds = min(
            self._baselines[0].best_log_odds(recruits, settings.tolerated_drop),
            self._baselines[1].best_log_odds(recruits, settings.tolerated_fall_rise),
        )
        if is_early and best_odds < _BASELINE_HEADROOM * self._odds_needed:
            return f"more episodes of version {self._rollout.baseline}, to have a sharp baseline"
        return None

    def _widened(self) -> RolloutProgress:
        rollout, settings = self._rollout, self._settings
        passed = (
            f"the canaries ran it for {settings.soak_s:g} s"
            if settings.soak_s
            else f"its {_returns(rollout.figures)}, "
            f"over {rollout.figures.candidate_episodes} episodes"
        )
        for stage in range(rollout.stage + 1, len(settings.shares) + 1):
            wider = replace(rollout, stage=stage, stage_started_at=self._now, reason=passed)
            if self._recruits(wider):
                return self._staffed(wider)
            # After an outage the canaries may report first, and the fleet is larger than it looks.
            if self._listening_s < SILENT_AFTER_S <= max(self._evidence.quiet_s.values()):
                return replace(rollout, reason="waiting for the other devices to report again")
        return ended(rollout, "promoted", passed, self._now)

    def _is_lost(self, member: Canary) -> bool:
        evidence, name = self._evidence, member.name
        if name not in evidence.quiet_s:
            return True  # pinned or revoked
        if self._listening_s < SILENT_AFTER_S:
            return False
        since = max(member.joined_at, self._rollout.stage_started_at)
        is_useful = self._is_serving(name) and (
            self._settings.soak_s or evidence.candidate.count(name)
        )
        is_overdue = not is_useful and self._now - since >= self._patience_s
        return is_overdue or evidence.quiet_s[name] >= SILENT_AFTER_S

    def _without_lost(self, rollout: RolloutProgress) -> RolloutProgress:
        """A candidate may be what silences them, so it must not be led through the whole fleet."""
        known, members = self._evidence.quiet_s, list(rollout.members)
        silenced = sum(member.is_replaced and member.name in known for member in members)
        allowed = min(len(self._spares(rollout)), len(rollout.canaries) - silenced)
        for place, member in enumerate(members):
            is_known = member.name in known
            if not member.is_replaced and self._is_lost(member) and (allowed > 0 or not is_known):
                members[place] = replace(member, is_replaced=True)
                allowed -= is_known
        return replace(rollout, members=tuple(members))

    def _spares(self, rollout: RolloutProgress) -> set[str]:
        evidence = self._evidence
        is_by_group = self._settings.canary_group and rollout.stage == 1
        live = evidence.live.intersection(evidence.group) if is_by_group else evidence.live
        untried = live - {member.name for member in rollout.members}
        if untried or len(rollout.canaries) >= self._least_devices:
            return untried
        return live.difference(rollout.canaries)  # a former canary, such as one since unpinned

    def _recruits(self, rollout: RolloutProgress) -> list[str]:
        settings, evidence, spares = self._settings, self._evidence, self._spares(rollout)
        if settings.canary_group and rollout.stage == 1:
            return sorted(spares)
        share = settings.shares[min(rollout.stage, len(settings.shares)) - 1]
        wanted = max(ceil(round(share * len(evidence.live), 6)), self._least_devices)
        if self._is_too_close:
            # More episodes cannot mend a canary's unlucky baseline; others' have grown meanwhile.
            since = max(rollout.stage_started_at, *(m.joined_at for m in rollout.members))
            if self._now - since >= self._patience_s:
                wanted = max(wanted, len(rollout.canaries) + self._least_devices)
            wanted = min(wanted, len(evidence.live) - 1)
        # One in, for each that has just been let go.
        wanted = max(wanted, len(self._rollout.canaries)) - len(rollout.canaries)
        if wanted <= 0:
            return []

        def rank(name: str) -> tuple[int, bytes]:
            """Devices with a baseline of their own first, and otherwise others each time."""
            lot = blake2b(name.encode(), key=rollout.candidate_digest, digest_size=8).digest()
            return -min(evidence.baseline.count(name), _EPISODES_PER_WITNESS), lot

        return sorted(spares, key=rank)[:wanted]

    def _staffed(self, rollout: RolloutProgress) -> RolloutProgress:
        joining = [Canary(name, rollout.stage, self._now) for name in self._recruits(rollout)]
        share = (len(rollout.canaries) + len(joining)) / max(len(self._evidence.quiet_s), 1)
        members = {member.name: member for member in (*rollout.members, *joining)}
        return replace(rollout, members=tuple(members.values()), share=share)


def _returns(figures: Figures) -> str:
    return f"mean return is {figures.candidate_mean:.4g} against {figures.baseline_mean:.4g}"
