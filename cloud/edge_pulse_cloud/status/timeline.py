"""Puts the audit log into words, once for every view."""

import re
from collections.abc import Iterator
from itertools import groupby, islice

from edge_pulse.catalogue.audit import PUBLISH, AuditEntry
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.provenance import Provenance
from edge_pulse.names import some_names
from edge_pulse_cloud.status.model import Change, Moment

MAX_MOMENTS = 40
_MOST_ENTRIES = 2000
_MOST_PUBLISHES = 200
_MOST_UNFOLDED = 3
_ROLLBACK = re.compile(r"from version (\d+)(, canaries only)?(?:: |$)(.*)", re.DOTALL)
_PHRASES = {
    "pin": "Pinned {whom} to {version}",
    "unpin": "Unpinned {whom} from {version}",
    "rollout_enabled": "Enabled rollouts, or changed their settings",
    "rollout_disabled": "Disabled rollouts",
    "rollout_retried": "Asked for another rollout of {version}",
    "rollout_started": "Started the rollout of {version}",
    "rollout_widened": "Gave {version} to canaries",
    "rollout_canaries_changed": "Changed the canaries of {version}",
    "rollout_paused": "Paused the rollout of {version}",
    "rollout_resumed": "Resumed the rollout of {version}",
    "rollout_promoted": "Promoted {version}",
    "rollout_rolled_back": "Withdrew {version} from its canaries",
    "rollout_aborted": "Aborted the rollout of {version}",
    "enroll": "Enrolled {whom}",
    "revoke": "Revoked {whom}",
    "rotate": "Replaced the {whom}",
    "adopt": "Adopted a later {whom}",
    "group_add": "Added {whom} to a group",
    "group_remove": "Removed {whom} from a group",
}


def change_in(entry: AuditEntry) -> Change | None:
    """None unless it is a pin, or a rollback of more than a rollout's canaries."""
    if entry.version is None or entry.action not in ("pin", "rollback"):
        return None
    if entry.action == "pin":
        return Change("pin", None, entry.version, entry.who, entry.at, entry.detail)
    found = _ROLLBACK.fullmatch(entry.detail)
    if found and found[2]:
        return None
    left, reason = (int(found[1]), found[3]) if found else (None, entry.detail)
    return Change("rollback", left, entry.version, entry.who, entry.at, reason)


def change_text(change: Change) -> str:
    """For the whole channel."""
    did = f"pinned the channel to v{change.to_version}"
    if change.action == "rollback":
        did = f"rolled back{_left(change.from_version)} to v{change.to_version}"
    return f"{change.who} {did}" + (f": {change.reason}" if change.reason else "")


def timeline_of(channel: Channel) -> list[Moment]:
    """Newest first, with what concerns the whole fleet."""
    entries = channel.catalogue.audit.recent(channel.name, _MOST_ENTRIES)
    versions = {entry.version for entry in entries[: 4 * MAX_MOMENTS] if entry.version}
    versions.update(channel.versions.newest_published(_MOST_PUBLISHES))
    provenances = channel.provenances.of(versions)
    entries += [
        AuditEntry(each.at, each.who, PUBLISH, channel.name, "", each.version, "")
        for each in channel.versions.publications(versions)
    ]
    entries.sort(key=lambda entry: -entry.at)
    return list(islice(_moments(entries, provenances), MAX_MOMENTS))


def _moments(entries: list[AuditEntry], provenances: dict[int, Provenance]) -> Iterator[Moment]:
    def label_of(entry: AuditEntry) -> str | None:
        return provenances.get(entry.version or 0, Provenance()).label

    def likeness(entry: AuditEntry) -> object:
        subject = label_of(entry) if entry.action == PUBLISH else (entry.version, entry.detail)
        return entry.action, entry.who, bool(entry.target), subject

    for _, alike in groupby(entries, likeness):
        run = list(alike)
        is_folded = run[0].target or len(run) > _MOST_UNFOLDED
        for last, *rest in [run] if is_folded else [[entry] for entry in run]:
            version = f"v{last.version}" + (f" ({label})" if (label := label_of(last)) else "")
            whom = some_names({entry.target for entry in (last, *rest)}) or "the channel"
            if last.action == PUBLISH:
                first = f"v{rest[-1].version} to " if rest else ""
                source = str(provenances.get(last.version or 0, ""))
                text, detail = f"Published {first}{version}", source
            else:
                text, detail = _words(last, whom, version)
            yield Moment(last.at, last.action, last.who, last.version, text, detail)


def _words(entry: AuditEntry, whom: str, version: str) -> tuple[str, str]:
    if entry.action == "rollback":
        found = _ROLLBACK.fullmatch(entry.detail)
        whom, left = "the canaries" if found and found[2] else whom, found and int(found[1])
        return f"Rolled {whom} back{_left(left)} to {version}", found[3] if found else entry.detail
    phrase = _PHRASES.get(entry.action)
    text = phrase.format(whom=whom, version=version) if phrase else entry.action
    return text, "" if entry.action == "rollout_enabled" else entry.detail


def _left(version: int | None) -> str:
    return f" from v{version}" if version else ""
