"""What an operator does to a channel's rollouts. Each returns what happened, in words.

Call them within `Channel.change`.
"""

import msgspec

from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.rollouts import Eligibility, RolloutProgress, Settings, State
from edge_pulse.errors import EdgePulseError
from edge_pulse.rollouts.eligibility import enact, make_stable
from edge_pulse.rollouts.stages import ended


def enable(channel: Channel, who: str, settings: Settings) -> str:
    group = settings.canary_group
    if group is not None and not channel.catalogue.groups().get(group):
        raise EdgePulseError(f"there is no group {group!r}; make it with edge-pulse group")
    was_staged, rule, running = channel.rollouts.is_staged(), channel.rule(), channel.running()
    channel.rollouts.stage(settings)
    if running and not was_staged:
        # What an operator has rolled back from stays behind.
        settled = rule.newest_version if rule and rule.kind == "stable" else running.origin
        make_stable(channel, running, settled)
    channel.audit(who, "rollout_enabled", detail=msgspec.json.encode(settings).decode())
    if was_staged:
        return "Changed the settings, also for a rollout that is under way."
    stable = (
        f"Version {running.origin} is the stable release"
        if running
        else "The first release will be the stable release, and goes to every device untried"
    )
    return f"{stable}. Later ones go to canaries first."


def disable(channel: Channel, who: str) -> str:
    _require_staged(channel)
    if rollout := channel.rollouts.under_way():
        _end(channel, who, rollout, "aborted", "disabled rollouts")
    running = channel.running()
    if running and not channel.rule():
        channel.assign("stable", [""], running)
    # Or a release that failed, or was never tried, would now go to everyone.
    channel.hold_stable_until_next_release()
    channel.rollouts.unstage()
    channel.audit(who, "rollout_disabled")
    stays = f"The channel stays on version {running.origin}. " if running else ""
    return f"{stays}The next release goes to every device at once."


def promote(channel: Channel, who: str) -> str:
    rollout = _require_under_way(channel)
    if channel.rules("channel"):
        raise EdgePulseError("the channel is pinned; run edge-pulse unpin first")
    _end(channel, who, rollout, "promoted", "promoted it")
    return f"Version {rollout.candidate} is the stable release, for every unpinned device."


def abort(channel: Channel, who: str) -> str:
    rollout = _require_under_way(channel)
    _end(channel, who, rollout, "aborted", "aborted it")
    return f"Version {rollout.candidate} is withdrawn. Canaries return to {rollout.baseline}."


def retry(channel: Channel, who: str) -> str:
    _require_staged(channel)
    if rollout := channel.rollouts.under_way():
        raise EdgePulseError(
            f"version {rollout.candidate} is being rolled out; wait, or abort it first"
        )
    newest, stable = channel.newest(), next(iter(channel.rules("stable")), None)
    if not (newest and stable) or newest.digest == stable.digest:
        raise EdgePulseError("no release is newer than the stable one; publish one")
    eligibility = channel.rollouts.eligibility()
    if eligibility and stable.origin < eligibility.origin:  # a rollback that no engine has seen yet
        channel.rollouts.withdraw(eligibility.digest)
    channel.rollouts.reinstate(newest.digest)
    channel.rollouts.set_eligibility(Eligibility(*stable.content, stable.origin))
    channel.audit(who, "rollout_retried", version=newest.origin)
    return f"Version {newest.origin} will be tried on canaries."


def _end(channel: Channel, who: str, rollout: RolloutProgress, state: State, did: str) -> None:
    enact(channel, ended(rollout, state, f"{who} {did}", channel.catalogue.wall_clock()))
    channel.audit(who, f"rollout_{state}", version=rollout.candidate)


def _require_under_way(channel: Channel) -> RolloutProgress:
    _require_staged(channel)
    if rollout := channel.rollouts.under_way():
        return rollout
    raise EdgePulseError(
        f"no rollout is under way on channel {channel.name!r}; see edge-pulse rollout status, or "
        "try the newest release again with edge-pulse rollout retry"
    )


def _require_staged(channel: Channel) -> None:
    if not channel.rollouts.is_staged():
        raise EdgePulseError(
            f"channel {channel.name!r} has no staged rollouts; check --channel, or turn them on "
            "with edge-pulse rollout enable"
        )
