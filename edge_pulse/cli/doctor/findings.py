"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "unknown", "warning", "failure"]
    message: str
    remedy: str | None = None
