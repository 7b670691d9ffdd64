"""What a state machine asks its caller to do."""

import logging
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Publish:
    topic: str
    payload: bytes
    retain: bool = False


@dataclass(frozen=True)
class Subscribe:
    topics: tuple[str, ...]


@dataclass(frozen=True)
class Unsubscribe:
    topics: tuple[str, ...]


@dataclass(frozen=True)
class Reconnect:
    """Start a new session, which is the only way to empty the broker's queue for a client."""


@dataclass(frozen=True)
class Notice:
    """Something that the operator should be told."""

    event: str
    message: str
    level: int = logging.WARNING
    fields: dict[str, object] = field(default_factory=dict)


Action = Publish | Subscribe | Unsubscribe | Reconnect | Notice


def sent_in(actions: list[Action]) -> int:
    return sum(isinstance(action, Publish) for action in actions)


def notice_of_drop(count: int, reason: Exception) -> list[Action]:
    """Tell of the first few dropped messages and then ever fewer, so a flood fills no log."""
    if count > 8 and count & (count - 1):
        return []
    message = f"dropped a message ({count} so far): {reason}"
    return [Notice("dropped", message, fields={"count": count, "reason": str(reason)})]
