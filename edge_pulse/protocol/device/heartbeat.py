"""Tells from the rhythm of a channel's heads that a publisher has just started."""

from math import inf

from edge_pulse.protocol.messages import HEAD_EVERY_S, Head

_SLACK_S = 2.0


class Heartbeat:
    """A running publisher repeats its head on time: never early, and never late."""

    def __init__(self) -> None:
        self._head: Head | None = None
        self._heard_at = -inf

    def is_broken_by(self, now: float, head: Head) -> bool:
        late_s, is_repeat = now - self._heard_at - HEAD_EVERY_S, head == self._head
        self._head, self._heard_at = head, now
        return late_s > _SLACK_S or (is_repeat and late_s < -_SLACK_S)
