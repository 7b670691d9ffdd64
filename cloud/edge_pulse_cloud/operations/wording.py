"""Lists and suggestions in the operator's commands' messages."""

import difflib
from collections.abc import Collection, Iterable

from edge_pulse.errors import EdgePulseError
from edge_pulse.events import printable

MAX_LISTED = 8


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more


def unknown(problem: str, name: str, known: Collection[str], remedy: str) -> EdgePulseError:
    """`remedy` is for when nothing is known by a similar name."""
    by_folded = {other.casefold(): other for other in known}
    if close := difflib.get_close_matches(name.casefold(), sorted(by_folded), n=1):
        remedy = f"did you mean {by_folded[close[0]]!r}?"
    elif known:
        remedy = f"choose from {listed(sorted(known))}, or {remedy}"
    return EdgePulseError(f"{problem}; {remedy}")


def say(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))
