"""What the view of a channel holds. These fields are the JSON format; times are Unix seconds."""

from typing import Literal

from msgspec import Struct

from edge_pulse.catalogue.provenance import Provenance

FORMAT = 1
SILENT_AFTER_S = 150.0  # two reports missed, since a healthy device sends one a minute
STALLED_AFTER_S = 30.0

Presence = Literal["online", "offline", "stopped", "silent", "unknown", "never", "elsewhere"]
# The worst first.
Problem = Literal[
    "duplicate", "rejected", "needs_upgrade", "offline", "silent", "stale", "old_keys"
]
Why = Literal["newest", "stable", "rollback", "channel_pin", "canary", "group_pin", "device_pin"]


class Version(Struct, frozen=True):
    version: int  # under which it travels
    origin: int | None  # under which it was published; None if this folder does not know it
    tag: str  # the digest's first 16 hexadecimal digits


class Change(Struct, frozen=True):
    """An operator's pin or rollback."""

    action: Literal["pin", "rollback"]
    from_version: int | None  # known for a rollback
    to_version: int
    who: str
    at: float
    reason: str


class Target(Version, frozen=True):
    why: Why
    group: str | None = None
    change: Change | None = None  # that put it there


class BrokerLink(Struct, frozen=True):
    """The link of the process that serves a channel. Release 0.1.0 leaves it unknown."""

    state: Literal["connected", "connecting", "unreachable", "stalled", "unknown"]
    since: float | None = None
    address: str = ""
    cause: Literal["login", "certificate", "access", "network"] | None = None  # if unreachable
    problem: str = ""  # that, or which process has stalled, in words and with the remedy


class Returns(Struct, frozen=True):
    origin: int | None
    episodes: int
    mean: float
    deviation: float | None  # the sample standard deviation, from two episodes on
    falls: int
    is_mixed: bool  # no episode ran wholly on this release, so these began on another


class Rejection(Struct, frozen=True):
    release: Version
    reason: str
    at: float


class Counts(Struct, frozen=True):
    bytes_received: int = 0
    bytes_sent: int = 0
    whole_bytes: int = 0  # what the releases would have taken, each sent whole and uncompressed
    missed_deadlines: int = 0


class Device(Struct, frozen=True):
    name: str
    presence: Presence
    groups: list[str]
    target: Target | None
    problems: list[Problem] = []
    is_behind: bool = False
    seen_at: float | None = None
    epoch: int | None = None
    held: Version | None = None
    active: Version | None = None
    rejection: Rejection | None = None
    returns: Returns | None = None  # on the active release, or else the last that had episodes
    counts: Counts = Counts()
    software: str | None = None  # its version of edge-pulse
    running: Version | None = (
        None  # the active release, or else a held one that it has not rejected
    )
    channel: str | None = None  # where it reports, if that is elsewhere


class Published(Struct, frozen=True):
    version: int
    tag: str
    at: float
    who: str
    patch_bytes: int
    whole_bytes: int | None
    is_kept: bool  # so it can be pinned
    devices: int
    returns: Returns | None
    action_error: float | None = None  # as measured, if it was made under an action budget
    provenance: Provenance | None = None
    same_as: int | None = None  # the first version with this content, whose episodes it shares


class HeldBack(Struct, frozen=True):
    """Why the newest release is neither the channel's nor being tried."""

    version: int
    state: Literal["waiting", "withheld", "withdrawn"]
    reason: str


class Moment(Struct, frozen=True):
    """A line of the timeline. A run of like ones is folded into its last."""

    at: float
    action: str  # as in the audit log
    who: str
    version: int | None
    text: str  # what happened
    detail: str  # why, which canaries, or where a release came from


class Event(Struct, frozen=True):
    device: str
    at: float
    kind: str
    version: int | None
    origin: int | None
    reason: str


class Rollout(Struct, frozen=True):
    candidate: int
    baseline: int
    state: str
    is_open: bool
    stage: int  # from 1
    stages: int  # before the one that is everyone
    share: float  # of the unpinned devices, that were given the candidate
    canaries: list[str]
    candidate_episodes: int
    candidate_mean: float | None
    baseline_episodes: int
    baseline_mean: float | None
    reason: str
    started_at: float
    ended_at: float | None
    undone_by: Change | None = None  # after its promotion; its state is then rolled_back


class ChannelSummary(Struct, frozen=True):
    """It counts the devices that report on this channel, and have not moved to another."""

    channel: str
    broker: BrokerLink | None  # None if nobody serves it
    release: Target | None
    provenance: Provenance | None  # of that release
    rollout: Rollout | None  # the latest
    held_back: HeldBack | None
    devices: int
    online: int
    unknown: int
    behind: int
    troubled: int  # those with a problem
    problems: dict[Problem, int]


class ChannelStatus(Struct, frozen=True):
    format: int
    at: float
    fleet: str
    epoch: int
    channel: str
    other_channels: list[str]
    is_served: bool
    is_staged: bool
    release: Target | None  # what devices run that are not singled out
    newest_version: int | None
    rollouts: list[Rollout]  # newest first, as are releases and events
    releases: list[Published]
    events: list[Event]
    totals: Counts
    devices: list[Device]
    is_disk_full: bool = False  # then reports are not stored, and what is shown grows old
    broker: BrokerLink | None = None  # None if nobody serves the channel
    next_release: Literal["everyone", "canaries", "nobody"] = "everyone"  # nobody: it is pinned
    held_back: HeldBack | None = None
    timeline: list[Moment] = []  # newest first
    channels: list[ChannelSummary] = []  # all of the fleet's, this one too, by name


class ReleaseHistory(Struct, frozen=True):
    format: int
    channel: str
    other_channels: list[str]
    release: Target | None
    total: int
    releases: list[Published]
    is_disk_full: bool = False
    held_back: HeldBack | None = None
