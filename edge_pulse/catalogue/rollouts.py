"""What is stored of a channel's rollouts: their settings, each one's record, and what is due."""

from typing import Annotated, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from edge_pulse.catalogue.database import Database
from edge_pulse.errors import StoreError

MAX_LATER_STAGES = 16
MAX_ROLLOUTS = 1000  # per channel
MAX_WITHDRAWN = 10_000  # per channel

State = Literal["running", "paused", "promoted", "rolled_back", "aborted"]
_T = TypeVar("_T")
_Share = Annotated[float, Meta(gt=0, le=1)]
_Tolerance = Annotated[float, Meta(ge=0.001, le=1)]
_Count = Annotated[int, Meta(ge=1)]
_Seconds = Annotated[float, Meta(gt=0)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal[1] = 1
    canary_share: _Share = 0.1
    canary_group: str | None = None  # the first stage, in place of the share
    later_shares: Annotated[tuple[_Share, ...], Meta(max_length=MAX_LATER_STAGES)] = (0.5,)
    tolerated_drop: _Tolerance = 0.1
    tolerated_fall_rise: _Tolerance = 0.1
    min_episodes: _Count = 20
    min_devices: _Count = 2
    confidence: Annotated[float, Meta(gt=0.5, lt=1)] = 0.999
    stage_timeout_s: _Seconds = 6 * 3600.0
    soak_s: _Seconds | None = None  # if set, time in service passes a stage, in place of returns

    @property
    def shares(self) -> tuple[float, ...]:
        return (self.canary_share, *self.later_shares)


class Canary(msgspec.Struct, frozen=True, array_like=True):
    name: str
    stage: int  # in which it joined
    joined_at: float
    is_replaced: bool = False


class Figures(msgspec.Struct, frozen=True):
    """Means are weighted as the comparison weighs them, and None until there are episodes."""

    candidate_episodes: int = 0
    baseline_episodes: int = 0
    candidate_mean: float | None = None
    baseline_mean: float | None = None
    candidate_fall_rate: float | None = None
    baseline_fall_rate: float | None = None


class RolloutProgress(msgspec.Struct, frozen=True, kw_only=True):
    """All the state that a rollout has."""

    format: Literal[1] = 1
    number: int  # from 1 on each channel
    candidate: int  # the version under which it was published
    candidate_digest: bytes
    baseline: int
    baseline_digest: bytes
    state: State = "running"
    stage: int = 1
    stages: int  # before the one that is everyone
    share: float = 0.0  # of the channel's unpinned devices, that were given the candidate
    members: tuple[Canary, ...] = ()
    figures: Figures = Figures()
    reason: str = ""  # what it waits for, or why it ended
    started_at: float
    stage_started_at: float
    ended_at: float | None = None

    @property
    def canaries(self) -> list[str]:
        return [member.name for member in self.members if not member.is_replaced]

    @property
    def is_open(self) -> bool:
        return self.ended_at is None


class Eligibility(NamedTuple):
    origin: int  # of the stable release as rollouts left it, so that a change by anyone else shows
    digest: bytes
    settled_version: int  # no release up to this one is rolled out by itself


class Rollouts:
    def __init__(self, database: Database, channel: str) -> None:
        self._db, self._channel = database, channel

    def is_staged(self) -> bool:
        """Whether a new release waits for a rollout."""
        return self._db.exists("staged WHERE channel = ?", self._channel)

    def settings(self) -> Settings | None:
        """None unless the channel is staged."""
        found = self._db.column(str, "SELECT settings FROM staged WHERE channel = ?", self._channel)
        remedy = "run edge-pulse rollout disable and then enable"
        return self._decoded(Settings, found[0], "the rollout settings", remedy) if found else None

    def stage(self, settings: Settings) -> None:
        text = msgspec.json.encode(settings).decode()
        self._db.run("INSERT OR REPLACE INTO staged VALUES (?, ?)", self._channel, text)

    def unstage(self) -> None:
        for table in ("staged", "rollout_marks"):
            self._db.run(f"DELETE FROM {table} WHERE channel = ?", self._channel)

    def recent(self, limit: int) -> list[RolloutProgress]:
        """Newest first. Only the first can be open."""
        query = "SELECT progress FROM rollouts WHERE channel = ? ORDER BY number DESC LIMIT ?"
        remedy = "restore the fleet folder from a backup"
        return [
            self._decoded(RolloutProgress, text, "a rollout", remedy)
            for text in self._db.column(str, query, self._channel, limit)
        ]

    def under_way(self) -> RolloutProgress | None:
        return next((rollout for rollout in self.recent(1) if rollout.is_open), None)

    def save(self, rollout: RolloutProgress) -> None:
        row = self._channel, rollout.number, msgspec.json.encode(rollout).decode()
        self._db.run("INSERT OR REPLACE INTO rollouts VALUES (?, ?, ?)", *row)
        self._db.keep_last(MAX_ROLLOUTS, "rollouts", "channel = ?", self._channel)

    def eligibility(self) -> Eligibility | None:
        query = "SELECT origin, digest, settled_version FROM rollout_marks WHERE channel = ?"
        return next(iter(self._db.rows(Eligibility, query, self._channel)), None)

    def set_eligibility(self, eligibility: Eligibility) -> None:
        self._db.run(
            "INSERT OR REPLACE INTO rollout_marks VALUES (?, ?, ?, ?)", self._channel, *eligibility
        )

    def is_withdrawn(self, digest: bytes) -> bool:
        return self._db.exists(
            "rollout_bars WHERE channel = ? AND digest = ?", self._channel, digest
        )

    def withdraw(self, digest: bytes) -> None:
        """Keep a content from being rolled out, under whatever version it is published again."""
        self._db.run("INSERT OR REPLACE INTO rollout_bars VALUES (?, ?)", self._channel, digest)
        self._db.keep_last(MAX_WITHDRAWN, "rollout_bars", "channel = ?", self._channel)

    def reinstate(self, digest: bytes) -> None:
        self._db.run(
            "DELETE FROM rollout_bars WHERE channel = ? AND digest = ?", self._channel, digest
        )

    def _decoded(self, kind: type[_T], text: str, what: str, remedy: str) -> _T:
        try:
            return msgspec.json.decode(text, type=kind)
        except msgspec.DecodeError as error:
            raise StoreError(
                f"cannot read {what} of channel {self._channel!r} ({error}); upgrade edge-pulse, "
                f"or {remedy}"
            ) from error
