"""Named events, carried by `logging` so that programs route them as they like."""

import logging

logger = logging.getLogger("edge_pulse")


def emit(event: str, message: str, level: int = logging.INFO, /, **fields: object) -> None:
    """Log `message` for people; the record's `event` and `fields` are for programs."""
    logger.log(level, "%s", printable(message), extra={"event": event, "fields": fields})


def printable(text: str) -> str:
    """Escape control characters, so that a name from elsewhere cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
