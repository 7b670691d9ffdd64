"""The utilisation of the paper's 7B learner. All of it is calculated, and none is measured."""

from dataclasses import dataclass

from edge_pulse_sims.bench.paper.plan import FORMATS
from edge_pulse_sims.bench.plan import OURS
from edge_pulse_sims.bench.results import Workload

_PARAMETERS = 7e9
_SNAPSHOT_BYTES = 14e9
_TARGET = 0.9
# What the paper's own figures imply: 90% utilisation with full snapshots at 20 Gbit/s.
LEARN_S = _SNAPSHOT_BYTES * 8 / 20e9 * _TARGET / (1 - _TARGET)


@dataclass(frozen=True)
class Sync:
    """One update, sent while the learner waits."""

    name: str
    size_bytes: float
    encode_s: float = 0.0
    apply_s: float = 0.0

    def percent(self, gbit_per_s: float) -> float:
        sending_s = self.size_bytes * 8 / (gbit_per_s * 1e9)
        return 100 * LEARN_S / (LEARN_S + self.encode_s + sending_s + self.apply_s)

    @property
    def gbit_per_s_for_target(self) -> float | None:
        spare_s = LEARN_S * (1 - _TARGET) / _TARGET - self.encode_s - self.apply_s
        return self.size_bytes * 8 / 1e9 / spare_s if spare_s > 0 else None


def syncs(model: Workload | None) -> list[Sync]:
    """The paper's own sizes, then a smaller model's measured costs in proportion."""
    rows = [
        Sync("the paper: full snapshot", _SNAPSHOT_BYTES),
        Sync("the paper: PULSE, in its figure", 140e6),
        Sync("the paper: PULSE, in its abstract", 108e6),
    ]
    if model:
        scale = _PARAMETERS / model.values
        for label, cost in model.costs.items():
            size_bytes, name = scale * cost.patch_bytes, f"scaled: {FORMATS[label]}"
            usages = cost.encode, cost.apply
            rows += [
                Sync(f"{name}, coding free", size_bytes),
                Sync(f"{name}, coding timed", size_bytes, *(scale * u.cpu_s for u in usages)),
            ]
            if label == OURS and all(usage.wall_s for usage in usages):  # the others use one thread
                wall_s = (scale * (usage.wall_s or 0) for usage in usages)
                rows.append(Sync(f"{name}, coding timed on all cores", size_bytes, *wall_s))
    return rows
