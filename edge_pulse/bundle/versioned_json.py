"""Reads the small JSON files by which a release describes itself, each with a format number."""

from typing import TypeVar

import msgspec

from edge_pulse.errors import EdgePulseError

_PAGE = "docs/reference/release-files.md"
_Parsed = TypeVar("_Parsed")


class _FormatOnly(msgspec.Struct):
    format: int = 1


def parse_versioned(kind: type[_Parsed], text: bytes, name: str, known: int) -> _Parsed:
    """`known` is the format that `kind` has, and `name` is what errors call the file."""
    try:
        json = text.decode("utf-8-sig")
        found = msgspec.json.decode(json, type=_FormatOnly).format
        if found != known:
            raise EdgePulseError(
                f"{name} has format {found} and this edge-pulse reads {known}; "
                "upgrade edge-pulse on the device"
            )
        return msgspec.json.decode(json, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EdgePulseError(f"{name} is invalid: {error}; see {_PAGE}") from error
