"""Which releases are still to be tried, and the rules that follow from a rollout's record."""

from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.rollouts import Eligibility, RolloutProgress
from edge_pulse.catalogue.versions import Content


def due_for_rollout(channel: Channel, eligibility: Eligibility) -> Content | None:
    newest = channel.newest()
    if newest is None or newest.origin <= eligibility.settled_version:
        return None
    is_tried = newest.digest == eligibility.digest or channel.rollouts.is_withdrawn(newest.digest)
    return None if is_tried else newest


def make_stable(channel: Channel, content: Content, settled_version: int) -> None:
    channel.assign("stable", [""], content)
    channel.rollouts.set_eligibility(Eligibility(*content, settled_version))


def adopt_first_release(channel: Channel) -> None:
    """A staged channel's first release is stable untried, since nothing compares with it."""
    if running := channel.running():
        make_stable(channel, running, running.origin)


def enact(channel: Channel, rollout: RolloutProgress) -> None:
    """Store the record, and make the rules match it."""
    candidate = Content(rollout.candidate, rollout.candidate_digest)
    channel.rollouts.save(rollout)
    if rollout.is_open:
        have = {rule.name for rule in channel.rules("canary")}
        if joining := set(rollout.canaries) - have:
            channel.assign("canary", sorted(joining), candidate)
        for name in have.difference(rollout.canaries):
            channel.clear("canary", name)
        return
    if rollout.state == "promoted":
        make_stable(channel, candidate, candidate.origin)
    else:
        channel.rollouts.withdraw(candidate.digest)
    channel.clear("canary")
