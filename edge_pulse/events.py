"""Named events, carried by `logging` so that programs route them as they like."""

import logging

logger = logging.getLogger("edge_pulse")
REPEAT_EVERY_S = 60.0


def emit(event: str, message: str, level: int = logging.INFO, /, **fields: object) -> None:
    """Log `message` for people; the record's `event` and `fields` are for programs."""
    logger.log(level, "%s", printable(message), extra={"event": event, "fields": fields})


def printable(text: str) -> str:
    """Escape control characters, so that a name from elsewhere cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Repeats:
    """Keeps an error that recurs in the log, once a minute, without letting it fill the log."""

    def __init__(self) -> None:
        self._message, self._count, self._due_at = "", 0, 0.0

    def wording(self, now: float, message: str) -> str | None:
        """Return what to log of this occurrence, if anything."""
        self._count = self._count + 1 if message == self._message else 1
        if self._count > 1 and now < self._due_at:
            return None
        self._message, self._due_at = message, now + REPEAT_EVERY_S
        return message if self._count == 1 else f"{message} ({self._count:,} times so far)"
