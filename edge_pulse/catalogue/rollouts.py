"""The record of each rollout, which is all the state that it has."""

from sqlite3 import Connection
from typing import Literal

import msgspec

from edge_pulse.errors import StoreError

MAX_ROLLOUTS = 1000  # per channel

State = Literal["running", "paused", "promoted", "rolled_back", "aborted"]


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


def recent_rollouts(sql: Connection, channel: str, limit: int) -> list[RolloutProgress]:
    """Newest first. `sql` is a transaction on the catalogue. Only the first can be open."""
    found = sql.execute(
        "SELECT progress FROM rollouts WHERE channel = ? ORDER BY number DESC LIMIT ?",
        (channel, limit),
    )
    try:
        return [msgspec.json.decode(text, type=RolloutProgress) for (text,) in found]
    except (msgspec.DecodeError, TypeError) as error:
        raise StoreError(
            f"cannot read a rollout of channel {channel!r} ({error}); upgrade edge-pulse, or "
            "restore the fleet folder from a backup"
        ) from error


def save_rollout(sql: Connection, channel: str, rollout: RolloutProgress) -> None:
    sql.execute(
        "INSERT OR REPLACE INTO rollouts VALUES (?, ?, ?)",
        (channel, rollout.number, msgspec.json.encode(rollout).decode()),
    )
    sql.execute(
        "DELETE FROM rollouts WHERE channel = ? AND number <= ?",
        (channel, rollout.number - MAX_ROLLOUTS),
    )
