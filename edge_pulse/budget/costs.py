"""Where a release's bytes go."""

import math
from dataclasses import dataclass

from edge_pulse.budget.grid import GridCopy
from edge_pulse.budget.layers import Layer

POOR_SAVING = 20  # times fewer bytes than the whole release
_EXACT_SHARE = 0.75  # of its bytes, that a lossless patch takes for a tensor in training
_BITS_PER_MOVE = 2.5  # beyond the logarithm of the gap to the next one


@dataclass(frozen=True)
class Cost:
    name: str  # a tensor's, or that of a weight that goes with its bias
    bytes: int  # an estimate
    reason: str


def cost_of(name: str, layer: Layer, old: GridCopy | None, new: GridCopy | None) -> Cost:
    """For a layer that has changed, or whose copy has."""
    if new is None:
        kept = "keep_exact names it, or another tensor shares its memory"
        why = kept if layer.is_kept_exact else "rounding it would not do"
        size = sum(tensor.nbytes for tensor in layer.tensors.values())
        return Cost(name, round(_EXACT_SHARE * size), f"it is sent exactly, since {why}")
    if old is None:
        spread = float(new.values.abs().mean()) / new.step
        bits = layer.size * (math.log2(spread + 1) + 2)
        return Cost(name, round(bits / 8), "it is rounded for the first time")
    moves = new.values - old.values
    count = int(moves.count_nonzero())
    bits = count * (math.log2(layer.size / max(count, 1)) + _BITS_PER_MOVE)
    if count and not new.levels:  # after a long drift, a move is of many strides
        sizes = moves[moves != 0].abs()
        bits += count * math.log2(float(sizes.mean() / sizes.min()))
    reason = f"{count / layer.size:.1%} of its values moved, to keep up with training"
    return Cost(name, round(bits / 8), reason)
