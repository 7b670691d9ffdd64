"""Reads the small JSON files by which a release describes itself, each with a format number."""

import json
import re
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from edge_pulse.errors import EdgePulseError

_PAGE = "docs/reference/release-files.md"
_Parsed = TypeVar("_Parsed")

# What people write and JSON lacks. Strings are matched too, so that none is taken for a slip.
_SLIPS = re.compile(
    r'"(?:[^"\\]|\\.)*"?|(?P<comment>//|/\*|#)|(?P<comma>,\s*[]}])|(?P<number>NaN|Infinity)'
)
_REMEDIES = {
    "comment": "a comment, which JSON does not allow; remove it",
    "comma": "a comma before a closing bracket, which JSON does not allow; remove it",
    "number": "a NaN or an infinity, which JSON does not allow; use a finite number",
}


class _FormatOnly(msgspec.Struct):
    format: int = 1


def parse_versioned(kinds: Mapping[int, type[_Parsed]], data: bytes, name: str) -> _Parsed:
    """`kinds` has the type for each known format, and `name` is what errors call the file."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 without a BOM decodes
        raise EdgePulseError(f"{name} is not UTF-8 text; save it with the encoding UTF-8")
    try:
        found = msgspec.json.decode(text, type=_FormatOnly).format
        if found not in kinds:
            raise EdgePulseError(
                f"{name} has format {found} and this edge-pulse reads "
                f"{', '.join(map(str, sorted(kinds)))}; upgrade edge-pulse"
            )
        return msgspec.json.decode(text, type=kinds[found])
    except (msgspec.DecodeError, RecursionError) as error:
        raise EdgePulseError(f"{name} is invalid: {_cause(text, error)}; see {_PAGE}") from error


def _cause(text: str, error: Exception) -> str:
    """msgspec says well what is wrong with a field, but gives only an offset for bad syntax."""
    for slip in _SLIPS.finditer(text):
        if slip.lastgroup:
            line = 1 + text.count("\n", 0, slip.start())
            return f"line {line} has {_REMEDIES[slip.lastgroup]}"
    try:
        json.loads(text)
    except json.JSONDecodeError as syntax:
        return f"it is not JSON at line {syntax.lineno}, column {syntax.colno} ({syntax.msg})"
    except (ValueError, RecursionError):
        pass
    return str(error)
