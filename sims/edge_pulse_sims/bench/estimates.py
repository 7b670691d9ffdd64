"""Figures that are calculated from the measured ones."""

import math
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

from edge_pulse_sims.bench.results import Cost, Point, Workload

_Z_95 = NormalDist().inv_cdf(0.975)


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
