"""Names of channels and devices, and their safe spelling in paths."""

import unicodedata
from collections.abc import Collection
from urllib.parse import quote

from edge_pulse.errors import EdgePulseError

DEFAULT_CHANNEL = "default"
MAX_NAME_BYTES = 64


def checked_name(kind: str, name: str) -> str:
    """Return `name` in one Unicode form, so that it matches however its accents were typed."""
    if isinstance(name, str) and name.isprintable():
        name = unicodedata.normalize("NFC", name).strip()
        if 0 < len(name.encode()) <= MAX_NAME_BYTES:
            return name
    raise EdgePulseError(
        f"{name!r} cannot name a {kind}; use 1 to {MAX_NAME_BYTES} bytes of printable text"
    )


def escaped(name: str) -> str:
    """Spell a name as exactly one file name or user name."""
    text = quote(name, safe="")
    return "%2E" + text[1:] if text.startswith(".") else text


def some_names(names: Collection[str], most: int = 10) -> str:
    more = len(names) - most
    return ", ".join(sorted(names)[:most]) + (f" and {more} more" if more > 0 else "")
