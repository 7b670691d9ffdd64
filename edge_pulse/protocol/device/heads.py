"""Where a device stands: the heads that it holds and knows, and which others it would take."""

from math import inf

from edge_pulse.protocol.messages import HEAD_EVERY_S, NO_BASE, Head, SignedHead, audience_of

_SLACK_S = 2.0


class Heads:
    def __init__(self, name: str, held: SignedHead | None, accepted: SignedHead | None) -> None:
        """`accepted` is the highest head ever stored, above `held` if storage was damaged."""
        self.audience = audience_of(name)
        self.held, self.newest = held, accepted
        self.accepted = accepted.head.bare if accepted else None
        self.given_up: Head | None = None  # too large, or not even its snapshot applied
        self.floor = (0, 0)  # a head of its own, or a new epoch, voids all that is before it
        self.base_is_suspect = False

    @property
    def base(self) -> bytes:
        return NO_BASE if self.held is None or self.base_is_suspect else self.held.head.digest

    @property
    def is_pinned(self) -> bool:
        return self.newest is not None and self.newest.head.is_pinned

    def is_behind(self, epoch: int) -> bool:
        if self.newest is None:
            return self.held is None
        return self.newest.head.epoch < epoch or self.is_new(self.newest.head)

    def is_new(self, head: Head) -> bool:
        if head.order < self.floor or (self.given_up and head.order <= self.given_up.order):
            return False
        if self.accepted is None or head.order > self.accepted.order:
            return True
        return head.bare == self.accepted and (not self.held or self.held.head.bare != head.bare)

    def is_contradicted_by(self, head: Head) -> bool:
        known = (self.accepted, self.newest.head if self.newest else None)
        return any(k and k.order == head.order and k.digest != head.digest for k in known)

    def addressed_here(self, signed: SignedHead) -> SignedHead | None:
        """Return the head that this one amounts to for this device, if any."""
        head, newest = signed.head, self.newest
        if newest and newest.message and newest.head.bare == head.bare:
            return newest
        if head.audience == self.audience:
            return signed if newest is None or head.order >= newest.head.order else None
        return None if head.audience or self.is_pinned else signed

    def note_stored(self, signed: SignedHead) -> None:
        self.held, self.accepted, self.base_is_suspect = signed, signed.head.bare, False


class Heartbeat:
    """Tells that a publisher has just started: a running one repeats its head exactly on time."""

    def __init__(self) -> None:
        self._head: Head | None = None
        self._heard_at = -inf

    def is_broken_by(self, now: float, head: Head) -> bool:
        late_s, is_repeat = now - self._heard_at - HEAD_EVERY_S, head == self._head
        self._head, self._heard_at = head, now
        return late_s > _SLACK_S or (is_repeat and late_s < -_SLACK_S)
