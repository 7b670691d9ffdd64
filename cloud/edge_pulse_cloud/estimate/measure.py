"""Encodes each update between checkpoints, at each precision and in each format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from edge_pulse import EdgePulseError, encode_patch
from edge_pulse.bundle.precision import Precision
from edge_pulse_cloud.estimate import baselines
from edge_pulse_cloud.estimate.baselines import Weights

EXACT, BUDGET, OURS, DENSE = "exact", "budget", "edge_pulse", "dense"


@dataclass
class Changes:
    """Counts of values, which are compared by their bits."""

    values: int = 0
    changed: int = 0

    @property
    def share(self) -> float:
        return self.changed / self.values if self.values else 0.0


@dataclass(frozen=True)
class Update:
    old: str
    new: str
    tensors: dict[str, Changes]
    bytes: dict[str, int]  # by format

    @property
    def changes(self) -> Changes:
        return total(self.tensors.values())


@dataclass
class Costs:
    """Everything measured at one precision."""

    snapshot_bytes: int = 0
    updates: list[Update] = field(default_factory=list)


@dataclass
class Estimate:
    costs: dict[str, Costs]  # by precision
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    budget: dict[str, Any] = field(default_factory=dict)  # more fields for the report of BUDGET


def total(counts: Iterable[Changes]) -> Changes:
    parts = list(counts)
    return Changes(sum(part.values for part in parts), sum(part.changed for part in parts))


def measure(
    checkpoints: Iterable[tuple[str, Weights]],
    precisions: Sequence[str],
    keep_exact: Sequence[str] = (),
) -> Estimate:
    """Only two checkpoints are held at a time, so pass a generator."""
    estimate = Estimate({precision: Costs() for precision in precisions})
    previous: tuple[str, Weights] | None = None
    for name, weights in checkpoints:
        estimate.shapes |= {key: tensor.shape for key, tensor in weights.items()}
        for precision, costs in list(estimate.costs.items()):
            prepare = Precision(precision, keep_exact, allow_infinite="*").prepare
            try:
                new = prepare(weights)
            except EdgePulseError as error:
                cause = str(error).partition(", so nothing was published")[0]
                if precision == EXACT:
                    raise EdgePulseError(f"{name}: {cause}; leave this checkpoint out") from error
                estimate.notes.append(f"{precision} is left out: in {name}, {cause}.")
                del estimate.costs[precision]
                continue
            if previous is None:
                costs.snapshot_bytes = len(encode_patch({}, new))
            else:
                costs.updates.append(_update(previous[0], prepare(previous[1]), name, new))
        if previous and (unmatched := len(weights) - len(_matching(previous[1], weights))):
            estimate.notes.append(
                f"{unmatched} of the {len(weights)} tensors in {name} differ in name, shape or "
                f"dtype from {previous[0]}. They count as changed, and the other delta formats "
                "send them whole, under zstd."
            )
        previous = name, weights
    return estimate


def _update(old_name: str, old: Weights, new_name: str, new: Weights) -> Update:
    after = _matching(old, new)
    before = {name: old[name] for name in after}
    # The other delta formats cannot express a new tensor at all.
    rest = {name: tensor for name, tensor in new.items() if name not in after}
    rest_bytes = len(baselines.dense_zstd_patch(rest, rest)) if rest else 0
    tensors = {
        name: Changes(
            tensor.size,
            baselines.changed_values(before, {name: tensor}) if name in after else tensor.size,
        )
        for name, tensor in new.items()
    }
    sizes = {
        OURS: len(encode_patch(old, new)),
        DENSE: baselines.dense_bytes(new),
        "zstd": len(baselines.dense_zstd_patch(new, new)),
        "xor_zstd": len(baselines.xor_planes_patch(before, after)) + rest_bytes,
        "paper": len(baselines.pulse_patch(before, after)) + rest_bytes,
    }
    return Update(old_name, new_name, tensors, sizes)


def _matching(old: Weights, new: Weights) -> Weights:
    return {
        name: tensor
        for name, tensor in new.items()
        if name in old and (old[name].shape, old[name].dtype) == (tensor.shape, tensor.dtype)
    }
