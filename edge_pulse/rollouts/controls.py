"""What an operator does to a channel's rollouts. Each call returns what happened, in words."""

import msgspec

from edge_pulse.catalogue.channel import Change, Steering, group_members
from edge_pulse.catalogue.rollouts import RolloutProgress, recent_rollouts
from edge_pulse.errors import EdgePulseError
from edge_pulse.rollouts.eligibility import Mark, bar, enact, make_stable, mark_of, set_mark
from edge_pulse.rollouts.settings import Settings
from edge_pulse.rollouts.stages import ended


class Controls:
    def __init__(self, steering: Steering, who: str) -> None:
        self._steering, self._who = steering, who
        self._channel, self._clock = steering.catalogue.channel, steering.catalogue.wall_clock

    def enable(self, settings: Settings) -> str:
        text = msgspec.json.encode(settings).decode()
        with self._steering.changing() as change:
            group = settings.canary_group
            if group is not None and group not in group_members(change.sql):
                raise EdgePulseError(f"there is no group {group!r}; make it with edge-pulse group")
            was_staged = self._steering.is_staged(change.sql)
            rule, running = change.channel_rule(), change.channel_content()
            change.sql.execute("INSERT OR REPLACE INTO staged VALUES (?, ?)", (self._channel, text))
            if running and not was_staged:
                # What an operator has rolled back from stays behind.
                settled = rule.newest_version if rule and rule.kind == "stable" else running.origin
                make_stable(change, self._channel, running, settled)
            change.audit(self._who, "rollout_enabled", detail=text)
        if was_staged:
            return "Changed the settings, also for a rollout that is under way."
        stable = f"Version {running.origin} is" if running else "The first release will be"
        return f"{stable} the stable release. Later ones go to canaries first."

    def disable(self) -> str:
        with self._steering.changing() as change:
            self._require_staged(change)
            if rollout := self._open_rollout(change):
                self._abort(change, rollout, f"{self._who} disabled rollouts")
            running, newest = change.channel_content(), change.newest_content()
            if running and not change.channel_rule():
                change.assign("stable", [""], running)
            # Or a release that failed, or was never tried, would now go to everyone.
            change.sql.execute(
                "UPDATE rules SET newest_version = ? WHERE channel = ? AND kind = 'stable'",
                (newest.origin if newest else 0, self._channel),
            )
            for table in ("staged", "rollout_marks"):
                change.sql.execute(f"DELETE FROM {table} WHERE channel = ?", (self._channel,))
            change.audit(self._who, "rollout_disabled")
        stays = f"The channel stays on version {running.origin}. " if running else ""
        return f"{stays}The next release goes to every device at once."

    def promote(self) -> str:
        with self._steering.changing() as change:
            rollout = self._require_open(change)
            if any(rule.kind == "channel" for rule in change.rules()):
                raise EdgePulseError("the channel is pinned; run edge-pulse unpin first")
            reason = f"{self._who} promoted it"
            enact(change, self._channel, ended(rollout, "promoted", reason, self._clock()))
            change.audit(self._who, "rollout_promoted", version=rollout.candidate)
        return f"Version {rollout.candidate} is the stable release, for every unpinned device."

    def abort(self) -> str:
        with self._steering.changing() as change:
            rollout = self._require_open(change)
            self._abort(change, rollout, f"{self._who} aborted it")
        return f"Version {rollout.candidate} is withdrawn. Canaries return to {rollout.baseline}."

    def retry(self) -> str:
        with self._steering.changing() as change:
            self._require_staged(change)
            if rollout := self._open_rollout(change):
                raise EdgePulseError(
                    f"version {rollout.candidate} is being rolled out; wait, or abort it first"
                )
            newest = change.newest_content()
            stable = next((rule for rule in change.rules() if rule.kind == "stable"), None)
            if not (newest and stable) or newest.digest == stable.digest:
                raise EdgePulseError("no release is newer than the stable one; publish one")
            mark = mark_of(change.sql, self._channel)
            if mark and stable.origin < mark.origin:  # a rollback that no engine has seen yet
                bar(change.sql, self._channel, mark.digest)
            change.sql.execute(
                "DELETE FROM rollout_bars WHERE channel = ? AND digest = ?",
                (self._channel, newest.digest),
            )
            set_mark(change.sql, self._channel, Mark(stable.origin, stable.digest, stable.origin))
            change.audit(self._who, "rollout_retried", version=newest.origin)
        return f"Version {newest.origin} will be tried on canaries."

    def _abort(self, change: Change, rollout: RolloutProgress, reason: str) -> None:
        enact(change, self._channel, ended(rollout, "aborted", reason, self._clock()))
        change.audit(self._who, "rollout_aborted", version=rollout.candidate)

    def _open_rollout(self, change: Change) -> RolloutProgress | None:
        return next((r for r in recent_rollouts(change.sql, self._channel, 1) if r.is_open), None)

    def _require_open(self, change: Change) -> RolloutProgress:
        self._require_staged(change)
        rollout = self._open_rollout(change)
        if rollout is None:
            raise EdgePulseError(
                f"no rollout is under way on channel {self._channel!r}; see edge-pulse rollout "
                "status, or try the newest release again with edge-pulse rollout retry"
            )
        return rollout

    def _require_staged(self, change: Change) -> None:
        if not self._steering.is_staged(change.sql):
            raise EdgePulseError(
                f"channel {self._channel!r} has no staged rollouts; check --channel, or turn them "
                "on with edge-pulse rollout enable"
            )
