"""The messages with which a trainer on another machine hands its releases to the fleet.

The trainer asks, and the fleet's publisher rules. Each ruling holds a random ticket, which an offer
must show and a release uses up. So nothing that the broker has recorded can be released later.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from edge_pulse.protocol.messages import (
    MAX_VERSION,
    Id,
    Nested,
    PatchFormat,
    Piece,
    Transfer,
)
from edge_pulse.trust.credentials import Epoch, Name

MAX_SUBMISSION_CHUNKS = 2**20
MAX_OUTCOME_BYTES = 48 * 1024

State = Literal["running", "stored", "rejected", "pending", "offline", "pinned", "withheld"]
Until = Literal["released", "stored", "running"]


class Proposal(Struct, frozen=True, array_like=True):
    ticket: Id
    transfer: Transfer
    digest: Annotated[bytes, Meta(min_length=32, max_length=32)]
    connection: int  # differs after a reconnect, when all that was on its way is lost
    provenance: Annotated[bytes, Meta(max_length=16 * 1024)] = b""  # JSON, encrypted like a chunk


class Submission(Struct, frozen=True, array_like=True):
    """Asks what has become of a trainer's release. With a proposal, it also offers the release."""

    certificate: Nested
    asker: Id  # random, and returned in the ruling
    epoch: Epoch
    content_key_id: Id
    id: Id
    until: Until = "released"  # how far the asker wants to follow it
    proposal: Proposal | None = None


class TrainerPiece(Piece, frozen=True):
    """A Piece of a proposal's transfer."""


class Outcome(Struct, frozen=True, array_like=True):
    """What the publisher knows of a submission, and needs for the next."""

    ticket: Id
    base: Annotated[bytes, Meta(max_length=32)]  # a content that it can apply a patch to
    begun: Id  # a transfer of which it has some chunks
    newest_format: PatchFormat
    version: Annotated[int, Meta(ge=0, le=MAX_VERSION)]  # under which it is released, or 0
    problem: str = ""
    is_over: bool = False  # it has got as far as was asked, or never will
    devices: tuple[tuple[State, str, tuple[Name, ...]], ...] = ()  # by state and reason


class Ruling(Struct, frozen=True, array_like=True):
    asker: Id
    id: Id
    denial: str  # why this trainer may not submit here at all
    outcome: bytes  # otherwise an Outcome, encrypted like a chunk
