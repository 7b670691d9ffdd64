"""What each stage measures, and how it is kept in the output folder."""

from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from edge_pulse.errors import EdgePulseError
from edge_pulse_sims.bench.files import replacing

_FORMAT = 1
_Content = TypeVar("_Content")


class Point(msgspec.Struct, frozen=True):
    """One way to publish a trace: at a precision every few updates, or under a budget."""

    precision: str
    every: int
    max_error: float | None
    bytes_per_update: float
    mean_error: float
    worst_error: float
    returns: list[float]  # Episode `i` has the same seed and update at every point. May be empty.


class Wire(msgspec.Struct, frozen=True):
    """Bytes per release on one device's link."""

    patch_bytes: float
    bytes_down: float
    bytes_up: float
    dense_float32_bytes: int

    @property
    def ratio(self) -> float:
        return self.dense_float32_bytes / (self.bytes_down + self.bytes_up)


class Usage(msgspec.Struct, frozen=True):
    cpu_s: float
    peak_bytes: int | None


class Cost(msgspec.Struct, frozen=True):
    patch_bytes: float
    encode: Usage
    apply: Usage


class Workload(msgspec.Struct, frozen=True):
    """One trace at one precision, with a cost for each format."""

    name: str
    precision: str
    values: int
    changed_share: float
    dense_float32_bytes: int
    costs: dict[str, Cost]
    budget_cpu_s: float = 0.0
    update_cpu_s: float = 0.0


class _Saved(msgspec.Struct, Generic[_Content]):
    format: int
    content: _Content


def save(path: Path, content: object) -> None:
    with replacing(path) as file:
        file.write(msgspec.json.encode(_Saved(_FORMAT, content)))


def load(path: Path, kind: type[_Content]) -> _Content:
    try:
        saved = msgspec.json.decode(path.read_bytes(), type=_Saved[msgspec.Raw])
        if saved.format != _FORMAT:
            raise msgspec.DecodeError(f"it has format {saved.format}")
        return msgspec.json.decode(saved.content, type=kind)
    except msgspec.DecodeError as error:
        raise EdgePulseError(f"cannot read {path} ({error}); delete it, and run again") from error
