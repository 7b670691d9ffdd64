"""What each device of a channel should run, and the head that tells it so.

A device takes only heads above the last that it took. So whenever what it should run has a
version that is too low for it, the same content is issued under a higher one. That single rule
makes rollbacks, pins and their undoing, and mends whatever a race or a lost message leaves.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from edge_pulse.protocol.messages import Head, audience_of


class Entry(NamedTuple):
    """A version that the whole channel may run."""

    version: int
    digest: bytes
    patch_bytes: int
    is_rollback: bool = False  # devices most likely hold it, so its patch is not pushed


class Assignment(NamedTuple):
    version: int
    digest: bytes
    is_pinned: bool


class Plan(NamedTuple):
    channel: Entry | None
    exceptions: Mapping[str, Assignment]  # by device; the same object until it changes
    top_version: int  # the highest ever issued

    def of(self, device: str) -> Assignment | None:
        if device in self.exceptions or self.channel is None:
            return self.exceptions.get(device)
        return Assignment(self.channel.version, self.channel.digest, is_pinned=False)


class Route(NamedTuple):
    """Patches that lead from `base` to the content with `digest`."""

    base: bytes
    digest: bytes
    patches: list[bytes]


class Releases(Protocol):
    """What the sender needs of a channel's history. Any call may raise EdgePulseError."""

    def plan(self) -> Plan: ...

    def route(self, base: bytes, version: int) -> Route | None:
        """Return the cheapest way to `version`, or None if that is no longer kept."""

    def version_above(self, version: int, digest: bytes) -> int:
        """Return a higher version that stands for this content, issuing one if need be."""

    def continue_above(self, version: int) -> None:
        """Number all later releases above `version`, and reissue the channel's there."""


def head_for(
    device: str, known: Head | None, epoch: int, plan: Plan, releases: Releases
) -> Head | None:
    """Return the head that a device should follow. `known` is the highest that it has taken."""
    wanted = plan.of(device)
    if wanted is None:
        return None
    version = wanted.version
    if known and known.epoch == epoch and known.version >= version:
        is_right = (known.digest, known.is_pinned) == (wanted.digest, wanted.is_pinned)
        version = (
            known.version if is_right else releases.version_above(known.version, wanted.digest)
        )
    # A pinned device does not listen to the channel.
    is_own = device in plan.exceptions or version != wanted.version or (known and known.is_pinned)
    audience = audience_of(device) if is_own else ""
    return Head(epoch, version, wanted.digest, audience, wanted.is_pinned)
