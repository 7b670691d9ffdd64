"""What each device of a channel should run, and the head that tells it so.

A device takes only heads above the last that it took. So whenever what it should run has a
version that is too low for it, the same content is issued under a higher one. That single rule
makes rollbacks, pins and their undoing, and mends whatever a race or a lost message leaves.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from edge_pulse.protocol.messages import Head, audience_of

NEEDS_UPGRADE = (
    "its edge-pulse is too old for a release with float8 tensors; upgrade it, or pin it to an "
    "earlier release"
)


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


class Data(Protocol):
    """Bytes that need not be in memory. Reading them may raise EdgePulseError."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes | memoryview: ...


def parts_of(data: Data, part_bytes: int) -> Iterator[bytes]:
    return (bytes(data[at : at + part_bytes]) for at in range(0, len(data), part_bytes))


class Route(NamedTuple):
    """The bytes of a transfer that leads from `base` to the content with `digest`."""

    base: bytes
    digest: bytes
    data: Data
    format: int  # the patch format that its reader must know


class Releases(Protocol):
    """What the sender needs of a channel's history. Any call may raise EdgePulseError."""

    def plan(self) -> Plan: ...

    def digest_of(self, version: int) -> bytes | None:
        """Return None if that version is no longer kept."""

    def least_format(self, digest: bytes) -> int:
        """Return the oldest patch format that can carry this content."""

    def route(self, base: bytes, version: int, newest_format: int) -> Route | None:
        """Return the cheapest way to `version`, or None if there is none. It can take seconds."""

    def is_quick(self, base: bytes, version: int, newest_format: int) -> bool:
        """Return whether `route` has nothing to encode, and little to read."""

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
