"""What each stage measures, and the figures that are calculated from it."""

import math
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

import msgspec

_Z_95 = NormalDist().inv_cdf(0.975)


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
    wall_s: float | None = None  # below the CPU time where threads share the work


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


@dataclass(frozen=True)
class Interval:
    """A mean, and half the width of its 95% confidence interval, by the normal approximation."""

    mean: float
    margin: float


def interval(samples: list[float]) -> Interval:
    return Interval(fmean(samples), _Z_95 * stdev(samples) / math.sqrt(len(samples)))


def return_change_percent(point: Point, training: Point) -> Interval:
    """Pairs the episodes, so that the policy's progress over the trace is not taken for noise."""
    scale = 100 / (abs(fmean(training.returns)) or math.nan)
    return interval([scale * (a - b) for a, b in zip(point.returns, training.returns, strict=True)])


def delivery_s(workload: Workload, cost: Cost, mbit_per_s: float) -> float:
    sending_s = cost.patch_bytes * 8 / (mbit_per_s * 1e6)
    return workload.budget_cpu_s + cost.encode.cpu_s + sending_s + cost.apply.cpu_s
